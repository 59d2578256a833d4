"""Faster arithmetic for torchmetrics' own classes, with the same results.

An update kernel returns what a batch adds to each state, with fixed shapes and no host sync. A compute kernel returns
the result. Either returns None for input that it does not know, which torchmetrics then handles or refuses.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from . import aggregation, counts, curves, ranking
from .batch import Batch, Check
from .scores import batch_score
from .waiting import Uncounted, count_together

__all__ = [
    "Batch",
    "Check",
    "Uncounted",
    "UpdateKernel",
    "batch_score",
    "compute_kernel",
    "count_together",
    "update_kernel",
]

_UPDATES: dict[Any, Callable[..., Any]] = {**counts.UPDATES, **curves.UPDATES, **aggregation.UPDATES}
# All that the update kernels read from a metric, other than thresholds.
_SETTINGS = [
    *("num_classes", "num_labels", "num_outputs", "top_k", "threshold", "average", "multidim_average"),
    *("ignore_index", "validate_args", "normalization", "nan_strategy"),
]


class UpdateKernel:
    def __init__(self, function: Callable[..., Any], metric: Metric) -> None:
        self._function, self._metric, self._attributes = function, metric, vars(metric)
        self._settings = itemgetter(*[name for name in _SETTINGS if name in self._attributes])
        self.keeps_gradients = function in aggregation.UPDATES.values()
        """Whether a batch's value can serve as a loss. The other kernels detach their input."""
        self._is_shared = not self.keeps_gradients and getattr(metric, "thresholds", None) is None
        self._kind = (function, "num_labels" in self._attributes)

    def __call__(self, batch: Batch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Check]]:
        """A delta, an `Uncounted` or None. Classification metrics with the same settings get the very same result."""
        key = (
            (self._kind, batch.may_wait, self._settings(self._attributes), *map(id, args))
            if self._is_shared and not kwargs
            else None
        )
        if key in batch.results:
            return batch.results[key][0]
        checks: list[Check] = []
        try:
            delta = self._function(self._metric, batch, checks, *args, **kwargs)
        except TypeError:  # wrong arguments: torchmetrics has the words for that
            delta = None
        if key is not None:
            batch.results[key] = ((delta, checks), args)
        return delta, checks


def update_kernel(metric: Metric) -> UpdateKernel | None:
    function = _UPDATES.get(type(metric).update) if _is_known(metric, "update") else None
    if (
        function is None
        or metric.dist_sync_on_step
        or metric.compute_on_cpu
        or not curves.has_sorted_thresholds(metric)
    ):
        return None
    return UpdateKernel(function, metric)


def compute_kernel(metric: Metric) -> Callable[[Any], Any] | None:
    return ranking.COMPUTES.get(type(metric)) if _is_known(metric, "compute") else None


def _is_known(metric: Metric, method: str) -> bool:
    return compat.kernels_know_this_version() and compat.is_stock(metric) and compat.calls_its_class(metric, method)
