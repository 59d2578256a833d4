"""A metric whose code is known: each batch is scored apart, and what it adds to the state waits with others.

While increments wait, the state's attributes are off the instance. Reading one then reaches `Metric.__getattr__`,
which adds them first, so that nobody can see a state that is behind.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._patch import Patches
from ...kernels import compute_kernel, update_kernel
from ...kernels.batch import Batch
from ...kernels.increments import Values, add_all, size_of
from ...kernels.scores import score_kernel
from ...kernels.waiting import Increment, Uncounted, counted
from ..checks import InputChecks
from ..epoch_metric import EpochMetric
from ..grouped import StackedGroups
from .precision import WideSums
from .results import result_of
from .unit import Call, State, Unit, Update, declares_sums, own_what_is_stored

MAX_BATCHES = 64
MAX_VALUES = 1 << 18
_WAITING: dict[int, "KnownUnit"] = {}
_NO_KEYWORDS: dict[str, object] = {}


def is_known(nodes: list[Metric]) -> bool:
    """`full_state_update = False` is the author's promise that batches can be scored apart and then combined."""
    root, kind = nodes[0], type(nodes[0])
    if len(nodes) > 1 or root.dist_sync_on_step or not compat.is_tested_version():
        return False
    if kind in (EpochMetric, StackedGroups):
        return True
    is_plain = compat.is_stock(root) and kind.forward is Metric.forward and kind.reset is Metric.reset
    is_promised = root.full_state_update is False or update_kernel(root) is not None
    return is_plain and is_promised and bool(compat.defaults(root)) and declares_sums(root)


def settle_when_read(patches: Patches) -> None:
    def attribute(metric: Metric, name: str) -> object:
        if (unit := _WAITING.get(id(metric))) is not None and name in unit.names:
            unit.settle()
            return vars(metric)[name]
        return super(Metric, metric).__getattr__(name)

    patches.share(Metric, "__getattr__", lambda _: attribute)


class KnownUnit(Unit):
    def __init__(self, root: Metric, checks: InputChecks, fast: bool) -> None:
        super().__init__([root])
        self._attributes, self._checks, self._reductions = vars(root), checks, compat.reductions(root)
        self.names = frozenset((*self._reductions, compat.UPDATE_COUNT))
        self.kernel = (root.kernel() if isinstance(root, StackedGroups) else update_kernel(root)) if fast else None
        self._compute_kernel = compute_kernel(root) if fast else None
        self._score = score_kernel(root)
        self._twin_key = _twin_key(root)
        self._wide = WideSums(root)
        self._held: Values = {}
        self._waiting: list[Increment] = []
        self._waiting_values = 0

    def feed(self, call: Call, work: Batch, counts: bool, keeps_record: bool) -> tuple[object, Update]:
        value, increment = self._by_kernel(call, work) if self.kernel else (None, None)
        if increment is None:
            value, increment = self._by_torchmetrics(call, work)
        if counts:
            self._hold(increment)
        return value, increment

    def add(self, work: Batch, args: tuple[object, ...]) -> Increment | None:
        """A plain `update`, by a kernel that detaches its input. None if the input is not for that."""
        increment, checks = self.kernel(work, args, _NO_KEYWORDS)  # type: ignore[misc]
        if increment is not None:
            if checks:
                self._checks.add(checks)
            self._hold(increment)
            self._attributes[compat.RESULT_CACHE] = None
        return increment

    def settle(self) -> None:
        if not self._waiting:
            return
        waiting, held, self._waiting, self._waiting_values = self._waiting, self._held, [], 0
        del _WAITING[id(self.root)], self._attributes["__getstate__"]
        try:
            held = self._wide.narrowed(self.advanced([self._wide.widened(held)], waiting)[0])
        finally:
            for name, value in held.items():
                self._attributes.setdefault(name, value)  # unless the user has assigned to it in the meantime

    def take(self) -> State:
        self.settle()
        return [self._wide.widened({name: self._attributes[name] for name in self.names})]

    def put(self, state: State) -> None:
        self.settle()
        self._attributes.update(self._wide.narrowed(state[0]))
        self._attributes[compat.RESULT_CACHE] = None

    def blank(self) -> State:
        return [self._wide.widened(self._initial())]

    def advanced(self, state: State, updates: Sequence[Update]) -> State:
        with torch.inference_mode(False):
            increments, checks = counted(cast(Sequence[Increment], updates))
            add_all(state[0], self._reductions, increments)
        self._checks.add(checks)
        state[0][compat.UPDATE_COUNT] += len(updates)
        return state

    def compute(self, compute: Callable[[], object], is_final: bool) -> object:
        own, root = self._attributes, self.root
        self.settle()
        if own[compat.RESULT_CACHE] is not None or (own[compat.SYNCS_ON_COMPUTE] and root.distributed_available_fn()):
            return compute()
        value = self._compute_kernel(root) if self._compute_kernel else None
        if value is None:
            value = self._wide.compute(compute) if is_final else compute()
        own[compat.RESULT_CACHE] = value if root.compute_with_cache else None
        return value

    def reset(self, reset: Callable[[], object]) -> object:
        self.settle()
        return reset()

    def _hold(self, increment: Increment) -> None:
        attributes = self._attributes
        if self._waiting and not attributes.keys().isdisjoint(self.names):
            self.settle()  # the user has assigned to a state
        if not self._waiting:
            self._held = {name: attributes.pop(name) for name in self.names}
            attributes["__getstate__"] = self._state_for_a_copy
            _WAITING[id(self.root)] = self
        self._waiting.append(increment)
        self._waiting_values += values_in(increment)
        if len(self._waiting) == MAX_BATCHES or self._waiting_values >= MAX_VALUES:
            self.settle()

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

    def _value_of(self, increment: Values) -> object:
        state = self._initial()
        add_all(state, self._reductions, [increment])
        return self._on_scratch(self._wide.rounded(state), lambda: result_of(self.root))[0]

    def _by_torchmetrics(self, call: Call, work: Batch) -> tuple[object, Increment]:
        def run() -> object:
            lengths = self.stored_lengths()
            value = call.run()
            own_what_is_stored(lengths)
            return value

        if call.forward or self._twin_key is None:
            return self._on_scratch(self._initial(), run)
        key = (self._twin_key, *map(id, call.args), *call.kwargs, *map(id, call.kwargs.values()))
        if key not in work.results:
            work.results[key] = (self._on_scratch(self._initial(), run), call)
        return work.results[key][0]

    def _on_scratch(self, state: Values, work: Callable[[], object]) -> tuple[object, Values]:
        attributes = self._attributes
        own = {name: attributes[name] for name in self.names if name in attributes}
        waiting, self._waiting = self._waiting, []  # they are not this state's
        attributes.update(state)
        try:
            value = work()
        finally:
            self._waiting = waiting
            state = {name: attributes.pop(name) for name in self.names}
            attributes.update(own)
        return value, state

    def _initial(self) -> Values:
        initial = compat.defaults(self.root).items()
        return {compat.UPDATE_COUNT: 0} | {name: [] if isinstance(v, list) else v.clone() for name, v in initial}


def values_in(increment: Increment) -> int:
    return increment.preds.numel() if type(increment) is Uncounted else size_of(cast(Values, increment))


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _twin_key(root: Metric) -> Hashable:
    """Equal for stock metrics whose updates do the same work, which a collection then does once."""
    if not (compat.is_stock(root) and compat.calls_its_class(root, "update")):
        return None
    if next(root.children(), None) is not None or next(root.buffers(), None) is not None:
        return None
    ignored = {*compat.defaults(root), "update", "compute", "training", "beta", "zero_division"}
    settings = {name: value for name, value in vars(root).items() if name[0] != "_" and name not in ignored}
    is_simple = all(isinstance(value, int | float | str | None) or callable(value) for value in settings.values())
    return (type(root).update, *sorted(settings.items())) if is_simple else None
