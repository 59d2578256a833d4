"""Copies and compares whatever a custom metric holds, by way of pickle."""

import copy
import io
import logging
import pickle
import threading
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import TypeGuard

from torch import Tensor, nn
from torchmetrics import Metric

SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
MAX_PARTS = 50_000
_LONG = 32
_SHARED = (
    type,
    FunctionType,
    ModuleType,
    nn.Parameter,
    logging.Logger,
    type(threading.Lock()),
    type(threading.RLock()),
)
_SHARED_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "torch.distributed.", "torch.utils.data.")


class Snapshot(pickle.Pickler):
    """A value as it is now, to compare with a later snapshot or to restore once as a copy.

    Networks, Trainers, datasets, code and the objects in `shared` are referred to, not copied. Raises whatever pickle
    raises, and OverflowError for more than `max_parts` objects.
    """

    def __init__(self, value: object, shared: Iterable[object] = (), max_parts: float = float("inf")) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self._shared = set(map(id, shared))
        self.parts: list[object] = []
        """What the pickle refers to by index."""
        self._seen: dict[int, tuple[int, object]] = {}  # with each original, so that its id stays taken
        self._parts_left = max_parts
        self.dump(value)
        self.pickled = file.getvalue()

    def persistent_id(self, value: object) -> int | None:
        if type(value) in SCALARS:
            return None
        if id(value) not in self._seen:
            self._parts_left -= 1
            if self._parts_left < 0:
                raise OverflowError
            if id(value) in self._shared or _is_shared(value):
                part = value
            elif isinstance(value, Tensor):
                part = value.clone()
            elif _is_long_and_flat(value):
                part = copy.copy(value)  # a vocabulary, say, whose items need no visit
            else:
                return None
            self._seen[id(value)] = (len(self.parts), value)
            self.parts.append(part)
        return self._seen[id(value)][0]

    def restored(self) -> object:
        return _Restorer(self.pickled, self.parts).load()

    def equals(self, other: "Snapshot") -> bool:
        return self.pickled == other.pickled and all(map(_is_equal, self.parts, other.parts))


class _Restorer(pickle.Unpickler):
    def __init__(self, pickled: bytes, parts: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._parts = parts

    def persistent_load(self, index: int) -> object:
        return self._parts[index]


def copy_of_input(value: object) -> object:
    """An argument of `update`, safe from changes in place. One that cannot be copied is returned as it is."""
    if isinstance(value, Tensor):
        return value.clone()
    try:
        return Snapshot(value, max_parts=MAX_PARTS).restored()
    except Exception:
        return value


def is_network(value: object) -> TypeGuard[nn.Module]:
    return isinstance(value, nn.Module) and not isinstance(value, Metric) and any(True for _ in value.parameters())


def _is_shared(value: object) -> bool:
    if isinstance(value, dict | list | tuple) or type(value) is Tensor:
        return False
    modules = (f"{cls.__module__}." for cls in type(value).__mro__)
    return isinstance(value, _SHARED) or is_network(value) or any(name.startswith(_SHARED_PACKAGES) for name in modules)


def _is_long_and_flat(value: object) -> bool:
    if not isinstance(value, dict | list | set) or len(value) <= _LONG:
        return False
    return SCALARS.issuperset(map(type, value.values() if isinstance(value, dict) else value))


def _is_equal(part: object, other: object) -> bool:
    if part is not other and isinstance(part, Tensor) and isinstance(other, Tensor):
        first, second = part.to_dense(), other.to(part.device).to_dense()
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    return part is other or (isinstance(part, dict | list | set) and part == other)
