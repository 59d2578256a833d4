"""Per-sample rows from `log_rows`, collected over an epoch in bounded memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._messages import quoted
from .recognition import cell, is_instance
from .types import Image, Table

_PRUNE_SLACK = 256  # rows are ranked only once this many have piled up, because ranking syncs with the device


@dataclass
class Chunk:
    """Some rows, column by column. A column is a tensor, a list of cells, or an Image of one tensor."""

    columns: dict[str, Tensor | list[Any] | Image]
    positions: Tensor | None
    """Where the rows stand in the dataset, if that is known."""

    def __len__(self) -> int:
        column = next(iter(self.columns.values()))
        return len(column.data if isinstance(column, Image) else column)

    def select(self, rows: list[int]) -> "Chunk":
        def pick(column: Any) -> Any:
            if isinstance(column, Image):
                return Image(column.data[rows])
            return [column[row] for row in rows] if isinstance(column, list) else column[rows]

        positions = None if self.positions is None else self.positions[rows]
        return Chunk({name: pick(column) for name, column in self.columns.items()}, positions)

    def cells(self) -> dict[str, list[Any]]:
        def listed(column: Any) -> list[Any]:
            if isinstance(column, Image):
                return [Image(sample) for sample in column.data.cpu()]
            return column if isinstance(column, list) else column.tolist()

        return {name: listed(column) for name, column in self.columns.items()}


@dataclass
class Rows:
    names: list[str]
    top_k: int | None
    by: str | None
    limit: int
    chunks: list[Chunk] = field(default_factory=list)
    held: int = 0
    seen: int = 0

    def add(self, columns: Mapping[str, Any], positions: Tensor | None) -> None:
        chunk = Chunk({name: _snapshot(columns[name]) for name in self.names}, None)
        if positions is not None and len(positions) and len(chunk) % len(positions) == 0:
            chunk.positions = positions.repeat_interleave(len(chunk) // len(positions))
        self.extend([chunk], len(chunk))

    def extend(self, chunks: list[Chunk], seen: int) -> None:
        self.seen += seen
        self.chunks += chunks
        self.held += sum(map(len, chunks))
        if self.held > self.size + max(_PRUNE_SLACK, self.size // 4):
            self.prune()

    @property
    def size(self) -> int:
        return self.top_k or self.limit

    @property
    def was_cut(self) -> bool:
        return self.top_k is None and self.seen > self.limit

    def prune(self) -> None:
        if self.held > self.size:
            kept: dict[int, list[int]] = {}
            for chunk, row in sorted(self._ranking()):
                kept.setdefault(chunk, []).append(row)
            self.chunks = [self.chunks[chunk].select(rows) for chunk, rows in kept.items()]
            self.held = self.size

    def table(self) -> Table:
        cells = [chunk.cells() for chunk in self.chunks]
        return Table(self.names, [[cells[chunk][name][row] for name in self.names] for chunk, row in self._ranking()])

    def _ranking(self) -> list[tuple[int, int]]:
        """The chunk and row of those that stay: largest `by` first, NaN last, and otherwise in the dataset's order."""
        places = [(index, row) for index, chunk in enumerate(self.chunks) for row in range(len(chunk))]
        order = torch.arange(len(places))
        known = [chunk.positions for chunk in self.chunks if chunk.positions is not None]
        if places and len(known) == len(self.chunks):
            order = torch.cat(known).argsort(stable=True)
        if places and self.by is not None:
            scores = torch.cat([_scores(chunk.columns[self.by]) for chunk in self.chunks])
            order = order[(-scores[order]).argsort(stable=True)]
        return [places[index] for index in order[: self.size].tolist()]


def checked_columns(columns: Any, top_k: Any, by: Any) -> dict[str, Any]:
    """`log_rows`' columns by name. Raises a ValueError that says what is wrong with them."""
    if is_instance(columns, "pandas", "DataFrame") or is_instance(columns, "polars", "DataFrame"):
        columns = {name: columns[name] for name in columns.columns}
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError("`columns` must be a dict from each column's name to one value per sample.")
    lengths = {str(name): _length(name, column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in list(lengths.items())[:12])
        raise ValueError(f"the columns differ in length: {listed}. Give each one value per sample.")
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, int) or top_k < 1):
        raise ValueError(f"`top_k` must be a whole number of at least 1, not {top_k!r}.")
    if top_k is not None and by is None:
        raise ValueError(f"`top_k` needs `by`, the column to rank by: one of {quoted(columns)}.")
    if by is not None and by not in columns:
        raise ValueError(f"by={by!r} is not a column. Choose one of {quoted(columns)}.")
    if by is not None and not _is_one_number_per_sample(columns[by]):
        raise ValueError(f"by={by!r} must be a column with one number per sample.")
    return {str(name): column for name, column in columns.items()}


def _length(name: object, column: Any) -> int:
    values = column.data if isinstance(column, Image) else column
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_sequence and not getattr(values, "shape", ()):
        raise ValueError(f"column {name!r} must have one value per sample, but is a single {type(values).__name__}.")
    if isinstance(column, Image) and len(values):
        Image(values[0]).check()
    return len(values)


def _is_one_number_per_sample(column: Any) -> bool:
    if isinstance(column, Tensor):
        return column.numel() == len(column)
    return not isinstance(column, Image) and all(isinstance(cell(value), int | float | None) for value in column)


def _snapshot(column: Any) -> Tensor | list[Any] | Image:
    if isinstance(column, Tensor):
        return column.detach().clone()
    if not isinstance(column, Image):
        return [_sendable(cell(value)) for value in column]
    if isinstance(column.data, Tensor | np.ndarray):
        return Image(torch.as_tensor(column.data).detach().clone())
    return [Image(sample).snapshot() for sample in column.data]


def _sendable(value: Any) -> Any:
    """wandb's objects refer to temporary files, which another rank does not have."""
    return replace(value, native=None) if isinstance(value, Image) else value


def _scores(column: Any) -> Tensor:
    if isinstance(column, Tensor):
        return column.flatten().cpu().double()
    return torch.tensor([torch.nan if value is None else value for value in column], dtype=torch.float64)
