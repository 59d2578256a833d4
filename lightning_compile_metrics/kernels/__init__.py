"""Faster arithmetic for torchmetrics' own classes, with the same results.

An update kernel returns what a batch adds to each state, with fixed shapes and no wait for an accelerator. A compute
kernel returns the result. Input that a kernel does not know goes to torchmetrics, which handles or refuses it.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter

from torchmetrics import Metric

from .._compat import torchmetrics as compat
from . import aggregation, counts, curves, ranking
from .batch import Batch, Check, Unfit
from .waiting import Increment, with_group_sizes

_UPDATES: dict[object, Callable[..., Increment]] = {**counts.UPDATES, **curves.UPDATES, **aggregation.UPDATES}  # type: ignore[dict-item]
# All that the update kernels read from a metric, other than thresholds.
_SETTINGS = [
    *("num_classes", "num_labels", "num_outputs", "top_k", "threshold", "average", "multidim_average"),
    *("ignore_index", "validate_args", "normalization", "nan_strategy"),
]


class UpdateKernel:
    def __init__(self, function: Callable[..., Increment], metric: Metric) -> None:
        self._function, self._metric, self._attributes = function, metric, vars(metric)
        self._settings = itemgetter(*[name for name in _SETTINGS if name in self._attributes])
        self.keeps_gradients = function in aggregation.UPDATES.values()
        """Whether a batch's value can serve as a loss. The other kernels detach their input."""
        self.widens_input = function is aggregation.perplexity
        self._is_shared = not self.keeps_gradients and getattr(metric, "thresholds", None) is None
        self._kind = (function, "num_labels" in self._attributes)

    def __call__(
        self, batch: Batch, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Increment | None, list[Check]]:
        """Classification metrics with the same settings get the very same result."""
        key = (self._kind, self._settings(self._attributes), *map(id, args)) if self._is_shared and not kwargs else None
        if known := batch.results.get(key):
            return known[0]
        checks: list[Check] = []
        try:
            increment: Increment | None = self._function(self._metric, batch, checks, *args, **kwargs)
        except (Unfit, TypeError):  # for wrong arguments too, torchmetrics has the words
            increment, checks = None, []
        if batch.groups and isinstance(increment, dict):
            increment = with_group_sizes(batch, increment)
        if key is not None:
            batch.results[key] = ((increment, checks), args)
        return increment, checks


def update_kernel(metric: Metric) -> UpdateKernel | None:
    function = _UPDATES.get(type(metric).update) if _is_known(metric, "update") else None
    if function is None or metric.dist_sync_on_step or metric.compute_on_cpu:
        return None
    return UpdateKernel(function, metric) if curves.has_sorted_thresholds(metric) else None


def compute_kernel(metric: Metric) -> Callable[[Metric], object] | None:
    return ranking.COMPUTES.get(type(metric)) if _is_known(metric, "compute") else None


def _is_known(metric: Metric, method: str) -> bool:
    return compat.is_known(metric) and compat.calls_its_class(metric, method)
