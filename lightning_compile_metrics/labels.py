"""Reads class names in the forms that programs hold them in."""

import enum
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, KeysView, Mapping, Sequence, ValuesView
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor

Labels = tuple[str, ...]

# LightningCLI converts YAML to the first member of a union that fits, so the order matters: `str` keeps "01" and "no"
# as they are, and a class would take a dict for its own arguments.
_Name = str | bool | int | float | None
_Written = str | Sequence[_Name] | Mapping[Any, _Name]
_Held = Callable[..., object] | np.ndarray | Tensor | KeysView[object] | ValuesView[object]
GivenNames = _Written | Mapping[str, _Written | _Held] | _Held | None
"""Names, or the attribute or function that has them once the run is set up; or a dict of these by logged key."""

_MAX_CLASS_ID = 1 << 20


class LabelError(ValueError):
    """Its text continues the sentence "`class_names` ..."."""


def is_per_key(value: object) -> TypeGuard[Mapping[object, object]]:
    """Whether this is a dict from logged keys to their names, and not one between class ids and names."""
    return isinstance(value, Mapping) and _names_by_id(value) is None


def is_known_later(value: object) -> bool:
    return isinstance(value, str) or (callable(value) and not isinstance(value, enum.EnumType))


def read_labels(value: object) -> Labels:
    """One name for each class, in the classes' order. An id that a dict leaves out is its own name."""
    if isinstance(value, Mapping):
        by_id = _names_by_id(value)
        if by_id is None or not 0 <= min(by_id) <= max(by_id) < _MAX_CLASS_ID or len(by_id) < len(value):
            raise LabelError('must have each class id once, counted from 0, as in {0: "cat", 1: "dog"}')
        value = [by_id.get(index, index) for index in range(max(by_id) + 1)]
    if isinstance(value, Tensor):
        value = value.numpy(force=True)  # NumPy prints a float32 as it was typed
    if isinstance(value, set | frozenset):
        raise LabelError("must be in the classes' order, which a set does not have. Write `sorted(...)` or a list")
    if isinstance(value, str | bytes) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) != 1:
        raise LabelError(
            'must be names such as ["cat", "dog"] or {0: "cat", 1: "dog"}, a function, the name of an attribute, '
            "or a dict from logged keys to one of these"
        )
    labels = tuple(map(_label, value))
    if twice := [label for label, count in Counter(labels).items() if count > 1]:
        raise LabelError(f"has {twice[0]!r} more than once. Give each class a name of its own")
    return labels


def _label(name: object) -> str:
    if isinstance(name, Tensor) and not name.ndim:
        name = name.item()
    elif isinstance(name, bytes):
        name = name.decode(errors="replace")
    elif isinstance(name, enum.Enum):
        name = name.value if isinstance(name.value, str) else name.name
    if not _is_name(name) or name == "":
        raise LabelError(f"has {name!r:.30} where a string or a number belongs. In YAML, put the name in quotes")
    return str(name)  # a checkpoint that holds an `np.str_` does not load


def _names_by_id(mapping: Mapping[object, object]) -> dict[int, object] | None:
    """From an `id2label` or a `label2id`. None for any other dict."""
    if not mapping or not all(value is None or _is_name(value) for value in mapping.values()):
        return None
    if all(isinstance(key, numbers.Integral) or str(key).removeprefix("-").isdecimal() for key in mapping):
        return {int(key if isinstance(key, numbers.Integral) else str(key)): name for key, name in mapping.items()}
    ids = {int(index): name for name, index in mapping.items() if isinstance(index, numbers.Integral)}
    return ids if all(isinstance(index, numbers.Integral) for index in mapping.values()) else None


def _is_name(value: object) -> bool:
    return isinstance(value, str | bytes | numbers.Real | np.bool_ | enum.Enum)
