"""Columns and cells as plain data, which a checkpoint can store and another rank can receive, and back."""

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..media.pictures import pictures_of
from ..recognition import is_picture
from ..types import Audio, Image, Media, Video

_KINDS: dict[str, Any] = {"images": Image, "audio": Audio, "video": Video, "media": Media}


def encoded(value: Any) -> Any:
    """A cell is never a tuple, so a tuple stands for media: `({kind: content, setting: value, ...},)`.

    The wandb object behind them is left out, because it refers to temporary files.
    """
    if value is None or type(value) in (str, int, float):
        return value
    if isinstance(value, list):
        return list(map(encoded, value))
    if isinstance(value, dict):
        return {name: encoded(entry) for name, entry in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return torch.from_numpy(np.array(value, value.dtype.newbyteorder("="))) if value.ndim else value.item()
    for name, kind in _KINDS.items():
        if isinstance(value, kind):
            content, *settings = kind.__match_args__
            return (encoded({name: getattr(value, content)} | {key: getattr(value, key) for key in settings}),)
    if is_picture(value):
        with suppress(Exception):  # a figure that cannot be drawn gets its warning from the sink
            return encoded(np.atleast_3d(np.asarray(pictures_of(value)[0])).transpose(2, 0, 1))
    return value


def decoded(value: Any) -> Any:
    """The inverse of `encoded`."""
    if isinstance(value, list):
        return list(map(decoded, value))
    if isinstance(value, dict):
        return {name: decoded(entry) for name, entry in value.items()}
    if isinstance(value, tuple):
        settings = decoded(value[0])
        (name,) = settings.keys() & _KINDS.keys()
        return _KINDS[name](settings.pop(name), **settings)
    return value
