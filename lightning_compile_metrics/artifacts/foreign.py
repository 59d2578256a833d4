"""Tells other libraries' objects apart, without importing those libraries."""

import sys
from enum import Enum
from operator import attrgetter
from typing import Any, TypeGuard


def is_instance(value: object, module: str, name: str) -> TypeGuard[Any]:
    """A library that was never imported has no instances."""
    try:
        return isinstance(value, attrgetter(name)(sys.modules[module]))
    except (KeyError, AttributeError):
        return False


def plain_name(key: object) -> str:
    """A dict's key as a plain `str`. A checkpoint can hold neither `np.str_` nor an enum."""
    if isinstance(key, Enum) and isinstance(key.value, str):
        key = key.value
    return str.__str__(key) if isinstance(key, str) else f"{key}"
