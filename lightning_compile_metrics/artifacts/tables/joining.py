"""The rows that were logged under one name, each converted once."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ..foreign import is_instance
from ..types import Table
from .sources import Source

_COMPARED_ROWS = 256  # comparing all rows at each step would make a growing table quadratic


@dataclass
class _Latest:
    """The table that was added last, to tell whether the next one is the same, grown."""

    owner: object
    mark: object
    marked: range
    length: int
    has_grown: bool


class Joined:
    """With `keeps_earlier`, each table is added below the others. Without, it replaces them."""

    def __init__(self, max_rows: int, max_values: int, keeps_earlier: bool) -> None:
        self._max_rows, self._max_values, self._keeps_earlier = max_rows, max_values, keeps_earlier
        self._pieces: list[Table] = []
        self._values = self.length = 0
        self._latest: _Latest | None = None
        self._native: object = None
        self.was_cut = False

    def add(self, source: Source) -> None:
        if self.was_cut and self._keeps_earlier:
            return
        latest = self._latest if self._latest and self._continues(source, self._latest) else None
        is_first = not self.length or not (latest or self._keeps_earlier)
        length, values = (0, 0) if is_first else (self.length, self._values)
        start, width = latest.marked.stop if latest else 0, source.width
        stop = min(len(source), start + self._max_rows - length, start + (self._max_values - values) // width)
        if is_first:
            self._pieces, self._native = [source.read(start, stop)], source.native
        elif stop > start:
            self._pieces.append(source.read(start, stop))
            self._native = self._native if latest else None
        self.length, self._values = length + stop - start, values + (stop - start) * width
        self.was_cut = stop < len(source)
        # A table that is sent whole must show an edit to any row, and costs that much anyway.
        first = (
            max(0, stop - _COMPARED_ROWS) if self._keeps_earlier or is_instance(source.native, "wandb", "Table") else 0
        )
        mark = None if source.owner is None else source.mark(first, stop)
        self._latest = _Latest(source.owner, mark, range(first, stop), len(source), latest is not None)

    def table(self) -> Table:
        self._pieces = [stacked(self._pieces)]
        return replace(self._pieces[0], native=self._native)

    def _continues(self, source: Source, latest: _Latest) -> bool:
        if source.owner is None or source.owner is not latest.owner:
            return False
        # A table of the same length may have been refilled with the same rows, or hold tensors that have changed.
        is_at_rest = self._keeps_earlier and (source.only_grows or latest.has_grown)
        may_continue = len(source) > latest.length or is_at_rest
        return may_continue and source.still_has(latest.marked.start, latest.marked.stop, latest.mark)


def stacked(tables: list[Table]) -> Table:
    """One below the other. A column that some of them lack is empty there."""
    if all(table.columns == tables[0].columns for table in tables):
        return Table(tables[0].columns, list(chain.from_iterable(table.rows for table in tables)))
    pieces = [(_numbered(table.columns), table.rows) for table in tables]
    columns = list(dict.fromkeys(key for keys, _ in pieces for key in keys))
    records = (dict(zip(keys, row, strict=True)) for keys, rows in pieces for row in rows)
    return Table([name for name, _ in columns], [list(map(record.get, columns)) for record in records])


def _numbered(names: Sequence[str]) -> list[tuple[str, int]]:
    """Column names, made distinct by counting repeats."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        numbered.append((name, seen[name]))
        seen[name] += 1
    return numbered
