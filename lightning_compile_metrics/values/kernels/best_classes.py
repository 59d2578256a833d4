"""Each sample's best classes, with ties broken as torchmetrics breaks them.

On the CPU, torch's `argmax` and `topk` look at one score at a time, and NumPy's comparisons at many. A look at the
values also costs nothing there, where on an accelerator it would be a host-device sync.
"""

import numpy as np
import torch
from torch import Tensor

from .batch import Batch, as_array, is_large, shared

_BLOCK_ELEMENTS = 1 << 20
_FEWEST_PIXELS = 64


def best_class(scores: Tensor) -> Tensor:
    """`scores.argmax(1)`."""
    if not is_large(scores):
        return scores.argmax(1)
    blocks = scores.split(max(1, _BLOCK_ELEMENTS * len(scores) // scores.numel()))
    is_dense = scores.stride(1) >= _FEWEST_PIXELS and scores.ndim > 2
    found = [_first_highest(values) if is_dense else values.argmax(1) for values in map(as_array, blocks)]
    return torch.from_numpy(np.concatenate(found, dtype=np.int64))


@shared
def shared_best_class(batch: Batch, scores: Tensor) -> Tensor:
    return best_class(scores)


@shared
def best_k_classes(batch: Batch, scores: Tensor, target: Tensor, top_k: int) -> Tensor:
    """Each sample's `top_k` best, or already the one that counts: the true class if among them, else the best."""
    if is_large(scores) and scores.ndim == 2 and scores.element_size() >= 4 and target.is_cpu:
        chosen = _true_or_best(as_array(scores), shared_best_class(batch, scores).numpy(), target.numpy(), top_k)
        if chosen is not None:
            return torch.from_numpy(chosen)
    return scores.detach().topk(top_k, dim=1).indices


def _first_highest(scores: np.ndarray) -> np.ndarray:
    """For scores whose classes lie far apart in memory, as in images. Whole maps are compared at a time."""
    classes, highest = scores.shape[1], scores.max(1, keepdims=True)
    if np.isnan(highest).any():
        return scores.argmax(1)
    countdown = np.arange(classes, 0, -1, dtype=np.min_scalar_type(classes)).reshape(-1, *[1] * (scores.ndim - 2))
    return classes - ((scores == highest) * countdown).max(1)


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
