"""The user's tables, as they are. Their size is known at once, and only the rows that are asked for are converted."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor

from ..foreign import is_instance
from ..limits import Limits, size_of
from ..recognition import cells
from ..types import Array, Table
from .chunks import Chunk

_SLICED = (list, tuple, Tensor, np.ndarray)
_Cells = tuple[Iterable[object], Iterable[Iterable[object]]]
"""The columns' names, and each row's cells."""


class Source(ABC):
    """A view of a logged table, which yields chunks of its rows."""

    owner: object = None
    """The user's object, if it is of a kind that can grow."""
    native: object = None
    """The wandb chart or incremental table that the rows belong to."""
    last_read: Sequence[Any] = ()
    """The owner's rows that the last `read` has converted."""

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
        return limits.values // max(size_of(list(chain(*self._cells(self.rows(0, 1))[1]))), 1)

    def read(self, start: int, stop: int) -> Chunk:
        self.last_read = self.rows(start, stop)
        return Chunk.of_rows(*self._cells(self.last_read))

    def rows(self, start: int, stop: int) -> list[Any]:
        return list(self._rows[start:stop])

    def _cells(self, rows: Sequence[Any]) -> _Cells:
        return self._columns, rows


class Records(Listed):
    """Dicts, dataclasses, named tuples or strings. Each field that any of them has is a column."""

    def __init__(self, records: Sequence[object]) -> None:
        super().__init__([], records, records)

    def _cells(self, rows: Sequence[Any]) -> _Cells:
        records = list(map(fields_of, rows))
        columns = dict.fromkeys(chain.from_iterable(records))
        return columns, (map(record.get, columns) for record in records)


class Frame(Listed):
    """A DataFrame or Series. pandas' index is a column if it says more than the row's number."""

    def rows(self, start: int, stop: int) -> list[Any]:
        frame = self._rows
        if is_instance(frame, "polars", "DataFrame"):
            self._columns = frame.columns
            return frame[start:stop].rows()
        index = frame.index
        if start or stop < len(index):  # slicing takes as long as reading a batch's rows
            frame = frame.iloc[start:stop]
        has_meaning = any(index.names) or index.dtype.kind not in "iu"
        if frame.ndim == 1:
            frame, has_meaning = frame.to_frame(), has_meaning or not np.array_equal(index, np.arange(len(index)))
        if has_meaning:
            frame = frame.reset_index(allow_duplicates=True)
        names = frame.columns.tolist()
        self._columns = ["/".join(filter(None, map(str, name))) if isinstance(name, tuple) else name for name in names]
        return frame.to_numpy(dtype=object).tolist()


class TensorEntries(Source):
    """One row for each entry of a tensor, an array or a list of numbers: its indices, then its value."""

    def __init__(self, values: Any, labels: Sequence[str] | None = None) -> None:
        self._values, self._labels = values, labels
        self._shape = tuple(values.shape) if isinstance(values, Array) else (len(values),)

    def __len__(self) -> int:
        return math.prod(self._shape)

    def capacity(self, limits: Limits) -> int:
        return min(limits.max_rows, limits.values // (len(self._shape) + 1))

    def read(self, start: int, stop: int) -> Chunk:
        names = ["index"] if len(self._shape) == 1 else [f"dim_{axis}" for axis in range(len(self._shape))]
        if not stop:
            return Chunk({name: [] for name in (*names, "value")})
        indices = np.stack(np.unravel_index(np.arange(stop), self._shape)).tolist()
        columns = dict(zip(names, indices, strict=True))
        if self._labels:
            columns["index"] = cells(self._labels[:stop])
        # Reshaping all of a strided tensor would copy it.
        head = self._values[: math.ceil(stop / math.prod(self._shape[1:]))]
        entries = (head if isinstance(head, Array) else np.array(head)).reshape(-1)[:stop]
        return Chunk(columns | {"value": entries.detach().clone() if isinstance(entries, Tensor) else entries.tolist()})


def source_of(value: object) -> Source | None:
    """`value` as a table, if its type alone says that it is one."""
    if isinstance(value, Table):
        return Listed(value.columns, value.rows if isinstance(value.rows, _SLICED) else list(value.rows), value)
    if is_frame(value) or is_instance(value, "pandas", "Series"):
        return Frame([], value, value)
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


def is_frame(value: object) -> TypeGuard[Any]:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame")


def is_record(kind: type) -> bool:
    return issubclass(kind, Mapping) or dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict")


def fields_of(record: Any) -> Mapping[object, object]:
    """A record's values by name. Not `dataclasses.asdict`, which copies deeply and would take an `Image` apart."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, str):
        return {"text": record}
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
