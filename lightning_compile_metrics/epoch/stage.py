"""One training epoch, or one pass of validation or test: what it has logged, as Lightning gets to see it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor
from torchmetrics import Metric

from .._messages import quoted
from ..loop.events import Reading
from ..routing.outbox import Outbox
from ..routing.route import Route
from .context import Context
from .log.entry import Entry, Values
from .log.progress import ProgressValues
from .log.scalars import named
from .log.stage_log import StageLog
from .sync.epoch_end import EpochEnd
from .sync.findings import check_means_of_batch_values


class Shown(NamedTuple):
    value: Tensor
    pooling: str | None
    """How the ranks' values would make one: a reduction, or "first". None if they all have the same."""


class Stage(StageLog):
    def __init__(self, stage: str, context: Context, outbox: Outbox, advised: set[str]) -> None:
        super().__init__(stage, context, outbox)
        self.end = EpochEnd(self, context, advised)
        self._progress = ProgressValues()
        self._updated_by_steps: set[object] = set()

    def add_metric(self, route: Route, metric: Metric) -> Entry:
        entry = super().add_metric(route, metric)
        if self.end.has_begun:
            self.end.add_late(entry)
        return entry

    def before_hooks(self) -> None:
        context = self._context
        self._updated_by_steps = {tracker for tracker in context.registry.trackers if self.stage in tracker.updated_in}
        if not context.trainer.sanity_checking:
            check_means_of_batch_values(self, context)
        self.end.begin()

    def after_hooks(self) -> None:
        context = self._context
        late = [
            t.label for t in context.registry.trackers if self.stage in t.updated_in and t not in self._updated_by_steps
        ]
        if late and context.loop.has_had_padding():
            context.messages.warn(
                f"{quoted(late)}: updated in an epoch-end hook, on a rank whose last batch was only the sampler's "
                "padding. Outputs kept from that batch count twice. Update in the step instead.",
                any_rank=True,
            )
        self.end.finish()
        self.outbox.tidy_up()

    def metrics(self) -> list[Metric]:
        """All that any rank has logged."""
        logged = (*self.end.metrics.values(), *(entry.metric for entry in self.entries.values()))
        return list({id(metric): metric for metric in logged}.values())

    def read(self, reading: Reading) -> dict[str, Shown]:
        """The values under the names that Lightning would give them."""
        found = {}
        values = self._step_values(reading) if reading.on_step else self._epoch_values(reading)
        for route, scalars, pooling in sorted(values, key=self._order):
            for key, value in scalars.items():
                name, forked = route.names(key, reading.on_step)
                found[forked] = Shown(value, pooling)
                if reading.consumer == "callback":
                    found[name] = found[forked]
        return found

    def progress(self, values: Mapping[str, Tensor], may_lag: bool) -> dict[str, float]:
        return self._progress.numbers(values) if may_lag else {name: value.item() for name, value in values.items()}

    def send_artifacts(self, on_step: bool, step: int, batch: int) -> None:
        if on_step and self.outbox.records_this_step():
            for route, entry in self.entries.items():
                if route.on_step and entry.batch == batch:
                    self.outbox.add_results(route, entry.batch_values(False).artifacts, on_step=True)
        self.outbox.send(on_step, step)

    def scalar_keys(self, wanted: list[str]) -> dict[Route, list[str] | None]:
        """The scalars that each logged value yields, or None where that is not known yet."""
        found: dict[Route, list[str] | None] = {route: [] for route in self.artifact_routes}
        found |= self.scalars.names()
        for route, entry in self.entries.items():
            values = self.end.values.get(route) or entry.step_values
            if values is None and any(name.startswith(route.name) for name in wanted):
                values = self._preview(entry)
            found[route] = None if values is None else list(values.scalars)
        found |= {route: list(values.scalars) for route, values in self.end.values.items()}
        found |= {whole: own for route, own in found.items() if (whole := route.over_all_sets()) and whole not in found}
        known = {name for names in found.values() for name in names or ()}
        return found | {route: [route.name] for route, _, _ in self.end.scalars.values() if route.name not in known}

    def _step_values(self, reading: Reading) -> Iterator[tuple[Route, Mapping[str, Tensor], str | None]]:
        if reading.consumer == "callback" and self.stage != "train":
            return
        for route, (value, names, reduction) in self.scalars.latest.items():
            if _is_for(route, reading):
                pooling = None if reduction.is_synced else "first" if route.rank_zero_only else reduction.name
                yield route, dict(named(route.name, value, names)), pooling
        for route, entry in self.entries.items():
            if route.on_step and _is_for(route, reading):
                yield route, entry.batch_values(reading.may_lag).scalars, "first" if route.rank_zero_only else "mean"

    def _epoch_values(self, reading: Reading) -> list[tuple[Route, Mapping[str, Tensor], str | None]]:
        end = self.end
        if reading.consumer != "pbar":  # only rank 0 has one, and must not start a round
            end.catch_up()
        if not end.has_begun and reading.dataloader is not None and self._context.transport.size == 1:
            # As on plain Lightning, a dataloader's values are out before the next one starts.
            for route, entry in self.entries.items():
                if route.dataloader == reading.dataloader and route.on_epoch and route not in end.values:
                    end.evaluate_alone(entry)
        found: list[tuple[Route, Mapping[str, Tensor], str | None]]
        found = [(route, {route.name: value}, pooling) for route, value, pooling in end.scalars.values()]
        found += [(route, values.scalars, "first") for route, values in end.values.items()]
        return [own for own in found if _is_for(own[0], reading)]

    def _order(self, value: tuple[Route, object, object]) -> tuple[bool, int]:
        """Of two values with one name, Lightning keeps the one whose first `log` call came later."""
        return value[0].hook.endswith("epoch_end"), self.first_calls.get(value[0], 0)

    def _preview(self, entry: Entry) -> Values | None:
        """A stock metric's values so far on this rank, to learn their names ahead of the epoch's end."""
        units = {tracker: tracker.unit for tracker in entry.trackers}
        if all(unit.is_stock and not any(node.dist_sync_fn for node in unit.nodes) for unit in units.values()):
            with warnings.catch_warnings(), suppress(Exception):  # one batch may be too little, which is no fault yet
                warnings.simplefilter("ignore")
                states = {tracker: unit.copied(unit.take()) for tracker, unit in units.items()}
                result = self._context.registry.compute(entry.metric, states, None)
                return Values.of(result, entry.route.name, self._context.splitter)
        return None


def _is_for(route: Route, reading: Reading) -> bool:
    is_wanted = route.logger if reading.consumer == "log" else route.prog_bar or reading.consumer == "callback"
    return is_wanted and route.dataloader == reading.dataloader
