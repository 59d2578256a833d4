"""Logged values that are not scalars, in a form that belongs to no logger, and the ways to extend them."""

from .item import Item
from .recognition import register_type
from .sinks import Sink, register_sink
from .types import Audio, Curve, Histogram, Image, Mask, Matrix, Media, Table, Text, Video

__all__ = [
    "Audio",
    "Curve",
    "Histogram",
    "Image",
    "Item",
    "Mask",
    "Matrix",
    "Media",
    "Sink",
    "Table",
    "Text",
    "Video",
    "register_sink",
    "register_type",
]
