"""Artifacts as HTML for a notebook. A large one shows its beginning, and users' text stays text."""

import base64
import html
import mimetypes
from collections.abc import Iterable
from itertools import chain, islice

from .item import Item
from .media.masks import colour_of
from .media.pictures import pictures_of, png, thumbnail
from .types import Artifact, Image, Marked, Mask, Media, Table, Text

_MAX_ROWS = _MAX_COLUMNS = _MAX_PARTS = 20
_MAX_CELL, _MAX_TEXT = 200, 10_000
_MAX_CLASSES = 200
_SMALL, _LARGE = 256, 1024  # the sides of the images of a batch, and the most for a single image
_MAX_FILE_BYTES = 5_000_000
_TAGS = {"image": "img", "audio": "audio", "video": "video"}


def as_html(artifact: Artifact) -> str:
    if isinstance(artifact, Table):
        rows, size = artifact.rows[:_MAX_ROWS], f"{len(artifact.rows):,} rows, {len(artifact.columns):,} columns"
        lines = [_row("th", artifact.columns), *(_row("td", row) for row in rows)]
        return f"<table>{''.join(lines)}</table><p>{size}</p>{_legend(chain(*rows))}"
    if isinstance(artifact, Text):
        return f"<pre>{_text(artifact.text, _MAX_TEXT)}</pre>"
    if isinstance(artifact, Marked) and artifact.is_batch:
        artifact = artifact.part(slice(_MAX_PARTS))
    item = Item("", 0, artifact)
    side = min(max(_SMALL, *item.pictures[0].size), _LARGE) if len(item.pictures) == 1 else _SMALL
    files = item.media or [Media(png(thumbnail(picture, side)), ".png") for picture in item.pictures]
    return " ".join(map(_embedded, files)) + _legend([artifact])


def _legend(values: Iterable[object]) -> str:
    """The classes' colours, for the first mask."""
    names = next((value.class_names for value in values if isinstance(value, Mask)), None) or ()
    entries = (
        f'<span style="color:rgb{colour_of(label)}">&#9632;</span> {_cell(name)}' for label, name in enumerate(names)
    )
    return f"<p>{' '.join(islice(entries, _MAX_CLASSES))}</p>"


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_cell(cell)}</{tag}>" for cell in islice(cells, _MAX_COLUMNS)) + "</tr>"


def _cell(value: object) -> str:
    if isinstance(value, Image | Mask):
        return "".join(_embedded(Media(png(thumbnail(picture)), ".png")) for picture in pictures_of(value)[:1])
    return _text(f"{value:.6g}" if isinstance(value, float) else str(value), _MAX_CELL)


def _text(text: str, limit: int) -> str:
    """Jupyter would typeset what stands between two dollar signs, unless they are in different elements."""
    return html.escape(text if len(text) <= limit else text[:limit] + "…").replace("$", "<span>$</span>")


def _embedded(media: Media) -> str:
    kind = mimetypes.guess_type(f"file.{media.extension}")[0] or ""
    tag = _TAGS.get(kind.partition("/")[0])
    if tag is None or len(media.content) > _MAX_FILE_BYTES:
        return _cell(f"{media.extension} file of {len(media.content):,} bytes")
    source = f"data:{kind};base64,{base64.b64encode(media.content).decode()}"
    return f'<img src="{source}">' if tag == "img" else f'<{tag} controls src="{source}"></{tag}>'
