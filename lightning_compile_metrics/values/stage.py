"""One training epoch, or one pass of validation or test, as Lightning and the monitors get to see it."""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor
from torchmetrics import Metric

from .._messages import quoted
from ..artifacts.outbox import Outbox
from .log.progress import ProgressValues
from .log.scalars import named
from .log.slips import warn_of_batch_means, warn_of_earlier_epochs
from .log.stage_log import Parts, StageLog
from .loop.events import Reading
from .routing.route import Route
from .sync.epoch_end import EpochEnd
from .sync.rounds import DistributedEpochEnd
from .tracking.tracked import TrackedMetric

_Published = tuple[Route, dict[str, Tensor], str | None]


class ReadValue(NamedTuple):
    """A value as it is read."""

    value: Tensor
    rank_reduction: str | None
    """How the ranks' values would be combined: see `StageLog.rank_reduction`. None if all ranks have the same value."""


class Stage(StageLog):
    """A stage's log together with its end. It gives the values under the names that Lightning would give them."""

    def __init__(self, stage: str, parts: Parts, outbox: Outbox, monitored: Collection[str]) -> None:
        super().__init__(stage, parts, outbox)
        self.progress, self.monitored, self._lockstep = ProgressValues(), monitored, parts.transport.lockstep
        self._updated_by_steps: list[TrackedMetric] = []
        self._never_reset: set[TrackedMetric] = set()
        """The metrics whose `compute()` has covered earlier epochs."""
        self.end = EpochEnd(self) if parts.transport.size == 1 else DistributedEpochEnd(self, monitored)

    def add_metric(self, route: Route, metric: Metric) -> None:
        super().add_metric(route, metric)
        if self.end.has_begun:
            self.end.compute(route)

    def result_for_user(self, metric: Metric, tracker: TrackedMetric) -> tuple[object] | None:
        """The user calls `compute()`. None leaves it to the metric."""
        if tracker.holds_earlier_epochs(self.stage):
            self._never_reset.add(tracker)
        return self.end.result_for_user(metric, tracker) if self.end.has_begun else None

    def before_hooks(self) -> None:
        self.outbox.end_batches()
        self._updated_by_steps = [tracker for tracker in self.registry.trackers if self.stage in tracker.updated_in]
        if not self.trainer.sanity_checking:
            warn_of_batch_means(self)
        if not self._lockstep.meet(self.stage):
            self._end_alone()
        self.end.begin()

    def _end_alone(self) -> None:
        self.end = EpochEnd(self)
        synced = [route for route, tally in self.scalars.tallies().items() if tally.reduction.is_synced]
        keys = [route.name for route in (*self.entries, *synced) if route.on_epoch and not route.rank_zero_only]
        if keys := [*keys, *self.outbox.saved()]:
            self.messages.warn(
                f"The ranks end their training epochs at different steps, so the epoch values of {quoted(keys)} cover "
                "one rank's samples only. Give all ranks as many batches, as with `limit_train_batches`."
            )

    def after_hooks(self) -> None:
        self.end.finish()
        if self.end.counting_padding and not self.trainer.sanity_checking:
            self.messages.warn(
                f"The samples that the distributed sampler repeats as padding may count in "
                f"{', '.join(sorted(self.end.counting_padding))}, as on plain Lightning. They can be left out only "
                'where the input has one row per sample. For exact values pass `drop_padding="shorten"`, if the ranks '
                "may have batches of different sizes, or evaluate on one device.",
                any_rank=self._lockstep.are_apart,
            )
        warn_of_earlier_epochs(self._never_reset.intersection(self._updated_by_steps), self)
        self.outbox.tidy_up()

    def metrics(self) -> list[Metric]:
        """All that any rank has logged."""
        logged = [*self.end.metrics.values(), *[entry.metric for entry in self.entries.values()]]
        return list({id(metric): metric for metric in logged}.values())

    def read(self, reading: Reading) -> dict[str, ReadValue]:
        if reading.on_step:
            return self._read_step(reading)
        self.end.refresh(reading)
        if (index := reading.dataloader) not in self.epoch_views:
            scalars, metrics = self.end.scalars(), self.end.values.items()
            published = [
                (route, {route.name: tally.value}, how) for route, tally, how in scalars if route.dataloader == index
            ]
            published += [(route, parts.scalars, "first") for route, parts in metrics if route.dataloader == index]
            self.epoch_views[index] = self._by_consumer(published, on_step=False)
        return self.epoch_views[index][reading.consumer]

    def send_artifacts(self, on_step: bool, step: int, batch: int) -> None:
        if on_step and self.step_metrics and self.outbox.records_this_step():
            for route, entry in self.step_metrics.items():
                if entry.batch == batch and (artifacts := self._step_value(route, may_lag=False).artifacts):
                    self.raise_if_rejected()
                    self.outbox.add_results(route, artifacts, on_step=True)
        self.outbox.send(on_step, step)

    def scalar_keys(self) -> dict[Route, list[str] | None]:
        """The scalars that each logged value yields, or None where that is not known yet."""
        found: dict[Route, list[str] | None] = dict(self.scalars.names())
        for route, entry in self.entries.items():
            parts = self.end.values.get(route) or entry.step_value
            found[route] = parts and list(parts.scalars)
        found |= {route: list(parts.scalars) for route, parts in self.end.values.items()}
        found = {whole: names for route, names in found.items() if (whole := route.over_all_sets())} | found
        known = {name for names in found.values() for name in names or ()}
        return found | {route: [route.name] for route, _, _ in self.end.scalars() if route.name not in known}

    def _read_step(self, reading: Reading) -> dict[str, ReadValue]:
        if reading.consumer == "callback" and self.stage != "train":
            return {}
        published: list[_Published] = []
        for route, (value, names, reduction) in self.scalars.latest.items():
            if route.dataloader == reading.dataloader and _is_wanted(route, reading):
                rank_reduction = None if reduction.is_synced else self.rank_reduction(route, reduction)
                published.append((route, named(route.name, value, names), rank_reduction))
        for route in self.step_metrics:
            if route.dataloader == reading.dataloader and _is_wanted(route, reading):
                scalars = self._step_value(route, reading.may_lag).scalars
                published.append((route, scalars, "first" if route.rank_zero_only else "mean"))
        if not published:
            return {}
        if reading.consumer == "callback" or (reading.consumer == "log" and self.trainer.loggers):
            self.raise_if_rejected()
        return self._by_consumer(published, on_step=True)[reading.consumer]

    def _by_consumer(self, published: list[_Published], on_step: bool) -> dict[str, dict[str, ReadValue]]:
        # Of two values with one name, Lightning keeps the one whose first `log` call came later.
        published.sort(key=lambda item: (item[0].hook.endswith("epoch_end"), self._first_calls.get(item[0], 0)))
        callback, log, pbar = {}, {}, {}
        for route, scalars, rank_reduction in published:
            for key, value in scalars.items():
                name, forked = route.names(key, on_step)
                callback[forked] = callback[name] = shown = ReadValue(value, rank_reduction)
                if route.logger:
                    log[forked] = shown
                if route.prog_bar:
                    pbar[forked] = shown
        return {"callback": callback, "log": log, "pbar": pbar}

    def raise_if_rejected(self) -> None:
        """On an accelerator, invalid input is reported late. No value from such a batch may be published before."""
        for tracker in self.registry.trackers:
            tracker.raise_if_rejected(may_wait=True)


def _is_wanted(route: Route, reading: Reading) -> bool:
    return route.logger if reading.consumer == "log" else route.prog_bar or reading.consumer == "callback"
