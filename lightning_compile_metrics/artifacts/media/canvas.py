"""A plot area with axes and text, on a Pillow image.

matplotlib supplies the font and the tick values. Drawing through it takes five times as long, most of it for text.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
import PIL.Image
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator
from PIL import ImageDraw, ImageFont

from .pictures import Picture

Colour = tuple[int, int, int]
Ticks = Sequence[tuple[float, str]]
"""Each tick's place, from 0 to 1 along its axis, and its label."""

INK: Colour = (30, 30, 30)
SMALL, NORMAL, LARGE = 13, 15, 17
_FONT_FILE = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


class Canvas:
    """A white image with a plot area of `size`, and margins that fit the labels of its ticks."""

    def __init__(self, size: tuple[int, int], x_ticks: Ticks, y_ticks: Ticks, right_margin: int) -> None:
        self.width, self.height = size
        self._x_ticks, self._y_ticks = x_ticks, y_ticks
        longest = max((text_width(label) for _, label in x_ticks), default=0)
        self._slanted = longest > 0.9 * self.width / max(len(x_ticks), 1)
        slant = int(0.72 * longest) if self._slanted else 0
        self.left = max(48 + max((text_width(label) for _, label in y_ticks), default=0), slant)
        self.top, self.right, self.bottom = 44, self.left + self.width, 44 + self.height
        self.image = PIL.Image.new("RGB", (self.right + right_margin, self.bottom + 62 + slant), "white")
        self.pen = ImageDraw.Draw(self.image)

    def text(self, x: float, y: float, text: str, align: float = 0.5, size: int = SMALL, colour: Colour = INK) -> None:
        """`align` is the share of the text that lies left of `x`."""
        mask = _text_mask(text, size, 0)
        self.image.paste(colour, (round(x - align * mask.width), round(y - mask.height / 2)), mask)

    def upright_text(self, x: float, y: float, text: str, size: int = SMALL) -> None:
        mask = _text_mask(text, size, 90)
        self.image.paste(INK, (round(x - mask.width / 2), round(y - mask.height / 2)), mask)

    def grid(self) -> None:
        for place, _ in self._x_ticks:
            self.pen.line([(self._x(place), self.top), (self._x(place), self.bottom)], "#eaeaea")
        for place, _ in self._y_ticks:
            self.pen.line([(self.left, self._y(place)), (self.right, self._y(place))], "#eaeaea")

    def lines(self, lines: Sequence[tuple[np.ndarray, Colour, int]]) -> None:
        """Each is an array of (x, y) from 0 to 1, a colour and a width. Drawing at twice the size smooths them."""
        area = self.image.crop((self.left, self.top, self.right, self.bottom))
        doubled = area.resize((2 * self.width, 2 * self.height), PIL.Image.Resampling.NEAREST)
        pen = ImageDraw.Draw(doubled)
        for line, colour, width in lines:
            pen.line(points := self._doubled(line), colour, width)
            if len(line) == 1:
                pen.ellipse([value + side * 2 * width for side in (-1, 1) for value in points], colour)
        self.image.paste(doubled.reduce(2), (self.left, self.top))

    def faint_lines(self, lines: Sequence[np.ndarray], colour: Colour, opacity: float) -> None:
        mask = PIL.Image.new("L", (2 * self.width, 2 * self.height))
        pen = ImageDraw.Draw(mask)
        for line in lines:
            pen.line(self._doubled(line), round(255 * opacity))
        self.image.paste(colour, (self.left, self.top), mask.reduce(2))

    def finish(self, title: str, x_title: str, y_title: str) -> Picture:
        self.pen.rectangle((self.left - 1, self.top - 1, self.right, self.bottom), outline=INK)
        for place, label in self._y_ticks:
            self.pen.line([(self.left - 5, self._y(place)), (self.left - 1, self._y(place))], INK)
            self.text(self.left - 8, self._y(place), label, align=1)
        for place, label in self._x_ticks:
            self.pen.line([(self._x(place), self.bottom), (self._x(place), self.bottom + 4)], INK)
            if self._slanted:
                mask = _text_mask(label, SMALL, 45)
                self.image.paste(INK, (self._x(place) - mask.width + 8, self.bottom + 3), mask)
            else:
                self.text(self._x(place), self.bottom + 16, label)
        middle = self.left + self.width / 2
        self.text(middle, 22, legible(title, limit=52), size=LARGE)
        self.text(middle, self.image.height - 20, legible(x_title, limit=52), size=NORMAL)
        self.upright_text(20, self.top + self.height / 2, legible(y_title, limit=52), NORMAL)
        return self.image

    def _doubled(self, line: np.ndarray) -> list[float]:
        return (line * [2 * self.width, -2 * self.height] + [0, 2 * self.height]).ravel().tolist()

    def _x(self, place: float) -> int:
        return round(self.left + place * self.width)

    def _y(self, place: float) -> int:
        return round(self.bottom - place * self.height)


def number_ticks(low: float, high: float, whole: bool = False) -> Ticks:
    values = MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high)
    inside = [value for value in values if low <= value <= high or math.isclose(value, high)]
    digits = next((n for n in range(4, 16) if len({f"{value:.{n}g}" for value in inside}) == len(inside)), 16)
    return [
        ((v - low) / (high - low), f"{v:,.0f}" if v == int(v) and abs(v) < 1e7 else f"{v:.{digits}g}") for v in inside
    ]


def text_width(text: str, size: int = SMALL) -> int:
    return _text_mask(text, size, 0).width


def legible(text: str, index: int | None = None, limit: int = 22) -> str:
    """One short line. A name that the font cannot show is replaced by its number; the tables have it whole."""
    text, known = " ".join(text.split()), _glyphs()
    if any(ord(character) not in known for character in text):
        text = "".join(c if ord(c) in known else "?" for c in text) if index is None else f"#{index}"
    return text if len(text) <= limit else text[: limit - 1] + "…"


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(FT2Font(_FONT_FILE).get_charmap())


@cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_FONT_FILE, size)


@lru_cache(maxsize=4096)
def _text_mask(text: str, size: int, angle: int) -> Picture:
    typeface = font(size)
    mask = PIL.Image.new("L", (math.ceil(typeface.getlength(text)) + 2, sum(typeface.getmetrics())))
    ImageDraw.Draw(mask).text((1, 0), text, 255, typeface)
    return mask.rotate(angle, PIL.Image.Resampling.BICUBIC, expand=True) if angle else mask
