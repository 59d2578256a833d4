"""Stands between the user's calls and one metric for the length of a Trainer call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import distributed, lightning
from ..._compat import torchmetrics as compat
from ..._messages import add_context
from ..._patch import Patches
from ..kernels import raw_scores
from ..kernels.batch import Batch
from ..loop.position import LIVE, TRAIN, Position, Scope
from ..metrics.checks import BadBatch, InputChecks, RejectedInput
from ..metrics.epoch_metric import EpochMetric, with_tensors
from ..metrics.grouped import GroupedPart
from . import precision
from .adapter import Call, Content, MetricAdapter, Row, State
from .attributes import Absent
from .builtin import BuiltinMetricAdapter, is_additive_builtin
from .collected import EpochMetricAdapter
from .custom import CustomMetricAdapter
from .padding import PaddedUpdates
from .table import StateTable

if TYPE_CHECKING:
    from .registry import Registry

_MISSED = Row([], Content.UNKNOWN)


class TrackedMetric:
    """Intercepts a metric's `update`, `forward`, `compute` and `reset`, and files its samples by stage and dataloader.

    `adapter` runs the metric, and the `StateTable` says which rows each call reaches.
    """

    def __init__(self, nodes: list[Metric], label: str, registry: "Registry") -> None:
        root = nodes[0]
        self._registry, self._loop = registry, registry.loop
        inner = [module for module in root.modules() if isinstance(module, Metric)]
        for metric in inner:
            registry.constants.restore(metric)
        judged = root.template if isinstance(root, GroupedPart) else root
        self.checks = InputChecks(judged)
        self.adapter = _adapter_for(nodes, self.checks, registry.options.fast_metrics)
        self._table = table = StateTable(self.adapter, registry.holds_old_samples(nodes))
        self.samples, self.state_of = table.samples, table.state_of
        kernel = getattr(self.adapter, "kernel", None)
        self._widens_input = precision.gains_from_wide_input(judged) and not (kernel and kernel.widens_input)
        self._with_buffers = [metric for metric in inner if next(metric.buffers(False), None) is not None]

        self.label = label
        """Its logged key once that is known, and until then its path."""
        self.version = self._checked_version = 0
        """Changes with every update and reset."""
        self.updated_in: set[str | None] = set()
        self._logged_in: set[str] = set()
        self._is_named = False
        self._always_keeps_batches = not isinstance(self.adapter, CustomMetricAdapter)  # it costs next to nothing
        self._batch_number: int | None = None
        self._batch_row = _MISSED
        """The samples of the latest batch that has updated it."""
        self.was_called = False
        """Whether its latest update came from `forward`."""
        self.padding = PaddedUpdates(self.adapter, self._loop)
        self._is_busy = False  # calls that the metric makes on itself pass straight through

        self._patches = Patches()
        for node in nodes:
            if raw_scores.is_ranked(node):
                self._patches.wrap(node, "update", partial(raw_scores.update_in_order, node))
            update = node.update if compat.has_standard_forward(node) else node.forward  # it may do anything else
            self._patches.wrap(node, "forward", partial(self._feed, node, update))
            self._patches.wrap(node, "update", partial(self._feed, node, None))
            self._patches.wrap(node, "compute", partial(self._compute, node))
        self._patches.wrap(root, "reset", self._reset)
        self._patches.wrap(root, "merge_state", self._merge_state)
        self._takes_places = isinstance(root, EpochMetric)
        if self._takes_places:
            self._patches.set(root, "batch_positions", None)  # the last batch's must not outlast the call
        self._leave_inference_mode()

    @property
    def keeps_to_its_rank(self) -> bool:
        """True also for a metric with a `dist_sync_fn`, which is then left to do its own sync."""
        return any(not node.sync_on_compute or node.dist_sync_fn is not None for node in self.adapter.nodes)

    @property
    def was_reset_in_a_dataloader(self) -> bool:
        return self._table.was_reset_in_a_dataloader

    def holds_earlier_epochs(self, stage: str) -> bool:
        """Whether `stage` has updated it, on top of samples from an earlier epoch of that stage."""
        return stage in self.updated_in and stage in self._table.live.closed_stages

    def note_logged(self, key: str, stage: str) -> None:
        self.label, self._is_named = key, True
        if stage in self.updated_in:
            self._logged_in.add(stage)

    def raise_if_rejected(self, may_wait: bool) -> None:
        if may_wait and self.adapter.root.device.type != "cpu":  # on the CPU a bad batch is rejected at once
            self.adapter.settle()
        if rejection := self.checks.rejection(may_wait):
            raise RejectedInput(f"Metric {self.label!r}: {rejection}")

    def check_input(self, stage: str) -> list[str]:
        """Raise for a rejected batch, and return the warnings about its input since the last call."""
        if self.version == self._checked_version:
            return []
        self._checked_version, adapter, state = self.version, self.adapter, None
        adapter.settle()
        self.raise_if_rejected(may_wait=True)
        if not adapter.is_builtin and stage in self.updated_in:
            self.checks.note_full_sums(adapter.nodes)
        if self.checks.reads_state and (samples := self.samples([(stage, None)])):
            state = self.state_of(samples.row)
        return self.checks.collect(state[0] if state else None)

    def call_in_this_batch(self) -> str | None:
        """How the running batch has last fed it: "forward", "update" or None."""
        if self._batch_number is None or self._batch_number != self._loop.position.batch:
            return None
        return "forward" if self.was_called else "update"

    def batch_row(self) -> Row:
        """A snapshot of the running batch's samples, for `state_of`. From now on, each batch gets a row."""
        self._always_keeps_batches = True
        return self._table.copy_of(self._batch_row) if self.call_in_this_batch() else Row([])

    def unfinished_training(self) -> tuple[list[State], State | None]:
        """For a checkpoint: the states of this training epoch, and the metric's if that also holds earlier samples."""
        states, whole = self._table.unfinished_training()
        return list(map(_without_absent, states)), whole and _without_absent(whole)

    def resume_training(self, parts: list[State], whole: State | None) -> None:
        self._table.resume_training(parts, whole)
        self._note_change(TRAIN[0])

    def adopt(self) -> None:
        """It was made, and updated, within the running stage."""
        position = self._loop.position
        with self.passing_through():
            if position.is_padding and self.adapter.root.update_count == 1:
                self.adapter.note_reset()
                self.adapter.root.reset()
            else:
                self.padding.is_counted = position.repeated is not None
            self._table.adopt(position.scopes)
        self._note_change(position.stage)

    def savepoint(self) -> Callable[[], None]:
        with self.passing_through(), torch.inference_mode(False):
            return self.passing_through()(self._table.savepoint())

    @contextmanager
    def showing(self, state: State | None, scope: Scope | None) -> Iterator[None]:
        """Let the metric compute on `state`, or on its own, with no sync. `scope` is None for a batch's value."""
        with self.passing_through() as stack, self.adapter.showing(state, scope):
            for node in self.adapter.nodes:
                attributes = vars(node)
                stack.callback(attributes.__setitem__, compat.SYNCS_ON_COMPUTE, attributes[compat.SYNCS_ON_COMPUTE])
                attributes[compat.SYNCS_ON_COMPUTE] = node.dist_sync_fn is not None and scope is not None
            yield

    @contextmanager
    def passing_through(self) -> Iterator[ExitStack]:
        """Within the block, calls reach the metric as if it were not tracked."""
        self.adapter.settle()
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_busy", self._is_busy)
            self._is_busy = True
            precision.use_float32_by_default(stack)
            yield stack

    def close_stage(self, stage: str) -> None:
        """Reset it if it has ever been logged, and drop the stage's rows."""
        was_updated = stage in self.updated_in
        if was_updated and self._logged_in:
            is_reset = self._table.live.content is Content.EMPTY  # which may have spared the metrics inside it
            for node in self.adapter.nodes[int(is_reset) :]:
                node.reset()
        self.updated_in.discard(stage)
        self._batch_number, self._batch_row = None, _MISSED
        self.padding.close_stage()
        self._table.close(stage, was_updated, TRAIN[0] in self._logged_in)
        if was_updated:
            self._leave_inference_mode()

    def close(self) -> None:
        self._is_busy = True  # for any wrapper that somebody has put around ours
        try:
            self.adapter.settle()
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
        if torch.get_default_dtype() in precision.HALF:
            with ExitStack() as stack:
                precision.use_float32_by_default(stack)
                return self._feed(node, update_behind, original, *args, **kwargs)
        if self._widens_input:
            args = tuple(map(precision.widened, args))
            kwargs = kwargs and {name: precision.widened(value) for name, value in kwargs.items()}
        position, is_called = self._loop.position, update_behind is not None
        call = Call(node, update_behind or original, update_behind and original, args, kwargs)
        work = self._registry.shared_work.current or Batch(is_scored=is_called)
        self._is_busy = True
        try:
            value = self._count(call, work, position)
        except Exception as error:
            may_be_logged = position.batch is not None and position.stage != "predict"
            if isinstance(error, BadBatch) and may_be_logged and not self._is_named:
                self.checks.reject(str(error))  # so that the error can name the key
                return None
            add_context(error, f"Metric {self.label!r}")
            raise
        finally:
            self._is_busy = False
        if position.batch is None:  # no later read may come to report it
            self.raise_if_rejected(may_wait=True)
        if self.checks.guesses and not position.is_padding:
            self.checks.note_scores(work, next((arg for arg in args if isinstance(arg, Tensor)), kwargs.get("preds")))
        self.was_called = is_called
        if is_called:
            vars(node)[compat.FORWARD_CACHE] = value
            self._note_origin(value, node)
        return value

    def _count(self, call: Call, work: Batch, position: Position) -> object:
        """Count one update in the metric, and in the rows of its stage, dataloader and batch."""
        adapter = self.adapter
        for metric in self._with_buffers:
            if precision.has_rounded_buffers(metric):  # FSDP does that when it first runs, and after each checkpoint
                self._registry.constants.restore(metric)
        if self._takes_places:
            vars(adapter.root)["batch_positions"] = self._loop.sample_places()
        # Also for padding, so that this rank's rows, and its next `compute()`, go the way of the others'.
        rows = self._table.enter(position.scopes, bool(self._logged_in))
        if position.batch != self._batch_number:
            self._batch_number, self._batch_row = position.batch, self._new_batch_row(position)
            if rows and not (self._is_named or adapter.is_additive()):  # no step logs it, so spare the second updates
                self._table.give_up(position.scopes)
        batch_rows = [] if self._batch_row is _MISSED or self._batch_row.state is None else [self._batch_row]
        self._note_change(position.stage)  # also if it fails halfway
        if position.size is None and position.repeated is None:
            return adapter.feed(call, work, rows + batch_rows)
        return self.padding.feed(call, work, rows, batch_rows)

    def _new_batch_row(self, position: Position) -> Row:
        """Until a `log` has asked for a batch's value, a batch gets a row only where that takes no second update."""
        adapter, trainer = self.adapter, self._registry.trainer
        if position.batch is None:
            return _MISSED
        if self._always_keeps_batches:
            return Row([])
        is_first = position.stage not in self.updated_in
        if is_first and position.repeated is not None:
            return Row([])
        if is_first and not adapter.has_samples(adapter.take()):
            return self._table.live
        is_recorded = trainer.training and trainer.loggers and lightning.records_this_training_step(trainer)
        return Row([]) if (is_first or is_recorded) and adapter.is_additive() else _MISSED

    def _note_change(self, stage: str | None) -> None:
        self.updated_in.add(stage)
        self.version += 1

    def _merge_state(self, merge: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        position = self._loop.position
        with self.passing_through():
            for row in self._table.enter(position.scopes):
                if (state := self.state_of(row)) is not None:
                    with self.adapter.showing(state, LIVE):
                        merge(*args, **kwargs)
                        state[:] = self.adapter.take()
            merge(*args, **kwargs)
        self._note_change(position.stage)

    def _compute(self, node: Metric, compute: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        run = partial(compute, *args, **kwargs) if args or kwargs else partial(self._result, node, compute)
        if self._is_busy:
            value = run()
        else:
            position = self._loop.position
            self._table.note_compute(position.scopes)
            # In a batch of nothing but padding, a value over all ranks leaves that batch out.
            without = self.padding.state_without
            is_local = without is None or self.keeps_to_its_rank or self.adapter.unregistered()
            with self.adapter.showing(None if is_local else without, LIVE):
                if (
                    not (args or kwargs)
                    and (reduced := self._registry.listener.result_for_user(node, self)) is not None
                ):
                    (value,) = reduced
                    vars(node)[compat.RESULT_CACHE] = value if node.compute_with_cache else None
                else:
                    self.raise_if_rejected(may_wait=position.batch is None)
                    with self.passing_through():
                        value = run()
            value = with_tensors(value, torch.clone)  # the user may change it, and the cached one may yet be logged
        self._note_origin(value, node)
        return value

    def _result(self, node: Metric, compute: Callable[[], object]) -> object:
        """This rank's value may fail for lack of samples. Its padding then stands in, as on plain Lightning."""
        adapter, padded = self.adapter, self.padding.state_with
        try:
            return adapter.compute(compute, is_final=self._loop.position.batch is None)
        except Exception:
            if padded is None or node is not adapter.root or not (self.keeps_to_its_rank or adapter.unregistered()):
                raise
            with suppress(Exception), adapter.showing(adapter.copied(padded), LIVE):
                return type(node).compute(node)
            raise

    def _note_origin(self, value: object, node: Metric) -> None:
        self._registry.origins.note(value, node)
        if type(value) is dict and isinstance(node, GroupedPart):
            for part in value.values():
                self._registry.origins.note(part, node.template)

    def _reset(self, reset: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if self._is_busy:
            return reset(*args, **kwargs)
        position = self._loop.position
        self.version += 1
        self.padding.take_back()
        with self.passing_through(), torch.inference_mode(False):
            if self._batch_row.state is None and self.call_in_this_batch():
                self._batch_row = self._table.copy_of(self._batch_row)
            self._table.before_reset(position.scopes, position.is_epoch_end and distributed.is_running())
            self.adapter.note_reset()
            return reset(*args, **kwargs)

    def _leave_inference_mode(self) -> None:
        """A tensor made under `inference_mode` cannot be updated in place outside of it."""
        with torch.inference_mode(False):
            for node in self.adapter.nodes:
                for name in compat.defaults(node):
                    if isinstance(value := getattr(node, name), Tensor) and value.is_inference():
                        setattr(node, name, value.clone())


def _adapter_for(nodes: list[Metric], checks: InputChecks, uses_kernels: bool) -> MetricAdapter:
    root = nodes[0]
    if type(root) is EpochMetric and len(nodes) == 1:
        return EpochMetricAdapter(nodes)
    if is_additive_builtin(nodes):
        return BuiltinMetricAdapter(root, checks, uses_kernels)
    return CustomMetricAdapter(nodes, checks)


def _without_absent(state: State) -> State:
    return [{name: value for name, value in values.items() if value is not Absent} for values in state]
