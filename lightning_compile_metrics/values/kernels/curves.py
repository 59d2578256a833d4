"""Update kernels for the curve family: AUROC, average precision, ROC and precision-recall, exact or binned."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock

from .batch import Batch, are_tensors, as_rows, require
from .increments import StateDict
from .raw_scores import is_ranked, rankable

ROW_GROUPS = "row_groups"
"""The state that holds the group of each stored score."""


def has_sorted_thresholds(metric: Metric) -> bool:
    thresholds = getattr(metric, "thresholds", None)
    return not isinstance(thresholds, Tensor) or bool((thresholds.cpu().diff() >= 0).all())


def binary_curve(
    metric: stock.BinaryPrecisionRecallCurve | stock.MultilabelPrecisionRecallCurve,
    batch: Batch,
    preds: Tensor,
    target: Tensor,
) -> StateDict:
    """For multilabel metrics too."""
    labels, ignore_index, thresholds = vars(metric).get("num_labels"), metric.ignore_index, metric.thresholds
    require(_has_scores_and_labels(preds, target) and preds.shape == target.shape)
    require(vars(metric).get("normalization", "sigmoid") == "sigmoid")
    if labels is None:  # with ignored samples, the shape of an exact curve's state depends on the data
        require(thresholds is not None or ignore_index is None)
    else:
        require(preds.shape[1:2] == (labels,))
    kept = None
    if metric.validate_args or thresholds is not None:
        kept = batch.labels(target, 2, ignore_index, "target")[1]
    if not isinstance(thresholds, Tensor):
        return _stored(batch, as_rows(_exact_scores(metric, batch, preds, False), labels), as_rows(target, labels))
    scores = batch.probabilities(preds, kept if labels is None else None, False)
    columns = labels or 1
    weights = None if kept is None else as_rows(kept, labels).reshape(-1, columns)
    positive = as_rows(target == 1, labels).reshape(-1, columns)
    counts = _binned(batch, as_rows(scores, labels).reshape(-1, columns), positive, weights, thresholds)
    return {"confmat": counts if labels else counts.squeeze(-3)}


def multiclass_curve(
    metric: stock.MulticlassPrecisionRecallCurve, batch: Batch, preds: Tensor, target: Tensor
) -> StateDict:
    classes, ignore_index, thresholds = metric.num_classes, metric.ignore_index, metric.thresholds
    require(_has_scores_and_labels(preds, target) and preds.shape == (len(target), classes, *target.shape[1:]))
    require(metric.average != "micro" and (thresholds is not None or ignore_index is None))
    target, rows = target.flatten(), as_rows(preds, classes)
    if not isinstance(thresholds, Tensor):
        if metric.validate_args and len(target) > classes:  # torchmetrics rejects nothing in a smaller batch
            batch.labels(target, classes, None, "target")
        return _stored(batch, _exact_scores(metric, batch, rows, True), target)
    true, kept = batch.labels(target, classes, ignore_index, "target")
    scores = batch.probabilities(rows, kept, True)
    positive = true.reshape(-1, 1) == torch.arange(classes, device=true.device)
    weights = None if kept is None else kept.reshape(-1, 1).expand_as(positive)
    return {"confmat": _binned(batch, scores, positive, weights, thresholds)}


def _has_scores_and_labels(preds: Tensor, target: Tensor) -> bool:
    return are_tensors(preds, target) and preds.is_floating_point() and target.dtype in (torch.int64, torch.int32)


def _exact_scores(metric: Metric, batch: Batch, scores: Tensor, softmax: bool) -> Tensor:
    return rankable(batch, scores, softmax) if is_ranked(metric) else batch.probabilities(scores, None, softmax)


def _stored(batch: Batch, scores: Tensor, target: Tensor) -> StateDict:
    stored = {"preds": [scores], "target": [target.clone()]}
    if batch.groups:
        indices = batch.groups.indices
        stored[ROW_GROUPS] = [indices.unsqueeze(1).expand(-1, len(scores) // len(indices)).flatten()]
    return stored


def _binned(batch: Batch, scores: Tensor, positive: Tensor, weights: Tensor | None, thresholds: Tensor) -> Tensor:
    """A confusion matrix per threshold and column, from a histogram instead of one comparison per threshold."""
    columns, bins = scores.shape[1], len(thresholds) + 1
    dtype = torch.promote_types(scores.dtype, thresholds.dtype)
    comparable = scores.to(dtype).nan_to_num(nan=-torch.inf).contiguous()
    reached = torch.bucketize(comparable, thresholds.to(dtype), right=True)
    cells = (reached * columns + torch.arange(columns, device=scores.device)) * 2 + positive
    amounts = torch.ones_like(cells) if weights is None else weights.long()
    size = bins * columns * 2
    histogram = batch.zeros(size, cells.device).scatter_add(0, batch.placed(cells.flatten(), size), amounts.flatten())
    below = histogram.view(*[-1] * bool(batch.groups), bins, columns, 2).cumsum(-3)
    return torch.stack([below[..., :-1, :, :], below[..., -1:, :, :] - below[..., :-1, :, :]], -1)


UPDATES = {
    stock.BinaryPrecisionRecallCurve.update: binary_curve,
    stock.MultilabelPrecisionRecallCurve.update: binary_curve,
    stock.MulticlassPrecisionRecallCurve.update: multiclass_curve,
}
