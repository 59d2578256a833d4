"""Update kernels for the stat-scores family (accuracy, precision, recall, F1, ...) and for confusion matrices."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import classification as stock

from .batch import (
    SMALL,
    Batch,
    UnsupportedInput,
    are_tensors,
    constant,
    is_on_host,
    require,
    shared,
)
from .best_classes import best_k_classes, shared_best_class
from .increments import Scattered, StateDict
from .waiting import Increment, Uncounted, can_wait_as_scores

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_Binary = (
    stock.BinaryStatScores | stock.MultilabelStatScores | stock.BinaryConfusionMatrix | stock.MultilabelConfusionMatrix
)


class StatCounter(NamedTuple):
    """The stat scores of labels, given scores, the predicted labels, or the `top_k` best. Equal ones count alike."""

    classes: int
    top_k: int
    is_micro: bool
    ignore_index: int | None

    def best(self, batch: Batch, scores: Tensor, target: Tensor) -> Tensor:
        # The two break ties differently, so neither can stand in for the other.
        return (
            shared_best_class(batch, scores) if self.top_k == 1 else best_k_classes(batch, scores, target, self.top_k)
        )

    def __call__(self, batch: Batch, preds: Tensor, target: Tensor) -> StateDict:
        classes = self.classes
        predicted = self.best(batch, preds, target) if preds.is_floating_point() else preds
        if self.is_micro:
            return _micro_counts(batch, predicted, target, classes, self.ignore_index)
        predicted, true, weights = _label_pairs(batch, predicted, target, classes, self.ignore_index)
        hits = (predicted == true) * weights
        misses, zeros, true = weights - hits, batch.zeros(classes, true.device), batch.placed(true, classes)
        tp, fn = zeros.scatter_add(0, true, hits), zeros.scatter_add(0, true, misses)
        fp = zeros.scatter_add(0, batch.placed(predicted, classes), misses)
        if batch.groups:
            tp, fp, fn = tp.view(-1, classes), fp.view(-1, classes), fn.view(-1, classes)
        return {"tp": tp, "fp": fp, "fn": fn, "tn": batch.summed(weights).sub(tp).sub_(fp).sub_(fn)}


def multiclass_stat_scores(
    metric: stock.MulticlassStatScores, batch: Batch, preds: Tensor, target: Tensor
) -> Increment:
    classes, top_k, ignore_index = metric.num_classes, metric.top_k, metric.ignore_index
    if classes is None or metric.multidim_average != "global":
        raise UnsupportedInput
    count = StatCounter(classes, top_k, top_k == 1 and metric.average == "micro", ignore_index)
    if later := _waiting(batch, preds, target, classes, ignore_index):
        work, scores, labels = later
        return Uncounted(count, work, count.best(batch, preds, target) if scores is None else scores, labels)
    if preds.ndim > target.ndim:
        return count(batch, preds, target)
    require(top_k <= 1)
    if not count.is_micro or is_on_host(target):  # a micro average takes a label out of range for a miss
        preds = _checked_predictions(batch, preds, target, classes, ignore_index)
    return count(batch, preds, target)


def multiclass_confusion(
    metric: stock.MulticlassConfusionMatrix, batch: Batch, preds: Tensor, target: Tensor
) -> StateDict:
    classes, ignore_index = metric.num_classes, metric.ignore_index
    check_fit(preds, target, classes)
    if preds.ndim > target.ndim:
        preds = shared_best_class(batch, preds)
    else:
        preds = _checked_predictions(batch, preds, target, classes, ignore_index)
    predicted, true, weights = _label_pairs(batch, preds, target, classes, ignore_index)
    return {"confmat": Scattered(batch.placed(predicted.add(true, alpha=classes), classes**2), weights)}


def binary_stat_scores(metric: _Binary, batch: Batch, preds: Tensor, target: Tensor) -> StateDict:
    """For multilabel metrics too."""
    require(metric.multidim_average == "global")
    labels = vars(metric).get("num_labels")
    cells = _binary_cells(metric, batch, preds, target, labels, False)
    counts = batch.zeros(4 * (labels or 1), target.device).scatter_add(0, *cells)
    tn, fp, fn, tp = (counts.view(-1, labels or 1, 4) if batch.groups else counts.view(-1, 4)).unbind(-1)
    return {"tp": tp, "fp": fp, "fn": fn, "tn": tn}


def binary_confusion(metric: _Binary, batch: Batch, preds: Tensor, target: Tensor) -> StateDict:
    """For multilabel matrices too. Only the binary one leaves ignored samples out of its guess about logits."""
    labels = vars(metric).get("num_labels")
    require(labels is None or not torch.is_floating_point(target))  # which torchmetrics rejects
    return {"confmat": _binary_cells(metric, batch, preds, target, labels, labels is None)}


@shared
def _waiting(
    batch: Batch, preds: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> tuple[Batch, Tensor | None, Tensor] | None:
    """For a batch that is to be counted later: the work on it, and copies of its labels and perhaps of its scores."""
    check_fit(preds, target, classes)
    if is_on_host(target):  # so that a bad one is rejected at once
        batch.labels(target, classes, ignore_index, "target")
    if preds.ndim != 2 or target.ndim != 1 or target.numel() > SMALL:
        return None
    scores = preds.detach().clone() if not batch.is_scored and can_wait_as_scores(preds) else None
    return Batch(batch.groups), scores, target.clone()


def check_fit(preds: Tensor, target: Tensor, classes: int) -> None:
    require(are_tensors(preds, target) and target.dtype in _INTEGERS)
    shape, are_scores = target.shape, preds.is_floating_point()
    require(preds.shape == ((shape[0], classes, *shape[1:]) if are_scores else shape))
    require(are_scores or preds.dtype in _INTEGERS)


def _micro_counts(batch: Batch, predicted: Tensor, target: Tensor, classes: int, ignore_index: int | None) -> StateDict:
    hits, shape = predicted == target, (-1, 1) if batch.groups else (1,)
    if ignore_index is None:
        total = batch.counted(target.numel())
        total = constant(total, 1, target.device) if isinstance(total, int) else total.view(shape)
    else:
        kept = target != ignore_index
        hits, total = hits & kept, batch.summed(kept).view(shape)
    tp = batch.summed(hits).view(shape)
    misses = total - tp
    return {"tp": tp, "fp": misses, "fn": misses, "tn": tp.add(total, alpha=classes - 2)}


def _checked_predictions(batch: Batch, preds: Tensor, target: Tensor, classes: int, ignore_index: int | None) -> Tensor:
    counting = preds if ignore_index is None else preds.masked_fill(target == ignore_index, 0)
    return batch.labels(counting, classes, None, "preds")[0]


def _label_pairs(
    batch: Batch, predicted: Tensor, target: Tensor, classes: int, ignore_index: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Flat predicted and true labels, and a weight of 1 or 0 for each pair."""
    true, kept = batch.labels(target, classes, ignore_index, "target")
    if predicted.ndim > true.ndim:  # the true class if it is among the best, else the best
        predicted = torch.where((predicted == true.unsqueeze(1)).any(1), true, predicted.select(1, 0))
    if true.ndim > 1:
        predicted, true = predicted.flatten(), true.flatten()
    return predicted, true, _weights(kept, true)


def _binary_cells(
    metric: _Binary,
    batch: Batch,
    preds: Tensor,
    target: Tensor,
    labels: int | None,
    guess_from_kept: bool,
) -> Scattered:
    """Each sample's place in a flat array of one 2 x 2 confusion matrix per label."""
    require(metric.validate_args and are_tensors(preds, target) and preds.shape == target.shape)
    require(batch.groups or not is_on_host(target) or target.numel() <= 8 * SMALL)  # the fast functions then win
    require(labels is None or preds.shape[1:2] == (labels,))
    true, kept = batch.labels(target, 2, metric.ignore_index, "target")
    if preds.is_floating_point():
        predicted = batch.probabilities(preds, kept if guess_from_kept else None, False) > metric.threshold
    else:
        predicted = batch.labels(preds, 2, None, "preds")[0]
    cells = torch.add(predicted, true, alpha=2)
    if labels is not None:
        cells += torch.arange(0, 4 * labels, 4, device=cells.device).view(-1, *[1] * (cells.ndim - 2))
    return Scattered(batch.placed(cells.flatten(), 4 * (labels or 1)), _weights(kept, cells))


def _weights(kept: Tensor | None, like: Tensor) -> Tensor:
    return constant(1, like.numel(), like.device) if kept is None else kept.flatten().long()


UPDATES = {
    stock.BinaryStatScores.update: binary_stat_scores,
    stock.MultilabelStatScores.update: binary_stat_scores,
    stock.MulticlassStatScores.update: multiclass_stat_scores,
    stock.BinaryConfusionMatrix.update: binary_confusion,
    stock.MultilabelConfusionMatrix.update: binary_confusion,
    stock.MulticlassConfusionMatrix.update: multiclass_confusion,
}
