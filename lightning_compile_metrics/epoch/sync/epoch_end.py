"""A stage's epoch values, from the samples of all ranks.

Ranks talk in rounds, each a straight line: agree on what was logged, pool it, compute. There is one round before the
epoch-end hooks and one after them, whatever was logged. A hook that needs a value in between starts another, which a
rank that needs none joins when its own hooks are done.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

from torchmetrics import Metric

from ..._messages import add_context, summary
from ...artifacts.tables.rows import Rows
from ...loop.position import LIVE
from ...metrics.checks import Findings
from ...metrics.epoch_metric import FunctionFailed
from ...metrics.tracking.tracked import TrackedMetric
from ...metrics.tracking.unit import update_count
from ...routing.route import Route
from ..context import Context
from ..log.entry import Entry, Values
from ..log.stage_log import StageLog
from .evaluation import Evaluation, Share, Source
from .exchange import GATHER, Exchange, Field, Offer, Pooled
from .findings import Report, keys_of_results
from .own_compute import OwnCompute
from .sets import over_all_sets
from .shared_scalars import SharedScalars

Key = tuple[object, ...]


class Agenda(NamedTuple):
    """What one rank brings to a round."""

    is_done: bool
    logged: dict[Route, str]
    """The path of each metric that it has logged since the last round."""
    computed: list[str]
    """The path of the one whose `compute()` the user is calling, and then of those that are likely to follow."""
    has_offers: bool
    findings: dict[str, tuple[str, Findings]]


class EpochEnd:
    def __init__(self, log: StageLog, context: Context, advised: set[str]) -> None:
        self._log, self._context, self._registry, self._transport = log, context, context.registry, context.transport
        self._exchange, self._evaluation, self._report = (
            Exchange(context.transport),
            Evaluation(context),
            Report(context),
        )
        self._own_compute = OwnCompute(log.stage, context, self._evaluation)
        self.scalars = SharedScalars(log.scalars, context, advised)
        self.values: dict[Route, Values] = {}
        """Of the logged metrics."""
        self.metrics: dict[Route, Metric] = {}
        """All that any rank has logged, as far as this rank has them."""
        self.has_begun = self._is_done = False
        self._waiting: set[Route] = set()
        self._held: dict[Route, list[Share | None]] = {}
        """The samples that a metric had when a hook logged it."""
        self._updates_at_first: dict[TrackedMetric, int] = {}
        self._rows: list[tuple[int, dict[str, Rows]]] = []

    def begin(self) -> None:
        """Before the epoch-end hooks."""
        self.has_begun = True
        self._waiting = {route for route in self._log.entries if route.on_epoch and route not in self.values}
        if self._log.stage == "train":
            trackers = (tracker for route in self._waiting for tracker in self._log.entries[route].trackers)
            self._updates_at_first = {tracker: update_count(tracker.unit.take()) for tracker in trackers}
        self._round(is_first=True)

    def add_late(self, entry: Entry) -> None:
        """An epoch-end hook logs a metric."""
        route = entry.route
        if self._is_local(route, entry.metric):
            return self.evaluate_alone(entry)
        self.values.pop(route, None)
        self._held[route] = self._evaluation.shares(route.name, self._sources(route, entry.metric), keeps=True)
        self._waiting.add(route)
        # Where torchmetrics has the result cached, one rank alone may read it. The last round has the final word.
        if (at_hand := self._own_compute.at_hand(route.name, entry.metric, self._held[route])) is not None:
            self.values[route] = Values.of(at_hand[0], route.name, self._context.splitter)

    def catch_up(self) -> None:
        """Somebody reads the values, perhaps in the middle of the hooks."""
        is_in_hooks = self.has_begun or not self._context.loop.has_had_batches(self._log.stage)
        if self._waiting - self.values.keys() or (is_in_hooks and self.scalars.is_awaited()):
            self._round()

    def finish(self) -> None:
        """After the module's own epoch-end hook."""
        if self._is_done:
            return
        self._is_done = True
        # Lightning computes a training metric only after the hooks, which may have added to it.
        grown = {t for t, count in self._updates_at_first.items() if update_count(t.unit.take()) > count}
        entries = self._log.entries.items() if grown else ()
        self._waiting |= {
            route for route, entry in entries if route.on_epoch and route.in_batch and grown & {*entry.trackers}
        }
        while not self._round():
            pass
        keys = keys_of_results(self._log, self._context)
        self._evaluation.say_doubts(keys)
        self._report.conclude(keys)
        self._log.outbox.add_rows_of_ranks([rows for _, rows in sorted(self._rows, key=lambda own: own[0])])

    def close(self) -> None:
        """Callbacks' hooks may have asked for more values since `finish`."""
        self._evaluation.say_doubts({})

    def evaluate_alone(self, entry: Entry) -> None:
        """From this rank's samples only."""
        self.metrics[entry.route] = entry.metric
        self._evaluate(entry.route, self._sources(entry.route, entry.metric), None, None)

    def compute_for_user(self, metric: Metric, tracker: TrackedMetric) -> tuple[object] | None:
        """The user's own `compute()`, over all ranks. None leaves it to torchmetrics."""
        if not self._is_done and (trackers := self._own_compute.to_be_pooled(tracker)):
            self._round(computed=trackers)
        self._report.raise_if_refused(tracker.label, [tracker])
        return self._own_compute.result(metric, tracker)

    def _round(self, *, is_first: bool = False, computed: Iterable[TrackedMetric] = ()) -> bool:
        """Every rank must come here. Returns whether all of them are done."""
        registry, entries = self._registry, self._log.entries
        waiting, self._waiting = sorted(self._waiting, key=repr), set()  # one order, also for a metric's own sync
        local = [route for route in waiting if self._is_local(route, entries[route].metric)]
        rows = self._log.outbox.take_rows() if self._is_done else {}

        # Agree on what was logged.
        paths = [registry.path_of(tracker.unit.root) for tracker in computed]
        own = Agenda(
            self._is_done,
            {route: registry.path_of(entries[route].metric) for route in waiting if route not in local},
            [*paths[:1], *sorted(paths[1:])],
            self.scalars.has_news(self._is_done) or (bool(rows) and self._transport.size > 1),
            self._report.own_findings(self._log.stage),
        )
        agendas = self._transport.compare(own)
        self._report.take_in(agenda.findings for agenda in agendas)
        self._own_compute.check_answers(own.computed, (agenda.computed for agenda in agendas))
        announced = {route: path for agenda in reversed(agendas) for route, path in agenda.logged.items()}
        sources = self._resolved({**announced, **dict.fromkeys(local, "")})
        if is_first:
            everywhere = set.intersection(*(set(agenda.logged.values()) for agenda in agendas))
            self._own_compute.note_logged_by_steps(filter(None, map(registry.at, everywhere)))
            sources |= over_all_sets(self.metrics, self._context)
        shared = {route: own for route, own in sources.items() if not self._is_local(route, own[0][0])}

        # Pool it.
        shares = {route: self._shares(route, own) for route, own in shared.items()}
        pooled: dict[Key, Pooled] = {}
        if any(agenda.logged or agenda.computed or agenda.has_offers for agenda in agendas):
            wanted = {path for agenda in agendas for path in agenda.computed}
            logged = [metric for own in shared.values() for metric, _ in own]
            offers: dict[Key, Offer] = {
                **{
                    ("metric", r, i, s.scope): s.offer
                    for r, own in shares.items()
                    for i, s in enumerate(own)
                    if s and s.offer
                },
                **self._own_compute.offers(wanted, logged, or_cleared=self._is_done),
                **self.scalars.offers(self._is_done),
                **({("rows",): Offer({"rows": Field(GATHER, rows)})} if rows else {}),
            }
            pooled = self._exchange.pool(offers)
            self._own_compute.take_in(pooled)
            self.scalars.take_in(pooled)
        gathered = pooled.get(("rows",), {}).get("rows", [(0, rows)])
        self._rows += cast(list[tuple[int, dict[str, Rows]]], gathered)

        # Compute.
        failure: Exception | None = None
        for route in sorted(sources, key=repr):
            try:
                self._evaluate(route, sources[route], shares.get(route), pooled)
            except Exception as error:
                failure = failure or error
        if len(agendas) > 1 and announced:
            failure = self._pass_on([route for route in announced if route not in sources], failure)
        if failure:
            raise failure
        return all(agenda.is_done for agenda in agendas)

    def _resolved(self, paths: Mapping[Route, str]) -> dict[Route, list[Source]]:
        """This rank's metric for each route: the one that it has logged, or else the one at the same path."""
        found = {}
        for route, path in paths.items():
            entry = self._log.entries.get(route)
            if (metric := entry.metric if entry else self._registry.at(path)) is not None:
                self.metrics[route], found[route] = metric, self._sources(route, metric)
                for tracker in self._registry.trackers_of(metric):  # so that this rank resets it too
                    tracker.note_logged(route.name, self._log.stage, False)
        return found

    def _sources(self, route: Route, metric: Metric) -> list[Source]:
        """A hook may log a metric that only another stage has updated."""
        return [(metric, [(self._log.stage, route.dataloader), (self._log.stage, None), LIVE])]

    def _is_local(self, route: Route, metric: Metric) -> bool:
        """Whether its value is this rank's own business."""
        trackers = self._registry.trackers_of(metric, route.name)
        return self._transport.size == 1 or route.rank_zero_only or all(own.keeps_to_its_rank for own in trackers)

    def _shares(self, route: Route, sources: list[Source]) -> list[Share | None]:
        return self._held.get(route) or self._evaluation.shares(route.name, sources, offers=True, or_cleared=True)

    def _evaluate(
        self,
        route: Route,
        sources: list[Source],
        shares: list[Share | None] | None,
        pooled: Mapping[Key, Pooled] | None,
    ) -> None:
        """Without `shares`, from this rank's samples only."""
        context, (metric, scopes) = self._context, sources[0]
        self._report.raise_if_refused(route.name, self._registry.trackers_of(metric))
        scopes = scopes if len(sources) == 1 else [(self._log.stage, None)]
        own = shares or self._evaluation.shares(route.name, sources)
        keys = [[("metric", route, index, scope) for scope in scopes] for index in range(len(own))]
        whole = [
            next((pooled[key] for key in choices if key in pooled), None) if pooled and shares else None
            for choices in keys
        ]
        try:
            result = self._evaluation.result(route.name, metric, scopes[0], own, whole)
        except Exception as error:
            add_context(error, f"Metric {route.name!r}")
            # Two batches are too few for many functions, and Lightning computes no dataloader's own value here.
            is_excused = isinstance(error, FunctionFailed) or route.dataloader is not None
            if not (context.trainer.sanity_checking and is_excused):
                raise
            context.messages.warn(f"In the sanity check, which has few samples: {summary(error)}")
            result = None
        self.values[route] = Values.of(result, route.name, context.splitter)
        self._log.outbox.add_results(route, self.values[route].artifacts, on_step=False)

    def _pass_on(self, lacking: list[Route], failure: Exception | None) -> Exception | None:
        """A rank that lacks a metric cannot compute it, so those that have it send their values, or their failure."""
        wanted = {route for own in self._transport.compare(lacking) for route in own}
        wanted |= {whole for route in wanted if (whole := route.over_all_sets())}
        known = {route: self.values[route].scalars for route in wanted if route in self.values}
        for values, problem in self._transport.gather((known, failure and summary(failure, 600))) if wanted else ():
            failure = failure or (RuntimeError(problem) if problem else None)
            for route, scalars in values.items():
                if route not in self.metrics:
                    self.values.setdefault(route, Values(scalars, {}))
        return failure
