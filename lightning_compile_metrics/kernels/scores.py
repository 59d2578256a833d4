"""A batch's accuracy, precision, recall and F1 from its labels, in a tenth of torchmetrics' operations."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock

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
    which, settings = _DENOMINATORS.get(type(metric)), vars(metric)
    if which is None or settings["ignore_index"] is not None or settings["zero_division"] != 0:
        return None
    if settings["average"] == "micro":
        return _micro
    return (
        partial(_macro, which, settings["num_classes"])
        if (settings["average"], settings["top_k"]) == ("macro", 1)
        else None
    )


def _micro(batch: Batch, labels: Uncounted) -> Tensor:
    """Each miss is one false positive and one false negative, so all four scores are equal."""
    return _hits(batch, labels.preds, labels.target).sum() / len(labels.target)


def _macro(which: int, classes: int, batch: Batch, labels: Uncounted) -> Tensor:
    return _macro_scores(batch, labels.preds, labels.target, classes)[which]


@shared
def _hits(batch: Batch, predicted: Tensor, target: Tensor) -> Tensor:
    return predicted == (target if predicted.ndim == 1 else target.unsqueeze(1))


@shared
def _macro_scores(batch: Batch, predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    true = batch.labels([], target, classes, None, "target")[0]  # which is checked when the batch is counted
    zeros, ones = batch.zeros(classes, true.device), constant(1, len(true), true.device)
    tp = zeros.scatter_add(0, true, _hits(batch, predicted, target).long())
    actual, claimed = zeros.scatter_add(0, true, ones), zeros.scatter_add(0, predicted, ones)
    both = actual + claimed
    return (tp / torch.stack([actual, claimed, both / 2])).nansum(1) / both.count_nonzero()
