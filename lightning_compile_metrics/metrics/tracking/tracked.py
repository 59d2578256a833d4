"""Stands between the user's calls and one metric for the length of a Trainer call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import distributed
from ..._compat import torchmetrics as compat
from ..._messages import add_context
from ..._patch import Patches
from ...kernels.batch import Batch
from ...loop.position import LIVE, TRAIN, Scope, Whereabouts
from ..checks import BadBatch, Findings, InputChecks, refused
from ..epoch_metric import EpochMetric
from ..grouped import GroupedPart
from . import precision
from .collection import SharedWork
from .known import KnownUnit, is_known
from .opaque import OpaqueUnit
from .results import Origins
from .table import Row, Samples, StateTable
from .unit import Call, State, Unit, Update, cloned

PooledCompute = Callable[[Metric, "TrackedMetric"], tuple[object] | None]
"""A metric's result over all ranks, or None to leave that to torchmetrics."""


class Surroundings(NamedTuple):
    """What the tracked metrics of one Trainer call work with."""

    loop: Whereabouts
    pooled_compute: PooledCompute
    origins: Origins
    shared_work: SharedWork
    constants: precision.Constants
    uses_kernels: bool


class TrackedMetric:
    def __init__(self, nodes: list[Metric], label: str, holds_old_samples: bool, around: Surroundings) -> None:
        root = nodes[0]
        self._around, self._loop = around, around.loop
        self._inner = [inner for inner in root.modules() if isinstance(inner, Metric)]
        for inner in self._inner:
            around.constants.restore(inner)
        judged = root.template if isinstance(root, GroupedPart) else root
        self._checks = InputChecks(judged)
        self.unit: Unit = (
            KnownUnit(root, self._checks, around.uses_kernels) if is_known(nodes) else OpaqueUnit(nodes, self._checks)
        )
        self._table = StateTable(self.unit, holds_old_samples)
        kernel = self.unit.kernel if isinstance(self.unit, KnownUnit) else None
        self._widens_input = precision.gains_from_wide_input(judged) and not (kernel and kernel.widens_input)
        self._with_buffers = [inner for inner in self._inner if next(inner.buffers(False), None) is not None]
        needs_more = self._widens_input or self._with_buffers or self._checks.guesses or type(root) is not type(judged)
        is_simple = kernel is not None and not (needs_more or kernel.keeps_gradients)
        self._add_directly = self.unit.add if is_simple and isinstance(self.unit, KnownUnit) else None
        """For the commonest update, whose bookkeeping would otherwise cost more than its arithmetic."""

        self.label = label
        """Its logged key once that is known, and until then its path."""
        self.version = 0
        """Changes with every update and reset."""
        self.updated_in: set[str | None] = set()
        self._logged_in: set[str] = set()
        self._is_named = self._has_step_values = False
        self._batch: tuple[int | None, list[Update], bool] = (None, [], False)
        """The latest batch, its updates, and whether the last of them returned the batch's value."""
        self._padding: Update | None = None
        """The running stage's latest update that was only padding."""
        self._is_busy = False  # calls that the metric makes on itself pass straight through

        self._patches = Patches()
        for node in nodes:
            update = node.update if compat.has_standard_forward(node) else node.forward  # it may do anything else
            self._patches.wrap(node, "forward", partial(self._feed, node, update))
            self._patches.wrap(node, "update", partial(self._feed, node, None))
            self._patches.wrap(node, "compute", partial(self._compute, node))
        self._patches.wrap(root, "reset", self._reset)
        self._patches.wrap(root, "merge_state", self._merge_state)
        self._leave_inference_mode()

    @property
    def keeps_to_its_rank(self) -> bool:
        """True also for a metric with a `dist_sync_fn`, which is then left to do its own sync."""
        return any(not node.sync_on_compute or node.dist_sync_fn is not None for node in self.unit.nodes)

    @property
    def was_reset_in_a_dataloader(self) -> bool:
        return self._table.was_reset_in_a_dataloader

    def note_logged(self, key: str, stage: str, on_step: bool) -> None:
        self.label, self._is_named = key, True
        self._has_step_values |= on_step
        if stage in self.updated_in:
            self._logged_in.add(stage)

    def raise_if_refused(self, may_wait: bool) -> None:
        if may_wait:
            self.unit.settle()
        if refusal := self._checks.refusal(may_wait):
            raise refused(self.label, refusal)

    def findings(self, stage: str) -> Findings:
        with self.passing_through():
            if not self.unit.is_stock and stage in self.updated_in:
                self._checks.note_full_sums(self.unit.nodes)
            own = self._table.samples([(stage, None)]) if self._checks.guesses else None
            state = self._table.state_of(own.row) if own and (own.row.state is None or self.unit.is_stock) else None
            return self._checks.collect(state[0] if state else None)

    def this_batch(self) -> tuple[list[Update], bool]:
        """The running batch's updates, and whether the last of them returned the batch's value."""
        batch, updates, was_called = self._batch
        return (updates, was_called) if batch == self._loop.position.batch else ([], False)

    def state_after(self, updates: Sequence[Update]) -> State:
        with self.passing_through():
            return self.unit.advanced(self.unit.blank(), updates) if updates else self.unit.blank()

    def samples(self, scopes: Sequence[Scope], or_cleared: bool = False) -> Samples | None:
        with self.passing_through():
            return self._table.samples(scopes, or_cleared)

    def state_of(self, row: Row) -> State | None:
        with self.passing_through():
            return self._table.state_of(row)

    def unfinished_training(self) -> tuple[list[State], State | None]:
        with self.passing_through():
            return self._table.unfinished_training()

    def resume_training(self, parts: list[State], whole: State | None) -> None:
        with self.passing_through():
            self._table.resume_training(parts, whole)
        self.updated_in.add(TRAIN[0])

    def adopt(self) -> None:
        """It was made, and updated, within the running stage."""
        position = self._loop.position
        with self.passing_through():
            if position.is_padding and self.unit.root.update_count == 1:
                self.unit.reset(self.unit.root.reset)
            self._table.adopt(position.scopes)
        self.updated_in.add(position.stage)

    def savepoint(self) -> Callable[[], None]:
        with self.passing_through(), torch.inference_mode(False):
            return self.passing_through()(self._table.savepoint())

    @contextmanager
    def showing(self, state: State | None, scope: Scope | None) -> Iterator[None]:
        """Let the metric compute on `state`, or on its own, with no sync. `scope` is None for a batch's value."""
        with self.passing_through(), self.unit.showing(state, scope), Patches() as patches:
            for node in self.unit.nodes:
                patches.set(node, compat.SYNCS_ON_COMPUTE, node.dist_sync_fn is not None and scope is not None)
            yield

    @contextmanager
    def passing_through(self) -> Iterator[None]:
        self.unit.settle()
        was_busy, self._is_busy = self._is_busy, True
        try:
            with precision.without_half_default():
                yield
        finally:
            self._is_busy = was_busy

    def close_stage(self, stage: str) -> None:
        """Reset it if a log call, also an earlier epoch's, has put it in our care."""
        was_updated = stage in self.updated_in
        if was_updated and self._logged_in and self.samples([LIVE]):
            for node in self.unit.nodes:
                node.reset()
        self.updated_in.discard(stage)
        self._batch, self._padding = (None, [], False), None
        with self.passing_through():
            self._table.close(stage, was_updated, TRAIN[0] in self._logged_in)
        self._leave_inference_mode()

    def close(self) -> None:
        self._is_busy = True  # for any wrapper that somebody has put around ours
        try:
            self.unit.settle()
        finally:
            self._patches.close()

    def _feed(
        self,
        node: Metric,
        update_behind: Callable[..., object] | None,
        original: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Stands in for `update`, or for `forward`, which has an `update_behind` it."""
        if self._is_busy:
            return original(*args, **kwargs)
        if self._add_directly and not (update_behind or kwargs):
            scopes, batch, is_padding, _ = self._loop.position
            if not is_padding and self._table.reaches_only_live(scopes):
                update = self._add_directly(self._around.shared_work.current or Batch(), args)
                if update is not None:
                    self._note_update(batch, update, False)
                    return None
        if torch.get_default_dtype() in precision.HALF:
            with precision.without_half_default():
                return self._feed(node, update_behind, original, *args, **kwargs)
        if self._widens_input:
            args, kwargs = tuple(map(precision.widened, args)), {n: precision.widened(v) for n, v in kwargs.items()}
        self._is_busy = True
        try:
            return self._apply(Call(node, update_behind or original, update_behind and original, args, kwargs))
        except Exception as error:
            if isinstance(error, BadBatch) and not self._is_named:
                self._checks.refuse(str(error))  # so that the error can name the key
                return None
            add_context(error, f"Metric {self.label!r}")
            raise
        finally:
            self._is_busy = False

    def _apply(self, call: Call) -> object:
        position, node, is_called = self._loop.position, call.node, call.forward is not None
        for inner in self._with_buffers:
            if precision.has_rounded_buffers(inner):  # FSDP does that when it first runs, and after each checkpoint
                self._around.constants.restore(inner)
        if type(node) is EpochMetric:
            node.batch_positions = self._loop.sample_places()
        work = self._around.shared_work.current or Batch(is_scored=is_called)
        # Also for padding, so that this rank's rows, and its next `compute()`, go the way of the others'.
        set_aside = self._table.enter(position.scopes)
        self.updated_in.add(position.stage)
        self.version += 1  # also if it fails halfway
        value, update = self.unit.feed(call, work, not position.is_padding, bool(set_aside) or self._has_step_values)
        for inner in self.unit.nodes:
            vars(inner)[compat.RESULT_CACHE] = None
        if position.is_padding:
            self._padding = update
        elif set_aside:
            self._table.add(update, bool(self._logged_in))
        if self._checks.guesses:
            self._checks.note_scores(
                work, next((a for a in call.args if isinstance(a, Tensor)), call.kwargs.get("preds"))
            )
        self._note_update(position.batch, update, is_called)
        if is_called:
            vars(node)[compat.FORWARD_CACHE] = value
            self._note_origin(value, node)
        return value

    def _note_update(self, batch: int | None, update: Update, is_called: bool) -> None:
        self.version += 1
        if batch is not None:
            latest, updates, _ = self._batch
            self._batch = (batch, [*updates, update] if latest == batch else [update], is_called)

    def _merge_state(self, merge: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        position = self._loop.position
        with self.passing_through():
            for row in self._table.enter(position.scopes):
                if (state := self._table.state_of(row)) is not None:
                    with self.unit.showing(state, LIVE):
                        merge(*args, **kwargs)
                        state[:] = self.unit.take()
            merge(*args, **kwargs)
        self.updated_in.add(position.stage)
        self.version += 1

    def _compute(self, node: Metric, compute: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        position, pooled = self._loop.position, None
        if not self._is_busy:
            self._table.note_read(position.scopes)
            if not (args or kwargs):
                pooled = self._around.pooled_compute(node, self)
            if pooled is None:
                self.raise_if_refused(may_wait=position.batch is None)
        if pooled is not None:
            (value,) = pooled
            vars(node)[compat.RESULT_CACHE] = value if node.compute_with_cache else None
        elif args or kwargs:
            with self.passing_through():
                value = compute(*args, **kwargs)
        else:
            with self.passing_through():
                value = self._result(node, compute)
        if not self._is_busy:
            value = cloned(value)  # the user may change it, and the cached one may yet be logged
        self._note_origin(value, node)
        return value

    def _result(self, node: Metric, compute: Callable[[], object]) -> object:
        """A value that is this rank's own may fail for lack of samples. Its padding then stands in, as without us."""
        unit, padding = self.unit, self._padding
        try:
            return unit.compute(compute, is_final=self._loop.position.batch is None)
        except Exception:
            if padding is None or node is not unit.root or not (self.keeps_to_its_rank or unit.unregistered()):
                raise
            with suppress(Exception), unit.showing(unit.advanced(unit.copied(unit.take()), [padding]), LIVE):
                return type(node).compute(node)
            raise

    def _note_origin(self, value: object, node: Metric) -> None:
        self._around.origins.note(value, node)
        if isinstance(node, GroupedPart) and isinstance(value, dict):
            for own in value.values():
                self._around.origins.note(own, node.template)

    def _reset(self, reset: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if self._is_busy:
            return reset(*args, **kwargs)
        position = self._loop.position
        self.version += 1
        with self.passing_through(), torch.inference_mode(False):
            self._table.before_reset(position.scopes, position.is_epoch_end and distributed.is_running())
            return self.unit.reset(partial(reset, *args, **kwargs))

    def _leave_inference_mode(self) -> None:
        """A tensor made under `inference_mode` cannot be updated in place outside of it."""
        with torch.inference_mode(False):
            for node in self.unit.nodes:
                for name in compat.defaults(node):
                    if isinstance(value := getattr(node, name), Tensor) and value.is_inference():
                        setattr(node, name, value.clone())
