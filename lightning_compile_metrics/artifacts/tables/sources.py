"""The user's tables, as they are. Their size is known at once, and only the rows that are asked for are converted."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from ..foreign import is_instance
from ..limits import Limits
from ..recognition import cell
from ..types import Array, Table
from .chunks import Chunk

_SLICED = (list, tuple, Tensor, np.ndarray)


class Source(ABC):
    """A view of a logged table, which yields chunks of its rows."""

    owner: object = None
    """The user's object, if it is of a kind that can grow."""
    native: object = None
    """The wandb chart or incremental table that the rows belong to."""
    advice = "Raise `max_rows`, or log fewer rows."
    """For the warning that the table was cut."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def capacity(self, limits: Limits) -> int:
        """How many rows of this width fit in one table."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Chunk:
        """A snapshot of these rows. `start` is 0 unless the source has an `owner`."""

    def rows(self, start: int, stop: int) -> list[Any]:
        """The owner's rows, not converted."""
        return []


class Listed(Source):
    """A list of rows."""

    def __init__(self, columns: Iterable[object], rows: Any, owner: object = None, native: object = None) -> None:
        self._columns, self._rows, self.owner, self.native = columns, rows, owner, native

    def __len__(self) -> int:
        return len(self._rows)

    def capacity(self, limits: Limits) -> int:
        return limits.values // count_values(chain.from_iterable(self._cells(0, 1)[1]))

    def read(self, start: int, stop: int) -> Chunk:
        return Chunk.of_rows(*self._cells(start, stop))

    def rows(self, start: int, stop: int) -> list[Any]:
        return list(self._rows[start:stop])

    def _cells(self, start: int, stop: int) -> tuple[Iterable[object], Iterable[Iterable[object]]]:
        """The columns' names, and each row's cells."""
        return self._columns, self.rows(start, stop)


class Texts(Listed):
    """A list of strings."""

    def __init__(self, texts: Sequence[object]) -> None:
        super().__init__(["text"], texts, texts)

    def _cells(self, start: int, stop: int) -> tuple[Iterable[object], Iterable[Iterable[object]]]:
        return self._columns, zip(self.rows(start, stop), strict=True)


class Records(Listed):
    """Dicts, dataclasses or named tuples. Each field that any of them has is a column."""

    def __init__(self, records: Sequence[object]) -> None:
        super().__init__([], records, records)

    def _cells(self, start: int, stop: int) -> tuple[Iterable[object], Iterable[Iterable[object]]]:
        records = list(map(fields_of, self.rows(start, stop)))
        columns = dict.fromkeys(chain.from_iterable(records))
        return columns, (map(record.get, columns) for record in records)


class Frame(Listed):
    """A DataFrame of polars, and the base of pandas'."""

    def __init__(self, frame: Any) -> None:
        super().__init__([], frame, frame)

    def rows(self, start: int, stop: int) -> list[Any]:
        return list(self._cells(start, stop)[1])

    def _cells(self, start: int, stop: int) -> tuple[Iterable[object], Iterable[Iterable[object]]]:
        return self._rows.columns, self._rows[start:stop].iter_rows()


class PandasFrame(Frame):
    """A DataFrame or Series. Its index is a column if it says more than the row's number."""

    def _cells(self, start: int, stop: int) -> tuple[Iterable[object], Iterable[Iterable[object]]]:
        frame, index = self._rows.iloc[start:stop], self._rows.index
        has_meaning = any(index.names) or index.dtype.kind not in "iu"
        if frame.ndim == 1:
            frame, has_meaning = frame.to_frame(), has_meaning or not np.array_equal(index, np.arange(len(index)))
        if has_meaning:
            frame = frame.reset_index(allow_duplicates=True)
        names = ("/".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in frame.columns)
        return names, frame.to_numpy(dtype=object).tolist()


class TensorEntries(Source):
    """One row for each entry of a tensor, an array or a list of numbers: its indices, then its value."""

    def __init__(self, values: Any, labels: Sequence[str] | None = None) -> None:
        self._values, self._labels = values, labels
        self._shape = tuple(values.shape) if isinstance(values, Array) else (len(values),)
        self.advice = (
            f"It is a tensor of shape {self._shape}, with a row for each entry. Wrap it in `Image`, `Video`, `Audio` "
            "or `Histogram`, log a part of it, or raise `max_rows`."
        )

    def __len__(self) -> int:
        return math.prod(self._shape)

    def capacity(self, limits: Limits) -> int:
        return min(limits.max_rows, limits.values // (len(self._shape) + 1))

    def read(self, start: int, stop: int) -> Chunk:
        names = ["index"] if len(self._shape) == 1 else _numbered("dim", len(self._shape))
        indices, entries = _first_entries(self._values, self._shape, stop)
        columns = dict(zip(names, indices, strict=True))
        if self._labels:
            columns["index"] = list(map(cell, self._labels[:stop]))
        return Chunk(columns | {"value": entries.detach().clone() if isinstance(entries, Tensor) else entries.tolist()})


class KeyedEntries(Source):
    """A dict from tuples to tensors or numbers. A row holds a key's parts, an entry's indices, and its value."""

    def __init__(self, values: Mapping[tuple[object, ...], Any]) -> None:
        self._values = values
        self._shapes = list(map(np.shape, values.values()))
        self._keys = _numbered("key", max(map(len, values)))
        self._axes = _numbered("dim", max(map(len, self._shapes)))

    def __len__(self) -> int:
        return sum(map(math.prod, self._shapes))

    def capacity(self, limits: Limits) -> int:
        return min(limits.max_rows, limits.values // (len(self._keys + self._axes) + 1))

    def read(self, start: int, stop: int) -> Chunk:
        rows: list[list[object]] = []
        for (key, values), shape in zip(self._values.items(), self._shapes, strict=True):
            count = min(math.prod(shape), stop - len(rows))
            indices, entries = _first_entries(values, shape, count) if shape else ([], [values][:count])
            parts, gap = [*key, *[None] * (len(self._keys) - len(key))], [None] * (len(self._axes) - len(shape))
            rows += [[*parts, *index, *gap, entry] for *index, entry in zip(*indices, cell(entries), strict=True)]  # type: ignore[call-overload]
        return Chunk.of_rows([*self._keys, *self._axes, "value"], rows)


def source_of(value: object) -> Source | None:
    """`value` as a table, if its type alone says that it is one."""
    if isinstance(value, Table):
        return Listed(value.columns, value.rows if isinstance(value.rows, _SLICED) else list(value.rows), value)
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series"):
        return PandasFrame(value)
    if is_instance(value, "polars", "DataFrame"):
        return Frame(value)
    if is_instance(value, "wandb", "Table"):
        is_incremental = getattr(value, "log_mode", None) == "INCREMENTAL"
        return Listed(value.columns, value.data, value, value if is_incremental else None)
    if is_instance(value, "wandb", "plot.CustomChart"):
        return Listed(value.table.columns, value.table.data, value, value)
    return None


def array_source(array: np.ndarray) -> Source:
    """An array of strings, objects or records."""
    if array.dtype.names:
        return Listed(array.dtype.names, array.ravel())
    rows = array.reshape(len(array), -1) if array.ndim > 1 else array.reshape(-1, 1)
    return Listed(["value"] if array.ndim < 2 else range(rows.shape[1]), rows)


def is_record(kind: type) -> bool:
    return issubclass(kind, Mapping) or dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict")


def fields_of(record: Any) -> Mapping[object, object]:
    """A record's values by name. Not `dataclasses.asdict`, which copies deeply and would take an `Image` apart."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def count_values(cells: Iterable[object]) -> int:
    """The number of values in these cells, at least 1. A cell with a tensor counts with all its entries."""
    return max(1, sum(math.prod(value.shape) if isinstance(value, Array) else 1 for value in cells))


def _first_entries(values: Any, shape: tuple[int, ...], count: int) -> tuple[list[Any], Any]:
    """For the first `count` entries: a list of indices for each axis, and a vector of their values."""
    if not count:
        return [[] for _ in shape], np.empty(0)
    head = values[: math.ceil(count / math.prod(shape[1:]))]  # reshaping all of a strided tensor would copy it
    entries = (head if isinstance(head, Array) else np.array(head)).reshape(-1)[:count]
    return np.stack(np.unravel_index(np.arange(count), shape)).tolist(), entries


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}_{index}" for index in range(count)]
