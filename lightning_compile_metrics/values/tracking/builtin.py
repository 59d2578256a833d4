"""Built-in metrics whose states add up: each batch is counted on its own, and the increments are buffered.

While increments wait, the state's attributes are off the instance. Reading one then reaches `Metric.__getattr__`,
which adds them first, so that nobody can see a state that is behind.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._compat.torchmetrics_functions import is_as_tested
from ..._patch import Patches
from ..kernels import raw_scores, update_kernel
from ..kernels.batch import Batch
from ..kernels.increments import StateDict, add_all, size_of
from ..kernels.scores import score_kernel
from ..kernels.waiting import Increment, Uncounted, counted
from ..metrics.checks import InputChecks
from ..metrics.grouped import StackedGroups
from .adapter import Call, MetricAdapter, Row, State, declares_sums
from .precision import WideSums
from .results import result_of

MAX_BATCHES = 64
MAX_VALUES = 1 << 18
_WAITING: dict[int, "BuiltinMetricAdapter"] = {}


def is_additive_builtin(nodes: list[Metric]) -> bool:
    """`full_state_update = False` is the author's promise that batches can be scored apart and then combined."""
    root, kind = nodes[0], type(nodes[0])
    if len(nodes) > 1 or root.dist_sync_on_step:
        return False
    if kind is StackedGroups:
        return True
    is_plain = compat.is_builtin(root) and kind.forward is Metric.forward and kind.reset is Metric.reset
    is_promised = root.full_state_update is False or update_kernel(root) is not None
    return is_plain and is_promised and bool(compat.defaults(root)) and declares_sums(root)


def settle_when_read(patches: Patches) -> None:
    """Make a read of a state add the buffered increments first."""

    def attribute(metric: Metric, name: str) -> object:
        if (adapter := _WAITING.get(id(metric))) is not None and name in adapter.names:
            adapter.settle()
            return vars(metric)[name]
        return super(Metric, metric).__getattr__(name)

    patches.share(Metric, "__getattr__", lambda _: attribute)


class BuiltinMetricAdapter(MetricAdapter):
    """Gets each batch's increment from a kernel, or from torchmetrics on an empty state, and adds it to every row."""

    def __init__(self, root: Metric, checks: InputChecks, fast: bool) -> None:
        super().__init__([root])
        self._checks, self._reductions = checks, compat.reductions(root)
        counter = root.template if isinstance(root, StackedGroups) else root
        kernel = root.kernel() if isinstance(root, StackedGroups) else update_kernel(root)
        self.kernel = kernel if fast and kernel and is_as_tested(type(counter).update) else None
        self._score = self.kernel and score_kernel(root)
        self._settings = _settings_of_update(root)
        self._kind = (type(root).update, raw_scores.is_ranked(root), self._settings)
        self._wide = WideSums(root)
        self._held: StateDict = {}
        self._waiting: list[Increment] = []
        self._waiting_values = 0

    def feed(self, call: Call, work: Batch, rows: Sequence[Row]) -> object:
        value, increment = self._by_kernel(call, work) if self.kernel else (None, None)
        if increment is None:
            value, increment = self._by_torchmetrics(call, work)
        size = increment.preds.numel() if type(increment) is Uncounted else size_of(cast(StateDict, increment))
        for row in rows:
            if len(row.waiting) >= MAX_BATCHES or row.waiting_values >= MAX_VALUES:
                self.state_of(row)
            row.waiting.append(increment)
            row.waiting_values += size
        attributes = self._own
        if self._waiting and not attributes.keys().isdisjoint(self.names):
            self.settle()  # the user has assigned to a state
        if not self._waiting:
            self._held = {name: attributes.pop(name) for name in self.names}
            attributes["__getstate__"] = self._state_for_a_copy
            _WAITING[id(self.root)] = self
        attributes[compat.RESULT_CACHE] = None
        self._waiting.append(increment)
        self._waiting_values += size
        if len(self._waiting) == MAX_BATCHES or self._waiting_values >= MAX_VALUES:
            self.settle()
        return value

    def state_of(self, row: Row) -> State:
        state, waiting, row.waiting, row.waiting_values = super().state_of(row), row.waiting, [], 0
        if waiting:
            self._add(state[0], waiting)
        return state

    def settle(self) -> None:
        if not self._waiting:
            return
        waiting, held, self._waiting, self._waiting_values = self._waiting, self._held, [], 0
        del _WAITING[id(self.root)], self._own["__getstate__"]
        try:
            held = self._wide.narrowed(self._add(self._wide.widened(held), waiting))
        finally:
            for name, value in held.items():
                self._own.setdefault(name, value)  # unless the user has assigned to it in the meantime

    def take(self) -> State:
        self.settle()
        return [self._wide.widened(*super().take())]

    def put(self, state: State) -> None:
        self.settle()
        super().put([self._wide.narrowed(state[0])])

    def blank(self) -> State:
        return [self._wide.widened(*super().blank())]

    def compute(self, compute: Callable[[], object], is_final: bool) -> object:
        attributes, root = self._own, self.root
        self.settle()
        syncs = attributes[compat.SYNCS_ON_COMPUTE] and root.distributed_available_fn()
        if syncs or attributes[compat.RESULT_CACHE] is not None:
            return compute()
        value = self._wide.compute(compute, is_final)
        attributes[compat.RESULT_CACHE] = value if root.compute_with_cache else None
        return value

    def _add(self, values: StateDict, increments: list[Increment]) -> StateDict:
        with torch.inference_mode(False):
            counts, checks = counted(increments)
            add_all(values, self._reductions, counts)
        if checks:
            self._checks.add(checks)
        values[compat.UPDATE_COUNT] += len(increments)
        return values

    def _state_for_a_copy(self) -> object:
        self.settle()
        return self.root.__getstate__()

    def _by_kernel(self, call: Call, work: Batch) -> tuple[object, Increment | None]:
        kernel, args = self.kernel, call.args
        assert kernel is not None
        if kernel.keeps_gradients and not call.forward:
            args = tuple(map(_detached, args))
        increment, checks = kernel(work, args, call.kwargs)
        if checks:
            self._checks.add(checks)
        if increment is None:
            return None, None
        value = None
        if call.forward:
            if self._score and type(increment) is Uncounted and work.is_scored:
                return self._score(work, increment), increment
            (increment,), checks = counted([increment])
            self._checks.add(checks)
            value = self._value_of(increment)
        if kernel.keeps_gradients and isinstance(increment, dict):
            increment = {name: _detached(change) for name, change in increment.items()}
        return value, increment

    def _value_of(self, increment: StateDict) -> object:
        (state,) = super().blank()
        add_all(state, self._reductions, [increment])
        return self._on_scratch(self._wide.rounded(state), partial(result_of, self.root))[0]

    def _by_torchmetrics(self, call: Call, work: Batch) -> tuple[object, Increment]:
        run = partial(self.run_and_detach, call) if self._lists else call.run
        if call.forward or self._settings is None:
            return self._on_scratch(super().blank()[0], run)
        settings = (self._kind, *map(self._own.get, self._settings))  # as they are now: one may be tuned
        key = (settings, *map(id, call.args), *call.kwargs, *map(id, call.kwargs.values()))
        if key not in work.results:
            work.results[key] = (self._on_scratch(super().blank()[0], run), call)
        return work.results[key][0]

    def _on_scratch(self, state: StateDict, work: Callable[[], object]) -> tuple[object, StateDict]:
        attributes = self._own
        kept = {name: attributes[name] for name in self.names if name in attributes}
        waiting, self._waiting = self._waiting, []  # they are not this state's
        attributes.update(state)
        try:
            value = work()
        finally:
            self._waiting = waiting
            state = {name: attributes.pop(name) for name in self.names}
            attributes.update(kept)
        return value, state


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _settings_of_update(root: Metric) -> tuple[str, ...] | None:
    """The attributes that a stock `update` depends on. Members of a collection that agree in them share one update."""
    if not (compat.is_builtin(root) and compat.calls_its_class(root, "update")):
        return None
    if next(root.children(), None) is not None or next(root.buffers(), None) is not None:
        return None
    ignored = {*compat.defaults(root), "update", "compute", "training", "beta", "zero_division"}
    settings = {name: value for name, value in vars(root).items() if name[0] != "_" and name not in ignored}
    is_simple = all(isinstance(value, int | float | str | None) or callable(value) for value in settings.values())
    return tuple(sorted(settings)) if is_simple else None
