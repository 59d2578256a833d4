"""Artifacts, columns and cells as plain data, which a checkpoint can store and another rank can receive, and back."""

from typing import Any

import numpy as np
import torch

from ..media.pictures import Picture, pictures_of
from ..types import PLAIN, Audio, Curve, Histogram, Image, Mask, Matrix, Media, Table, Text, Video

# These names are stored in checkpoints.
_KINDS: dict[str, Any] = {
    "images": Image,
    "masks": Mask,
    "audio": Audio,
    "video": Video,
    "media": Media,
    "table": Table,
    "matrix": Matrix,
    "curve": Curve,
    "histogram": Histogram,
    "text": Text,
}


def encoded(value: Any) -> Any:
    """A tuple in the result stands for an artifact: `({kind: content, setting: value, ...},)`.

    The wandb object behind an artifact is left out, because it refers to temporary files.
    """
    if type(value) in PLAIN or isinstance(value, torch.Tensor | bytes):
        return value
    if isinstance(value, list | tuple | range):
        return list(value) if PLAIN.issuperset(map(type, value)) else list(map(encoded, value))
    if isinstance(value, dict):
        return {str(name): encoded(entry) for name, entry in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.ndim and value.dtype.kind in "biuf"
        return (
            torch.from_numpy(np.array(value, value.dtype.newbyteorder("="))) if is_numeric else encoded(value.tolist())
        )
    for name, kind in _KINDS.items():
        if isinstance(value, kind):
            content, *settings = kind.__match_args__
            return (encoded({name: getattr(value, content)} | {key: getattr(value, key) for key in settings}),)
    if isinstance(value, Picture):
        return encoded(np.atleast_3d(np.asarray(pictures_of(value)[0])).transpose(2, 0, 1))
    return bytes(value) if isinstance(value, bytearray) else str(value)


def decoded(value: Any) -> Any:
    """The inverse of `encoded`. Arrays and PIL images come back as tensors."""
    if isinstance(value, list):
        return list(map(decoded, value))
    if isinstance(value, dict):
        return {name: decoded(entry) for name, entry in value.items()}
    if isinstance(value, tuple):
        settings = decoded(value[0])
        (name,) = settings.keys() & _KINDS.keys()
        return _KINDS[name](settings.pop(name), **settings)
    return value
