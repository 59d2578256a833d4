"""Adds one batch to a metric's states, by the cheapest way that the metric allows."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._patch import Patches
from .backlog import Backlog
from .checks import InputChecks
from .kernels import Batch, Uncounted, batch_score, update_kernel
from .moment import Moment
from .unit import Delta, State, Unit


class Call(NamedTuple):
    """An update that can be repeated on another state."""

    node: Metric
    update: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def detached(self) -> "Call":
        kwargs = self.kwargs and {name: _detached(value) for name, value in self.kwargs.items()}
        return Call(self.node, self.update, tuple(map(_detached, self.args)), kwargs)


Update = Delta | Uncounted | Call
"""The record of one update, from which the batch's own state can be made."""

Forward = Callable[..., Any] | None
"""The metric's `forward`, where the user has called it and wants the batch's value."""


class Updater:
    def __init__(
        self,
        unit: Unit,
        checks: InputChecks,
        moment: Moment,
        fast: bool,
        alone: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Within `alone()`, the metric has a fresh state and computes without a sync."""
        self._unit, self._checks, self._moment, self._alone = unit, checks, moment, alone
        self._own = vars(unit.root)
        self._kernel = update_kernel(unit.root) if fast else None
        self._twin_key = _twin_key(unit)
        self._backlog = Backlog(unit.root, checks.add)
        unit.settle = checks.settle = self._backlog.settle
        self._list_states = [
            (vars(node), name)
            for node in unit.nodes
            for name, v in compat.defaults(node).items()
            if isinstance(v, list)
        ]

    def apply(self, call: Call, forward: Forward, shadows: list[State]) -> tuple[Any, Update]:
        """Update the live state and `shadows`. Returns the batch's value, if asked for, and the record."""
        unit, shared = self._unit, self._moment.shared_work
        work = shared or Batch()
        if self._checks.guesses:
            self._checks.note_guess(work, call.args[0] if call.args else call.kwargs.get("preds"))
        work.may_wait = not (forward or shadows)
        value, delta = self._by_kernel(work, call, forward) if self._kernel else (None, None)
        self._own[compat.RESULT_CACHE] = None
        if type(delta) is Uncounted:
            self._backlog.add(delta)
            return None, delta
        unit.settle()
        if delta is None:
            if not unit.is_additive or not (forward or shadows or (shared and self._twin_key)):
                return self._run_on_each(shadows, call, forward), call.detached()
            key = (self._twin_key, *map(id, call.args), *call.kwargs, *map(id, call.kwargs.values()))
            on_scratch = partial(self.on_scratch, call, forward)
            value, (delta,) = on_scratch() if forward or not self._twin_key else work.remember(key, call, on_scratch)
        unit.add(self._own, delta)
        for shadow in shadows:
            unit.add(shadow[0], delta)
        return value, delta

    def on_scratch(self, call: Call, forward: Forward) -> tuple[Any, State]:
        scratch = self._unit.fresh()
        with self._unit.showing(scratch):
            value = self._run(call, forward)
        return value, scratch

    def state_of(self, record: list[Update]) -> State:
        state = self._unit.fresh()
        for entry in record:
            if isinstance(entry, Call):
                with self._unit.showing(state):
                    entry.update(*entry.args, **entry.kwargs)
            else:
                self._unit.add(state[0], entry.delta() if isinstance(entry, Uncounted) else entry)
        return state

    def _by_kernel(self, work: Batch, call: Call, forward: Forward) -> tuple[Any, Any]:
        kernel = self._kernel
        assert kernel is not None
        if kernel.keeps_gradients and not forward:
            call = call.detached()
        delta, checks = kernel(work, call.args, call.kwargs)
        if delta is not None and checks:
            self._checks.add(checks)
        if delta is None or not forward:
            return None, delta
        value = batch_score(call.node, work, delta)
        if value is None:
            value = self._value_of(delta)
        return value, {name: _detached(change) for name, change in delta.items()} if kernel.keeps_gradients else delta

    def _value_of(self, delta: Delta) -> Any:
        self._unit.settle()
        root, state = self._unit.root, delta
        if not all(isinstance(c, Tensor) and c.shape == self._own[name].shape for name, c in delta.items()):
            (state,) = self._unit.fresh()
            self._unit.add(state, delta)
        own = {name: self._own[name] for name in state}
        self._own.update(state)
        try:
            return _squeezed(type(root).compute(root))
        finally:
            self._own.update(own)

    def _run_on_each(self, shadows: list[State], call: Call, forward: Forward) -> Any:
        """For a metric whose batches cannot be scored apart and then added."""
        if forward and call.update is not forward and self._unit.forward_loses_state:
            with self._alone(), Patches() as patches:
                for node in self._unit.nodes:
                    patches.set(node, compat.KEEPS_GRADIENTS, True)
                call.update(*call.args, **call.kwargs)
                value = call.node.compute()
            self._run(call, None)
        else:
            value = self._run(call, forward)
        for shadow in shadows:
            with self._unit.showing(shadow), torch.random.fork_rng([]):  # a bootstrap must not move the user's seed
                self._run(call, None)
        return value

    def _run(self, call: Call, forward: Forward) -> Any:
        """Leave the arithmetic to torchmetrics, and make what it stores independent of the model's tensors."""
        lengths = [len(attributes[name]) for attributes, name in self._list_states]
        value = (forward or call.update)(*call.args, **call.kwargs)
        for (attributes, name), length in zip(self._list_states, lengths, strict=True):
            if isinstance(stored := attributes[name], list):
                stored[length:] = [new.detach().clone() if isinstance(new, Tensor) else new for new in stored[length:]]
        return value


def owned(entry: Update) -> Update:
    """A record that is safe from later changes to the tensors that the update was given."""
    if not isinstance(entry, Call):
        return entry
    return Call(entry.node, entry.update, *apply_to_collection((entry.args, entry.kwargs), Tensor, torch.clone))


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _squeezed(value: Any) -> Any:
    """As torchmetrics returns its results."""
    if isinstance(value, Tensor):
        return value.squeeze() if value.ndim and value.numel() == 1 else value
    return apply_to_collection(value, Tensor, _squeezed)


def _twin_key(unit: Unit) -> Hashable:
    """Equal for stock metrics whose updates do the same work, which a collection then does once."""
    root = unit.root
    if not (unit.is_additive and compat.is_stock(root) and compat.calls_its_class(root, "update")):
        return None
    if next(root.children(), None) is not None or next(root.buffers(), None) is not None:
        return None
    ignored = {*compat.defaults(root), "update", "compute", "training", "beta", "zero_division"}
    settings = {name: value for name, value in vars(root).items() if name[0] != "_" and name not in ignored}
    is_simple = all(isinstance(value, int | float | str | None) or callable(value) for value in settings.values())
    return (type(root).update, *sorted(settings.items())) if is_simple else None
