"""torchmetrics' private names. Its public API can read a metric's state, but not swap it or say how it is reduced."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import data

from .._patch import Patches

# Instance attributes that are swapped together with the state.
UPDATE_COUNT = "_update_count"
RESULT_CACHE = "_computed"
FORWARD_CACHE = "_forward_cache"
SYNCS_ON_COMPUTE = "_to_sync"
KEEPS_GRADIENTS = "_enable_grad"
# MinMaxMetric's results so far, which live outside its state and survive `reset`.
EXTREMES = {"min_val": float("inf"), "max_val": float("-inf")}

_REDUCTION_NAMES: dict[Any, str] = {
    data.dim_zero_sum: "sum",
    data.dim_zero_mean: "mean",
    data.dim_zero_max: "max",
    data.dim_zero_min: "min",
    data.dim_zero_cat: "cat",
}


def kernels_know_this_version() -> bool:
    """Kernels repeat torchmetrics' arithmetic, whose changes no feature test can see."""
    return torchmetrics.__version__.split(".")[:2] in (["1", "8"], ["1", "9"])


def defaults(metric: Metric) -> dict[str, Any]:
    """The metric's own states and their initial values. ClasswiseWrapper only borrows its child's."""
    own = metric._defaults
    return {} if any(getattr(child, "_defaults", None) is own for child in metric.children()) else own


def reductions(metric: Metric) -> dict[str, Any]:
    """Each state's `dist_reduce_fx`, by name where it is a standard one."""
    return {name: _REDUCTION_NAMES.get(metric._reductions[name], metric._reductions[name]) for name in defaults(metric)}


def set_input_dtype(metric: Metric, dtype: torch.dtype) -> None:
    """The aggregation metrics cast their input to this. `set_dtype` would also convert a metric's networks."""
    metric._dtype = dtype


def members(collection: MetricCollection) -> Iterable[tuple[str, Metric]]:
    """A collection's members under their logged names, without the deep copy of state that `items` makes."""
    return collection.items(keep_base=False, copy_state=False)


def by_base_name(collection: MetricCollection) -> dict[str, Metric]:
    """The members, with no work done on the way."""
    return collection._modules


def suspend_compute_groups(collection: MetricCollection, patches: Patches) -> None:
    """Compute groups join members for good if their states agree after one batch, whatever their settings."""
    collection._compute_groups_create_state_ref(True)  # members that share state get their own
    patches.callback(_regroup_if_grown, collection, len(collection))
    suspended: dict[str, object] = {"_enable_compute_groups": False, "_groups_checked": False, "_groups": {}}
    for name, value in suspended.items():
        patches.set(collection, name, value)


def _regroup_if_grown(collection: MetricCollection, size: int) -> None:
    if len(collection) != size:
        collection.add_metrics({})


def is_stock(metric: Metric) -> bool:
    return type(metric).__module__.startswith("torchmetrics.")


def has_standard_forward(metric: Metric) -> bool:
    """Whether `forward` is `update` plus the batch's value. These two wrappers get back to that by a detour."""
    return type(metric).forward in (
        Metric.forward,
        torchmetrics.MinMaxMetric.forward,
        torchmetrics.BootStrapper.forward,
    )


def calls_its_class(metric: Metric, method: str) -> bool:
    """Whether the instance's method is still torchmetrics' own wrapper around the class's."""
    wrapped: Callable[..., Any] | None = getattr(vars(metric).get(method), "__wrapped__", None)
    return getattr(wrapped, "__func__", None) is getattr(type(metric), method)


def move_defaults(metric: Metric, convert: Callable[[str, Tensor], Tensor]) -> None:
    own = defaults(metric)
    own.update({name: convert(name, value) for name, value in own.items() if isinstance(value, Tensor)})
