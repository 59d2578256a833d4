"""A stage's epoch values, from the states of all ranks.

Ranks exchange twice, always and whatever they logged: before the epoch-end hooks, and after them for what those hooks
updated or logged.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._compat.results import Route, Total
from .._messages import add_context, summary
from ..artifacts.rows import Rows
from ..metrics.epoch_metric import FunctionFailed
from ..metrics.pooling import pool
from ..metrics.scopes import LIVE, Scope
from ..metrics.tracker import Tracker
from ..metrics.unit import State, copied, update_count
from .context import Context
from .entry import Entry, Values, keeps_to_its_rank
from .ranks import Logged, Message, Ranks, States, most_specific
from .scalars import reduce_totals


class Epoch:
    def __init__(self, stage: str, context: Context, is_sanity_check: bool) -> None:
        self._stage, self._context, self._is_sanity_check = stage, context, is_sanity_check
        self._ledger, self._transport = context.ledger, context.transport
        self._ranks = Ranks(context)
        self._own_states: dict[Tracker, tuple[int, States]] = {}
        self._sent_versions: dict[Tracker, int] = {}
        self._versions_for_compute: dict[Tracker, int] | None = None
        self._updated_before_sync: set[Tracker] = set()
        self._results: dict[tuple[int, ...], tuple[Any, object]] = {}
        self._unsent: dict[Route, Entry] = {}
        self._entries: dict[Route, Entry] = {}
        self.values: dict[Route, Values] = {}
        self.is_synced = False

    @property
    def is_waiting(self) -> bool:
        """Whether an epoch-end hook has logged something whose value needs another exchange."""
        return any(route not in self.values for route in self._unsent)

    def sync(self, entries: Iterable[Entry], totals: list[Total], rows: dict[str, Rows]) -> None:
        """The first exchange."""
        self.is_synced = True
        self._updated_before_sync = {t for t in self._ledger.trackers.values() if self._stage in t.updated_in}
        message = Message(self._transport.shard, False, totals=[total for total in totals if total.synced])
        message.rows = [rows] if rows else []
        for tracker in self._ledger.trackers.values():
            if self._stage == "train" or not tracker.scopes.holds_training():
                self._sent_versions[tracker] = tracker.version
                message.states[tracker.path] = self._states(tracker)
        for entry in entries:
            self._queue(entry)
        self._exchange(message)
        self._ledger.moment.pooled_compute = self._compute_for_user
        pooled = [total for rank in self._ranks.one_per_shard(lambda m: m.totals) for total in rank]
        for route, value in reduce_totals([*pooled, *(total for total in totals if not total.synced)]).items():
            self.values[route] = Values({route.name: value}, {})

    def add_late(self, entry: Entry) -> None:
        """An epoch-end hook logs a metric. Unless it has changed since the sync, its value is at hand."""
        self.values.pop(entry.route, None)
        for tracker in entry.trackers:
            if self._transport.size == 1 and not compat.is_stock(tracker.unit.root):
                tracker.version += 1  # its own methods may have changed it unseen
        self._queue(entry)
        is_known = not entry.held and any(m.states.get(t.path) for t in entry.trackers for m in self._ranks.all)
        if self._transport.size == 1 or entry.is_local:
            self._unsent.pop(entry.route, None)
            self.evaluate_alone(entry)
        elif is_known:
            self._evaluate(entry.route)

    def catch_up(self) -> None:
        """An exchange for a read in the middle of the hooks. Ranks that need none join it when they `finish`."""
        self._exchange(Message(self._transport.shard, False))

    def finish(self, rows: dict[str, Rows]) -> list[dict[str, Rows]]:
        """The last exchange. Returns the rows of all ranks."""
        for entry in list(self._entries.values()):
            # Lightning computes a training metric only after the hooks, which may have added to it.
            if self._stage == "train" and entry.route.in_batch and any(map(self._has_grown, entry.trackers)):
                self.add_late(entry)
        self._exchange(Message(self._transport.shard, True, rows=[rows] if rows else []))
        while not all(rank.is_done for rank in self._ranks.all):
            self._exchange(Message(self._transport.shard, True))
        self._ranks.report_findings()
        return [rows for own in self._ranks.one_per_shard(lambda message: message.rows) for rows in own]

    def updated_since_sync(self) -> list[str]:
        """The metrics that got their first samples from an epoch-end hook."""
        trackers = self._ledger.trackers.values()
        return [t.label for t in trackers if self._stage in t.updated_in and t not in self._updated_before_sync]

    def evaluate_alone(self, entry: Entry) -> None:
        """From this rank's samples only."""
        self._entries[entry.route] = entry
        for tracker in entry.trackers:
            tracker.checks.raise_if_refused(entry.route.name)
        own = {t: entry.held.get(t.path) or self._states(t) for t in entry.trackers}
        parts = {t: most_specific([states], self._scopes(entry.route)) for t, states in own.items()}
        self._store(entry.route, entry.metric, parts, across_ranks=False)

    def _has_grown(self, tracker: Tracker) -> bool:
        before = self._ranks.own.states.get(tracker.path, {}).get(LIVE)
        return before is not None and update_count(tracker.unit.take()) > update_count(before[0])

    def _queue(self, entry: Entry) -> None:
        self._entries[entry.route] = self._unsent[entry.route] = entry
        changed = [tracker for tracker in entry.trackers if self._sent_versions.get(tracker) != tracker.version]
        entry.held = {tracker.path: self._states(tracker) for tracker in changed}

    def _exchange(self, message: Message) -> None:
        unsent, self._unsent = self._unsent, {}
        shared = {route: entry for route, entry in unsent.items() if not entry.is_local}
        message.logged = {r: Logged(e.path, [t.path for t in e.trackers], e.held) for r, e in shared.items()}
        self._evaluate_everywhere(self._ranks.exchange(message))
        for route in sorted(unsent.keys() - shared.keys(), key=repr):  # the same order, for a metric's own sync
            self._ranks.raise_if_refused(route.name, [t.path for t in unsent[route].trackers])
            self.evaluate_alone(unsent[route])

    def _evaluate_everywhere(self, routes: list[Route]) -> None:
        """A rank that lacks a metric cannot compute it, so one that has it passes the values on."""
        lacking = [
            route for route in routes if not all(self._ranks.can_evaluate(rank, route) for rank in self._ranks.all)
        ]
        failure: Exception | None = None
        for route in routes:
            try:
                if self._ranks.can_evaluate(self._ranks.own, route):
                    self._evaluate(route)
            except Exception as error:
                failure = failure or error
        if lacking:
            known = {route: self.values[route].scalars for route in lacking if route in self.values}
            replies: list[tuple[dict[Route, dict[str, Tensor]], str | None]] = self._transport.exchange(
                (known, failure and summary(failure, 600))
            )
            for scalars_by_route, problem in replies:
                failure = failure or (RuntimeError(problem) if problem else None)
                for route, scalars in scalars_by_route.items():
                    self.values.setdefault(route, Values(scalars, {}))
        if failure:
            raise failure

    def _evaluate(self, route: Route) -> None:
        if (entry := self._entries.get(route)) is None:
            metric = self._ledger.metrics[self._ranks.first_to_log(route).path]
            entry = Entry(route, metric, *self._ledger.find(route.name, metric))
            for tracker in entry.trackers:  # so that this rank resets it too
                tracker.logged_in |= tracker.updated_in & {self._stage}
        own = Logged(entry.path, [tracker.path for tracker in entry.trackers], {})
        default = next((rank.logged[route] for rank in self._ranks.all if route in rank.logged), own)
        views = [rank.logged.get(route, default._replace(held={})) for rank in self._ranks.all]
        if any(len(view.tracker_paths) != len(entry.trackers) for view in views):
            raise ValueError(f"Metric {route.name!r}: the ranks hold different metrics. Build the same one on each.")
        self._ranks.raise_if_refused(route.name, {path for view in views for path in view.tracker_paths})
        parts = {}
        for index, tracker in enumerate(entry.trackers):
            paths = [view.tracker_paths[index] for view in views]
            by_rank = [
                v.held.get(p, m.states.get(p, {})) for v, m, p in zip(views, self._ranks.all, paths, strict=True)
            ]
            parts[tracker] = most_specific(self._ranks.contributing(tracker, by_rank), self._scopes(route))
        self._store(route, entry.metric, parts, across_ranks=self._transport.shards > 1)

    def _store(self, route: Route, metric: Metric, parts: dict[Tracker, list[State]], across_ranks: bool) -> None:
        try:
            result = self._compute(metric, parts, self._scopes(route)[0], across_ranks)
        except Exception as error:
            add_context(error, f"Metric {route.name!r}")
            # Two batches are too few for many functions, and Lightning computes no dataloader's own value here.
            if not (self._is_sanity_check and (isinstance(error, FunctionFailed) or route.dataloader is not None)):
                raise
            self._context.messages.warn(f"In the sanity check, which has few samples: {summary(error)}")
            result = None
        if self._transport.size == 1 and len(parts) == 1 and metric.compute_with_cache:
            ((tracker, own),) = parts.items()
            if tracker.unit.root is metric and [*map(id, own)] == [*map(id, self._states(tracker).get(LIVE, []))]:
                vars(metric)[compat.RESULT_CACHE] = result  # as on plain Lightning, for the user's own `compute()`
        self.values[route] = Values.of(result, route.name, self._context.splitter)

    def _compute(self, metric: Metric, parts: dict[Tracker, list[State]], scope: Scope, across_ranks: bool) -> Any:
        key = (id(metric), *(id(part) for own in parts.values() for part in own))
        if key not in self._results or not metric.compute_with_cache:
            states = {
                t: pool(t.unit, own, across_ranks=len(own) > 1 or (across_ranks and not keeps_to_its_rank(t)))
                for t, own in parts.items()
            }
            self._results[key] = (self._ledger.compute(metric, states, scope), parts)
        return self._results[key][0]

    def _compute_for_user(self, metric: Metric, tracker: Tracker) -> tuple[Any] | None:
        """The user's own `compute()`, over all ranks. None leaves it to torchmetrics."""
        if (self._transport.size == 1 or keeps_to_its_rank(tracker)) and not tracker.scopes.inherited:
            return None
        sent = self._versions_for_compute
        is_current = sent is not None and sent.get(tracker) == tracker.version
        if not is_current and not self._ranks.own.is_done:
            # Always before the first one, because another rank's hook may have updated its metrics.
            sent = self._versions_for_compute = dict(self._sent_versions) if sent is None else sent
            changed = [
                t for t in self._ledger.trackers.values() if (t is tracker or t in sent) and sent.get(t) != t.version
            ]
            sent.update({t: t.version for t in changed})
            self._exchange(
                Message(self._transport.shard, False, for_compute={t.path: self._states(t) for t in changed})
            )
        by_rank = [m.for_compute.get(tracker.path, m.states.get(tracker.path, {})) for m in self._ranks.all]
        parts = most_specific(self._ranks.contributing(tracker, by_rank), [LIVE])
        if not parts or (sent or self._sent_versions).get(tracker, tracker.version) != tracker.version:
            return None
        self._ranks.raise_if_refused(tracker.label, [tracker.path])
        try:
            return (self._compute(metric, {tracker: parts}, (self._stage, None), self._transport.shards > 1),)
        except Exception as error:
            add_context(error, f"Metric {tracker.label!r}")
            raise

    def _states(self, tracker: Tracker) -> States:
        """A snapshot, which stays the same object until the metric changes."""
        version, states = self._own_states.get(tracker, (None, {}))
        if version != tracker.version:
            copies: dict[int, State] = {}
            states = {
                scope: [copies.get(id(part)) or copies.setdefault(id(part), copied(part)) for part in parts]
                for scope, parts in tracker.scopes.states(self._stage).items()
            }
            self._own_states[tracker] = (tracker.version, states)
        return states

    def _scopes(self, route: Route) -> list[Scope]:
        """Where a value's samples are looked for. A hook may log a metric that only another stage has updated."""
        return [(self._stage, route.dataloader), (self._stage, None), LIVE]
