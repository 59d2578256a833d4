"""Dice, mean IoU and the Hausdorff distance, without one-hot maps and without all pairs of pixels."""

from typing import Any

import torch
from torch import Tensor

from ..batch import constant, is_on_host, require
from ..best_classes import best_class
from .operations import Original
from .swap import for_large_input


@for_large_input
def dice_counts(original: Original, preds: Tensor, target: Tensor, num_classes: int, *settings: Any) -> object:
    """torchmetrics sums two maps and their product. It gets maps of three pixels, which have the same three sums."""
    *others, input_format = settings
    overlap, predicted, true = _class_sizes(preds, target, num_classes, input_format)
    zero = torch.zeros_like(true)
    maps = torch.stack([overlap, predicted - overlap, zero], 2), torch.stack([zero + 1, zero, true - 1], 2)
    return original(*maps, num_classes, *others, "one-hot")


@for_large_input
def iou_counts(
    _: Original, preds: Tensor, target: Tensor, num_classes: int | None, include_background: bool, input_format: str
) -> tuple[Tensor, Tensor]:
    require(min(preds.ndim, target.ndim) > 2)  # torchmetrics takes fewer dimensions for a single sample
    overlap, predicted, true = _class_sizes(preds, target, num_classes or preds.shape[1], input_format)
    first = 0 if include_background or true.shape[1] == 1 else 1
    return overlap[:, first:], (predicted + true - overlap)[:, first:]


def surface_distance(
    _: Original, preds: Tensor, target: Tensor, distance_metric: str = "euclidean", spacing: list[float] | None = None
) -> Tensor:
    """From each pixel of `preds` to the nearest one of `target`. torchmetrics' is only right for square images."""
    from scipy.spatial import KDTree

    require(is_on_host(preds) and preds.dtype == target.dtype == torch.bool and preds.shape == (len(preds),) * 2)
    require(isinstance(spacing, list | None) and preds.any() and target.any())
    starts, ends = (edge.nonzero().numpy() * (spacing or 1) for edge in (preds, target))
    norm = {"euclidean": 2, "taxicab": 1, "chessboard": torch.inf}[distance_metric]
    return torch.tensor(KDTree(ends).query(starts, p=norm)[0], dtype=torch.float32)


def _class_sizes(preds: Tensor, target: Tensor, classes: int, input_format: str) -> tuple[Tensor, Tensor, Tensor]:
    """For each sample and class: its pixels in both maps, in the prediction, and in the target."""
    if input_format != "index":
        require(preds.is_floating_point() and preds.shape[1] == classes)
        if input_format == "one-hot":
            require(preds.shape == target.shape and target.is_floating_point())
            target = best_class(target)
        preds = best_class(preds)
    require(preds.shape == target.shape and preds.dtype == target.dtype == torch.int64)
    preds, target = preds.flatten(1), target.flatten(1)
    zeros, ones = preds.new_zeros(len(preds), classes), constant(1, 1, preds.device).expand_as(preds)
    hits = (preds == target).long()
    return zeros.scatter_add(1, target, hits), zeros.scatter_add(1, preds, ones), zeros.scatter_add(1, target, ones)
