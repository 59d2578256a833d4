"""What one training epoch, or one pass of validation or test, has logged on this rank."""

import numbers
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ..._messages import Messages, add_context, quoted
from ...artifacts.outbox import Outbox
from ..loop.events import LoopEvents
from ..loop.padding import is_sharded
from ..routing.route import Reduction, Route
from ..routing.router import KnownCalls
from ..routing.values import Deferred, Entries, Splitter
from ..sync.transport import Transport
from ..tracking.adapter import State
from ..tracking.padding import InputHistory
from ..tracking.registry import Registry
from ..tracking.table import Row
from ..tracking.tracked import TrackedMetric
from .batch_results import BatchResults
from .scalars import Scalars, as_logged, named


@dataclass(frozen=True)
class Parts:
    """What all stages of a Trainer call share."""

    trainer: lightning.Trainer
    loop: LoopEvents
    registry: Registry
    splitter: Splitter
    transport: Transport
    messages: Messages
    compared_scalars: set[str] = field(default_factory=set)
    """The names of the unsynced scalars whose values the ranks have compared."""


class ResultParts(NamedTuple):
    """A metric's result, split into scalars and artifacts by name."""

    scalars: dict[str, Tensor]
    artifacts: dict[str, Deferred]


@dataclass
class LoggedMetric:
    """A metric that is logged under one route, and what is known of its value for the latest batch."""

    metric: Metric
    trackers: list[TrackedMetric]
    batch: int | None = None
    """The batch in which it was last logged with `on_step`."""
    step_value: ResultParts | None = None
    returned: object = None
    rows: dict[TrackedMetric, Row] | None = None
    """`returned` or `rows` gives the next `step_value`, should anything read it."""


class StageLog:
    """Receives a stage's `self.log` calls from the router: metrics, scalars and artifacts."""

    def __init__(self, stage: str, parts: Parts, outbox: Outbox) -> None:
        self.stage, self.parts, self.outbox = stage, parts, outbox
        self.trainer, self.registry, self.messages, self._loop = (
            parts.trainer,
            parts.registry,
            parts.messages,
            parts.loop,
        )
        self.calls, self.scalars = KnownCalls(), Scalars()
        self.entries: dict[Route, LoggedMetric] = {}
        self.step_metrics: dict[Route, LoggedMetric] = {}
        """The entries that are logged with `on_step`."""
        self.batch_results = BatchResults(self.registry.origins)
        self.epoch_views: dict[int | None, Any] = {}
        """A cache of the epoch values by dataloader. Whoever changes a value clears it."""
        self._first_calls: dict[Route, int] = {}
        self._tables: defaultdict[str, InputHistory] = defaultdict(InputHistory)
        self._with_padding: set[str] = set()
        self._restored: set[Route] = set()
        self._batch_size: tuple[int | None, int] = (None, 1)

    def add_metric(self, route: Route, metric: Metric) -> None:
        entry, trackers = self.entries.get(route), self.registry.trackers_of(metric, route.name)
        for tracker in trackers:
            tracker.note_logged(route.name, self.stage)
        if entry is None or entry.metric is not metric:
            if entry is not None and route.on_epoch and route not in self._restored:
                raise _two_values(route, "two different metric objects")
            self._restored.discard(route)
            self._first_calls.setdefault(route, len(self._first_calls))
            entry = self.entries[route] = LoggedMetric(metric, trackers)
            for tracker in trackers:
                tracker.raise_if_rejected(may_wait=False)
        if route.on_step:
            self.step_metrics[route] = entry
            entry.batch, entry.rows = self._loop.position.batch, None
            entry.returned = vars(metric)[compat.FORWARD_CACHE]
            for tracker in trackers:
                call = tracker.call_in_this_batch()
                if call == "update" or (call and entry.returned is None):
                    entry.returned, entry.rows = None, {each: each.batch_row() for each in trackers}
                    break

    def restore_metric(self, route: Route, metric: Metric) -> None:
        """Add a metric that was logged before a resume. The steps may log another object in its place."""
        self.add_metric(route, metric)
        self._restored.add(route)

    def add_artifact(self, route: Route, artifact: Deferred) -> None:
        is_padding, samples = self._loop.position.is_padding, self._loop.sample_places()
        repeated_row = self.padding_of_table(route.name)
        self.outbox.add(route, artifact, is_padding, samples, repeated_row=repeated_row)
        if (whole := route.over_all_sets()) and artifact.is_table():
            self.outbox.add(whole._replace(on_step=False), artifact, is_padding, samples, repeated_row=repeated_row)

    def padding_of_table(self, key: str) -> Callable[[int], int | None] | None:
        """A function from the number of rows that this batch adds to a table, to the row that is padding."""
        position = self._loop.position

        def repeated_row(count: int) -> int | None:
            row = self._tables[key].repeated_row(range(count), position)
            if row is None and position.repeated is not None:
                self._with_padding.add(key)
            return row

        return None if position.size is None and position.repeated is None else repeated_row

    def counting_padding(self) -> list[str]:
        """The metrics, tables and scalars in whose values this rank's padding may count, for a message."""
        metrics = [self.described(each.label, each) for each in self.registry.trackers if each.padding.is_counted]
        return sorted({*metrics, *map(repr, self._with_padding)})

    def add_scalars(
        self, route: Route, reduction: Reduction, value: Tensor | numbers.Number | Entries, batch_size: int | None
    ) -> None:
        if route in self.entries:
            raise _two_values(route, "both a metric and a number")
        self._first_calls.setdefault(route, len(self._first_calls))
        given, names = value if isinstance(value, Entries) else (value, None)
        tensor, position = as_logged(given, self.trainer), self._loop.position
        is_padding = position.is_padding
        tensor = tensor.reshape(()) if names is None and tensor.ndim else tensor
        self.batch_results.note(route, given, tensor, is_padding)
        if route.on_step:
            if reduction.is_synced:
                strategy = self.trainer.strategy
                latest = strategy.reduce(tensor.to(strategy.root_device, copy=True), reduction.group, reduction.name)
            else:
                keeps_graph = reduction.keeps_graph and isinstance(given, Tensor)
                latest = (cast(Tensor, given).to(tensor).view_as(tensor) if keeps_graph else tensor).clone()
            self.scalars.latest[route] = (latest, names, reduction)
        if route.on_epoch:
            if batch_size is None:
                batch_size = self._inferred_size(route) if reduction.name == "mean" else 1
            self.scalars.add(route, reduction, tensor, names, batch_size, is_padding)
            self.epoch_views.clear()
            # In `fit` nearly every program would hear of its validation loss, which is as on plain Lightning.
            if position.repeated is not None and route.in_batch and not is_padding and self.trainer.state.fn != "fit":
                self._with_padding.add(route.name)

    def rank_reduction(self, route: Route, reduction: Reduction) -> str:
        """How a monitor combines the ranks' values of a scalar. "first" and "whole" mean rank 0's."""
        if route.rank_zero_only:
            return "first"
        may_cover_all_samples = not route.in_batch or (reduction.name == "sum" and not self._is_sharded)
        return "whole" if may_cover_all_samples else reduction.name

    @cached_property
    def _is_sharded(self) -> bool:
        return all(map(is_sharded, lightning.loaders_of(self.trainer, self.stage)))

    def has_had_batches(self) -> bool:
        return self._loop.has_had_batches(self.stage)

    def described(self, label: str, tracker: TrackedMetric | None) -> str:
        """A metric's label for a message, with the other keys under which the metric or its result was logged."""
        logged = {**self.batch_results.by_identity, **{route: entry.metric for route, entry in self.entries.items()}}
        keys = {route.name for route, metric in logged.items() if tracker in self.registry.trackers_of(metric)}
        others = sorted(keys - {label})
        return f"{label!r} (logged as {quoted(others)})" if others else repr(label)

    def split_result(self, result: object, name: str) -> ResultParts:
        if type(result) is Tensor and result.ndim == 0:
            return ResultParts({name: result.detach().clone()}, {})
        parts = ResultParts({}, {})
        for key, part in self.parts.splitter.split(name, result, is_result=True):
            if isinstance(part, Deferred):
                parts.artifacts[key] = part
            elif isinstance(part, Entries):
                parts.scalars.update(named(key, part.values.detach().clone(), part.names))
            elif isinstance(part, Tensor | numbers.Number):
                parts.scalars[key] = torch.as_tensor(part).detach().clone()
        return parts

    def try_to_compute(self, metric: Metric, states: Mapping[TrackedMetric, State]) -> object:
        """A result that the user has not asked for. None where it fails, as it may on few samples."""
        with warnings.catch_warnings(), suppress(Exception):
            warnings.simplefilter("ignore")
            copies = {tracker: tracker.adapter.copied(state) for tracker, state in states.items()}
            return self.registry.compute(metric, copies, None)
        return None

    def _step_value(self, route: Route, may_lag: bool) -> ResultParts:
        """A metric's value for the latest batch. It is computed when it is first read."""
        entry, name, origins = self.entries[route], route.name, self.registry.origins
        # A custom `compute` may communicate with other ranks, and only rank 0 has a progress bar.
        is_alone = may_lag and self.trainer.world_size > 1
        if (returned := entry.returned) is not None:
            if origins.of(returned) is None:
                origins.note(returned, entry.metric)
            entry.returned, entry.step_value = None, self.split_result(returned, name)
        elif (rows := entry.rows) and (not is_alone or all(tracker.adapter.is_builtin for tracker in rows)):
            entry.rows = entry.step_value = None
            states = {tracker: tracker.state_of(row) for tracker, row in rows.items()}
            try:
                if all(states.values()):
                    entry.step_value = self.split_result(self.registry.compute(entry.metric, states, None), name)
            except Exception as error:
                add_context(error, f"Metric {name!r}, on one batch (log it with on_step=False to skip that)")
                raise
            if entry.step_value is None:
                self.messages.warn(
                    f"Metric {name!r} has no value for this step: its `update()` cannot safely be run twice, or was "
                    "made before the metric's first `on_step` log. Call `metric(...)` instead of `update`, or log it "
                    "with `on_step=False`."
                )
        return entry.step_value or ResultParts({}, {})

    def _inferred_size(self, route: Route) -> int:
        number = self._loop.position.batch
        if number == self._batch_size[0]:
            return self._batch_size[1]
        if number is None or (batch := lightning.results_of(self.trainer, self.stage).batch) is None:
            return 1
        size = lightning.inferred_batch_size(self.trainer, batch)
        self._batch_size = (number, size)
        parts = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else [batch]
        for part in list(parts)[:8]:
            if isinstance(part, Tensor):
                continue
            stated = getattr(part, "num_graphs", None) or getattr(part, "batch_size", None)
            if isinstance(stated, int) and stated != size:
                self.messages.warn(
                    f"{route.name!r}: this batch has {stated} samples, but Lightning infers a batch size of {size} "
                    "from its first tensor, and weights the epoch's mean by that. Give `self.log` the `batch_size=` "
                    "that the value is a mean over, such as `batch.num_graphs`.",
                    topic=(route.name, "batch size"),
                )
        return size


def _two_values(route: Route, what: str) -> ValueError:
    return ValueError(f"`self.log({route.name!r}, ...)` in `{route.hook}` got {what} in one epoch. Use two keys.")
