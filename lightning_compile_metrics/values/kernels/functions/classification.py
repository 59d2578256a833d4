"""The counting behind the stat scores, for the calls that no update kernel serves."""

import numpy as np
import torch
from torch import Tensor

from ..batch import SMALL, Batch, Groups, is_on_host, require
from ..counts import StatCounter, check_fit
from .operations import Original
from .swap import for_large_input


@for_large_input
def probabilities(_: Original, scores: Tensor, normalization: str | None) -> Tensor:
    """The scores, normalised if any lies outside [0, 1]."""
    require(normalization)
    low, high = Batch().extremes(scores)
    if low >= 0 and high <= 1:
        return scores
    return scores.sigmoid() if normalization == "sigmoid" else scores.softmax(1)


@for_large_input
def binary_counts(_: Original, preds: Tensor, target: Tensor, multidim_average: str = "global") -> tuple[Tensor, ...]:
    """True and false positives, then true and false negatives. For multilabel input too."""
    require(preds.shape == target.shape)
    true = target.numpy()
    hits, positive, negative = true == preds.numpy(), true == 1, true == 0
    axes = (0, -1) if multidim_average == "global" else -1
    masks = hits & positive, ~hits & negative, hits & negative, ~hits & positive
    return tuple(torch.tensor(mask.sum(axes, np.uint32), dtype=torch.int64).squeeze() for mask in masks)


def multiclass_counts(
    original: Original,
    preds: Tensor,
    target: Tensor,
    num_classes: int,
    top_k: int = 1,
    average: str | None = "macro",
    multidim_average: str = "global",
    ignore_index: int | None = None,
) -> tuple[Tensor, ...]:
    """For where torchmetrics builds one-hot maps, or a confusion matrix that is larger than the batch."""
    is_samplewise = multidim_average == "samplewise"
    is_matrix_large = average != "micro" and num_classes**2 > 4 * max(SMALL, target.numel())
    if not (is_on_host(preds) and (is_samplewise or top_k > 1 or is_matrix_large)):  # the usual case, so spare a raise
        return original(preds, target, num_classes, top_k, average, multidim_average, ignore_index)
    check_fit(preds, target, num_classes)
    batch = Batch(Groups(torch.arange(len(target)), len(target)) if is_samplewise else None)
    require(preds.is_floating_point() == (top_k > 1))
    if top_k == 1:
        preds = batch.labels(preds, num_classes, None, "preds")[0]
    counts = StatCounter(num_classes, top_k, False, ignore_index)(batch, preds, target)
    return counts["tp"], counts["fp"], counts["tn"], counts["fn"]
