"""Faster ways to the results of three torch operations that are slow on the CPU, for torchmetrics' own code to use."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..batch import as_array, require
from ..best_classes import best_class
from .swap import for_large_input

Original = Callable[..., Any]
"""The torchmetrics function that a fast version stands in for."""
_FEWEST_ELEMENTS = 20_000


class Replacing(TorchFunctionMode):
    """Within the block and its thread, these torch operations run different functions, unless those raise."""

    def __init__(self, operations: Mapping[Any, Callable[..., Tensor]]) -> None:
        self._operations = operations

    def __torch_function__(self, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if operation in self._operations:
            with suppress(Exception):
                return self._operations[operation](*args, **kwargs)
        return operation(*args, **kwargs)


@for_large_input
def with_fast_operations(original: Original, /, *args: Any, **kwargs: Any) -> object:
    """Run torchmetrics' own function, on input that is large enough to pay for watching its operations."""
    require(args[0].numel() > _FEWEST_ELEMENTS)
    with Replacing(_OPERATIONS):
        return original(*args, **kwargs)


@for_large_input
def check_labels(original: Original, preds: Tensor, /, *args: Any) -> object:
    """The multiclass checks are only slow where the predictions are labels."""
    require(not preds.is_floating_point())
    return with_fast_operations(original, preds, *args)


def filtered(images: Tensor, window: Tensor, bias: None = None, groups: int = 1, **settings: Any) -> Tensor:
    """A convolution of each channel on its own. torch's is fast only for many channels, so the images become those."""
    require(bias is None and len(window) == images.shape[1] == groups and images.dtype == torch.float32)
    planes = images.flatten(0, 1)[None]
    convolve = torch.conv2d if images.ndim == 4 else torch.conv3d
    result = convolve(planes, torch.cat([window] * len(images)), groups=planes.shape[1], **settings)
    return result[0].unflatten(0, images.shape[:2])


def _unique(labels: Tensor, sorted: bool, **options: object) -> Tensor:
    """Binary labels need no sort. For other labels, NumPy's is many times faster."""
    require(options == {"return_inverse": False, "return_counts": False, "dim": None})
    values = as_array(labels)
    low, high = values.min(), values.max()
    ordered = np.sort(np.append(values[(values != low) & (values != high)], [low, high]))
    return torch.from_numpy(ordered[np.append(True, ordered[1:] != ordered[:-1])]).to(labels.dtype)


def _argmax(scores: Tensor, dim: int) -> Tensor:
    require(dim == 1)
    return best_class(scores)


_OPERATIONS: dict[Any, Callable[..., Tensor]] = {torch.unique: _unique, Tensor.argmax: _argmax, torch.conv2d: filtered}
