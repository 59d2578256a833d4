"""Sees whether a user's `update` reaches beyond its metric: to other ranks, or to variables that it does not own."""

import inspect
from collections import deque
from collections.abc import Hashable
from itertools import islice
from types import FunctionType, ModuleType

from torchmetrics import Metric

from .._compat import distributed

_ITEMS = 50


def surroundings(nodes: list[Metric]) -> Hashable:
    """Something that is no longer equal after such an update."""
    reached: list[object] = []
    for cls in {cls: None for node in nodes for cls in type(node).__mro__ if _is_users(cls)}:
        reached += vars(cls).values()
        if isinstance(update := vars(cls).get("update"), FunctionType):
            variables = inspect.getclosurevars(inspect.unwrap(update))
            reached += [*variables.nonlocals.values(), *variables.globals.values()]
    return distributed.collectives_so_far(), *(_outline(value, 2) for value in reached)


def _is_users(cls: type) -> bool:
    return issubclass(cls, Metric) and not cls.__module__.startswith("torchmetrics.")


def _outline(value: object, depth: int) -> Hashable:
    if isinstance(value, int | str):
        return value
    if not depth or isinstance(value, type | ModuleType | FunctionType | Metric):
        return id(value)
    parts = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | set | deque):
        return len(value), *(_outline(part, depth - 1) for part in islice(parts, _ITEMS))  # type: ignore[call-overload]
    return tuple(_outline(part, depth - 1) for part in islice(getattr(value, "__dict__", {}).values(), _ITEMS))
