"""Keeps the order of large raw scores, such as distances, for exact AUROC and average precision.

torchmetrics stores the sigmoid or softmax of its input, which rounds all large scores to 1 and so ties them. These two
metrics use only the order. So where a probability is too close to 0 or 1 to keep it, its log-odds are stored instead:
they lie outside [0, 1], and sort in the right place. This holds with `fast_metrics=False` too.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock

from .batch import Batch, as_rows, is_on_host, shared

_LOWEST, _HIGHEST = -80, 8  # the log-odds between which a float32 probability keeps the order
_METHODS = {
    (kind.update, kind.compute)
    for task in ("Binary", "Multiclass", "Multilabel")
    for kind in (getattr(stock, task + "AUROC"), getattr(stock, task + "AveragePrecision"))
}


def is_ranked(metric: Metric) -> bool:
    """Whether the metric stores its scores only to sort them."""
    is_area = (type(metric).update, type(metric).compute) in _METHODS
    return is_area and metric.thresholds is None and getattr(metric, "normalization", True) is not None


@shared
def rankable(batch: Batch, scores: Tensor, softmax: bool) -> Tensor:
    """A copy of the scores as torchmetrics normalises them, with log-odds in place of the extreme probabilities."""
    if scores.element_size() < 4:  # a sigmoid in half precision ties ordinary logits too
        scores = scores.float()
    probabilities = batch.probabilities(scores, None, softmax)
    if is_on_host(scores):
        low, high = batch.extremes(probabilities)
        if low > 1e-30 and high < 0.999:
            return probabilities
    log_odds = _log_odds(scores.detach()) if softmax else scores.detach()
    return log_odds.nan_to_num().where((log_odds < _LOWEST) | (log_odds > _HIGHEST), probabilities)


def update_in_order(metric: Metric, update: Callable[..., None], /, preds: Tensor, target: Tensor) -> None:
    """Run torchmetrics' own `update`, and replace the scores that it has stored by rankable ones."""
    update(preds, target)
    if (rows := counted_rows(metric, preds, target)).numel():
        stored = vars(metric)["preds"]
        stored[-1] = rankable(Batch(), rows, "num_classes" in vars(metric)).to(stored[-1].device)


def counted_rows(metric: Metric, preds: Tensor, target: Tensor) -> Tensor:
    """The scores in the shape in which torchmetrics stores them. Only multilabel metrics store ignored samples."""
    setting = vars(metric).get
    rows = as_rows(preds, setting("num_classes") or setting("num_labels"))
    if setting("ignore_index") is None or setting("num_labels"):
        return rows
    return rows[target.flatten() != setting("ignore_index")]


def _log_odds(logits: Tensor) -> Tensor:
    """Of the softmax. Exact for a likely class, and close for an unlikely one, whose odds are its probability."""
    logs = logits.log_softmax(1)
    is_likely = logs > -0.5
    return torch.where(is_likely, logs - logs.masked_fill(is_likely, -torch.inf).logsumexp(1, keepdim=True), logs)
