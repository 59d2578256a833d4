"""Artifacts as files, with users' text kept as text. docs/artifacts.md describes the format."""

import hashlib
import re
from collections.abc import Iterator
from itertools import chain, count

from ..item import Item
from ..types import Marked, Media, Table, Text

_UNSAFE_IN_PATH = re.compile(r'[\x00-\x1f\x7f<>:"\\|?*%\ud800-\udfff]|^[. ]|[. ]$')
_RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MAX_SEGMENT_BYTES = 120
_MAX_FOLDER_BYTES = 600  # a whole path has at most 1,024 on macOS and in object stores
_NUMBERS = frozenset({int, float, bool})
_STORED_AS_FILES = (Marked, Media)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def folder_of(key: str) -> str:
    """A relative path that holds the key, stays inside its parent, and differs for different keys."""
    return shortened("/".join(map(_segment, key.split("/"))), _MAX_FOLDER_BYTES)


def shortened(name: str, limit: int) -> str:
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= limit:
        return name
    return f"{encoded[: limit - 13].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:12]}"


def extension_of(media: Media) -> str:
    """With its dot, and safe in a file's name."""
    return "." + _segment(media.extension.removeprefix(".").replace("/", "_") or "bin")


def files_of(item: Item, stem: str) -> dict[str, bytes]:
    """The content of each file that stores `item`, by name."""
    if stem not in item.files:
        files = {} if item.table is None else table_files(item.table, stem)
        if isinstance(item.artifact, Text):
            files[f"{stem}.txt"] = item.artifact.text.encode(errors="backslashreplace")
        for index, part in enumerate(parts := item.parts):
            files[(f"{stem}_{index}" if len(parts) > 1 else stem) + extension_of(part)] = part.content
        item.files[stem] = files
    return item.files[stem]


def stems(step: int) -> Iterator[str]:
    """File names to try in turn. A second `validate()` logs at the same step, and must not replace the first's."""
    return (f"step_{step:06d}" + (f"-v{repeat}" if repeat > 1 else "") for repeat in count(1))


def cell_stem(stem: str, row: int, column: int) -> str:
    return f"{stem}_row{row}_column{column}"


def table_files(table: Table, stem: str) -> dict[str, bytes]:
    """A CSV file, after one file for each picture or other media in its cells. Such a cell holds the file's name.

    The text is that of `csv.writer`, which takes up to twice as long.
    """
    files: dict[str, bytes] = {}
    width, cells = len(table.columns), list(chain.from_iterable(table.rows))
    empty = '""' if width == 1 else ""  # readers skip a blank line
    for column in range(width):
        if _NUMBERS.issuperset(map(type, cells[column::width])):
            continue
        for row, cell in enumerate(cells[column::width]):
            if isinstance(cell, _STORED_AS_FILES):
                files |= (own := files_of(Item("", 0, cell), cell_stem(stem, row, column)))
                cell = " ".join(own)
            cells[row * width + column] = _field(cell) or empty
    line = ",".join(["%s"] * width) + "\r\n"
    content = line * (1 + len(table.rows)) % (*(_field(name) or empty for name in table.columns), *cells)
    # Without the byte order mark, spreadsheets garble anything but ASCII.
    files[f"{stem}.csv"] = content.encode("ascii" if content.isascii() else "utf-8-sig", errors="backslashreplace")
    return files


def _field(cell: object) -> str:
    if isinstance(cell, str) and _FORMULA.match(cell):
        cell = f"'{cell}"
    text = "" if cell is None else str(cell)
    if "," in text or '"' in text or "\n" in text or "\r" in text:
        return '"' + text.replace('"', '""') + '"'
    return text


def _segment(part: str) -> str:
    safe = _UNSAFE_IN_PATH.sub(lambda match: f"%{ord(match[0]):02X}", part)
    if not safe or _RESERVED_ON_WINDOWS.fullmatch(safe):
        safe = f"%_{safe}"
    return shortened(safe, _MAX_SEGMENT_BYTES)
