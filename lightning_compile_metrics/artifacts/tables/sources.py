"""The user's tables, as they are. Their size is known at once, and only the rows that are asked for are converted."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from ..foreign import is_instance, plain_name
from ..recognition import cell
from ..types import Array, Table


class Source(ABC):
    owner: object = None
    """The user's object, if it is of a kind that can grow."""
    native: object = None
    """The wandb chart or incremental table that the rows belong to."""
    only_grows = False
    """Whether the owner can be added to, but not refilled."""
    advice = "Raise `max_rows`, or log fewer."

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of values in a row."""

    @abstractmethod
    def read(self, start: int, stop: int) -> Table:
        """A snapshot of these rows."""

    def mark(self, start: int, stop: int) -> object:
        """What `still_has` needs to recognise these rows, without converting them."""
        return None

    def still_has(self, start: int, stop: int, mark: Any) -> bool:
        return False


class Listed(Source):
    """A list of rows."""

    def __init__(self, columns: Sequence[object], rows: Iterable[Any], owner: object) -> None:
        self._columns, self.owner = columns, owner
        self._rows = rows if isinstance(rows, list | tuple | Array) else list(rows)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def width(self) -> int:
        return count_values(self._cells(self._rows[0])) if len(self) else 1

    def read(self, start: int, stop: int) -> Table:
        table = _table(self._columns, map(self._cells, self._rows[start:stop]))
        table.check()
        return table

    def mark(self, start: int, stop: int) -> object:
        # Shallow copies, so that comparing them with the rows is settled by the identity of the cells.
        return list(self._columns), [r.copy() if isinstance(r, list | dict) else r for r in self._states(start, stop)]

    def still_has(self, start: int, stop: int, mark: object) -> bool:
        with suppress(RuntimeError, ValueError):  # from comparing two different tensors
            return mark == (list(self._columns), self._states(start, stop))
        return False

    def _cells(self, row: Any) -> Iterable[object]:
        return row

    def _states(self, start: int, stop: int) -> list[object]:
        return list(self._rows[start:stop])


class Texts(Listed):
    def __init__(self, texts: Sequence[object]) -> None:
        super().__init__(["text"], texts, texts)

    def _cells(self, row: object) -> Iterable[object]:
        return [row]


class Records(Listed):
    """Dicts, dataclasses or named tuples. Each field that any of them has is a column."""

    def __init__(self, records: Sequence[object]) -> None:
        super().__init__([], records, records)

    def read(self, start: int, stop: int) -> Table:
        records = [fields_of(record) for record in self._rows[start:stop]]
        columns = list(dict.fromkeys(chain.from_iterable(records)))
        return _table(columns, (map(record.get, columns) for record in records))

    def _cells(self, row: object) -> Iterable[object]:
        return fields_of(row).values()

    def _states(self, start: int, stop: int) -> list[object]:
        rows = super()._states(start, stop)
        return [getattr(row, "__dict__", row) for row in rows] if rows and dataclasses.is_dataclass(rows[0]) else rows


class WandbRows(Listed):
    only_grows = True

    def __init__(self, table: Any) -> None:
        super().__init__(table.columns, table.data, table)
        self.native = table if getattr(table, "log_mode", None) == "INCREMENTAL" else None


class WandbChart(Listed):
    def __init__(self, chart: Any) -> None:
        super().__init__(chart.table.columns, chart.table.data, chart)
        self.native = chart


class Frame(Source):
    """A DataFrame of pandas or polars."""

    def __init__(self, frame: Any) -> None:
        self._frame = self.owner = frame

    def __len__(self) -> int:
        return len(self._frame)

    @property
    def width(self) -> int:
        return count_values(chain.from_iterable(self._raw(0, 1)[1]))

    def read(self, start: int, stop: int) -> Table:
        return _table(*self._raw(start, stop))

    def mark(self, start: int, stop: int) -> object:
        return self._slice(start, stop)

    def still_has(self, start: int, stop: int, mark: object) -> bool:
        with suppress(RuntimeError, ValueError):  # from comparing tensors in its cells
            return bool(self._slice(start, stop).equals(mark))
        return False

    def _raw(self, start: int, stop: int) -> tuple[Sequence[object], Iterable[Iterable[object]]]:
        return self._frame.columns, self._slice(start, stop).iter_rows()

    def _slice(self, start: int, stop: int) -> Any:
        return self._frame[start:stop]


class PandasFrame(Frame):
    def _slice(self, start: int, stop: int) -> Any:
        return self._frame.iloc[start:stop].copy()

    def _raw(self, start: int, stop: int) -> tuple[Sequence[object], Iterable[Iterable[object]]]:
        frame = self._slice(start, stop)
        frame = frame.to_frame() if frame.ndim == 1 else frame
        if self._index_has_meaning():
            frame = frame.reset_index(allow_duplicates=True)
        names = [
            "/".join(str(p) for p in name if p != "") if isinstance(name, tuple) else name for name in frame.columns
        ]
        return names, frame.to_numpy(dtype=object).tolist()

    def _index_has_meaning(self) -> bool:
        """Whether it says more than the row's number. A Series' index is half of its meaning."""
        index = self._frame.index
        if any(index.names) or index.dtype.kind not in "iu":
            return True
        return self._frame.ndim == 1 and not np.array_equal(index, np.arange(len(index)))


class TensorEntries(Source):
    """One row for each entry of a tensor, an array or a list of numbers: its indices, then its value."""

    def __init__(self, values: Array | Sequence[object], labels: Sequence[str] | None = None) -> None:
        self._values, self._labels = values, labels
        self._shape = tuple(values.shape) if isinstance(values, Array) else (len(values),)
        if len(self._shape) > 1:
            self.advice = (
                f"It is a tensor of shape {self._shape}, with a row for each entry. Wrap pictures in `Image`, films in "
                "`Video` and sound in `Audio`, log a part of it, or raise `max_rows`."
            )
        else:
            self.advice = "It is a vector. Wrap it in `Histogram` or `Audio`, log a part of it, or raise `max_rows`."

    def __len__(self) -> int:
        return math.prod(self._shape)

    @property
    def width(self) -> int:
        return len(self._shape) + 1

    def read(self, start: int, stop: int) -> Table:
        columns = ["index"] if len(self._shape) == 1 else [f"dim_{axis}" for axis in range(len(self._shape))]
        rows = entry_rows(self._values, self._shape, start, stop)
        for row in rows if self._labels else ():
            row[0] = (self._labels or ())[row[0]]
        return Table([*columns, "value"], rows)


class KeyedEntries(Source):
    """A dict from tuples to tensors or numbers. A row holds a key's parts, an entry's indices, and its value."""

    def __init__(self, values: Mapping[tuple[object, ...], Any]) -> None:
        self._values = values
        self._shapes = [tuple(np.shape(own)) for own in values.values()]
        self._parts, self._axes = max(map(len, values)), max(map(len, self._shapes))

    def __len__(self) -> int:
        return sum(map(math.prod, self._shapes))

    @property
    def width(self) -> int:
        return self._parts + self._axes + 1

    def read(self, start: int, stop: int) -> Table:
        rows: list[list[object]] = []
        for (key, own), shape in zip(self._values.items(), self._shapes, strict=True):
            if count := min(math.prod(shape), stop - len(rows)):
                parts, gap = [*map(cell, key), *[None] * (self._parts - len(key))], [None] * (self._axes - len(shape))
                entries = entry_rows(own, shape, 0, count) if shape else [[cell(own)]]
                rows += [[*parts, *entry[:-1], *gap, entry[-1]] for entry in entries]
        columns = [*(f"key_{part}" for part in range(self._parts)), *(f"dim_{axis}" for axis in range(self._axes))]
        return Table([*columns, "value"], rows[start:])


def source_of(value: object) -> Source | None:
    """`value` as a table, if its type alone says that it is one."""
    if isinstance(value, Table):
        return Listed(value.columns, value.rows, value)
    return next((kind(value) for module, name, kind in _KNOWN if is_instance(value, module, name)), None)


def array_source(array: np.ndarray) -> Source:
    """An array of strings, objects or records."""
    if array.dtype.names:
        return _Structured(array.dtype.names, array.ravel(), None)
    rows = array.reshape(len(array), -1) if array.ndim > 1 else array.reshape(-1, 1)
    return Listed(["value"] if array.ndim < 2 else range(rows.shape[1]), rows, None)


class _Structured(Listed):
    def _cells(self, row: np.void) -> Iterable[object]:
        return row.tolist()


def is_record(kind: type) -> bool:
    return issubclass(kind, Mapping) or dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict")


def fields_of(record: Any) -> Mapping[object, object]:
    """Not `dataclasses.asdict`, which copies deeply and would take an `Image` apart."""
    if isinstance(record, Mapping):
        return record
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def count_values(cells: Iterable[object]) -> int:
    """A cell with a tensor counts with all its entries."""
    return max(1, sum(math.prod(own.shape) if isinstance(own, Array) else 1 for own in cells))


def entry_rows(values: Any, shape: tuple[int, ...], start: int, stop: int) -> list[list[Any]]:
    if start >= stop:
        return []
    inner = math.prod(shape[1:])
    head = values[: math.ceil(stop / inner)]  # reshaping all of a strided tensor would copy it
    entries = (head if isinstance(head, Array) else np.array(head)).reshape(-1)[start:stop].tolist()
    indices = np.column_stack(np.unravel_index(np.arange(start, stop), shape)).tolist()
    return [[*index, entry] for index, entry in zip(indices, entries, strict=True)]


def _table(columns: Iterable[object], rows: Iterable[Iterable[object]]) -> Table:
    return Table(list(map(plain_name, columns)), [list(map(cell, row)) for row in rows])


_KNOWN: list[tuple[str, str, type[Frame | WandbRows | WandbChart]]] = [
    ("pandas", "DataFrame", PandasFrame),
    ("pandas", "Series", PandasFrame),
    ("polars", "DataFrame", Frame),
    ("wandb", "Table", WandbRows),
    ("wandb", "plot.CustomChart", WandbChart),
]
