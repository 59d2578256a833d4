"""Recognizes images, text and media among logged values and table cells."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from .._compat import loggers
from .foreign import is_instance, plain_name
from .media.figures import figure_of
from .media.masks import with_boxes
from .types import PLAIN, Artifact, Histogram, Image, Marked, Mask, Media, Text, copied

_T = TypeVar("_T")
Convert = Callable[[Any], object]

_USER_TYPES: dict[type, Convert] = {}


def register_type(kind: type[_T], convert: Callable[[_T], object]) -> None:
    """Let `self.log` take instances of `kind`. It holds for the whole process.

    Args:
        kind: A class. Its subclasses are converted too.
        convert: Takes an instance, and returns anything that can be logged.

    Raises:
        TypeError: If `kind` is not a class, or `convert` is not callable.

    >>> from fractions import Fraction
    >>> register_type(Fraction, lambda value: {"above": value.numerator, "below": value.denominator})
    """
    if not isinstance(kind, type) or not callable(convert):
        raise TypeError("register_type(kind, convert) takes a class and a function.")
    _USER_TYPES[kind] = convert


def user_converter(value: object) -> Convert | None:
    return next(filter(None, map(_USER_TYPES.get, type(value).__mro__)), None)


def converter(value: object) -> Callable[[Any], Artifact] | None:
    """The function that shows `value` as an artifact, if it is of a known kind. That may share the value's data."""
    if isinstance(value, Artifact):
        return lambda artifact: artifact
    if isinstance(value, str):
        return lambda text: Text(plain_name(text))
    if figure_of(value) is not None:
        return lambda plot: Image(figure_of(plot))
    if is_instance(value, "PIL.Image", "Image"):
        return Image
    if is_instance(value, "wandb", "Image"):
        return _from_wandb_image
    if is_instance(value, "wandb", "Histogram"):
        return _from_wandb_histogram
    return _from_wandb_media if loggers.is_wandb_media(value) else None


def view(value: object) -> Artifact | None:
    convert = converter(value)
    return convert(value) if convert else None


def is_picture(value: object) -> bool:
    is_foreign = is_instance(value, "PIL.Image", "Image") or is_instance(value, "wandb", "Image")
    return isinstance(value, Image) or is_foreign or figure_of(value) is not None


def cells(values: Iterable[object]) -> list[object]:
    listed = list(values)
    return listed if PLAIN.issuperset(map(type, listed)) else list(map(cell, listed))


def cell(value: object) -> object:
    """A snapshot of a table's cell: a plain Python value, or an Image, Mask, Audio, Video or Media."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple) and figure_of(value) is None:
        return cells(value)
    if isinstance(value, dict):
        return {plain_name(key): cell(item) for key, item in value.items()}
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, str):
        return plain_name(value)
    artifact = None if is_instance(value, "wandb", "Table") else view(value)
    if not isinstance(artifact, Marked | Media):
        return str(value)
    artifact.check()
    return copied(artifact)


def _from_wandb_image(image: Any) -> Image:
    """With its boxes drawn in, and once for each of its masks."""
    if image.image is None:  # it is only a URL
        return Image([], native=image)
    picture = with_boxes(image.image, loggers.wandb_boxes(image))
    overlays = [Mask(labels, picture) for labels in loggers.wandb_masks(image)]
    return Image(overlays or picture, loggers.wandb_caption(image), native=image)


def _from_wandb_histogram(histogram: Any) -> Histogram:
    edges = np.asarray(histogram.bins, dtype=np.float64)
    return Histogram((edges[1:] + edges[:-1]) / 2, edges.tolist(), np.array(histogram.histogram), native=histogram)


def _from_wandb_media(media: object) -> Media:
    path = Path(loggers.wandb_media_path(media) or "")
    return Media(path.read_bytes() if path.is_file() else b"", path.suffix or ".bin", native=media)
