"""The rows of one `log_rows` call, column by column. Nothing here makes the host wait for the device."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..recognition import cell, without_native
from ..types import Array, Audio, Image, Marked, Video
from .sources import count_values

Column = Tensor | list[object] | Marked
"""A tensor, a list of cells, or an Image, Audio or Video of one tensor."""

_MARKED: dict[str, type[Marked]] = {"images": Image, "audio": Audio, "video": Video}


@dataclass
class Chunk:
    columns: dict[str, Column]
    positions: Tensor | None
    """Where the rows stand in the dataset, if that is known. On the host."""

    @classmethod
    def of(cls, columns: Mapping[str, Any], positions: Tensor | None, count: int) -> "Chunk":
        """A snapshot of the first `count` rows."""
        own = {name: _snapshot(column, count) for name, column in columns.items()}
        return cls(own, None if positions is None else positions[:count])

    def __len__(self) -> int:
        return length_of(next(iter(self.columns.values())))

    def select(self, rows: np.ndarray) -> "Chunk":
        """`rows` ascend. Slices are joined, because indexing would first copy the indices to the device."""
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        runs = [
            slice(first, first + size)
            for first, size in zip(rows[starts], np.diff(starts, append=len(rows)), strict=True)
        ]

        def pick(column: Any) -> Any:
            if isinstance(column, Marked):
                return column.holding(pick(column.payload))
            if isinstance(column, list):
                return [value for run in runs for value in column[run]]
            return None if column is None else torch.cat([column[run] for run in runs])

        return Chunk({name: pick(column) for name, column in self.columns.items()}, pick(self.positions))

    def cells(self) -> dict[str, list[object]]:
        def listed(column: Column) -> list[object]:
            if isinstance(column, Marked):
                return [column.holding(sample) for sample in column.payload.cpu()]
            return column if isinstance(column, list) else column.tolist()

        return {name: listed(column) for name, column in self.columns.items()}

    def as_plain(self) -> dict[str, object]:
        return {"columns": {name: _plain(own) for name, own in self.columns.items()}, "positions": self.positions}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any]) -> "Chunk":
        chunk = cls({name: _from_plain(own) for name, own in saved["columns"].items()}, saved["positions"])
        lengths = set(map(length_of, chunk.columns.values()))
        if chunk.positions is not None:
            if not isinstance(chunk.positions, Tensor) or chunk.positions.ndim != 1:
                raise ValueError("its positions are not a vector")
            lengths.add(len(chunk.positions))
        if len(lengths) != 1:
            raise ValueError("its columns differ in length")
        return chunk


def length_of(column: Any) -> int:
    return len(column.payload if isinstance(column, Marked) else column)


def values_per_row(columns: Mapping[str, Any]) -> tuple[int, int]:
    """In the plain columns, and in the marked ones."""
    plain = marked = 0
    for column in columns.values():
        values = column.payload if isinstance(column, Marked) else column
        count = math.prod(values.shape[1:]) if isinstance(values, Array) else count_values(_head(values, 1))
        plain, marked = (plain, marked + count) if isinstance(column, Marked) else (plain + count, marked)
    return plain, marked


def _head(column: Any, count: int) -> Any:
    return column.head(count) if hasattr(column, "head") else list(islice(column, count))


def _snapshot(column: Any, count: int) -> Column:
    if isinstance(column, Tensor):
        return column.detach()[:count].clone()
    if not isinstance(column, Marked):
        return [without_native(cell(value)) for value in _head(column, count)]
    samples = column.payload[:count]
    if isinstance(samples, Array):
        return column.holding(samples.detach().clone() if isinstance(samples, Tensor) else torch.tensor(samples.copy()))
    return [column.holding(sample).snapshot() for sample in samples]


def _plain(column: Column) -> object:
    if isinstance(column, Audio):
        return {"audio": column.samples, "rate": int(column.rate)}
    if isinstance(column, Video):
        return {"video": column.frames, "fps": float(column.fps), "format": column.format}
    return {"images": column.data} if isinstance(column, Image) else column


def _from_plain(saved: object) -> Column:
    if isinstance(saved, Tensor | list):
        return saved
    if not isinstance(saved, dict) or len(kinds := saved.keys() & _MARKED.keys()) != 1:
        raise ValueError("one of its columns is of no known kind")
    settings = dict(saved)
    make: Any = _MARKED[kind := kinds.pop()]
    if not isinstance(payload := settings.pop(kind), Tensor):
        raise ValueError(f"its column of {kind} is not a tensor")
    if len(payload):
        make(payload[0], **settings).check()
    return make(payload, **settings)
