"""Finds metrics wherever users keep them."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_modules"}
_LIBRARIES = {"builtins", "torch", "numpy", "pandas", "lightning", "pytorch_lightning", "lightning_fabric", "wandb"}
_MAX_PLAIN_DEPTH = 4
_MAX_ITEMS = 2000  # a longer container holds data. A metric that is missed is still found when it is logged.


def find_metrics(roots: Mapping[str, object]) -> Iterator[tuple[str, Metric | MetricCollection | MetricTracker]]:
    """Each metric, collection and MetricTracker under `roots`, once, by a path that is the same on every rank."""
    seen = {id(root) for root in roots.values()}
    queue = deque((path, root, 0) for path, root in roots.items())
    while queue:
        path, holder, depth = queue.popleft()
        if isinstance(holder, Metric | MetricCollection | MetricTracker):
            yield path, holder
        for name, value in _contents(holder):
            inner_depth = 0 if isinstance(value, nn.Module) else depth + 1
            if id(value) not in seen and inner_depth <= _MAX_PLAIN_DEPTH and _may_hold_metrics(value):
                seen.add(id(value))
                queue.append((f"{path}.{name}" if path else str(name), value, inner_depth))


def _contents(holder: Any) -> Iterator[tuple[object, object]]:
    if isinstance(holder, dict):
        yield from islice(holder.items(), _MAX_ITEMS)
    elif isinstance(holder, MetricTracker):
        yield from islice(holder.named_children(), 1, None)  # the first is only the template of the others
    elif isinstance(holder, list | tuple):
        yield from enumerate(islice(holder, _MAX_ITEMS))
    else:
        for name, value in vars(holder).items():
            if name == "_modules":
                yield from value.items()
            elif name not in _MODULE_INTERNALS and not (isinstance(holder, Metric) and name.startswith("_")):
                yield name, value


def _may_hold_metrics(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, nn.Module | dict | list | tuple):
        return True
    library = kind.__module__.partition(".")[0]
    if library in _LIBRARIES or library == __name__.partition(".")[0] or issubclass(kind, type):
        return False
    return kind.__dictoffset__ != 0 and not hasattr(kind, "__getitem__")  # not a dataset
