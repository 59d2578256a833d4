"""Update kernels for the stat-scores family (accuracy, precision, recall, F1, ...) and for confusion matrices."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import classification as stock

from ..unit import Delta, Scattered
from .batch import Batch, Checks, are_tensors, not_binary, out_of_range, shared


def multiclass_stat_scores(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    classes, top_k, ignore_index = metric.num_classes, metric.top_k, metric.ignore_index
    if metric.multidim_average != "global" or not _fits_multiclass(batch, preds, target, classes):
        return None
    has_scores = preds.ndim > target.ndim
    if top_k == 1 and metric.average == "micro":
        if metric.validate_args and not has_scores:
            for name, values in (("preds", preds), ("target", target)):
                too_many = batch.has_more_values_than(values, classes + (ignore_index is not None))
                checks.flag(too_many, out_of_range(name, classes))
        return _micro_counts(batch, preds, target, classes, ignore_index)
    if top_k > 1 and not has_scores:
        return None
    delta, findings = _class_counts(batch, preds, target, classes, top_k, ignore_index)
    for found, text in findings:
        checks.flag(found, text)
    return delta


def multiclass_confusion(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    classes = metric.num_classes
    if not _fits_multiclass(batch, preds, target, classes):
        return None
    predicted, true, weights, findings = _label_pairs(batch, preds, target, classes, 1, metric.ignore_index)
    for found, text in findings:
        checks.flag(found, text)
    return {"confmat": Scattered(predicted.add(true, alpha=classes), weights)}


def binary_stat_scores(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    if metric.multidim_average != "global" or not _checked_binary(metric, batch, checks, preds, target):
        return None
    per_label = hasattr(metric, "num_labels")
    return _binary_counts(batch, preds, target, metric.threshold, metric.ignore_index, per_label, False)


def binary_confusion(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    if not metric.validate_args or not _checked_binary(metric, batch, checks, preds, target):
        return None
    per_label, ignore_index = hasattr(metric, "num_labels"), metric.ignore_index
    # Only the binary matrix leaves ignored samples out when it guesses whether the scores are logits.
    guess_from_kept = not per_label and ignore_index is not None
    counts = _binary_counts(batch, preds, target, metric.threshold, ignore_index, per_label, guess_from_kept)
    cells = torch.stack([counts["tn"], counts["fp"], counts["fn"], counts["tp"]], -1)
    return {"confmat": cells.reshape(metric.confmat.shape)}


@shared
def _fits_multiclass(batch: Batch, preds: Tensor, target: Tensor, classes: int | None) -> bool:
    if classes is None or not are_tensors(preds, target) or target.is_floating_point() or target.dtype == torch.bool:
        return False
    if preds.is_floating_point():
        return preds.shape == (target.shape[0], classes, *target.shape[1:])
    return preds.shape == target.shape and preds.dtype != torch.bool


@shared
def _top_class(batch: Batch, scores: Tensor) -> Tensor:
    return scores.argmax(1)


@shared
def _micro_counts(batch: Batch, preds: Tensor, target: Tensor, classes: int, ignore_index: int | None) -> Delta:
    hits = (_top_class(batch, preds) if preds.ndim > target.ndim else preds) == target
    kept = batch.kept(target, ignore_index)
    total = target.numel() if kept is None else kept.sum()
    tp = (hits if kept is None else hits & kept).sum().view(1)
    misses = total - tp
    return {"tp": tp, "fp": misses, "fn": misses, "tn": tp + total * (classes - 2)}


@shared
def _label_pairs(
    batch: Batch, preds: Tensor, target: Tensor, classes: int, top_k: int, ignore_index: int | None
) -> tuple[Tensor, Tensor, Tensor, list[tuple[Tensor, str]]]:
    """Flat predicted and true labels, a weight of 1 or 0 for each pair, and the checks on their range."""
    kept = batch.kept(target, ignore_index)
    true, found = batch.labels(target, classes, kept)
    findings = [(found, out_of_range("target", classes))]
    if preds.ndim == target.ndim:
        predicted, found = batch.labels(preds, classes, kept)
        findings.append((found, out_of_range("preds", classes)))
    elif top_k == 1:
        predicted = _top_class(batch, preds)
    else:  # the true class if it is among the best, else the best
        best = preds.topk(top_k, dim=1).indices
        predicted = torch.where((best == true.unsqueeze(1)).any(1), true, best.select(1, 0))
    weights = torch.ones_like(true) if kept is None else kept.long()
    if true.ndim > 1:
        predicted, true, weights = predicted.flatten(), true.flatten(), weights.flatten()
    return predicted, true, weights, findings


@shared
def _class_counts(
    batch: Batch, preds: Tensor, target: Tensor, classes: int, top_k: int, ignore_index: int | None
) -> tuple[Delta, list[tuple[Tensor, str]]]:
    predicted, true, weights, findings = _label_pairs(batch, preds, target, classes, top_k, ignore_index)
    zeros = true.new_zeros(classes)
    hits = (predicted == true) * weights
    tp = zeros.scatter_add(0, true, hits)
    misses = weights - hits
    fp, fn = zeros.scatter_add(0, predicted, misses), zeros.scatter_add(0, true, misses)
    total = len(true) if ignore_index is None else weights.sum()
    return {"tp": tp, "fp": fp, "fn": fn, "tn": total - (tp + fp + fn)}, findings


def _checked_binary(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> bool:
    """For binary and multilabel input: whether it has a known form. If so, its values get checked."""
    if not are_tensors(preds, target) or preds.shape != target.shape or target.is_floating_point():
        return False
    if hasattr(metric, "num_labels") and (preds.ndim < 2 or preds.shape[1] != metric.num_labels):
        return False
    if metric.ignore_index is not None and target.dtype in (torch.bool, torch.uint8):
        return False
    if not preds.is_floating_point():
        if not metric.validate_args:
            return False
        checks.flag(batch.is_not_binary(preds, None), not_binary("preds"))
    if metric.validate_args:
        checks.flag(batch.is_not_binary(target, metric.ignore_index), not_binary("target"))
    return True


@shared
def _binary_counts(
    batch: Batch,
    preds: Tensor,
    target: Tensor,
    threshold: float,
    ignore_index: int | None,
    per_label: bool,
    guess_from_kept: bool,
) -> Delta:
    kept = batch.kept(target, ignore_index)
    if preds.is_floating_point():
        predicted = batch.probabilities(batch.detached(preds), kept if guess_from_kept else None, False) > threshold
    else:
        predicted = preds == 1
    positive, negative = target == 1, target == 0
    if kept is not None and ignore_index in (0, 1):
        positive, negative = positive & kept, negative & kept
    cells = torch.stack([positive & predicted, negative & predicted, positive, negative])
    sums = cells.sum([1, *range(3, cells.ndim)]) if per_label else cells.reshape(4, 1, -1).sum(2)
    tp, fp, positives, negatives = sums.unbind()
    return {"tp": tp, "fp": fp, "fn": positives - tp, "tn": negatives - fp}


UPDATES = {
    stock.BinaryStatScores.update: binary_stat_scores,
    stock.MultilabelStatScores.update: binary_stat_scores,
    stock.MulticlassStatScores.update: multiclass_stat_scores,
    stock.BinaryConfusionMatrix.update: binary_confusion,
    stock.MultilabelConfusionMatrix.update: binary_confusion,
    stock.MulticlassConfusionMatrix.update: multiclass_confusion,
}
