"""A batch's accuracy, precision, recall and F1 from its counts, in a fifth of torchmetrics' operations."""

from typing import Any

from torch import Tensor
from torchmetrics import classification as stock

from ..unit import Delta
from .batch import Batch, shared

_DENOMINATORS: dict[type, int] = {
    stock.MulticlassAccuracy: 0,
    stock.MulticlassRecall: 0,
    stock.MulticlassPrecision: 1,
    stock.MulticlassF1Score: 2,
}


def batch_score(metric: Any, batch: Batch, counts: Delta) -> Tensor | None:
    which = _DENOMINATORS.get(type(metric))
    if which is None or metric.ignore_index is not None or metric.zero_division != 0:
        return None
    tp, fn = counts["tp"], counts["fn"]
    if metric.average == "micro":  # each miss is one false positive and one false negative, so all four are equal
        hits = tp.sum()
        return hits / (hits + fn.sum())
    if metric.average != "macro" or metric.top_k != 1:
        return None
    *denominators, classes_seen = _denominators(batch, tp, counts["fp"], fn)
    return (tp / denominators[which]).nansum() / classes_seen


@shared
def _denominators(batch: Batch, tp: Tensor, fp: Tensor, fn: Tensor) -> tuple[Tensor, ...]:
    true, predicted = tp + fn, tp + fp
    mean = (true + predicted) / 2
    return true, predicted, mean, mean.count_nonzero()
