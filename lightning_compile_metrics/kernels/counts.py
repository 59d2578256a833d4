"""Update kernels for the stat-scores family (accuracy, precision, recall, F1, ...) and for confusion matrices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import classification as stock

from ..unit import Delta, Scattered
from .batch import SMALL, Batch, Check, are_tensors, constant, has_more_values_than, out_of_range
from .best_classes import best_class, best_k_classes
from .waiting import Uncounted, can_wait_as_scores, kept_for_later


class Counter(NamedTuple):
    """The stat scores of labels, given scores, the predicted labels, or the `top_k` best."""

    classes: int
    top_k: int
    is_micro: bool
    ignore_index: int | None

    def best(self, batch: Batch, scores: Tensor, target: Tensor) -> Tensor:
        # The two break ties differently, so neither can stand in for the other.
        return best_class(batch, scores) if self.top_k == 1 else best_k_classes(batch, scores, target, self.top_k)

    def __call__(self, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta:
        predicted = self.best(batch, preds, target) if preds.is_floating_point() else preds
        if self.is_micro:
            return _micro_counts(predicted, target, self.classes, self.ignore_index)
        predicted, true, weights = _label_pairs(batch, checks, predicted, target, self.classes, self.ignore_index)
        zeros = constant(0, self.classes, true.device)
        hits = (predicted == true) * weights
        misses = weights - hits
        tp = zeros.scatter_add(0, true, hits)
        fp, fn = zeros.scatter_add(0, predicted, misses), zeros.scatter_add(0, true, misses)
        total = constant(true.numel(), 1, true.device) if self.ignore_index is None else weights.sum()
        return {"tp": tp, "fp": fp, "fn": fn, "tn": total.sub(tp).sub_(fp).sub_(fn)}


def multiclass_stat_scores(
    metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor
) -> Delta | Uncounted | None:
    classes, top_k, ignore_index = metric.num_classes, metric.top_k, metric.ignore_index
    if metric.multidim_average != "global" or not _fits_multiclass(preds, target, classes):
        return None
    count = Counter(classes, top_k, top_k == 1 and metric.average == "micro", ignore_index)
    if preds.ndim > target.ndim:
        if not (batch.may_wait and target.ndim == 1 and target.numel() <= SMALL):
            return count(batch, checks, preds, target)
        if not can_wait_as_scores(preds):
            preds = count.best(batch, preds, target)
        return Uncounted(count, *kept_for_later(batch, preds, target))
    if top_k > 1:
        return None
    if not count.is_micro:
        preds = _checked_predictions(batch, checks, preds, target, classes, ignore_index)
    elif metric.validate_args:  # here torchmetrics takes a label out of range for a miss, unless there are too many
        for name, values in (("preds", preds), ("target", target)):
            too_many = has_more_values_than(values, classes + (ignore_index is not None))
            checks.append(Check(too_many, out_of_range(name, classes)))
    return count(batch, checks, preds, target)


def multiclass_confusion(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    classes, ignore_index = metric.num_classes, metric.ignore_index
    if not _fits_multiclass(preds, target, classes):
        return None
    if preds.ndim > target.ndim:
        preds = best_class(batch, preds)
    else:
        preds = _checked_predictions(batch, checks, preds, target, classes, ignore_index)
    predicted, true, weights = _label_pairs(batch, checks, preds, target, classes, ignore_index)
    return {"confmat": Scattered(predicted.add(true, alpha=classes), weights)}


def binary_stat_scores(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    """For multilabel metrics too."""
    labels = vars(metric).get("num_labels")
    cells = (
        _binary_cells(metric, batch, checks, preds, target, labels, False)
        if metric.multidim_average == "global"
        else None
    )
    if cells is None:
        return None
    counts = constant(0, 4 * (labels or 1), target.device).scatter_add(0, *cells)
    tn, fp, fn, tp = counts.view(-1, 4).unbind(1)
    return {"tp": tp, "fp": fp, "fn": fn, "tn": tn}


def binary_confusion(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    """For multilabel matrices too. Only the binary one leaves ignored samples out of its guess about logits."""
    labels = vars(metric).get("num_labels")
    cells = _binary_cells(metric, batch, checks, preds, target, labels, labels is None)
    return None if cells is None else {"confmat": cells}


def _fits_multiclass(preds: Tensor, target: Tensor, classes: int | None) -> bool:
    if classes is None or not are_tensors(preds, target) or target.dtype not in _INTEGERS:
        return False
    shape = target.shape
    if preds.is_floating_point():
        return preds.shape == (shape[0], classes, *shape[1:])
    return preds.shape == shape and preds.dtype in _INTEGERS


def _micro_counts(predicted: Tensor, target: Tensor, classes: int, ignore_index: int | None) -> Delta:
    if ignore_index is None:
        tp = (predicted == target).count_nonzero()
        total, rest = constant(target.numel(), 1, tp.device), constant(target.numel() * (classes - 2), 1, tp.device)
    else:
        kept = target != ignore_index
        tp, total = ((predicted == target) & kept).count_nonzero(), kept.count_nonzero().view(1)
        rest = total * (classes - 2)
    misses = total - tp
    return {"tp": tp.view(1), "fp": misses, "fn": misses, "tn": rest + tp}


def _checked_predictions(
    batch: Batch, checks: list[Check], preds: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> Tensor:
    predicted, _, found = batch.labels(preds, classes, None)
    checks.append(
        Check(found if ignore_index is None else found & (target != ignore_index), out_of_range("preds", classes))
    )
    return predicted


def _label_pairs(
    batch: Batch, checks: list[Check], predicted: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Flat predicted and true labels, and a weight of 1 or 0 for each pair."""
    true, kept, found = batch.labels(target, classes, ignore_index)
    checks.append(Check(found, out_of_range("target", classes)))
    if predicted.ndim > true.ndim:  # the true class if it is among the best, else the best
        predicted = torch.where((predicted == true.unsqueeze(1)).any(1), true, predicted.select(1, 0))
    if true.ndim > 1:
        predicted, true = predicted.flatten(), true.flatten()
    return predicted, true, _weights(kept, true)


def _binary_cells(
    metric: Any,
    batch: Batch,
    checks: list[Check],
    preds: Tensor,
    target: Tensor,
    labels: int | None,
    guess_from_kept: bool,
) -> Scattered | None:
    """Each sample's place in a flat array of one 2 x 2 confusion matrix per label."""
    if not metric.validate_args or not are_tensors(preds, target) or preds.shape != target.shape:
        return None
    if target.is_floating_point() or (labels is not None and (preds.ndim < 2 or preds.shape[1] != labels)):
        return None
    true, kept, found = batch.labels(target, 2, metric.ignore_index)
    checks.append(Check(found, out_of_range("target", 2)))
    if preds.is_floating_point():
        predicted = batch.probabilities(preds, kept if guess_from_kept else None, False) > metric.threshold
    else:
        predicted, _, found = batch.labels(preds, 2, None)
        checks.append(Check(found, out_of_range("preds", 2)))
    cells = torch.add(predicted, true, alpha=2)
    if labels is not None:
        cells += torch.arange(0, 4 * labels, 4, device=cells.device).view(-1, *[1] * (cells.ndim - 2))
    return Scattered(cells.flatten(), _weights(kept, cells))


def _weights(kept: Tensor | None, like: Tensor) -> Tensor:
    return constant(1, like.numel(), like.device) if kept is None else kept.flatten().long()


_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

UPDATES: dict[Any, Any] = {
    stock.BinaryStatScores.update: binary_stat_scores,
    stock.MultilabelStatScores.update: binary_stat_scores,
    stock.MulticlassStatScores.update: multiclass_stat_scores,
    stock.BinaryConfusionMatrix.update: binary_confusion,
    stock.MultilabelConfusionMatrix.update: binary_confusion,
    stock.MulticlassConfusionMatrix.update: multiclass_confusion,
}
