"""Segmentation masks and boxes in their classes' colours."""

import colorsys
from collections.abc import Iterable

import numpy as np
import PIL.Image
import PIL.ImageDraw

IGNORED = 255
_GOLDEN_RATIO = 0.618033988749895

Box = tuple[int, list[float]]
"""A class, and the left, top, right and bottom edges in pixels."""


def colour_of(label: int) -> tuple[int, ...]:
    """Class 0 is black, and the usual ignore labels are white. Classes with nearby numbers are far apart in hue."""
    if not label:
        return 0, 0, 0
    if label < 0 or label == IGNORED:
        return 255, 255, 255
    rgb = colorsys.hsv_to_rgb(
        label * _GOLDEN_RATIO % 1, (0.9, 0.55)[label // 5 % 2], (1, 0.7, 0.85, 0.55)[label // 10 % 4]
    )
    return tuple(round(255 * channel) for channel in rgb)


def coloured(labels: np.ndarray, under: PIL.Image.Image | None) -> PIL.Image.Image:
    """Over an image the colours are translucent, and class 0 leaves the image as it is."""
    classes, places = np.unique(labels, return_inverse=True)
    colours = PIL.Image.fromarray(
        np.array(list(map(colour_of, classes.tolist())), np.uint8)[places.reshape(labels.shape)]
    )
    if under is None:
        return colours
    return PIL.Image.composite(colours, under.convert("RGB"), PIL.Image.fromarray((labels != 0) * np.uint8(128)))


def with_boxes(picture: PIL.Image.Image, boxes: Iterable[Box]) -> PIL.Image.Image:
    """Detectors count objects from 0, so a box has the colour of the next class."""
    for label, edges in boxes:
        picture = picture.convert("RGB")  # a copy
        PIL.ImageDraw.Draw(picture).rectangle(edges, outline=colour_of(label + 1), width=1 + max(picture.size) // 300)
    return picture
