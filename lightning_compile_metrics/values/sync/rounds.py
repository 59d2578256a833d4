"""The end of an epoch on several ranks.

Ranks communicate in rounds. Each round compares what the ranks have logged, reduces it in one exchange, and computes.
There is one round before the epoch-end hooks and one after them, whatever was logged. A hook that needs a value in
between starts another, which a rank that needs none joins when its own hooks are done.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._messages import summary
from ..log.stage_log import Parts, ResultParts, StageLog
from ..loop.events import Reading
from ..metrics.checks import MIXED_GUESSES
from ..routing.route import Route
from ..tracking.tracked import TrackedMetric
from .all_dataloaders import over_all_dataloaders
from .epoch_end import EpochEnd, PublishedScalar
from .evaluation import Evaluator, Request
from .exchange import GATHER, Exchange, Payload
from .shared_scalars import SharedScalars
from .states import process_group

_ROWS = ("rows",)


class SyncManifest(NamedTuple):
    """What one rank brings to a round."""

    is_done: bool
    logged: dict[Route, str]
    """The path of each metric that it has logged since the last round."""
    computed: list[str]
    """The paths of the metrics whose `compute()` the user is calling."""
    has_payloads: bool
    """Whether it has scalars or rows to send."""
    counting_padding: list[str]
    guessed: dict[str, list[bool]]
    """For the path of each metric that guesses: whether it has taken its scores for probabilities."""


class DistributedEpochEnd(EpochEnd):
    """The end of one stage on one of several ranks, whose values cover the samples of all."""

    def __init__(self, log: StageLog, monitored: Collection[str]) -> None:
        super().__init__(log)
        self._transport, self._scalars = log.parts.transport, SharedScalars(log, monitored)
        self._exchange = Exchange(self._transport)
        self._waiting: set[Route] = set()
        self._frozen: dict[Route, Request] = {}
        """The samples that a metric had when a hook logged it."""
        self._live: dict[TrackedMetric, tuple[int, Request]] = {}
        """Each metric's own samples as they were last reduced, with its version at that time."""
        self._readable_alone: set[TrackedMetric] = set()
        """The metrics that plain Lightning would have cached, so that one rank alone may call `compute()`."""
        self._read_alone: set[TrackedMetric] = set()
        """The metrics for which this rank has done so since the last round."""
        self._rows: dict[int, Any] = {}

    def compute(self, route: Route) -> None:
        """An epoch-end hook logs a metric. Its value waits for the next round, unless it is cached."""
        metric = self._log.entries[route].metric
        if not self._is_shared(route, metric):
            return super().compute(route)
        self._frozen[route] = request = self._request(route, self._sources(route, metric), is_frozen=True)
        self._waiting.add(route)
        self.values.pop(route, None)
        self._log.epoch_views.clear()
        for tracker, local in request.local.items():
            if self._is_cached(tracker) and (local is None or local.is_live):
                request.reduced |= self._live[tracker][1].reduced
        if len(request.reduced) == len(request.local):
            self._publish(route, request)

    def refresh(self, reading: Reading) -> None:
        """A read may come in the middle of the hooks. Only rank 0 has a progress bar, so that starts no round."""
        is_in_hooks = self.has_begun or not self._log.has_had_batches()
        is_stale = self._waiting - self.values.keys() or (is_in_hooks and self._log.scalars.awaits_sync)
        if is_stale and reading.consumer != "pbar":
            self._round()

    def scalars(self) -> list[PublishedScalar]:
        return self._scalars.published(super().scalars())

    def _compute_first(self, routes: list[Route]) -> None:
        self._waiting.update(routes)
        self._round(is_first=True)

    def _compute_last(self, routes: Iterable[Route]) -> None:
        self._waiting.update(routes)
        while not self._round():
            pass
        self._log.outbox.take_in([self._rows[shard] for shard in sorted(self._rows)])

    def _is_shared(self, route: Route, metric: Metric) -> bool:
        trackers = self._registry.trackers_of(metric)
        return not (route.rank_zero_only or all(tracker.keeps_to_its_rank for tracker in trackers))

    def _live_request(self, tracker: TrackedMetric) -> Request | None:
        if tracker.keeps_to_its_rank:
            return super()._live_request(tracker)
        if self._is_cached(tracker):
            self._read_alone.add(tracker)
        elif not self._is_done:
            # A collection's `compute()` asks for all its members.
            asked = [tracker, *(other for other in self._registry.being_computed if not other.keeps_to_its_rank)]
            asked = [other for other in dict.fromkeys(asked) if not self._is_cached(other)]
            self._round(computed=list(map(self._path, asked)))
            self._readable_alone.update(asked)
        version, request = self._live.get(tracker, (None, None))
        return request if version == tracker.version else None

    def _is_cached(self, tracker: TrackedMetric) -> bool:
        """Only where torchmetrics itself would return its cached result, whatever has been written to the states."""
        is_unchanged = tracker in self._live and self._live[tracker][0] == tracker.version
        return is_unchanged and tracker in self._readable_alone and tracker.adapter.root.compute_with_cache

    def _path(self, tracker: TrackedMetric) -> str:
        return self._registry.path_of(tracker.adapter.root)

    def _round(self, *, is_first: bool = False, computed: Sequence[str] = ()) -> bool:
        """Every rank must come here. Returns whether all of them have finished their hooks."""
        log, registry = self._log, self._registry
        self.evaluator.forget_payloads()

        # 1. Compare what the ranks have logged. A metric's own sync needs one order on all of them.
        waiting = {route: log.entries[route].metric for route in sorted(self._waiting, key=repr)}
        self._waiting.clear()
        payloads = self._scalars.payloads()
        if self._is_done and (rows := log.outbox.offer()):
            payloads[_ROWS] = Payload({"by shard": (GATHER, (self._transport.shard, rows))})
        updated = {self._path(tracker): tracker for tracker in registry.trackers if log.stage in tracker.updated_in}
        manifest = SyncManifest(
            self._is_done,
            {route: registry.path_of(metric) for route, metric in waiting.items() if self._is_shared(route, metric)},
            list(computed),
            not all(map(self._exchange.has_sent, payloads.values())),
            log.counting_padding() if self._is_done else [],
            {path: tracker.checks.guessed for path, tracker in updated.items() if tracker.checks.guessed},
        )
        manifests = self._transport.compare(manifest)
        paths: dict[Route, str] = {}
        for other in manifests:
            self.counting_padding.update(other.counting_padding)
            paths = other.logged | paths
            for path, own in manifest.guessed.items():
                if other.guessed.get(path, own) != own:
                    self._warnings.append((updated[path], MIXED_GUESSES))
        self._warn_of_missed_updates(manifest, manifests)

        # 2. Reduce this rank's samples of everything that any rank has logged or computes.
        sources = {}
        for route in (*paths, *waiting):
            metric = log.entries[route].metric if route in log.entries else registry.at(paths[route])
            if metric is not None:
                sources[route] = self._sources(route, metric)
        if is_first:
            sources |= over_all_dataloaders(self.metrics, log)
        requests = {route: self._frozen.get(route) or self._request(route, found) for route, found in sources.items()}
        if any(other.logged or other.computed or other.has_payloads for other in manifests):
            shared = [request for route, request in requests.items() if self._is_shared(route, sources[route][0][0])]
            self._reduce(shared, {path for other in manifests for path in other.computed}, payloads)
        if is_first:
            self._note_cached_by_lightning(manifests)

        # 3. Compute. All ranks go through every metric, since one may communicate in its `compute`.
        failures = []
        for route in sorted(requests, key=repr):
            try:
                self._publish(route, requests[route])
            except Exception as error:
                failures.append(error)
        if len(manifests) > 1 and paths:
            failures += self._send_missing_values([route for route in paths if route not in sources], failures)
        log.epoch_views.clear()
        if failures:
            raise failures[0]
        return all(other.is_done for other in manifests)

    def _reduce(self, logged: list[Request], computed: set[str], payloads: dict[Hashable, Payload]) -> None:
        """Logged metrics' own samples go along, because one rank alone may call their `compute()` later."""
        trackers = [tracker for request in logged for tracker in request.local]
        for metric in map(self._registry.at, computed):
            trackers += [] if metric is None else self._registry.trackers_of(metric)
        live = {tracker: self.evaluator.live_request(tracker, True, self._is_done) for tracker in trackers}
        self._readable_alone -= {tracker for tracker in live if not self._is_cached(tracker)}
        self._live |= {tracker: (tracker.version, request) for tracker, request in live.items()}
        requests = [*logged, *live.values()]
        for request in requests:
            payloads |= request.payloads()
        results = self._exchange.reduce(payloads)
        for request in requests:
            request.receive(results)
        self._scalars.receive(results)
        if _ROWS in results:
            self._rows.update(results[_ROWS]["by shard"])

    def _note_cached_by_lightning(self, manifests: list[SyncManifest]) -> None:
        """Lightning computes the metrics that evaluation steps have logged before the hooks, and caches the results."""
        everywhere = set.intersection(*(set(manifest.logged.values()) for manifest in manifests))
        for metric in map(self._registry.at, everywhere):
            if metric is not None and self._log.stage == "eval":
                self._readable_alone.update(self._registry.trackers_of(metric))

    def _warn_of_missed_updates(self, manifest: SyncManifest, manifests: list[SyncManifest]) -> None:
        """Another rank needs a round for a metric whose cached result this rank has already given out."""
        outdated = {path for other in manifests for path in other.computed}.difference(manifest.computed)
        while self._read_alone:
            if self._path(tracker := self._read_alone.pop()) in outdated:
                self._log.messages.warn(
                    f"Metric {tracker.label!r} was changed in an epoch-end hook on another rank only, so this rank's "
                    "`compute()` has missed that change. Update it on all ranks, if need be with no samples.",
                    any_rank=True,
                )

    def _send_missing_values(self, missing: list[Route], failures: list[Exception]) -> list[Exception]:
        """A rank that lacks a metric cannot compute it, so the ranks that have it send its values, or their error."""
        wanted = {route for routes in self._transport.compare(missing) for route in routes}
        if not wanted:
            return []
        wanted |= {whole for route in wanted if (whole := route.over_all_sets())}
        known = {route: parts.scalars for route, parts in self.values.items() if route in wanted}
        errors: list[Exception] = []
        for values, problems in self._transport.gather((known, [summary(error, 600) for error in failures])):
            errors += map(RuntimeError, problems)
            for route in values.keys() - self.metrics.keys():
                self.values.setdefault(route, ResultParts(values[route], {}))
        return errors


def result_between_rounds(metric: Metric, tracker: TrackedMetric, parts: Parts) -> tuple[object] | None:
    """Stands in for torchmetrics' sync of list states, which all ranks are about to enter. None leaves it to that.

    torchmetrics hangs or fails where the ranks' lists differ in length, as they do without the sampler's padding.
    """
    adapter = tracker.adapter
    if tracker.keeps_to_its_rank or not (adapter.has_lists() and compat.is_about_to_sync(metric)):
        return None
    if metric is not adapter.root or process_group(adapter) is not None:
        return None
    evaluator = Evaluator(parts.registry, parts.messages)
    request = evaluator.live_request(tracker, True)
    request.receive(Exchange(parts.transport).reduce(request.payloads()))
    tracker.raise_if_rejected(may_wait=True)
    result = evaluator.result(request)
    evaluator.warn_of_doubts(None)
    return (result,)
