"""A copy of some rows of a table, column by column. Nothing here causes a host-device sync before `rows`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..foreign import plain_name
from ..recognition import cells
from ..types import Marked, Table

Column = Tensor | list[object] | Marked
"""A tensor, a list of cells, or an Image, Mask, Audio or Video of tensors."""

REPEATED = "\0"
"""Ends the name of a column whose name an earlier column has, until the table is made."""


@dataclass
class Chunk:
    """The rows that one call has logged."""

    columns: dict[str, Column]
    positions: np.ndarray | None = None
    """The rows' indices in the dataset, if they are known."""
    scores: Tensor | None = None
    """The column to rank by. It is on the host by the time that it is ranked."""
    copying: torch.Event | None = None
    """Passed once the scores have reached the host."""

    @classmethod
    def of_rows(cls, names: Iterable[object], rows: Iterable[Iterable[object]]) -> "Chunk":
        """A snapshot of these rows. Raises a ValueError if one has the wrong length."""
        table = Table(distinct(map(plain_name, names), REPEATED), list(map(tuple, rows)))
        table.check()
        return cls({name: cells(map(itemgetter(index), table.rows)) for index, name in enumerate(table.columns)})

    def __len__(self) -> int:
        return len(values_of(next(iter(self.columns.values()), ())))

    def select(self, is_kept: np.ndarray) -> "Chunk":
        """The rows of a mask. Slices are joined, because indexing would first copy the indices to the device."""
        runs = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2).tolist() or [[0, 0]]

        def pick(column: Any) -> Any:
            if isinstance(column, Marked):
                return column.changed(pick)
            if isinstance(column, Tensor):
                return torch.cat([column[start:stop] for start, stop in runs])
            if isinstance(column, list):
                return [value for start, stop in runs for value in column[start:stop]]
            return None if column is None else column[is_kept]

        columns = {name: pick(column) for name, column in self.columns.items()}
        return Chunk(columns, pick(self.positions), pick(self.scores))

    def without(self, row: int | None) -> "Chunk":
        return self if row is None else self.select(np.arange(len(self)) != row)

    def rows(self, names: Sequence[str]) -> Iterator[list[object]]:
        """The cells under these names. A column that this chunk lacks is empty."""
        gap: list[object] = [None] * len(self)
        return map(list, zip(*(_cells(self.columns.get(name, gap)) for name in names), strict=True))


def values_of(column: Any) -> Any:
    """A column without its `Image`, `Mask`, `Audio` or `Video` wrapper."""
    return column.payload if isinstance(column, Marked) else column


def distinct(names: Iterable[str], ending: str = "_") -> list[str]:
    """Column names, with `ending` added to those that repeat."""
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += ending
        found[name] = None
    return list(found)


def _cells(column: Column) -> list[object]:
    if isinstance(column, Marked):
        return list(map(column.changed(Tensor.cpu).part, range(len(column.payload))))
    return column if isinstance(column, list) else column.tolist()
