"""Artifacts as files, with users' text kept as text. docs/artifacts.md describes the format."""

import csv
import hashlib
import io
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from ..item import Item
from ..types import Image, Media, Table, Text

_UNSAFE_IN_PATH = re.compile(r'[\x00-\x1f\x7f<>:"\\|?*%\ud800-\udfff]|^[. ]|[. ]$')
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MAX_SEGMENT_BYTES = 120
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def folder_of(key: str) -> str:
    """A relative path that holds the key, stays inside its parent, and differs for different keys."""
    return "/".join(map(_segment, key.split("/")))


def shortened(name: str, limit: int) -> str:
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= limit:
        return name
    return f"{encoded[: limit - 13].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:12]}"


def files_of(item: Item, stem: str) -> dict[str, bytes]:
    """The content of each file that stores `item`, by name."""
    if stem not in item.files:
        item.files[stem] = _encoded(item, stem)
    return item.files[stem]


def stems(step: int) -> Iterator[str]:
    """File names to try in turn. A second `validate()` logs at the same step, and must not replace the first's."""
    return (f"step_{step:06d}" + (f"-v{repeat}" if repeat > 1 else "") for repeat in count(1))


def _encoded(item: Item, stem: str) -> dict[str, bytes]:
    files = {} if item.table is None else table_files(item.table, stem)
    files |= _picture_files(item, stem)
    if isinstance(item.artifact, Text):
        files[f"{stem}.txt"] = item.artifact.text.encode(errors="backslashreplace")
    if isinstance(item.artifact, Media):
        files[stem + item.artifact.extension] = item.artifact.content
    return files


def _picture_files(item: Item, stem: str) -> dict[str, bytes]:
    numbered = len(item.pngs) > 1
    return {f"{stem}_{index}.png" if numbered else f"{stem}.png": png for index, png in enumerate(item.pngs)}


def table_files(table: Table, stem: str) -> dict[str, bytes]:
    """A CSV file, after one file for each picture or other media in its cells. Such a cell holds the file's name."""
    files: dict[str, bytes] = {}

    def text(value: Any, row: int, column: int) -> Any:
        if isinstance(value, Image | Media):
            own = files_of(Item("", 0, value), f"{stem}_row{row}_column{column}")
            files.update(own)
            return " ".join(own)
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow([text(name, 0, 0) for name in table.columns])
    for index, row in enumerate(table.rows):
        writer.writerow([v if type(v) in (int, float) else text(v, index, column) for column, v in enumerate(row)])
    content = stream.getvalue()
    # Without the byte order mark, spreadsheets garble anything but ASCII.
    files[f"{stem}.csv"] = content.encode("ascii" if content.isascii() else "utf-8-sig", errors="backslashreplace")
    return files


def _segment(part: str) -> str:
    safe = _UNSAFE_IN_PATH.sub(lambda match: f"%{ord(match[0]):02X}", part)
    if not safe or _RESERVED_ON_WINDOWS.fullmatch(safe):
        safe = f"%_{safe}"
    return shortened(safe, _MAX_SEGMENT_BYTES)
