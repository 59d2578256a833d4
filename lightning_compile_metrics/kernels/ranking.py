"""Compute kernels for exact AUROC, average precision and their curves.

torchmetrics sorts each class's scores together with their indices. Sorting the values alone is many times faster, and
the rank of each positive sample is then one binary search away.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchmetrics import classification as stock
from torchmetrics.utilities import dim_zero_cat

Column = tuple[Tensor, Tensor]
"""One class's scores, and those of its positive samples, both in ascending order."""

_MIN_SAMPLES = 256  # below this, torchmetrics' fewer calls win
_BLOCK_ROWS = 512


def area(score: Callable[[Column], float | Tensor], metric: Any) -> Tensor | None:
    average = getattr(metric, "average", "macro")
    if getattr(metric, "max_fpr", None) is not None or average == "micro" or not (columns := _columns(metric)):
        return None
    positives = [len(column[1]) for column in columns]
    if any(count in (0, len(column[0])) for count, column in zip(positives, columns, strict=True)):
        if score is not _auroc or len(columns) == 1:
            return None  # what torchmetrics returns and says here depends on the task
        warnings.warn("A class has no positive or no negative samples in targets. Its AUROC is 0.", stacklevel=2)
    device = columns[0][0].device
    scores = torch.stack([torch.as_tensor(score(column), dtype=torch.float64, device=device) for column in columns])
    if average == "weighted":
        weights = torch.tensor(positives, device=device)
        scores = (scores * weights).sum() / weights.sum().clamp(min=1)
    elif average == "macro":
        scores = scores.mean()
    return scores.to(torch.get_default_dtype()).squeeze()


def curve(points: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]], metric: Any) -> Any:
    if getattr(metric, "average", None) is not None or not (columns := _columns(metric)):
        return None
    if any(len(positives) in (0, len(scores)) or scores[0] == scores[-1] for scores, positives in columns):
        return None
    curves = []
    for scores, positives in columns:
        thresholds, counts = scores.unique_consecutive(return_counts=True)
        true_positives = len(positives) - torch.searchsorted(positives, thresholds)
        false_positives = len(scores) - counts.cumsum(0) + counts - true_positives
        curves.append(points(true_positives, false_positives, thresholds.to(metric.preds[0].dtype)))
    is_binary = isinstance(metric, stock.BinaryPrecisionRecallCurve)
    return curves[0] if is_binary else tuple(map(list, zip(*curves, strict=True)))


def _auroc(column: Column) -> float | Tensor:
    scores, positives = column
    count, negatives = len(positives), len(scores) - len(positives)
    if not count or not negatives:
        return 0.0
    # Twice the Mann-Whitney statistic, in which a tie counts half.
    doubled_ranks = torch.searchsorted(scores, positives) + torch.searchsorted(scores, positives, right=True)
    return (doubled_ranks.sum() - count * count).double() / (2 * count * negatives)


def _average_precision(column: Column) -> Tensor:
    scores, positives = column
    true_positives = len(positives) - torch.searchsorted(positives, positives)
    return (true_positives.double() / (len(scores) - torch.searchsorted(scores, positives))).mean()


def _roc_points(tp: Tensor, fp: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    return _append(fp / fp[0], 0).flip(0), _append(tp / tp[0], 0).flip(0), _append(thresholds, 1).flip(0)


def _precision_recall_points(tp: Tensor, fp: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    return _append(tp / (tp + fp), 1), _append(tp / tp[0], 0), thresholds


def _append(values: Tensor, last: float) -> Tensor:
    return torch.cat([values, values.new_full((1,), last)])


def _columns(metric: Any) -> list[Column] | None:
    if metric.thresholds is not None or not len(metric.preds):
        return None
    target = dim_zero_cat(metric.target)
    if len(target) < _MIN_SAMPLES or target.device.type in ("xla", "mps"):
        return None
    if hasattr(metric, "num_labels") and metric.ignore_index is not None:
        return None
    by_class = _transposed(metric.preds if isinstance(metric.preds, list) else [metric.preds], len(target))
    if hasattr(metric, "num_classes"):
        if target.min() < 0 or target.max() >= metric.num_classes:
            return None
        target = target.long()
        own_scores = by_class.gather(0, target.unsqueeze(0))[0]
        positives = list(own_scores[target.argsort()].split(target.bincount(minlength=len(by_class)).tolist()))
    else:
        is_positive = (target.reshape(len(target), -1) == 1).T
        positives = [scores[mask] for scores, mask in zip(by_class, is_positive, strict=True)]
    by_class = _sorted(by_class)
    if not by_class[:, [0, -1]].isfinite().all():  # NaN sorts last
        return None
    return list(zip(by_class, map(_sorted, positives), strict=True))


def _transposed(chunks: list[Tensor], samples: int) -> Tensor:
    """All scores with one row per class, copied in blocks that fit the cache."""
    dtype = torch.float64 if any(chunk.dtype == torch.float64 for chunk in chunks) else torch.float32
    by_class = chunks[0].new_empty((chunks[0].shape[1:].numel(), samples), dtype=dtype)
    start = 0
    for chunk in chunks:
        for block in chunk.split(_BLOCK_ROWS) if chunk.is_cpu and chunk.ndim > 1 else [chunk]:
            by_class[:, start : start + len(block)] = block.reshape(len(block), len(by_class)).T
            start += len(block)
    return by_class


def _sorted(values: Tensor) -> Tensor:
    """Sort along the last dimension. On the CPU that is done in place, by NumPy's vectorised sort."""
    if not values.is_cpu:
        return values.sort().values
    values.numpy().sort()
    return values


COMPUTES: dict[type, Callable[[Any], Any]] = {
    getattr(stock, task + name): kernel
    for task in ("Binary", "Multiclass", "Multilabel")
    for name, kernel in {
        "AUROC": partial(area, _auroc),
        "AveragePrecision": partial(area, _average_precision),
        "ROC": partial(curve, _roc_points),
        "PrecisionRecallCurve": partial(curve, _precision_recall_points),
    }.items()
}
