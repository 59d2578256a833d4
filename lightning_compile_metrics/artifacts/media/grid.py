"""Images from a table's cells, at a size that a page can show: alone, or in a grid with captions."""

import math
from collections.abc import Sequence

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from .pictures import Picture
from .plots import font_file, legible

_SIDE = 128
_GAP = 12
_LINE = 21
_COLUMNS = 4  # TensorBoard shrinks a wider grid until its captions cannot be read


def thumbnail(picture: Picture, side: int = _SIDE) -> Picture:
    """Scaled to fit a square. A small image keeps its sharp pixels."""
    method = PIL.Image.Resampling.NEAREST if max(picture.size) < side else PIL.Image.Resampling.BICUBIC
    scale = side / max(picture.size)
    return picture.resize((math.ceil(picture.width * scale), math.ceil(picture.height * scale)), method)


def captioned_grid(tiles: Sequence[tuple[Picture, Sequence[str]]]) -> Picture:
    """Each image above its lines of text, row by row."""
    columns, font = min(len(tiles), _COLUMNS), PIL.ImageFont.truetype(font_file(), 17)
    width, height = _SIDE + 2 * _GAP, _SIDE + _GAP + _LINE * max(len(lines) for _, lines in tiles)
    grid = PIL.Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height + _GAP), "white")
    for index, (picture, lines) in enumerate(tiles):
        left, top = index % columns * width + _GAP, index // columns * height + _GAP
        tile = thumbnail(picture).convert("RGBA")
        grid.paste(tile, (left, top + _SIDE - tile.height), tile)
        caption = "\n".join(legible(line, limit=15) for line in lines)
        PIL.ImageDraw.Draw(grid).text((left, top + _SIDE + 2), caption, "black", font)
    return grid
