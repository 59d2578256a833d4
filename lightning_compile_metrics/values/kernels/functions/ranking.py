"""AUROC, average precision, and the exact ROC and precision-recall curves.

torchmetrics sorts each class's scores together with their indices. On the CPU, NumPy sorts the values alone many times
faster, and the rank of each positive sample is then one binary search away.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from ..batch import as_array, is_on_host, require
from .operations import Original

_BLOCK_CLASSES, _BLOCK_ROWS = 16, 512  # so many are transposed at once, which stay in the CPU's cache


def auroc(
    _: Original, state: Any, classes: int, average: str | None, thresholds: Tensor | None, ignore_index: None = None
) -> Tensor:
    if thresholds is None:
        require(ignore_index is None)
        return _area(_auroc, binary_auroc, state, average)
    # torchmetrics' own formula, without its search for NaN, which is a host-device sync in every step.
    totals = state.sum(-1)
    false_rate, true_rate = (state[..., 1] / totals.clamp(min=1)).flip(0).unbind(-1)
    return _averaged(torch.trapezoid(true_rate, false_rate, dim=0), totals[0, ..., 1], average)


def auroc_of_one_class(original: Original, state: Any, thresholds: Tensor | None, max_fpr: None = None) -> Tensor:
    require(max_fpr is None)
    return auroc(original, state, 1, None, thresholds)


def average_precision(
    _: Original, state: Any, classes: int, average: str | None, thresholds: None, ignore_index: None = None
) -> Tensor:
    require(thresholds is None and ignore_index is None)
    return _area(_average_precision, binary_average_precision, state, average)


def average_precision_of_one_class(original: Original, state: Any, thresholds: None) -> Tensor:
    return average_precision(original, state, 1, None, thresholds)


def curve_counts(
    _: Original, preds: Tensor, target: Tensor, sample_weights: None = None, pos_label: int = 1
) -> tuple[Tensor, ...]:
    """The false and the true positives at each distinct score, and those scores, in descending order."""
    require(is_on_host(preds) and sample_weights is None and preds.shape == target.shape == (len(target),))
    scores, positives = _sorted(as_array(preds), target.numpy() == pos_label)
    firsts = np.flatnonzero(np.append(True, scores[1:] != scores[:-1]))[::-1]
    thresholds = scores[firsts]
    hits = len(positives) - positives.searchsorted(thresholds)
    return torch.from_numpy(len(scores) - firsts - hits), torch.from_numpy(hits), preds.new_tensor(thresholds)


def _area(score: Callable[..., float], binary: Original, state: Any, average: str | None) -> Tensor:
    """`score` gets a class's scores and those of its positive samples. `binary` is torchmetrics' for one class."""
    preds, target = state
    require(is_on_host(preds) and average != "micro")
    labels, is_multiclass = target.numpy(), preds.ndim > target.ndim
    if is_multiclass:
        sizes = np.bincount(labels, minlength=preds.shape[1])
        # NumPy sorts small integers by counting.
        members: Any = np.split(
            labels.astype(np.min_scalar_type(len(sizes))).argsort(kind="stable"), sizes.cumsum()[:-1]
        )
        require(sizes.all() or score is _auroc)
    else:
        members = _columns(torch.from_numpy(labels == 1), Tensor.numpy)
    areas, counts = [], []
    for column, chosen in zip(_columns(preds, as_array), members, strict=True):
        scores, positives = _sorted(column, chosen)
        if 0 < len(positives) < len(scores):
            areas.append(score(scores, positives))
        else:  # one sample gets the same value and warning from torchmetrics
            require(preds.ndim > 1 and preds.dtype == torch.float32)
            areas.append(binary(torch.zeros(1), torch.tensor([min(len(positives), 1)])).item())
        counts.append(len(positives))
    result = _averaged(torch.from_numpy(np.array(areas)), torch.tensor(counts), average).to(torch.get_default_dtype())
    return result if preds.ndim > 1 else result[0]


def _averaged(areas: Tensor, positives: Tensor, average: str | None) -> Tensor:
    if average == "weighted":
        return (areas * positives).sum() / positives.sum().clamp(min=1)
    require(average in ("macro", "none", None))
    return areas.mean() if average == "macro" else areas


def _columns(values: Tensor, to_array: Callable[[Tensor], np.ndarray]) -> Iterator[np.ndarray]:
    """Each class's values, in contiguous memory. Only a few classes are copied at a time."""
    for block in values.reshape(len(values), -1).split(_BLOCK_CLASSES, 1):
        rows = to_array(block)
        columns = np.empty(rows.T.shape, rows.dtype)
        for start in range(0, len(rows), _BLOCK_ROWS):
            columns[:, start : start + _BLOCK_ROWS] = rows[start : start + _BLOCK_ROWS].T
        yield from columns


def _sorted(scores: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All scores and the chosen ones, both in ascending order."""
    ordered = np.sort(scores)
    require(-np.inf < ordered[0] and ordered[-1] < np.inf)  # NaN sorts last
    return ordered, np.sort(scores[chosen])


def _auroc(scores: np.ndarray, positives: np.ndarray) -> float:
    """The Mann-Whitney statistic, in which a tie counts half."""
    count = len(positives)
    doubled_ranks = scores.searchsorted(positives).sum() + scores.searchsorted(positives, "right").sum()
    return (doubled_ranks - count * count) / (2 * count * (len(scores) - count))


def _average_precision(scores: np.ndarray, positives: np.ndarray) -> float:
    hits = len(positives) - positives.searchsorted(positives)
    return (hits / (len(scores) - scores.searchsorted(positives))).sum() / len(positives)
