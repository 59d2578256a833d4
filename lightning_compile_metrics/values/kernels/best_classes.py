"""Each sample's best classes, with ties broken as torchmetrics breaks them.

On the CPU, torch's `argmax` and `topk` look at one score at a time, and NumPy's comparisons at many. A look at the
values also costs nothing there, where on an accelerator it would be a host-device sync.
"""

import numpy as np
import torch
from torch import Tensor

from .batch import SMALL, Batch, is_on_host, shared


@shared
def best_class(batch: Batch, scores: Tensor) -> Tensor:
    if _suits_numpy(scores):
        return torch.from_numpy(scores.numpy(force=True).argmax(1))
    return scores.argmax(1)


@shared
def best_k_classes(batch: Batch, scores: Tensor, target: Tensor, top_k: int) -> Tensor:
    """Each sample's `top_k` best, or already the one that counts: the true class if among them, else the best."""
    if _suits_numpy(scores) and target.is_cpu:
        chosen = _true_or_best(scores.numpy(force=True), best_class(batch, scores).numpy(), target.numpy(), top_k)
        if chosen is not None:
            return torch.from_numpy(chosen)
    return scores.detach().topk(top_k, dim=1).indices


def _suits_numpy(scores: Tensor) -> bool:
    return scores.numel() > SMALL and is_on_host(scores) and scores.ndim == 2 and scores.element_size() >= 4


def _true_or_best(scores: np.ndarray, best: np.ndarray, target: np.ndarray, top_k: int) -> np.ndarray | None:
    """None where a tie or a NaN leaves the choice to `topk`, whose order among equals follows no rule."""
    rows = np.arange(len(scores))
    true = target % np.int64(scores.shape[1])  # a label out of range is ignored or rejected later
    of_true, highest = scores[rows, true, None], scores[rows, best, None]
    equals = np.count_nonzero(scores == of_true) + np.count_nonzero(scores == highest)
    if equals != 2 * len(rows) or np.isnan(highest).any():
        return None
    better = (scores > of_true).view(np.uint8).sum(1, dtype=np.min_scalar_type(scores.shape[1]))  # bytes add fastest
    return np.where(better < top_k, true, best)
