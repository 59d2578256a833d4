"""Artifacts as HTML for a notebook. A large one shows its beginning, and users' text stays text."""

import base64
import html
import mimetypes
from collections.abc import Iterable

from .item import Item
from .media.grid import thumbnail
from .media.pictures import pictures_of, png
from .types import Artifact, Image, Mask, Media, Table, Text

_MAX_ROWS = _MAX_COLUMNS = _MAX_PARTS = 20
_MAX_CELL, _MAX_TEXT = 200, 10_000
_MAX_FILE_BYTES = 5_000_000
_TAGS = {"image": "img", "audio": "audio", "video": "video"}


def as_html(artifact: Artifact) -> str:
    if isinstance(artifact, Table):
        lines = [_row("th", artifact.columns), *(_row("td", row) for row in artifact.rows[:_MAX_ROWS])]
        return f"<table>{''.join(lines)}</table><p>{len(artifact.rows):,} rows, {len(artifact.columns):,} columns</p>"
    if isinstance(artifact, Text):
        return f"<pre>{_text(artifact.text, _MAX_TEXT)}</pre>"
    if isinstance(artifact, Image | Mask) and artifact.is_batch:
        artifact = artifact.part(slice(_MAX_PARTS))
    item = Item("", 0, artifact)
    return " ".join(map(_embedded, item.media[:_MAX_PARTS] or [Media(content, ".png") for content in item.pngs]))


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_cell(cell)}</{tag}>" for cell in list(cells)[:_MAX_COLUMNS]) + "</tr>"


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
