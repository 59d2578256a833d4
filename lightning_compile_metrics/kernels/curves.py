"""Update kernels for the curve family: AUROC, average precision, ROC and precision-recall, exact or binned."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import classification as stock

from ..unit import Delta
from .batch import Batch, Check, are_tensors, has_more_values_than, out_of_range


def has_sorted_thresholds(metric: Any) -> bool:
    thresholds = getattr(metric, "thresholds", None)
    return not isinstance(thresholds, Tensor) or bool((thresholds.cpu().diff() >= 0).all())


def binary_curve(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    """For multilabel metrics too."""
    labels, ignore_index = getattr(metric, "num_labels", None), metric.ignore_index
    if not _has_scores_and_labels(preds, target) or preds.shape != target.shape:
        return None
    if getattr(metric, "normalization", "sigmoid") != "sigmoid":
        return None
    if labels is None:
        if metric.thresholds is None and ignore_index is not None:
            return None  # the state must hold the kept samples only, so its shape depends on the data
    elif preds.ndim < 2 or preds.shape[1] != labels:
        return None
    kept = None
    if metric.validate_args or metric.thresholds is not None:
        _, kept, found = batch.labels(target, 2, ignore_index)
        checks.append(Check(found, out_of_range("target", 2)))
    scores = batch.probabilities(preds, kept if labels is None else None, False)
    if metric.thresholds is None:
        return {"preds": [_rows(scores, labels)], "target": [_rows(target, labels).clone()]}
    columns = labels or 1
    weights = None if kept is None else _rows(kept, labels).reshape(-1, columns)
    positive = _rows(target == 1, labels).reshape(-1, columns)
    counts = _binned(_rows(scores, labels).reshape(-1, columns), positive, weights, metric.thresholds)
    return {"confmat": counts.reshape(metric.confmat.shape)}


def multiclass_curve(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    classes, ignore_index = metric.num_classes, metric.ignore_index
    if not _has_scores_and_labels(preds, target) or preds.shape != (len(target), classes, *target.shape[1:]):
        return None
    if metric.average == "micro" or (metric.thresholds is None and ignore_index is not None):
        return None
    target, rows = target.flatten(), _rows(preds, classes)
    if metric.thresholds is None:
        if metric.validate_args and len(target) > classes:
            checks.append(Check(has_more_values_than(target, classes), out_of_range("target", classes)))
        return {"preds": [batch.probabilities(rows, None, True)], "target": [target.clone()]}
    true, kept, found = batch.labels(target, classes, ignore_index)
    checks.append(Check(found, out_of_range("target", classes)))
    scores = batch.probabilities(rows, kept, True)
    positive = true.reshape(-1, 1) == torch.arange(classes, device=true.device)
    weights = None if kept is None else kept.reshape(-1, 1).expand_as(positive)
    return {"confmat": _binned(scores, positive, weights, metric.thresholds)}


def _has_scores_and_labels(preds: Tensor, target: Tensor) -> bool:
    return are_tensors(preds, target) and preds.is_floating_point() and target.dtype in (torch.int64, torch.int32)


def _rows(values: Tensor, columns: int | None) -> Tensor:
    """Extra dimensions become more samples."""
    if columns is None:
        return values.flatten()
    return values if values.ndim == 2 else values.movedim(1, -1).reshape(-1, columns)


def _binned(scores: Tensor, positive: Tensor, weights: Tensor | None, thresholds: Tensor) -> Tensor:
    """A confusion matrix per threshold and column, from a histogram instead of one comparison per threshold."""
    columns, bins = scores.shape[1], len(thresholds) + 1
    dtype = torch.promote_types(scores.dtype, thresholds.dtype)
    comparable = scores.to(dtype).nan_to_num(nan=-torch.inf).contiguous()
    reached = torch.bucketize(comparable, thresholds.to(dtype), right=True)
    cells = (reached * columns + torch.arange(columns, device=scores.device)) * 2 + positive
    amounts = torch.ones_like(cells) if weights is None else weights.long()
    histogram = cells.new_zeros(bins * columns * 2).scatter_add_(0, cells.flatten(), amounts.flatten())
    below = histogram.view(bins, columns, 2).cumsum(0)
    return torch.stack([below[:-1], below[-1] - below[:-1]], -1)


UPDATES = {
    stock.BinaryPrecisionRecallCurve.update: binary_curve,
    stock.MultilabelPrecisionRecallCurve.update: binary_curve,
    stock.MulticlassPrecisionRecallCurve.update: multiclass_curve,
}
