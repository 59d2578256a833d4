"""Copies and compares whatever a user's metric holds, at a cost that does not grow with it."""

import copy
import logging
import numbers
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

_VISITS = 5000  # beyond so many parts, and this deep, what an object holds is taken for data that no update changes
_DEPTH = 12
_LONG = 1000
_CONSTANT = (
    *(numbers.Number, str, bytes, type(None), range, frozenset, Enum, np.generic, np.dtype, torch.dtype, torch.device),
    *(type, FunctionType, BuiltinFunctionType, ModuleType, nn.Parameter, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock())),
)
_NOT_THE_METRICS = ("lightning", "pytorch_lightning", "lightning_fabric", "torch.distributed", "torch.utils.data")


class Copier:
    """Like `copy.deepcopy`, but networks, Trainers, datasets and the items of long containers are shared."""

    def __init__(self, shared: Iterable[object] = (), keeps_gradients: bool = False) -> None:
        self._copies = {id(value): value for value in shared}
        self._visits, self._keeps_gradients = 0, keeps_gradients
        self.has_failed = False
        """Whether something that may hold samples could not be copied."""

    def __call__(self, value: object, depth: int = 0) -> object:
        if _is_constant(value):
            return value
        if id(value) not in self._copies:
            self._visits += 1
            if depth and (self._visits > _VISITS or depth > _DEPTH):
                return value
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
        if isinstance(value, tuple):
            items = [self(item, depth) for item in value] if len(value) <= _LONG else value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not isinstance(value, dict | list | deque | set) and not hasattr(value, "__dict__"):
            return copy.deepcopy(value)
        twin = self._copies[id(value)] = copy.copy(value)
        if twin is not value:
            for parts in (twin, getattr(twin, "__dict__", None)):
                if isinstance(parts, dict | list | deque) and len(parts) <= _LONG:
                    for key, item in list(parts.items() if isinstance(parts, dict) else enumerate(parts)):
                        parts[key] = self(item, depth)
        return twin


def is_same(value: object, twin: object, depth: int = 0) -> bool:
    """Whether `value` is still as it was when `twin` was copied from it."""
    if value is twin or depth > _DEPTH:
        return True
    if type(value) is not type(twin):
        return False
    if isinstance(value, Tensor) and isinstance(twin, Tensor):
        return value.shape == twin.shape and bool(((value == twin.to(value.device)) | (value != value)).all())
    if isinstance(value, np.ndarray) and isinstance(twin, np.ndarray):
        return value.tobytes() == twin.tobytes()
    if isinstance(value, Mapping) and isinstance(twin, Mapping):
        return value.keys() == twin.keys() and all(is_same(value[k], twin[k], depth + 1) for k in islice(value, _LONG))
    if isinstance(value, list | tuple | deque) and isinstance(twin, list | tuple | deque):
        pairs = islice(zip(value, twin, strict=False), _LONG)
        return len(value) == len(twin) and all(is_same(*pair, depth + 1) for pair in pairs)
    if isinstance(value, FunctionType | MethodType):
        return True
    if hasattr(value, "__dict__") and not _is_constant(value):  # Lightning switches `training` on every module
        return is_same(vars(value) | {"training": None}, vars(twin) | {"training": None}, depth + 1)
    return type(value).__eq__ is object.__eq__ or bool(value == twin)


def _is_constant(value: object) -> bool:
    if isinstance(value, _CONSTANT):
        return True
    if isinstance(value, dict | list | Tensor | Metric):
        return False
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return True
    return any(cls.__module__.startswith(_NOT_THE_METRICS) for cls in type(value).__mro__)
