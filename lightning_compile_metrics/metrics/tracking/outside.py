"""Sees whether a user's `update` changes variables that its metric does not own."""

import inspect
import logging
import math
import numbers
from collections import deque
from collections.abc import Hashable
from itertools import islice
from types import FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat

_ITEMS = 50


def surroundings(nodes: list[Metric]) -> Hashable:
    """Something that is no longer equal after such an update."""
    reached: list[object] = []
    for cls in {cls: None for node in nodes for cls in type(node).__mro__ if _is_users(cls)}:
        reached += vars(cls).values()
    held = [value for node in nodes for name, value in vars(node).items() if name not in compat.machinery()]
    functions = [value for value in (*reached, *held) if isinstance(value, FunctionType)]
    for function in functions:  # it grows by the user's functions that these refer to
        variables = _variables_of(function)
        reached += variables
        inner = (own for own in variables if isinstance(own, FunctionType) and own.__module__ == function.__module__)
        functions += [own for own in inner if own not in functions]
    return tuple(_outline(value, 2) for value in reached)


def _variables_of(function: FunctionType) -> list[object]:
    try:
        variables = inspect.getclosurevars(inspect.unwrap(function))
    except (TypeError, ValueError):  # it wraps no function, or one of its variables has no value yet
        return []
    return [*variables.nonlocals.values(), *variables.globals.values()]


def _is_users(cls: type) -> bool:
    return issubclass(cls, Metric) and not cls.__module__.startswith("torchmetrics.")


def _outline(value: object, depth: int) -> Hashable:
    if isinstance(value, numbers.Number | str):
        return value if value == value else None
    if isinstance(value, np.ndarray) or (type(value) is Tensor and value.is_cpu and value.layout == torch.strided):
        return repr(value.tolist()) if math.prod(value.shape) <= _ITEMS else id(value)
    if not depth or isinstance(value, type | ModuleType | FunctionType | Metric | logging.Logger):
        return id(value)
    parts = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | set | deque):
        return len(value), *(_outline(part, depth - 1) for part in islice(parts, _ITEMS))  # type: ignore[call-overload]
    return tuple(_outline(part, depth - 1) for part in islice(getattr(value, "__dict__", {}).values(), _ITEMS))
