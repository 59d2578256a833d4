"""Keeps the order of large raw scores, such as distances, for exact AUROC and average precision.

torchmetrics stores the sigmoid or softmax of its input, which rounds all large scores to 1 and so ties them. These two
metrics use only the order. So where a probability is too close to 0 or 1 to keep it, its log-odds are stored instead:
they lie outside [0, 1], and sort in the right place. This holds with `fast_metrics=False` too.
"""

from collections.abc import Callable
from functools import partial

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
    if not scores.numel():
        return scores.detach()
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
    stored = vars(metric)["preds"]
    stored[-1] = _as_stored(metric, preds, target).to(stored[-1].device)


def update_of_class(metric: Metric) -> Callable[..., None]:
    """torchmetrics' own `update` without its wrapper, which keeps the order of the scores where that counts."""
    update = partial(type(metric).update, metric)
    return partial(update_in_order, metric, update) if is_ranked(metric) else update


def has_extreme_scores(metric: Metric, /, preds: Tensor, target: Tensor) -> bool:
    """Whether the metric would store log-odds for some of these scores."""
    scores = _as_stored(metric, preds, target)
    return bool(((scores < 0) | (scores > 1)).any())


def _as_stored(metric: Metric, preds: Tensor, target: Tensor) -> Tensor:
    """The rankable scores in the shape of the metric's state. Only multilabel metrics store ignored samples."""
    classes, labels, ignore_index = map(vars(metric).get, ("num_classes", "num_labels", "ignore_index"))
    rows = as_rows(preds, classes or labels)
    if ignore_index is not None and not labels:
        rows = rows[target.flatten() != ignore_index]
    return rankable(Batch(), rows, bool(classes))


def _log_odds(logits: Tensor) -> Tensor:
    """Of the softmax. Exact for a likely class, and close for an unlikely one, whose odds are its probability."""
    logs = logits.log_softmax(1)
    is_likely = logs > -0.5
    return torch.where(is_likely, logs - logs.masked_fill(is_likely, -torch.inf).logsumexp(1, keepdim=True), logs)
