"""Tells a list of records, which is one table, from a list whose entries are logged one by one."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from ...artifacts import recognition
from ...artifacts.tables import sources
from ...artifacts.types import Artifact, Curve, Histogram, Matrix


def are_records(items: Sequence[object], kinds: set[type], is_result: bool) -> bool:
    """Whether a list is one table. Dicts and named tuples of numbers are not: each number is a scalar to monitor."""
    if not all(sources.is_record(kind) and not issubclass(kind, Artifact | nn.Module) for kind in kinds):
        return False
    first = items[0]
    if recognition.user_converter(first) or not all(map(_fits_a_cell, sources.fields_of(first).values())):
        return False
    if dataclasses.is_dataclass(first) and not isinstance(first, Mapping):
        return True
    return not all(_gives_scalars(sources.fields_of(item), is_result) for item in items)


def is_numbers(value: object) -> bool:
    """A number, a tensor or a flat list of numbers."""
    if isinstance(value, list):
        return all(isinstance(entry, numbers.Real) for entry in value)
    return isinstance(value, numbers.Real | Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def _fits_a_cell(value: object) -> bool:
    return not isinstance(value, nn.Module | Matrix | Curve | Histogram) and sources.source_of(value) is None


def _gives_scalars(value: object, is_result: bool) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(_gives_scalars(entry, is_result) for entry in value)
    if is_numbers(value) or isinstance(value, np.bool_ | nn.Module) or recognition.user_converter(value):
        return True
    return value is None and is_result  # a metric's result may leave a value out
