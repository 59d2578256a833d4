"""Finds metrics wherever users keep them, at a cost that does not grow with the data beside them."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from ..._compat import torchmetrics as compat
from ..metrics.grouped import Grouped, GroupedPart

Holder = Metric | MetricCollection | MetricTracker

_Container = dict | list | tuple
_MetricOrTracker = Metric | MetricTracker
_LIBRARIES = {"builtins", "torch", "numpy", "pandas", "lightning", "pytorch_lightning", "lightning_fabric", "wandb"}
_MAX_PLAIN_DEPTH = 4
_MAX_ITEMS = 10_000
_PATIENCE = 8  # a container holds data if so many of its parts hold no metric. One that is missed is found when logged.


def find_metrics(roots: Mapping[str, object]) -> list[tuple[str, Holder]]:
    """Each metric, collection and MetricTracker under `roots`, once, by a path that is the same on every rank."""
    queue, seen = list(roots.items()), set(map(id, roots.values()))
    for path, holder in queue:  # it grows, breadth first
        kind: type = type(holder)
        if _has_own_attributes(kind) or vars(holder).get(compat.CHILDREN):
            queue += _modules_in(holder, f"{path}." if path else "", 0, seen)
    return [(path, holder) for path, holder in queue if isinstance(holder, Holder)]


def metrics_within(metric: Metric) -> list[Metric]:
    """The metric itself, and then all inside it."""
    return [found for _, found in find_metrics({"": metric}) if isinstance(found, Metric)]


def owns_state(metric: Metric) -> bool:
    """False for a wrapper that is known to only pass calls on. The metrics inside it are tracked one by one."""
    if not (compat.is_builtin(metric) or type(metric) is Grouped):
        return True
    return bool(compat.defaults(metric) or metric.full_state_update) or len(metrics_within(metric)) == 1


def _modules_in(holder: Any, prefix: str, depth: int, seen: set[int]) -> list[tuple[str, object]]:
    """The paths and modules that `holder` refers to, including through plain containers and objects."""
    is_container = isinstance(holder, _Container)
    contents: Iterable[tuple[object, Any]]
    if not _has_own_attributes(type(holder)):  # type: ignore[arg-type]
        contents = vars(holder).get(compat.CHILDREN, {}).items()
    elif is_container:
        values = list(islice(holder.values() if isinstance(holder, dict) else holder, _MAX_ITEMS))
        names = holder if isinstance(holder, dict) else range(len(values))
        contents = zip(names, values, strict=False) if any(map(_may_hold_metrics, set(map(type, values)))) else ()
    elif isinstance(holder, _MetricOrTracker):
        contents = _contents_of_metric(holder)
    else:
        attributes = vars(holder)
        plain = [(name, attributes[name]) for name in attributes if name not in compat.MODULE_INTERNALS]
        contents = [*attributes.get(compat.CHILDREN, {}).items(), *plain] if isinstance(holder, nn.Module) else plain
    found: list[tuple[str, object]] = []
    in_vain = 0
    for name, value in contents:
        if not _may_hold_metrics(type(value)) or id(value) in seen:  # type: ignore[arg-type]
            continue
        if isinstance(value, nn.Module):
            seen.add(id(value))
            found.append((f"{prefix}{name}", value))
        elif depth < _MAX_PLAIN_DEPTH and in_vain < _PATIENCE:
            seen.add(id(value))
            inner = _modules_in(value, f"{prefix}{name}.", depth + 1, seen)
            in_vain += is_container and not inner
            found += inner
    return found


def _contents_of_metric(holder: Metric | MetricTracker) -> Iterable[tuple[str, object]]:
    children = list(vars(holder)[compat.CHILDREN].items())
    if isinstance(holder, MetricTracker):  # its first is a template, and all but its last are history
        return children[1:][-1:]
    if isinstance(holder, GroupedPart):
        return holder.tracked_children()
    ignored = {*compat.base_metric_attributes(), *compat.defaults(holder), compat.CHILDREN}
    return [*children, *((name, value) for name, value in vars(holder).items() if name not in ignored)]


@lru_cache(maxsize=256)
def _has_own_attributes(kind: type) -> bool:
    """False for the classes of torch and torchmetrics, which hold metrics only as submodules."""
    return not kind.__module__.startswith("torchmetrics." if issubclass(kind, Metric) else "torch.nn.modules.")


@lru_cache(maxsize=256)
def _may_hold_metrics(kind: type) -> bool:
    if issubclass(kind, nn.Module | dict | list | tuple):
        return True
    library = kind.__module__.partition(".")[0]
    if library in _LIBRARIES or library == compat.PACKAGE or issubclass(kind, type):
        return False
    return kind.__dictoffset__ != 0 and not hasattr(kind, "__getitem__")  # not a dataset
