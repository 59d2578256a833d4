"""Artifacts as files, with users' text kept as text. docs/artifacts.md describes the format."""

import csv
import hashlib
import io
import re
from collections.abc import Iterator
from itertools import count
from operator import itemgetter

from ..item import Item
from ..types import Marked, Media, Table, Text

_UNSAFE_IN_PATH = re.compile(r'[\x00-\x1f\x7f<>:"\\|?*%\ud800-\udfff]|^[. ]|[. ]$')
RESERVED_ON_WINDOWS = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MAX_SEGMENT_BYTES = 120
_MAX_FOLDER_BYTES = 600  # a whole path has at most 1,024 on macOS and in object stores
_NUMBERS = frozenset({int, float, bool})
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
        item.files[stem] = _encoded(item, stem)
    return item.files[stem]


def stems(step: int) -> Iterator[str]:
    """File names to try in turn. A second `validate()` logs at the same step, and must not replace the first's."""
    return (f"step_{step:06d}" + (f"-v{repeat}" if repeat > 1 else "") for repeat in count(1))


def _encoded(item: Item, stem: str) -> dict[str, bytes]:
    files = {} if item.table is None else table_files(item.table, stem)
    if isinstance(item.artifact, Text):
        files[f"{stem}.txt"] = item.artifact.text.encode(errors="backslashreplace")
    parts = [(".png", png) for png in item.pngs] + [(extension_of(media), media.content) for media in item.media]
    for index, (extension, content) in enumerate(parts):
        files[f"{stem}_{index}{extension}" if len(parts) > 1 else stem + extension] = content
    return files


def cell_stem(stem: str, row: int, column: int) -> str:
    return f"{stem}_row{row}_column{column}"


def table_files(table: Table, stem: str) -> dict[str, bytes]:
    """A CSV file, after one file for each picture or other media in its cells. Such a cell holds the file's name."""
    files: dict[str, bytes] = {}

    def text(row: int, value: object, column: int) -> object:
        if isinstance(value, str):
            return f"'{value}" if _FORMULA.match(value) else value
        if isinstance(value, Marked | Media):
            cell_files = files_of(Item("", 0, value), cell_stem(stem, row, column))
            files.update(cell_files)
            return " ".join(cell_files)
        return value

    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow([text(0, name, 0) for name in table.columns])
    columns = [list(map(itemgetter(index), table.rows)) for index in range(len(table.columns))]
    for index, cells in enumerate(columns):
        if not _NUMBERS.issuperset(map(type, cells)):
            columns[index] = [text(row, value, index) for row, value in enumerate(cells)]
    writer.writerows(zip(*columns, strict=True))
    content = stream.getvalue()
    # Without the byte order mark, spreadsheets garble anything but ASCII.
    files[f"{stem}.csv"] = content.encode("ascii" if content.isascii() else "utf-8-sig", errors="backslashreplace")
    return files


def _segment(part: str) -> str:
    safe = _UNSAFE_IN_PATH.sub(lambda match: f"%{ord(match[0]):02X}", part)
    if not safe or RESERVED_ON_WINDOWS.fullmatch(safe):
        safe = f"%_{safe}"
    return shortened(safe, _MAX_SEGMENT_BYTES)
