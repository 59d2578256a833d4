"""A batch's accuracy, precision, recall and F1 from its labels, in a tenth of torchmetrics' operations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock

from ..._compat.torchmetrics_functions import is_as_tested
from .batch import Batch, constant, shared
from .waiting import Uncounted

Score = Callable[[Batch, Uncounted], Tensor]

_DENOMINATORS: dict[type, int] = {
    stock.MulticlassAccuracy: 0,
    stock.MulticlassRecall: 0,
    stock.MulticlassPrecision: 1,
    stock.MulticlassF1Score: 2,
}


def score_kernel(metric: Metric) -> Score | None:
    """The shortcut to this metric's value for one batch, if there is one."""
    which, setting = _DENOMINATORS.get(type(metric)), vars(metric).get
    if which is None or setting("ignore_index") is not None or setting("zero_division") != 0:
        return None
    if not is_as_tested(type(metric).compute):
        return None
    if setting("average") == "micro":
        return _micro
    return partial(_macro, which) if setting("average") == "macro" and setting("top_k") == 1 else None


def _micro(batch: Batch, labels: Uncounted) -> Tensor:
    """Each miss is one false positive and one false negative, so all four scores are equal."""
    predicted, target = labels.preds, labels.target
    return (predicted == (target if predicted.ndim == 1 else target.unsqueeze(1))).sum() / target.numel()


def _macro(which: int, batch: Batch, labels: Uncounted) -> Tensor:
    return _macro_scores(batch, labels.preds, labels.target, labels.counter.classes)[which]


@shared
def _macro_scores(batch: Batch, predicted: Tensor, target: Tensor, classes: int) -> tuple[Tensor, ...]:
    """Recall, precision and F1, each over the classes that occur."""
    true = target.long().clamp(0, classes - 1)  # the labels are checked when the batch is counted
    zeros, ones = batch.zeros(classes, true.device), constant(1, len(true), true.device)
    tp = zeros.scatter_add(0, true, (predicted == true).long())
    actual, claimed = zeros.scatter_add(0, true, ones), zeros.scatter_add(0, predicted, ones)
    both = actual + claimed
    return ((tp / torch.stack([actual, claimed, both / 2])).nansum(1) / both.count_nonzero()).unbind()
