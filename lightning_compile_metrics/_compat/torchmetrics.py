"""torchmetrics' private names. Its public API can read a metric's state, but not swap it or say how it is reduced."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric, MetricCollection, MinMaxMetric

from .._messages import summary
from .._patch import Patches
from .names import missing_name

UPDATE_COUNT = "_update_count"
RESULT_CACHE = "_computed"
FORWARD_CACHE = "_forward_cache"
SYNCS_ON_COMPUTE = "_to_sync"
KEEPS_GRADIENTS = "_enable_grad"
# MinMaxMetric's results so far, which survive `reset`. Newer versions register them as states.
EXTREMES = {"min_val": float("inf"), "max_val": float("-inf")}
CHILDREN, BUFFERS = "_modules", "_buffers"
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
PACKAGE = __name__.partition(".")[0]

_TESTED_VERSIONS = ("1.8", "1.9")
_OF_A_METRIC = (
    *(UPDATE_COUNT, RESULT_CACHE, FORWARD_CACHE, SYNCS_ON_COMPUTE, KEEPS_GRADIENTS, CHILDREN, BUFFERS),
    *("_defaults", "_reductions", "_dtype", "_is_synced", "_filter_kwargs"),
)
_OF_A_COLLECTION = ("_enable_compute_groups", "_groups_checked", "_groups", "_compute_groups_create_state_ref")
_FOR_FAST_METRICS = ("_forward_hooks", "_forward_pre_hooks")
_PLAIN_VALUES = frozenset({Tensor, int, bool, type(None)})

Reduction = str | Callable[..., object] | None


class Placeholder(Metric):
    """A metric with nothing of its own."""

    def update(self) -> None:
        pass

    def compute(self) -> None:
        pass


@cache
def tracking_problem() -> str | None:
    """Why metrics cannot be tracked with this torchmetrics, or None."""
    try:
        metric = Placeholder()
        problem = missing_name(metric, _OF_A_METRIC) or missing_name(MinMaxMetric(metric), EXTREMES)
        return problem or missing_name(MetricCollection([metric]), _OF_A_COLLECTION)
    except Exception as error:
        return f"building a metric raised {summary(error)}"


@cache
def fast_metrics_problem() -> str | None:
    """Why the optimized metric implementations cannot be used with this torchmetrics, or None."""
    return tracking_problem() or missing_name(Placeholder(), _FOR_FAST_METRICS)


@cache
def base_metric_attributes() -> frozenset[str]:
    """The attributes that every metric has, and that therefore hold no samples."""
    return frozenset(vars(Placeholder())) - {CHILDREN, BUFFERS}


def is_tested_version() -> bool:
    return ".".join(torchmetrics.__version__.split(".")[:2]) in _TESTED_VERSIONS


def is_builtin(metric: Metric) -> bool:
    return type(metric).__module__.startswith("torchmetrics.")


def defaults(metric: Metric) -> dict[str, Tensor | list[Tensor]]:
    """The states that hold the metric's samples, and their initial values. ClasswiseWrapper borrows its child's."""
    initial = metric._defaults
    if not metric._modules:
        return initial
    if isinstance(metric, MinMaxMetric):
        return {name: value for name, value in initial.items() if name not in EXTREMES}
    return {} if any(vars(child).get("_defaults") is initial for child in metric.children()) else initial


def keeps_real_features(metric: Metric) -> bool:
    """Whether it is FID or a relative, whose `reset` may keep the features of the real images."""
    return "reset_real_features" in vars(metric)


def changes_in_place(tensor: Tensor) -> int:
    """A number that grows whenever the tensor is written to."""
    return 0 if tensor.is_inference() else tensor._version


def reductions(metric: Metric) -> dict[str, Reduction]:
    """Each state's `dist_reduce_fx`, by name where it is a standard one."""
    names, functions = _reduction_names(), metric._reductions
    return {name: names.get(functions[name], functions[name]) for name in defaults(metric)}


@cache
def _reduction_names() -> dict[object, str]:
    """The function that `add_state` stores for each standard `dist_reduce_fx`."""
    metric = Placeholder()
    for name in ("sum", "mean", "max", "min", "cat"):
        metric.add_state(name, [], name)
    return {function: name for name, function in metric._reductions.items()}


def is_about_to_sync(metric: Metric) -> bool:
    """Whether its `compute()` would communicate with the other ranks now."""
    return metric._computed is None and metric._to_sync and not metric._is_synced and metric.distributed_available_fn()


def set_input_dtype(metric: Metric, dtype: torch.dtype) -> None:
    """The aggregation metrics cast their input to this. `set_dtype` would also convert a metric's networks."""
    metric._dtype = dtype


def members(collection: MetricCollection) -> Iterable[tuple[str, Metric]]:
    """A collection's members under their logged names, without the deep copy of state that `items` makes."""
    return collection.items(keep_base=False, copy_state=False)


def by_base_name(collection: MetricCollection) -> dict[str, Metric]:
    """The members, with no work done on the way."""
    return collection._modules


def without_hooks(metric: Metric) -> Callable[..., object]:
    """What calling the metric comes to. `nn.Module.__call__` costs as much as a kernel."""
    return metric if metric._forward_hooks or metric._forward_pre_hooks else metric.forward


def accepted_keywords(metric: Metric, kwargs: dict[str, object]) -> dict[str, object]:
    """Those that a collection would pass on to this member."""
    return metric._filter_kwargs(**kwargs) if kwargs else kwargs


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


def has_standard_forward(metric: Metric) -> bool:
    """Whether `forward` is `update` plus the batch's value. These two wrappers get back to that by a detour."""
    return type(metric).forward in (Metric.forward, MinMaxMetric.forward, torchmetrics.BootStrapper.forward)


def speed_up_assignments(patches: Patches) -> None:
    """`self.total += x` spends longer in `nn.Module.__setattr__` than on the sum. This pays for tracking an update."""

    def replace(original: Callable[[Metric, str, object], None]) -> Callable[[Metric, str, object], None]:
        def assign(metric: Metric, name: str, value: object) -> None:
            is_plain = type(value) in _PLAIN_VALUES and name in metric.__dict__
            (object.__setattr__ if is_plain else original)(metric, name, value)

        return assign

    patches.share(Metric, "__setattr__", replace)


def calls_its_class(metric: Metric, method: str) -> bool:
    """Whether the instance's method is still torchmetrics' own wrapper around the class's."""
    wrapped = getattr(vars(metric).get(method), "__wrapped__", None)
    return getattr(wrapped, "__func__", None) is getattr(type(metric), method)
