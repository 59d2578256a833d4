"""A metric's state as a value that can be set aside, copied and put back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._source import names_in, reachable_code

State = list[dict[str, Any]]
"""For each metric of a unit, its attributes that `update` changes."""

Delta = dict[str, Any]
"""What one batch adds to each state of a unit that `is_additive`."""


class Scattered(NamedTuple):
    """Counts to add at a few flat positions of a large state."""

    positions: Tensor
    counts: Tensor


_COMBINE: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def nested_metrics(module: nn.Module) -> list[Metric]:
    return [inner for inner in module.modules() if isinstance(inner, Metric)]


def unit_roots(module: nn.Module) -> Iterator[Metric]:
    """The metrics in `module` that own state. A wrapper that only passes calls on is not one of them."""
    if isinstance(module, Metric) and (
        compat.defaults(module) or module.full_state_update or len(nested_metrics(module)) == 1
    ):
        yield module
    else:
        for child in module.children():
            yield from unit_roots(child)


class Unit:
    """A metric together with the metrics inside it, which it may use as scratch space."""

    def __init__(self, root: Metric) -> None:
        self.root = root
        self.nodes = nested_metrics(root)
        self.reductions = [compat.reductions(node) for node in self.nodes]
        self._fields = [
            (vars(node), (*states, compat.UPDATE_COUNT, *_unregistered_state(node)))
            for node, states in zip(self.nodes, self.reductions, strict=True)
        ]
        self.settle: Callable[[], None] = lambda: None
        """Brings the state up to date with the batches that wait to be counted."""
        self._resets_to_defaults = len(self.nodes) == 1 and type(root).reset is Metric.reset
        self._combiners = [(name, _COMBINE.get(reduction)) for name, reduction in self.reductions[0].items()]
        # torchmetrics' `forward` resets the metric, and then restores only its own registered state.
        self.forward_loses_state = len(self.nodes) > 1 or bool(_unregistered_state(root) and not compat.is_stock(root))
        self.is_additive = self._resets_to_defaults and _declares_additive_state(root, self.reductions[0])

    def take(self) -> State:
        """The current state. It shares its lists and tensors with the metric."""
        self.settle()
        return [{name: attributes.get(name) for name in names} for attributes, names in self._fields]

    def put(self, state: State) -> None:
        self.settle()
        for (attributes, _), values in zip(self._fields, state, strict=True):
            attributes.update(values)
            attributes[compat.RESULT_CACHE] = None

    @contextmanager
    def showing(self, state: State) -> Iterator[None]:
        """Give the metric another state for a while. Changes end up in `state`."""
        own = self.take()
        self.put(state)
        try:
            yield
        finally:
            state[:] = self.take()
            self.put(own)

    def fresh(self) -> State:
        """The state after a reset. Some metrics keep part of it, such as FID's real features."""
        if self._resets_to_defaults:
            initial = compat.defaults(self.root).items()
            return [{compat.UPDATE_COUNT: 0} | {name: [] if isinstance(v, list) else v.clone() for name, v in initial}]
        state, batch_value = copied(self.take()), vars(self.root)[compat.FORWARD_CACHE]
        with self.showing(state):
            for node in self.nodes:
                type(node).reset(node)
        vars(self.root)[compat.FORWARD_CACHE] = batch_value
        return state

    def add(self, values: dict[str, Any], delta: Delta) -> None:
        """Add one batch to `values`: the attributes of the metric itself, or of a state set aside."""
        for name, combine in self._combiners:
            change = delta[name]
            if combine is None:
                values[name].extend(change)
            elif type(change) is Scattered:
                values[name].view(-1).scatter_add_(0, *change)
            else:
                values[name] = combine(values[name], change)
        values[compat.UPDATE_COUNT] += delta.get(compat.UPDATE_COUNT, 1)

    def has_samples(self, state: State) -> bool:
        """Also where they came in by a way other than `update`."""
        if has_updates(state):
            return True
        pairs = [
            (values[name], initial)
            for node, values in zip(self.nodes, state, strict=True)
            for name, initial in compat.defaults(node).items()
        ]
        return any(
            len(value) if isinstance(initial, list) else not _is_same(value, initial) for value, initial in pairs
        )

    def has_names_of(self, state: State) -> bool:
        pairs = zip(self.reductions, state, strict=False)
        return len(state) == len(self.nodes) and all(own.keys() <= other.keys() for own, other in pairs)

    def can_continue(self, state: State) -> bool:
        """Whether a stored state belongs to this kind of metric, with as many classes."""
        sized = {n: v.shape for n, v in compat.defaults(self.root).items() if isinstance(v, Tensor) and v.numel() > 1}
        return self.has_names_of(state) and all(getattr(state[0][n], "shape", None) == s for n, s in sized.items())

    def registered(self, state: State) -> State:
        """The part of a state that torchmetrics would sync."""
        pairs = zip(state, self.reductions, strict=True)
        return [{name: values[name] for name in (*states, compat.UPDATE_COUNT)} for values, states in pairs]


def update_count(state: State) -> int:
    return sum(values[compat.UPDATE_COUNT] for values in state)


def has_updates(state: State) -> bool:
    return update_count(state) > 0


def copied(state: State, *, tensors: bool = True) -> State:
    """A state that later updates leave alone. Stored batches never change, so they are shared."""

    def duplicate(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone() if tensors else value
        if type(value) is dict:
            return {key: duplicate(item) for key, item in value.items()}
        if type(value) is list and value and type(value[0]) in (list, dict):
            return list(map(duplicate, value))
        return copy.copy(value)

    return [{name: duplicate(value) for name, value in values.items()} for values in state]


def _is_same(value: Any, initial: Tensor) -> bool:
    return (
        isinstance(value, Tensor) and value.shape == initial.shape and bool((value.to(initial.device) == initial).all())
    )


def _unregistered_state(metric: Metric) -> list[str]:
    """Attributes that a subclass's own `reset` touches, such as the position of a running window."""
    touched = names_in(reachable_code(metric, ["reset"]))
    own = vars(metric)
    return sorted(name for name in touched - set(compat.defaults(metric)) if name in own and not callable(own[name]))


def _declares_additive_state(metric: Metric, reductions: dict[str, Any]) -> bool:
    """`full_state_update = False` is the author's promise that batches can be scored apart and then combined."""
    if metric.full_state_update is not False or metric.dist_sync_on_step or type(metric).forward is not Metric.forward:
        return False
    return bool(reductions) and all(
        reductions[name] in ("cat", None)
        if isinstance(initial, list)
        else reductions[name] in ("max", "min") or (reductions[name] == "sum" and not initial.any())
        for name, initial in compat.defaults(metric).items()
    )
