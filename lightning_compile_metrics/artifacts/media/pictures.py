"""PIL images from tensors, arrays, masks and figures."""

import io
import math
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from ..types import CHANNELS, Image, Mask, as_array
from . import figures, masks

Picture = PIL.Image.Image


def pictures_of(data: Any) -> list[Picture]:
    if isinstance(data, Image):
        return pictures_of(data.data)
    if isinstance(data, Mask):
        return [masks.coloured(*layer) for layer in layers_of(data)]
    if isinstance(data, list | tuple):
        return [picture for part in data for picture in pictures_of(part)]
    if isinstance(data, Tensor | np.ndarray):
        batch = _as_uint8(_as_batch(as_array(data)))
        return [PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels) for pixels in batch]
    if not isinstance(data, Picture):
        return [figures.drawn(data)]
    if data.mode in ("F", "I") or data.mode.startswith("I;"):
        return pictures_of(np.asarray(data))
    return [
        data if data.mode in ("L", "RGB", "RGBA") else data.convert("RGBA" if data.has_transparency_data else "RGB")
    ]


def layers_of(mask: Mask) -> list[tuple[np.ndarray, Picture | None]]:
    """The HW labels of each mask of a batch, and the image under it."""
    if mask.is_batch:
        return [layer for index in range(len(mask.labels)) for layer in layers_of(mask.part(index))]
    labels = as_array(mask.labels)
    return [(labels.reshape(labels.shape[-2:]), None if mask.image is None else pictures_of(mask.image)[0])]


def thumbnail(picture: Picture, side: int = 128) -> Picture:
    """Scaled to fit a square. A small image keeps its sharp pixels."""
    method = PIL.Image.Resampling.NEAREST if max(picture.size) < side else PIL.Image.Resampling.BICUBIC
    scale = side / max(picture.size)
    return picture.resize((math.ceil(picture.width * scale), math.ceil(picture.height * scale)), method)


def png(picture: Picture) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, format="png", compress_level=1)
    return stream.getvalue()


def _as_batch(values: np.ndarray) -> np.ndarray:
    """NHWC. Where both readings are possible, channels come first, as in torch."""
    if not Image(values).is_batch:
        values = values[None]
    if values.ndim == 3:
        return values[..., None]
    return values.transpose(0, 2, 3, 1) if values.shape[1] in CHANNELS else values


def _as_uint8(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    values = values.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low >= -0.01 and high <= 1.01 and (high == low or high > 0.05):
        low, high = 0, 1
    elif low >= 0 and 32 < high <= 255:
        low, high = 0, 255
    elif low == high:
        low, high = low - 1, high + 1
    scaled = (np.nan_to_num(values, nan=low, posinf=high, neginf=low) - low) * (255 / (high - low))
    return scaled.clip(0, 255).round().astype(np.uint8)
