"""Faster arithmetic for torchmetrics' own classes, with the same results.

An update kernel returns what a batch adds to each state, with fixed shapes and no host sync. A compute kernel returns
the result. Either returns None for input that it does not know, which torchmetrics then handles or refuses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from . import aggregation, counts, curves, ranking
from .batch import Batch

__all__ = ["Batch", "compute_kernel", "update_kernel"]

_UPDATES: dict[Any, Callable[..., Any]] = {**counts.UPDATES, **curves.UPDATES, **aggregation.UPDATES}


def update_kernel(metric: Metric) -> Callable[..., Any] | None:
    """A function of the batch's shared work, the metric's input checks and `update`'s own arguments."""
    kernel = _UPDATES.get(type(metric).update) if _is_known(metric, "update") else None
    if kernel is None or metric.dist_sync_on_step or metric.compute_on_cpu or not curves.has_sorted_thresholds(metric):
        return None
    return partial(kernel, metric)


def compute_kernel(metric: Metric) -> Callable[[Any], Any] | None:
    return ranking.COMPUTES.get(type(metric)) if _is_known(metric, "compute") else None


def _is_known(metric: Metric, method: str) -> bool:
    return compat.kernels_know_this_version() and compat.is_stock(metric) and compat.calls_its_class(metric, method)
