"""Splits a logged value, or a metric's result, into named scalars, metrics and artifacts."""

import dataclasses
import math
import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection

from ..._compat import torchmetrics as compat
from ...artifacts import recognition
from ...artifacts.foreign import plain_name
from ...artifacts.media.figures import figure_of
from ...artifacts.outbox import Deferred
from ...artifacts.tables import sources
from ...artifacts.types import Array, Artifact, Image
from ...options import Options
from ..tracking.results import Origins
from . import lists, meaning, vectors
from .class_names import ClassNames
from .vectors import Entries

__all__ = ["Deferred", "Entries", "Part", "Splitter", "is_plain_scalar"]

Part = tuple[str, Tensor | numbers.Number | Metric | Entries | Deferred]


class Unroutable(TypeError, ValueError):
    """Lightning raises a ValueError for these."""


class _Classes(NamedTuple):
    """What an entry of a dict knows from the `classes` beside it."""

    ids: list[str]
    parent: str
    is_per_class: bool


def is_plain_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Number)


@dataclass
class Splitter:
    """Decides by a value's type and shape what it becomes: scalars, metrics or artifacts, each under its own name."""

    options: Options
    class_names: ClassNames
    origins: Origins
    """The metric behind a result tells a curve from any other tuple."""
    monitored: Sequence[str] = ()
    """The names that monitors read, which may refer to an entry of a vector. The run keeps them current."""
    _split_keys: set[str] = field(default_factory=set)
    _beside_classes: dict[str, _Classes] = field(default_factory=dict)

    def split(self, key: str, value: object, *, is_result: bool = False) -> list[Part]:
        """A long vector gives two parts under one key: its table, and the entries that monitors name."""
        key = key if type(key) is str else plain_name(key)
        classes = self._beside_classes.get(key)
        is_scalar = type(value) in (float, int) or (type(value) is Tensor and not value.ndim)
        if isinstance(value, Metric) or (is_scalar and classes is None):
            return [(key, value)]  # type: ignore[list-item]
        parts = list(self._parts(key, value, is_result, classes))
        names = [name for whole, part in parts for name in (part.names if isinstance(part, Entries) else [whole])]
        if len(set(names)) < len(names):
            ((twice, _),) = Counter(names).most_common(1)
            raise ValueError(f"`self.log({key!r}, ...)`: two of its entries are both named {twice!r}. Rename one.")
        if any(name != key for name in names):
            self._split_keys.add(key)
        return parts

    @contextmanager
    def entries_of(self, dictionary: Mapping[Any, object]) -> Iterator[None]:
        """While `log_dict` logs a dict's entries one by one, they are still named by the `classes` among them."""
        outer, self._beside_classes = self._beside_classes, self._classes_by_entry("", dictionary)
        try:
            yield
        finally:
            self._beside_classes = outer

    def has_made(self, name: str) -> bool:
        """Whether a scalar's name comes from splitting a value, and not from the user."""
        return any(name.startswith(f"{key}/") for key in self._split_keys)

    def _parts(
        self, key: str, value: Any, is_result: bool, classes: _Classes | None = None, origin: Metric | None = None
    ) -> Iterator[Part]:
        origin = meaning.unwrapped(known if (known := self.origins.of(value)) is not None else origin)
        if convert := recognition.user_converter(value):
            yield from self._parts(key, convert(value), is_result)
        elif classes and classes.is_per_class:
            vector = value.reshape(-1) if isinstance(value, Array) else value
            yield from self._vector(key, vector, self._labels(key, classes), classes.ids)
        elif isinstance(value, Tensor):
            yield from self._tensor(key, value, origin)
        elif isinstance(value, numbers.Number | Metric):
            yield key, value
        elif isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value).view(np.uint8) if value.dtype == bool else np.asarray(value)
            is_numeric = array.dtype.kind in "biuf"
            yield from self._tensor(key, array, None) if is_numeric else _deferred(key, sources.array_source(array))
        elif (artifact := _artifact(key, value)) is not None:
            yield key, artifact
        elif origin is not None and meaning.is_curve(origin, value):
            yield key, Deferred(lambda: meaning.curve(origin, value, self._names(key, origin)))
        elif isinstance(value, list | tuple) and (whole := self._as_a_whole(key, value, is_result)) is not None:
            yield from whole
        elif isinstance(value, Mapping) and self._is_one_table(value, classes):
            yield key, Deferred(lambda: sources.Listed(["key", "value"], list(value.items())))
        elif (entries := _entries(value)) is not None:
            beside = self._classes_by_entry(key, value) if isinstance(value, Mapping) else {}
            for name, entry in entries:
                label, inner = plain_name(name), meaning.behind_entry(origin, name)
                yield from self._parts(f"{key}/{label}", entry, is_result, beside.get(label), inner)
        elif dataclasses.is_dataclass(type(value)):
            yield from _deferred(key, sources.Records([value]))
        elif value is not None or not is_result:
            raise Unroutable(
                f"`self.log({key!r}, ...)` cannot log a value of type {type(value).__name__}. Log a number, tensor, "
                "metric, dict, table, figure, string or Path, or teach the callback this type with "
                "`lightning_compile_metrics.artifacts.register_type`."
            )

    def _tensor(self, key: str, value: Array, origin: Metric | None) -> Iterator[Part]:
        names, size = self._names(key, origin), math.prod(value.shape)
        if size == 1:
            yield key, vectors.as_tensor(value).reshape(()) if value.ndim else vectors.as_tensor(value)
        elif value.ndim == 1 and meaning.skips_background(origin, size):
            ids, given = [str(index + 1) for index in range(size)], self.class_names.names_for(key, size + 1, True)
            # A key's own list may leave the background out too.
            yield from self._vector(key, value, given[1:] if given else names(size) or ids, ids)
        elif value.ndim == 1 and size:
            yield from self._vector(key, value, names(size) if meaning.is_per_class(origin) else None)
        elif size and (matrix := meaning.matrix(origin, value, names)):
            yield from _deferred(key, matrix)
        else:
            yield from _deferred(key, sources.TensorEntries(value))

    def _vector(
        self, key: str, vector: vectors.Vector, labels: Sequence[str] | None, ids: Sequence[str] | None = None
    ) -> Iterator[Part]:
        fits = len(vector) <= self.options.max_vector_length
        if (entries := vectors.entries(key, vector, labels, ids, self.monitored, fits)) is not None:
            yield key, entries
        if not fits:
            yield from _deferred(key, sources.TensorEntries(vector, labels))

    def _as_a_whole(self, key: str, value: Sequence[Any], is_result: bool) -> Iterator[Part] | None:
        """Lists of numbers, of strings, of pictures and of records are one value each."""
        kinds = set(map(type, value))
        if all(issubclass(kind, int | float | np.number) for kind in kinds):
            if len(value) < 2:
                return self._tensor(key, np.array(value), None)
            return self._vector(key, value, self._names(key, None)(len(value)))
        if all(issubclass(kind, str) for kind in kinds):
            return _deferred(key, sources.Records(value))
        if all(map(recognition.is_picture, value)):
            _check(key, Image([item for item in value if isinstance(item, Image)]))
            return iter([(key, Deferred(lambda: Image(list(map(recognition.view, value))), _figures(value)))])
        is_monitored = any(name.startswith(f"{key}/") for name in self.monitored)
        is_table = not is_monitored and lists.are_records(value, kinds, is_result)
        return _deferred(key, sources.Records(value)) if is_table else None

    def _is_one_table(self, value: Mapping[object, object], classes: _Classes | None) -> bool:
        """As the `ious` of an extended summary, which has an entry for each image and class."""
        is_many = len(value) > (0 if classes else self.options.max_vector_length)
        return is_many and all(isinstance(key, tuple) and lists.is_numbers(entry) for key, entry in value.items())

    def _classes_by_entry(self, key: str, result: Mapping[object, object]) -> dict[str, _Classes]:
        ids, origin = vectors.classes_in(result), self.origins.of(result)
        if not ids or (len(ids) == 1 and not key and origin is None):  # plain Lightning takes such a `log_dict` too
            return {}
        # Without `class_metrics`, MeanAveragePrecision's per-class entries are a single -1.
        has_values = getattr(origin, "class_metrics", True)
        named = {plain_name(name): value for name, value in result.items()}
        return {n: _Classes(ids, key, has_values and vectors.is_per_class(n, v, len(ids))) for n, v in named.items()}

    def _labels(self, key: str, classes: _Classes) -> list[str]:
        """The user's class names are indexed by the class ids."""
        given = self.class_names.names_for(key, None, True) or self.class_names.names_for(classes.parent, None, True)
        names = {str(index): plain_name(name) for index, name in enumerate(given or ())}
        return [names.get(number, number) for number in classes.ids]

    def _names(self, key: str, origin: Metric | None) -> meaning.Names:
        return lambda count: self.class_names.names_for(key, count, meaning.class_count(origin) == count)


def _deferred(key: str, view: Artifact | sources.Source) -> Iterator[Part]:
    yield key, Deferred(lambda: view)


def _artifact(key: str, value: object) -> Deferred | None:
    """For a value whose type alone says that it is an artifact."""
    _check(key, value)
    if isinstance(value, Path):
        return Deferred(lambda: value)
    if (source := sources.source_of(value)) is not None:
        return Deferred(lambda: source)
    if (convert := recognition.converter(value)) is not None:
        return Deferred(lambda: convert(value), _figures([value]))
    return None


def _figures(values: Iterable[object]) -> list[Any]:
    parts = (value.data if isinstance(value, Image) else value for value in values)
    found = (figure_of(item) for part in parts for item in (part if isinstance(part, list) else [part]))
    return [figure for figure in found if figure is not None]


def _entries(value: object) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, MetricCollection):
        return compat.members(value)
    if isinstance(value, Mapping | torch.nn.ModuleDict):
        return value.items()
    if isinstance(value, list | tuple | torch.nn.ModuleList):
        return enumerate(value)
    return None


def _check(key: str, value: object) -> None:
    if isinstance(value, Artifact):
        try:
            value.check()
        except ValueError as error:
            raise ValueError(f"`self.log({key!r}, ...)`: {error}") from None
