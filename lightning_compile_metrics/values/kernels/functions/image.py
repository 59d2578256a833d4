"""SSIM, which MS-SSIM is made of too."""

from typing import Any

import torch
from torch import Tensor

from ..batch import require
from .operations import Original, Replacing, filtered
from .swap import for_large_input

_BLOCK_ELEMENTS = 1 << 17  # so many pixels, with all that is made of them, stay in the CPU's cache


@for_large_input
def ssim(
    original: Original,
    preds: Tensor,
    target: Tensor,
    gaussian_kernel: bool,
    sigma: object,
    kernel_size: object,
    data_range: Any,
    *args: Any,
    **kwargs: Any,
) -> object:
    """torchmetrics' own arithmetic on a few images at a time, with its window applied one axis at a time."""
    require(preds.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"))
    if data_range is None:
        data_range = max(preds.max() - preds.min(), target.max() - target.min())
    # Far outside the data range the variances are mostly rounding error, which only torchmetrics' own sums reproduce.
    require(target.mean().abs() <= 2 * (data_range[1] - data_range[0] if isinstance(data_range, tuple) else data_range))
    count = max(1, _BLOCK_ELEMENTS // preds[0].numel())
    blocks = zip(preds.split(count), target.split(count), strict=True)
    with Replacing({torch.conv2d: _separated, torch.conv3d: _separated}):
        parts = [original(*block, gaussian_kernel, sigma, kernel_size, data_range, *args, **kwargs) for block in blocks]
    return tuple(map(torch.cat, zip(*parts, strict=True))) if isinstance(parts[0], tuple) else torch.cat(parts)


def _separated(images: Tensor, window: Tensor, groups: int) -> Tensor:
    """Both of SSIM's windows sum to 1, and are the product of their sums along each axis."""
    axes = range(2, window.ndim)
    for axis in axes:
        others = [other for other in axes if other != axis]
        images = filtered(images, window.sum(others, keepdim=True), groups=groups)
    return images
