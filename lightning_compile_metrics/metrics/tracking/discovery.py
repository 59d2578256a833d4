"""Finds metrics wherever users keep them, at a cost that does not grow with the data beside them."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from ..._compat import torchmetrics as compat
from ..grouped import Grouped, GroupedPart

Holder = Metric | MetricCollection | MetricTracker

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {compat.CHILDREN}
_LIBRARIES = {"builtins", "torch", "numpy", "pandas", "lightning", "pytorch_lightning", "lightning_fabric", "wandb"}
_MAX_PLAIN_DEPTH = 4
_MAX_ITEMS = 10_000
_PATIENCE = 8  # a container holds data if so many of its parts hold no metric. One that is missed is found when logged.


def find_metrics(roots: Mapping[str, object]) -> Iterator[tuple[str, Holder]]:
    """Each metric, collection and MetricTracker under `roots`, once, by a path that is the same on every rank."""
    seen = {id(root) for root in roots.values()}
    queue = deque(roots.items())
    while queue:
        path, holder = queue.popleft()
        if isinstance(holder, Holder):
            yield path, holder
        for name, module in _modules_in(holder, 0, seen):
            queue.append((f"{path}.{name}" if path else name, module))


def metrics_within(metric: Metric) -> list[Metric]:
    """The metric itself, and then all inside it."""
    return [found for _, found in find_metrics({"": metric}) if isinstance(found, Metric)]


def owns_state(metric: Metric) -> bool:
    """False for a wrapper that is known to only pass calls on. The metrics inside it are tracked one by one."""
    if not (compat.is_known(metric) or type(metric) is Grouped):
        return True
    return bool(compat.defaults(metric) or metric.full_state_update) or len(metrics_within(metric)) == 1


def _modules_in(holder: object, depth: int, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """The modules that `holder` refers to, also through plain containers and objects."""
    in_vain = 0
    for name, value in _contents(holder):
        if id(value) in seen:
            continue
        if isinstance(value, nn.Module):
            seen.add(id(value))
            yield str(name), value
        elif depth < _MAX_PLAIN_DEPTH and in_vain < _PATIENCE and _may_hold_metrics(type(value)):
            seen.add(id(value))
            found = [(f"{name}.{inner}", module) for inner, module in _modules_in(value, depth + 1, seen)]
            in_vain += not found and isinstance(holder, dict | list | tuple)
            yield from found


def _contents(holder: object) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict | list | tuple):
        values = list(islice(holder.values() if isinstance(holder, dict) else holder, _MAX_ITEMS))
        if not any(map(_may_hold_metrics, set(map(type, values)))):
            return ()
        return zip(holder if isinstance(holder, dict) else range(len(values)), values, strict=False)
    own = vars(holder)
    if isinstance(holder, MetricTracker):  # its first is a template, and all but its last are history
        return list(own[compat.CHILDREN].items())[1:][-1:]
    if isinstance(holder, GroupedPart):
        return holder.tracked_children()
    ignored = compat.machinery() | compat.defaults(holder).keys() if isinstance(holder, Metric) else _MODULE_INTERNALS
    plain = [(name, value) for name, value in own.items() if name not in ignored and name != compat.CHILDREN]
    return [*own.get(compat.CHILDREN, {}).items(), *plain] if isinstance(holder, nn.Module) else plain


def _may_hold_metrics(kind: type) -> bool:
    if issubclass(kind, nn.Module | dict | list | tuple):
        return True
    library = kind.__module__.partition(".")[0]
    if library in _LIBRARIES or library == __name__.partition(".")[0] or issubclass(kind, type):
        return False
    return kind.__dictoffset__ != 0 and not hasattr(kind, "__getitem__")  # not a dataset
