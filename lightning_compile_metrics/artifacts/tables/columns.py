"""The columns of a `log_rows` call: their check, and their rows as a source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._messages import quoted
from ..foreign import plain_name
from ..limits import Limits, size_of
from ..recognition import cell, cells
from ..types import Array, Marked, Mask, copied
from .chunks import Chunk, Column, values_of
from .sources import Source, is_frame


class Columns(Source):
    """Columns by name, each with one value per sample. Tensors stay on their device."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns, self._length = columns, len(values_of(next(iter(columns.values()))))

    def __len__(self) -> int:
        return self._length

    def capacity(self, limits: Limits) -> int:
        media = sum(size_of(column.part(slice(1))) for column in self._columns.values() if isinstance(column, Marked))
        others = sum(
            size_of(column[:1] if isinstance(column, Array) else list(islice(column, 1)))
            for column in self._columns.values()
            if not isinstance(column, Marked)
        )
        return min(limits.values // max(others, 1), limits.media_values // max(media, 1))

    def read(self, start: int, stop: int) -> Chunk:
        return Chunk({name: _snapshot(column, stop) for name, column in self._columns.items()})


def checked_columns(columns: Any, top_k: object, by: object) -> dict[str, object]:
    """`log_rows`' columns by name. Raises a ValueError that says what is wrong with them."""
    if not isinstance(columns, dict) and is_frame(columns):
        columns = {name: columns[name] for name in columns.columns}
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError("`columns` must be a dict from each column's name to one value per sample.")
    lengths = {plain_name(name): _length(name, column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in list(lengths.items())[:12])
        raise ValueError(f"the columns differ in length: {listed}. Give each column one value per sample.")
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise ValueError(f"`top_k` must be an integer of at least 1, not {top_k!r}.")
    if top_k is not None and by is None:
        raise ValueError(f"`top_k` needs `by`, the column to rank by: one of {quoted(columns)}.")
    if by is not None and by not in columns:
        raise ValueError(f"by={by!r} is not a column. Choose one of {quoted(columns)}.")
    if by is not None and not _is_one_number_per_sample(columns[by]):
        raise ValueError(f"by={by!r} must be a column with one number per sample.")
    return {plain_name(name): column for name, column in columns.items()}


def _length(name: object, column: Any) -> int:
    if isinstance(column, Tensor) and column.ndim:
        return column.shape[0]
    values = values_of(column)
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_sequence and not getattr(values, "shape", ()):
        raise ValueError(f"column {name!r} must have one value per sample, but is a single {type(values).__name__}.")
    if isinstance(column, Marked) and len(values):
        if isinstance(column, Mask) and column.image is not None and _length(name, column.image) != len(values):
            raise ValueError(f"column {name!r} needs one image for each of its {len(values)} masks.")
        column.part(0).check()
    return len(values)


def _is_one_number_per_sample(column: Any) -> bool:
    if isinstance(column, Tensor):
        return column.numel() == len(column) and not column.is_complex()
    return not isinstance(column, Marked) and all(isinstance(cell(value), int | float | None) for value in column)


def _snapshot(column: Any, count: int) -> Column:
    if isinstance(column, Tensor):
        return column.detach()[:count].clone()
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        return column[:count].tolist()
    if not isinstance(column, Marked):
        return cells(islice(column, count))
    samples = copied(column.part(slice(count)))
    with suppress(TypeError):  # a list stays a list of cells
        return samples.changed(lambda data: data if isinstance(data, Tensor) else torch.from_numpy(data))
    return list(map(samples.part, range(len(samples.payload))))
