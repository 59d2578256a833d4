"""Splits a logged value, or a metric's result, into named scalars, metrics and artifacts."""

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from .._compat import torchmetrics as compat
from ..artifacts import recognition, tabulation
from ..artifacts.types import Artifact, Image, Table
from ..options import Options
from . import meaning
from .class_names import ClassNames


@dataclass
class Deferred:
    """An artifact that is only made if a logger is going to record it."""

    make: Callable[[], Artifact]
    source: object
    """The user's own object."""


class Entries(NamedTuple):
    """The scalars of a vector, as one tensor."""

    values: Tensor
    names: dict[str, int]
    """Each scalar's full name, and its index in `values`. Two names may share an index."""


Part = tuple[str, Tensor | numbers.Number | Metric | Entries | Deferred]


def is_plain_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number)


@dataclass
class Splitter:
    options: Options
    class_names: ClassNames
    origin_of: Callable[[object], Metric | None]
    """The metric behind a result, which tells a curve from any other tuple."""
    monitored: Callable[[], Sequence[str]]
    _split_keys: set[str] = field(default_factory=set)

    def split(self, key: str, value: Any, *, is_result: bool = False) -> list[Part]:
        parts = list(self._parts(key, value, is_result))
        names = [name for own, part in parts for name in (part.names if isinstance(part, Entries) else [own])]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"`self.log({key!r}, ...)`: two of its entries are both named {twice!r}. Rename one.")
        if any(name != key for name in names):
            self._split_keys.add(key)
        return parts

    def has_made(self, name: str) -> bool:
        """Whether a scalar's name comes from splitting a value, and not from the user."""
        return any(name.startswith(f"{key}/") for key in self._split_keys)

    def _parts(self, key: str, value: Any, is_result: bool) -> Iterator[Part]:
        if convert := recognition.user_converter(value):
            converted = convert(value)
            if recognition.user_converter(converted) is convert:
                raise TypeError(f"`self.log({key!r}, ...)`: the function given to register_type returned its own type.")
            yield from self._parts(key, converted, is_result)
        elif isinstance(value, Tensor):
            yield from self._tensor(key, value, self.origin_of(value))
        elif isinstance(value, numbers.Number | Metric):
            yield key, value
        elif isinstance(value, np.ndarray | np.generic):
            yield from self._array(key, np.asarray(value))
        elif make := recognition.converter(value):
            _check(key, value)
            yield key, Deferred(lambda: make(value), value)
        elif (origin := self.origin_of(value)) is not None and meaning.is_curve(origin, value):
            yield key, Deferred(lambda: meaning.curve(origin, value, self._names(key, origin)).snapshot(), value)
        elif isinstance(value, list | tuple) and (whole := self._as_a_whole(key, value)) is not None:
            yield from whole
        elif (entries := _entries(value)) is not None:
            for name, entry in entries:
                yield from self._parts(f"{key}/{name}", entry, is_result)
        elif value is not None or not is_result:
            raise Unroutable(
                f"`self.log({key!r}, ...)` cannot log a value of type {type(value).__name__}. Log a number, tensor, "
                "metric, dict, table, figure or string, or teach the plugin this type with "
                "`lightning_compile_metrics.artifacts.register_type`."
            )

    def _tensor(self, key: str, value: Tensor, origin: Metric | None) -> Iterator[Part]:
        names = self._names(key, origin)
        if value.numel() == 1:
            yield key, value.reshape(()) if value.ndim else value
        elif value.ndim == 1 and len(value):
            yield from self._vector(key, value, names(len(value)) if meaning.is_per_class(origin) else None)
        elif value.numel() and (matrix := meaning.matrix(origin, value, names)):
            yield key, Deferred(matrix.snapshot, value)
        else:
            yield key, Deferred(lambda: tabulation.entries_table(value), value)

    def _vector(self, key: str, value: Tensor, labels: Sequence[str] | None) -> Iterator[Part]:
        """A monitor may name an entry by its label or by its index, also in a vector that is too long for scalars."""
        fits = len(value) <= self.options.max_vector_length
        shown = labels or [str(index) for index in range(len(value))]
        wanted = dict(zip(shown, range(len(value)), strict=True)) if fits else {}
        for monitor in self.monitored():
            if monitor.startswith(f"{key}/"):
                name = monitor.removeprefix(f"{key}/").partition("/dataloader_idx_")[0]
                for label in (name, name.removesuffix("_epoch"), name.removesuffix("_step")):
                    if label in shown or (label.isdecimal() and int(label) < len(value)):
                        wanted[label] = shown.index(label) if label in shown else int(label)
        if wanted:
            yield key, Entries(value, {f"{key}/{label}": index for label, index in wanted.items()})
        if not fits:
            yield key, Deferred(lambda: tabulation.entries_table(value, labels), value)

    def _array(self, key: str, value: np.ndarray) -> Iterator[Part]:
        if value.dtype.kind in "biuf":
            plain = value.astype(
                np.float64 if value.dtype.kind == "f" and value.itemsize > 4 else _TORCH_CAN[value.dtype.kind]
            )
            yield from self._tensor(key, torch.from_numpy(plain), None)
        else:
            yield key, Deferred(lambda: _array_table(value), value)

    def _as_a_whole(self, key: str, value: Sequence[Any]) -> Iterator[Part] | None:
        """Lists of numbers, of strings and of pictures are one value each."""
        if all(isinstance(item, int | float | np.number) for item in value):
            return self._array(key, np.array(value))
        if all(isinstance(item, str) for item in value):
            return iter([(key, Deferred(lambda: Table(["text"], [[text] for text in value]), value))])
        if all(map(_is_picture, value)):
            _check(key, Image([item for item in value if isinstance(item, Image)]))
            return iter([(key, Deferred(lambda: Image([recognition.cell(item) for item in value]), value))])
        return None

    def _names(self, key: str, origin: Metric | None) -> meaning.Names:
        return lambda count: self.class_names.names_for(key, count, meaning.class_count(origin) == count)


class Unroutable(TypeError, ValueError):
    """Lightning raises a ValueError for these."""


_TORCH_CAN = {"b": np.float32, "i": np.int64, "u": np.int64, "f": np.float32}


def _entries(value: Any) -> Iterator[tuple[object, Any]] | None:
    if isinstance(value, MetricCollection):
        return iter(compat.members(value))
    if isinstance(value, Mapping | torch.nn.ModuleDict):
        return iter(value.items())
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return enumerate(value)
    return None


def _check(key: str, value: object) -> None:
    if isinstance(value, Artifact):
        try:
            value.check()
        except ValueError as error:
            raise ValueError(f"`self.log({key!r}, ...)`: {error}") from None


def _is_picture(value: object) -> bool:
    kinds = (("PIL.Image", "Image"), ("wandb", "Image"), ("matplotlib.figure", "Figure"))
    return isinstance(value, Image) or any(recognition.is_instance(value, *kind) for kind in kinds)


def _array_table(value: np.ndarray) -> Table:
    if value.dtype.names:
        return recognition.table_of(value.dtype.names, value.ravel().tolist())
    rows = value.reshape(len(value), -1) if value.ndim > 1 else value.reshape(-1, 1)
    return recognition.table_of(["value"] if value.ndim < 2 else range(rows.shape[1]), rows)
