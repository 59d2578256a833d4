"""Turns what a stage has logged into its epoch values. `rounds.py` adds what several ranks need."""

from collections.abc import Iterable, Sequence

from torchmetrics import Metric

from ..._messages import summary
from ..log.scalars import Tally
from ..log.stage_log import ResultParts, StageLog
from ..loop.events import Reading
from ..loop.position import LIVE
from ..metrics.epoch_metric import FunctionFailed
from ..routing.route import Route
from ..tracking.adapter import update_count
from ..tracking.tracked import TrackedMetric
from .all_dataloaders import over_all_dataloaders
from .evaluation import Evaluator, Request, SampleSource

PublishedScalar = tuple[Route, Tally, str | None]
"""A scalar's epoch value, and the reduction that would combine the ranks' values. None if they are combined."""


class EpochEnd:
    """The end of one stage in one process.

    `begin` computes the logged metrics before the epoch-end hooks. A metric that a hook logs is computed at once.
    `finish` follows the module's own hook.
    """

    def __init__(self, log: StageLog) -> None:
        self._log, self._registry = log, log.registry
        self.evaluator = Evaluator(log.registry, log.messages)
        self._warnings: list[tuple[TrackedMetric, str]] = []
        """About the metrics' input. They wait for the hooks, which may log a metric under a key."""
        self.values: dict[Route, ResultParts] = {}
        self.metrics: dict[Route, Metric] = {}
        """All that any rank has logged for the epoch, as far as this rank has them."""
        self.counting_padding: set[str] = set()
        """The values of all ranks in which sampler padding may count."""
        self.has_begun = self._is_done = False
        self._update_counts: dict[TrackedMetric, int] = {}

    def begin(self) -> None:
        log, self.has_begun = self._log, True
        routes = [route for route in log.entries if route.on_epoch and route not in self.values]
        if log.stage == "train":
            trackers = (tracker for route in routes for tracker in log.entries[route].trackers)
            self._update_counts = {tracker: update_count(tracker.adapter.take()) for tracker in trackers}
        self._check_input()
        self._compute_first(routes)

    def finish(self) -> None:
        if self._is_done:
            return
        log, self._is_done = self._log, True
        # Lightning computes a training metric only after the hooks, which may have added to it.
        grown = {
            tracker for tracker, count in self._update_counts.items() if update_count(tracker.adapter.take()) > count
        }
        routes = [route for route in log.entries if grown and route.on_epoch and route.in_batch]
        self._check_input()
        self._compute_last([route for route in routes if grown.intersection(log.entries[route].trackers)])
        for tracker, text in self._warnings:
            topic, described = (tracker.label, text[:16]), log.described(tracker.label, tracker)
            log.messages.warn(f"Metric {described}: {text}", topic=topic, any_rank=True)
        self.evaluator.warn_of_doubts(log)

    def compute(self, route: Route) -> None:
        """Compute a metric that this rank has logged."""
        self._publish(route, self._request(route, self._sources(route, self._log.entries[route].metric)))

    def refresh(self, reading: Reading) -> None:
        """Before the epoch values are read. As on plain Lightning, a dataloader's are out before the next starts."""
        if reading.dataloader is not None and not self.has_begun:
            for route in self._log.entries:
                if route.dataloader == reading.dataloader and route.on_epoch and route not in self.values:
                    self.compute(route)

    def scalars(self) -> list[PublishedScalar]:
        return [
            (route, tally, self._log.rank_reduction(route, tally.reduction))
            for route, tally in self._log.scalars.readable().items()
        ]

    def result_for_user(self, metric: Metric, tracker: TrackedMetric) -> tuple[object] | None:
        """The user's own `compute()` in an epoch-end hook. None leaves it to the metric."""
        request = self._live_request(tracker)
        tracker.raise_if_rejected(may_wait=True)
        return None if request is None else (self.evaluator.result(request, metric),)

    # The steps that differ between one process and several.

    def _compute_first(self, routes: list[Route]) -> None:
        for route in routes:
            self.compute(route)
        for route, sources in over_all_dataloaders(self.metrics, self._log).items():
            self._publish(route, self._request(route, sources))

    def _compute_last(self, routes: Iterable[Route]) -> None:
        for route in routes:
            self.compute(route)
        self._log.outbox.take_in([self._log.outbox.offer()])
        self.counting_padding.update(self._log.counting_padding())

    def _is_shared(self, route: Route, metric: Metric) -> bool:
        """Whether its value covers other ranks' samples."""
        return False

    def _live_request(self, tracker: TrackedMetric) -> Request | None:
        """Needed only after a resume on fewer ranks, for states that could not be added to the metric's own."""
        samples = tracker.samples([LIVE])
        return self.evaluator.live_request(tracker, False) if samples and samples.inherited else None

    # The steps that they share.

    def _check_input(self) -> None:
        """A rank raises alone for its invalid input, as on plain Lightning."""
        for tracker in self._registry.trackers:
            self._warnings += [(tracker, text) for text in tracker.check_input(self._log.stage)]

    def _sources(self, route: Route, metric: Metric) -> list[SampleSource]:
        stage, self.metrics[route] = self._log.stage, metric
        for tracker in self._registry.trackers_of(metric):  # so that it is reset, even if only another rank logs it
            tracker.note_logged(route.name, stage)
        # A hook may log a metric that only another stage has updated.
        return [(metric, [(stage, route.dataloader), (stage, None), LIVE])]

    def _request(self, route: Route, sources: Sequence[SampleSource], is_frozen: bool = False) -> Request:
        scope, is_shared = (self._log.stage, route.dataloader), self._is_shared(route, sources[0][0])
        or_cleared = is_shared and not is_frozen
        return self.evaluator.request(
            route, route.name, scope, sources, is_shared=is_shared, or_cleared=or_cleared, is_frozen=is_frozen
        )

    def _publish(self, route: Route, request: Request) -> None:
        log = self._log
        for tracker in request.local:
            tracker.raise_if_rejected(may_wait=True)
        try:
            result = self.evaluator.result(request)
        except Exception as error:
            # Two batches are too few for many functions, and Lightning computes no dataloader's own value here.
            is_excused = isinstance(error, FunctionFailed) or route.dataloader is not None
            if not (is_excused and log.trainer.sanity_checking):
                raise
            log.messages.warn(f"In the sanity check, which has few samples: {summary(error)}")
            result = None
        self.values[route] = parts = log.split_result(result, route.name)
        log.outbox.add_results(route, parts.artifacts, on_step=False)
        log.epoch_views.clear()
