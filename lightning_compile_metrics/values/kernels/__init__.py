"""Optimized implementations ("kernels") of torchmetrics' built-in classes, with the same results.

An update kernel returns what a batch adds to each state, with fixed shapes and no host-device sync. Input that a kernel
does not support goes to torchmetrics, which handles or rejects it. `functions/` speeds up torchmetrics' own code.
"""

from collections.abc import Callable, Mapping
from operator import itemgetter

from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from . import aggregation, counts, curves
from .batch import Batch, Check, UnsupportedInput
from .functions import speed_up_functions as speed_up_functions
from .raw_scores import is_ranked
from .waiting import Increment, with_group_sizes

_UPDATES: dict[object, Callable[..., Increment]] = {**counts.UPDATES, **curves.UPDATES, **aggregation.UPDATES}  # type: ignore[dict-item]
# All that the update kernels read from a metric, other than thresholds.
_SETTINGS = [
    *("num_classes", "num_labels", "num_outputs", "top_k", "threshold", "average", "multidim_average"),
    *("ignore_index", "validate_args", "normalization", "nan_strategy"),
]


class UpdateKernel:
    """One metric's optimized `update`. It leaves the metric's states alone, and returns what a batch adds to them."""

    def __init__(self, function: Callable[..., Increment], metric: Metric) -> None:
        self._function, self._metric, self._attributes = function, metric, vars(metric)
        self._settings = itemgetter(*[name for name in _SETTINGS if name in self._attributes])
        self.keeps_gradients = function in aggregation.UPDATES.values()
        """Whether a batch's value can serve as a loss. The other kernels detach their input."""
        self.widens_input = function is aggregation.perplexity
        self._is_shared = not self.keeps_gradients and getattr(metric, "thresholds", None) is None
        self._kind = (function, "num_labels" in self._attributes, is_ranked(metric))

    def __call__(
        self, batch: Batch, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Increment | None, list[Check]]:
        """The increment, or None if torchmetrics must take the batch, and what is left to check of the input.

        Classification metrics with the same settings get the very same result.
        """
        key = (self._kind, self._settings(self._attributes), *map(id, args)) if self._is_shared and not kwargs else None
        if known := batch.results.get(key):
            return known[0]
        if not self._is_on_device(args, kwargs):
            return None, []
        batch.checks = []
        try:
            increment = self._function(self._metric, batch, *args, **kwargs)
        except (UnsupportedInput, TypeError):  # for wrong arguments too, torchmetrics has the words
            return None, []
        if batch.groups and isinstance(increment, dict):
            increment = with_group_sizes(batch, increment)
        if key is not None:
            batch.results[key] = ((increment, batch.checks), args)
        return increment, batch.checks

    def _is_on_device(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> bool:
        """Whether the input is on the metric's device. torchmetrics decides which other input it accepts."""
        device = self._metric.device
        for value in (*args, *kwargs.values()):  # noqa: SIM110
            if isinstance(value, Tensor) and value.device != device:
                return False
        return True


def update_kernel(metric: Metric) -> UpdateKernel | None:
    """The kernel for this metric's `update`, if there is one."""
    function = _UPDATES.get(type(metric).update)
    if function is None or metric.dist_sync_on_step or metric.compute_on_cpu:
        return None
    if not (compat.is_builtin(metric) and compat.calls_its_class(metric, "update")):
        return None
    return UpdateKernel(function, metric) if curves.has_sorted_thresholds(metric) else None
