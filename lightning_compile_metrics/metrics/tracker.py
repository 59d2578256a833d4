"""Stands between the user's calls and one metric for the length of a Trainer call."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._messages import add_context
from .._patch import Patches
from .backlog import Backlog
from .checks import InputChecks
from .epoch_metric import BadBatch, EpochMetric
from .extremes import Extremes
from .kernels import Batch, Uncounted, compute_kernel, update_kernel
from .precision import HALF, Precision, widened, without_half_default
from .scopes import Scope, Scopes
from .unit import Delta, State, Unit, copied


@dataclass
class Moment:
    """Where the Trainer stands, as far as metrics care. All trackers share one."""

    scopes: tuple[Scope, ...] = ()
    in_batch: bool = False
    is_padding: bool = False
    sample_positions: Callable[[], Tensor | None] = lambda: None
    shared_work: Batch | None = None
    """Set while a collection updates its members with one batch."""
    fed_in_batch: list["Tracker"] = field(default_factory=list)
    pooled_compute: Callable[[Metric, "Tracker"], tuple[Any] | None] | None = None
    """Set between the epoch's sync and its end, when the user's `compute()` needs no sync of its own."""
    origins: dict[int, tuple[Any, Metric]] = field(default_factory=dict)
    """Recent results that are not scalars, by id, with the metric that knows what they mean."""


class Call(NamedTuple):
    """An update that can be repeated on another state."""

    update: Callable[..., None]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Update = Delta | Uncounted | Call


class Tracker:
    def __init__(self, path: str, unit: Unit, precision: Precision, scopes: Scopes, moment: Moment, fast: bool) -> None:
        self.path = self.label = path
        self.unit, self.scopes, self.patches = unit, scopes, Patches()
        self.checks = InputChecks(unit.root)
        self.version = 0
        """Changes whenever the state does."""
        self.updated_in: set[str] = set()
        self.is_logged = False
        self.batch: list[Update] = []
        """What this batch has added, in case its own value is asked for."""
        self.ended_with_forward = False

        self._moment, self._precision = moment, precision
        self._busy = False  # calls that the metric makes on itself pass straight through
        self._own = vars(unit.root)
        self._list_states = [
            (vars(n), k) for n in unit.nodes for k, v in compat.defaults(n).items() if isinstance(v, list)
        ]
        self._update_kernel = update_kernel(unit.root) if fast else None
        self._compute_kernel = compute_kernel(unit.root) if fast else None
        self._twin_key = _twin_key(unit)
        self._extremes = Extremes(unit)

        self._backlog = Backlog(unit.root, self.checks.add)
        unit.settle = self.checks.settle = self._backlog.settle

        self.patches.callback(precision.restore)
        self.patches.callback(unit.settle)
        for node in unit.nodes:
            self.patches.wrap(node, "forward", partial(self._forward, node, node.update))
            self.patches.wrap(node, "update", partial(self._update, node))
            self.patches.wrap(node, "compute", partial(self._compute, node))
        self.patches.wrap(unit.root, "reset", self._reset)

    # The user's calls.

    def _update(self, node: Metric, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._busy:
            original(*args, **kwargs)
        else:
            self._feed(node, original, None, args, kwargs)

    def _forward(self, node: Metric, update: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._busy:
            return original(*args, **kwargs)
        if not compat.has_standard_forward(node):
            update = original  # it need not take the same arguments, or do the same
        value = self._precision.result(self._feed(node, update, original, args, kwargs), keep_large=False)
        vars(node)[compat.FORWARD_CACHE] = value
        return self._note_origin(value, node)

    def _compute(self, node: Metric, original: Callable[[], Any]) -> Any:
        if not self._busy:
            self.checks.raise_if_refused(self.label)
            pooled = self._moment.pooled_compute and self._moment.pooled_compute(node, self)
            if pooled:
                return pooled[0]
        was_busy, self._busy = self._busy, True
        try:
            value = self._fast_result(node)
            if value is None:
                value = without_half_default(original)
        finally:
            self._busy = was_busy
        return self._note_origin(self._precision.result(value, keep_large=not self._moment.in_batch), node)

    def _reset(self, original: Callable[[], None]) -> None:
        if self._busy:
            return original()
        self.version += 1
        self._busy = True
        try:
            with torch.inference_mode(False):
                self.scopes.before_reset(self._moment.scopes)
                original()
        finally:
            self._busy = False

    # Updates.

    def _feed(self, node: Metric, update: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        moment, precision = self._moment, self._precision
        if precision.widens_input:
            args, kwargs = tuple(map(widened, args)), {name: widened(value) for name, value in kwargs.items()}
        self._busy = True
        try:
            if torch.get_default_dtype() in HALF:
                value, record = without_half_default(self._apply, node, update, forward, args, kwargs)
            else:
                value, record = self._apply(node, update, forward, args, kwargs)
        except BadBatch as error:
            # The logged key is not known yet, and the other ranks must hear of it too.
            self.checks.refuse(str(error))
            return None
        except Exception as error:
            add_context(error, f"Metric {self.label!r}")
            raise
        finally:
            self._busy = False
        if moment.in_batch:
            if not self.batch:
                moment.fed_in_batch.append(self)
            self.batch.append(record)
            self.ended_with_forward = forward is not None
        return value

    def _apply(
        self, node: Metric, update: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Update]:
        """Returns the batch's value, if `forward` asks for it, and a record of the update."""
        moment, unit = self._moment, self.unit
        if moment.is_padding:
            call = Call(update, args, kwargs)
            return (self._on_scratch(call, forward)[0] if forward else None), _detached(call)
        shadows = self.scopes.enter(moment.scopes)
        self.version += 1
        if moment.scopes:
            self.updated_in.add(moment.scopes[0][0])
        work = moment.shared_work or Batch()
        if self.checks.guesses:
            self.checks.note_guess(work, args[0] if args else kwargs.get("preds"))

        work.may_wait = not (forward or shadows)
        value, delta = self._by_kernel(work, forward, args, kwargs) if self._update_kernel else (None, None)
        self._own[compat.RESULT_CACHE] = None
        if type(delta) is Uncounted:
            self._backlog.add(delta)
            return None, delta
        unit.settle()
        if delta is None:
            call = Call(update, args, kwargs)
            if isinstance(node, EpochMetric):
                node.batch_positions = moment.sample_positions()
            if not unit.is_additive or not (forward or shadows or (moment.shared_work and self._twin_key)):
                return self._run_on_each(shadows, call, forward), _detached(call)
            key = (self._twin_key, *map(id, args), *kwargs, *map(id, kwargs.values()))
            on_scratch = partial(self._on_scratch, call, forward)
            value, (delta,) = on_scratch() if forward or not self._twin_key else work.remember(key, call, on_scratch)
        unit.add(self._own, delta)
        for shadow in shadows:
            unit.add(shadow[0], delta)
        return value, delta

    def _by_kernel(self, work: Batch, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        assert self._update_kernel is not None
        if self._update_kernel.keeps_gradients and not forward:
            _, args, kwargs = _detached(Call(forward, args, kwargs))
        delta, checks = self._update_kernel(work, args, kwargs)
        if delta is None:
            return None, None
        if checks:
            self.checks.add(checks)
        if not forward:
            return None, delta
        self.unit.settle()
        value = self._batch_value(delta)
        return value, {
            name: _without_gradient(change) for name, change in delta.items()
        } if self._update_kernel.keeps_gradients else delta

    def _batch_value(self, delta: Delta) -> Any:
        root, state = self.unit.root, delta
        if not all(isinstance(c, Tensor) and c.shape == self._own[name].shape for name, c in delta.items()):
            (state,) = self.unit.fresh()
            self.unit.add(state, delta)
        own = {name: self._own[name] for name in state}
        self._own.update(state)
        try:
            return _squeezed(type(root).compute(root))
        finally:
            self._own.update(own)

    def _on_scratch(self, call: Call, forward: Any) -> tuple[Any, State]:
        scratch = self.unit.fresh()
        with self.unit.showing(scratch):
            value = self._run(call, forward)
        return value, scratch

    def _run_on_each(self, shadows: list[State], call: Call, forward: Any) -> Any:
        """For a metric whose batches cannot be scored apart and then added."""
        if forward and call.update is not forward and self.unit.forward_loses_state:
            value = self._scored_alone(call)
            self._run(call, None)
        else:
            value = self._run(call, forward)
        for shadow in shadows:
            with self.unit.showing(shadow):
                self._run(call, None)
        return value

    def _scored_alone(self, call: Call) -> Any:
        with self.showing(self.unit.fresh(), None), Patches() as patches:
            for node in self.unit.nodes:
                patches.set(node, compat.KEEPS_GRADIENTS, True)
            call.update(*call.args, **call.kwargs)
            return self.unit.root.compute()

    def _run(self, call: Call, forward: Any) -> Any:
        """Leave the arithmetic to torchmetrics, and make what it stores independent of the model's tensors."""
        lengths = [len(attributes[name]) for attributes, name in self._list_states]
        value = (forward or call.update)(*call.args, **call.kwargs)
        for (attributes, name), length in zip(self._list_states, lengths, strict=True):
            if isinstance(stored := attributes[name], list):
                stored[length:] = [
                    item.detach().clone() if isinstance(item, Tensor) else item for item in stored[length:]
                ]
        return value

    # Results.

    def batch_record(self) -> list[Update]:
        """This batch's updates, safe from later changes to the tensors that they were given."""
        return [
            Call(entry.update, *apply_to_collection((entry.args, entry.kwargs), Tensor, torch.clone))
            if isinstance(entry, Call)
            else entry
            for entry in self.batch
        ]

    def state_of(self, record: list[Update]) -> State:
        state = self.unit.fresh()
        for entry in record:
            if isinstance(entry, Call):
                with self._quietly(), self.unit.showing(state):
                    without_half_default(entry.update, *entry.args, **entry.kwargs)
            else:
                self.unit.add(state[0], entry.delta() if isinstance(entry, Uncounted) else entry)
        return state

    @contextmanager
    def showing(self, state: State, scope: Scope | None) -> Iterator[None]:
        """Let the metric compute on `state`, with no sync of its own. `scope` is None for a batch's value."""
        with self._quietly(), Patches() as patches, self.unit.showing(copied(state, tensors=False)):
            for node in self.unit.nodes:
                patches.set(node, compat.SYNCS_ON_COMPUTE, node.dist_sync_fn is not None and scope is not None)
            self._extremes.use_those_of(scope, patches)
            yield

    def undo_from_here(self, patches: Patches) -> None:
        """When `patches` closes, the metric is as it is now."""
        self.scopes.undo_from_here(patches)
        self._extremes.undo_from_here(patches)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        was_busy, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = was_busy

    def _fast_result(self, node: Metric) -> Any:
        own = vars(node)
        if self._compute_kernel is None or own[compat.RESULT_CACHE] is not None:
            return None
        if own[compat.SYNCS_ON_COMPUTE] and node.distributed_available_fn():
            return None
        value = without_half_default(self._compute_kernel, node)
        if node.compute_with_cache:
            own[compat.RESULT_CACHE] = value
        return value

    def _note_origin(self, value: Any, node: Metric) -> Any:
        if isinstance(value, tuple) or (isinstance(value, Tensor) and value.ndim):
            self._moment.origins[id(value)] = (value, node)
        return value

    def leave_inference_mode(self) -> None:
        """A tensor made under `inference_mode` cannot be updated in place outside of it."""
        with torch.inference_mode(False):
            for node in self.unit.nodes:
                for name in compat.defaults(node):
                    if isinstance(value := getattr(node, name), Tensor) and value.is_inference():
                        setattr(node, name, value.clone())


def _detached(call: Call) -> Call:
    kwargs = call.kwargs and {name: _without_gradient(value) for name, value in call.kwargs.items()}
    return Call(call.update, tuple(map(_without_gradient, call.args)), kwargs)


def _without_gradient(value: Any) -> Any:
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
