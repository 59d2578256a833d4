"""Copies and compares whatever a user's metric holds, at a bounded cost."""

import copy
import logging
import numbers
import operator
import threading
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

_VISITS = 50_000  # what has more parts, or deeper ones, is not copied
_DEPTH = 24
_SHORT, _LONG = 32, 10_000
_CONSTANT = (
    *(numbers.Number, str, bytes, type(None), range, frozenset, Enum, np.generic, np.dtype, torch.dtype, torch.device),
    *(type, FunctionType, ModuleType, nn.Parameter, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock())),
)
_NOT_THE_METRICS = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.distributed.", "torch.utils.data.")


class Copier:
    """Like `copy.deepcopy`, but networks, Trainers, datasets and the arrays in long containers are shared."""

    def __init__(self, shared: Iterable[object] = (), keeps_gradients: bool = False) -> None:
        self._copies = {id(value): value for value in shared}
        self._originals: list[object] = []  # so that their ids stay taken
        self._keeps_gradients = keeps_gradients
        self.has_failed = False
        """Whether something that may hold samples could not be copied, or has too many parts for that."""

    def __call__(self, value: object, depth: int = 0) -> object:
        if _is_constant(value):
            return value
        if id(value) not in self._copies:
            if depth and (len(self._originals) > _VISITS or depth > _DEPTH):
                self.has_failed = True
                return value
            self._originals.append(value)
            try:
                self._copies[id(value)] = self._copied(value, depth + 1)
            except Exception:
                self._copies[id(value)], self.has_failed = value, True
        return self._copies[id(value)]

    def _copied(self, value: object, depth: int) -> object:
        if isinstance(value, Tensor):
            return (value if self._keeps_gradients else value.detach()).clone()
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self(value.__self__, depth))
        if isinstance(value, BuiltinFunctionType):
            return getattr(self(value.__self__, depth), value.__name__)
        if isinstance(value, partial):
            keywords = {name: self(item, depth) for name, item in value.keywords.items()}
            return partial(self(value.func, depth), *(self(item, depth) for item in value.args), **keywords)  # type: ignore[arg-type, misc, operator]
        if isinstance(value, tuple):
            if _is_long_and_flat(value):
                return value
            items = [self(item, depth) for item in value]
            return getattr(value, "_make", type(value))(items)  # a named tuple takes its items one by one
        if not isinstance(value, dict | list | deque | set) and not hasattr(value, "__dict__"):
            return copy.deepcopy(value, self._copies)
        twin = self._copies[id(value)] = copy.copy(value)
        if twin is not value:
            for parts in (twin, getattr(twin, "__dict__", None)):
                if isinstance(parts, dict | list | deque) and not _is_long_and_flat(parts):
                    for key, item in list(parts.items() if isinstance(parts, dict) else enumerate(parts)):
                        parts[key] = self(item, depth)
            for name, item in _slots(twin).items():
                object.__setattr__(twin, name, self(item, depth))
        return twin


def is_same(value: object, twin: object) -> bool:
    """Whether `value` is still as it was when `twin` was copied from it."""
    pairs, seen = [(value, twin)], {}
    while pairs:
        value, twin = pairs.pop()
        if value is not twin and (id(value), id(twin)) not in seen:
            seen[id(value), id(twin)] = (value, twin)
            if type(value) is not type(twin) or (parts := _parts_to_compare(value, twin)) is None:
                return False
            pairs += parts
    return True


def _parts_to_compare(value: Any, twin: Any) -> Iterable[tuple[object, object]] | None:
    """None if the two, which are of one type, differ already."""
    if isinstance(value, Tensor):
        now, then = (own.to_dense() for own in (value, twin.to(value.device)))
        return () if now.shape == then.shape and ((now == then) | (now.isnan() & then.isnan())).all() else None
    if isinstance(value, np.ndarray):
        if value.shape != twin.shape or value.dtype != object:
            return () if value.shape == twin.shape and value.tobytes() == twin.tobytes() else None
        return zip(value.flat, twin.flat, strict=True)
    if isinstance(value, FunctionType | MethodType | BuiltinFunctionType):
        return ()
    if isinstance(value, set) or _is_constant(value):
        return () if value == twin or (value != value and twin != twin) else None
    attributes = [] if type(value) in (dict, list, tuple) else [(_attributes(value), _attributes(twin))]
    if isinstance(value, dict):
        if value.keys() != twin.keys():
            return None
        is_shallow_copy = all(map(operator.is_, value.values(), twin.values()))
        return attributes if is_shallow_copy else [*attributes, *((item, twin[key]) for key, item in value.items())]
    if isinstance(value, list | tuple | deque):
        if len(value) != len(twin):
            return None
        return attributes if all(map(operator.is_, value, twin)) else [*attributes, *zip(value, twin, strict=True)]
    if not isinstance(value, nn.Module):
        with suppress(Exception):  # an object of a C extension shows its contents only to pickle
            return [*attributes, (value.__reduce_ex__(4)[1:3], twin.__reduce_ex__(4)[1:3])]
    return attributes


def _attributes(value: object) -> dict[str, object]:
    found = getattr(value, "__dict__", {}) | _slots(value)
    return found | {"training": None} if isinstance(value, nn.Module) else found  # Lightning switches it on all


def _slots(value: object) -> dict[str, object]:
    slotted = (cls for cls in type(value).__mro__ if "__slots__" in vars(cls))
    names = (name for cls in slotted for name, own in vars(cls).items() if isinstance(own, MemberDescriptorType))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _is_long_and_flat(parts: Collection[object]) -> bool:
    """A vocabulary, or stored batches: no update changes one of these items in place."""
    items = parts.values() if isinstance(parts, dict) else parts
    flat = (*_CONSTANT, Tensor, np.ndarray) if len(parts) > _LONG else _CONSTANT
    return len(parts) > _SHORT and all(issubclass(kind, flat) for kind in set(map(type, items)))


def _is_constant(value: object) -> bool:
    if isinstance(value, _CONSTANT):
        return True
    if isinstance(value, dict | list | Tensor | Metric):
        return False
    if isinstance(value, BuiltinFunctionType):
        return _is_constant(value.__self__)
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return True
    return any(f"{cls.__module__}.".startswith(_NOT_THE_METRICS) for cls in type(value).__mro__)
