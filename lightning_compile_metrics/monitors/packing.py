"""Turns artifacts into plain data that `torch.load(weights_only=True)` accepts, and back."""

import dataclasses
import io
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from ..artifacts import types

_PLAIN = {str, bytes, int, float, bool, type(None)}


def pack(value: Any) -> Any:
    """A tuple in the result is a type's name and its contents."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, list | tuple):
        return list(map(pack, value))
    if isinstance(value, dict):
        return {str(key): pack(part) for key, part in value.items()}
    if isinstance(value, types.Artifact):
        kind = next(base for base in type(value).__mro__ if base.__module__ == types.__name__)
        names = [field.name for field in dataclasses.fields(kind) if field.name != "native"]
        return kind.__name__, {name: pack(getattr(value, name)) for name in names}
    if isinstance(value, PIL.Image.Image):
        value = np.asarray(value.convert("RGBA")).transpose(2, 0, 1)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        np.save(stream := io.BytesIO(), types.as_array(value), allow_pickle=False)
        return "array", stream.getvalue()
    return bytes(value) if isinstance(value, bytearray) else str(value)


def unpack(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(unpack, value))
    if isinstance(value, dict):
        return {key: unpack(part) for key, part in value.items()}
    if not isinstance(value, tuple):
        return value
    name, contents = value
    if name == "array":
        return np.load(io.BytesIO(contents))[()]
    kind = getattr(types, name)
    if not issubclass(kind, types.Artifact):
        raise TypeError(f"{name!r} is not a type of artifact")
    return kind(**unpack(contents))
