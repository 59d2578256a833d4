"""One training epoch, or one pass of validation or test: what was routed in it, and what Lightning gets to see."""

from typing import Any

from torchmetrics import Metric

from .._compat import lightning, results
from .._compat.results import Route, Total
from .._messages import add_context, quoted
from .context import Context
from .entry import Entry, Values, Views, show
from .epoch import Epoch
from .outbox import Outbox


class Stage:
    def __init__(self, trainer: lightning.Trainer, context: Context, outbox: Outbox) -> None:
        self.name = "train" if trainer.training else "eval"
        self.results = lightning.active_results(trainer)
        self.outbox = outbox
        self.entries: dict[Route, Entry] = {}
        self.artifact_routes: set[Route] = set()
        self.epoch = Epoch(self.name, context, trainer.sanity_checking)
        self.totals: list[Total] = []
        """Of scalars that were taken over from Lightning, or carried in by a checkpoint."""
        self.is_finished = self.had_padding_batch = self._has_unsettled_steps = False
        self._trainer, self._context = trainer, context
        self._stepping: dict[Route, Entry] = {}
        self._batches_seen: dict[int | None, int] = {}

    def register(self, route: Route, metric: Metric) -> Entry:
        entry = self.entries[route] = Entry(route, metric, *self._context.ledger.find(route.name, metric))
        for tracker in entry.trackers:
            tracker.label = route.name
        if route.on_step:
            self._stepping[route] = entry
        return entry

    def log(self, route: Route, metric: Metric) -> None:
        entry = self.entries.get(route)
        if entry is None or entry.metric is not metric:
            entry = self.register(route, metric)
        for tracker in entry.trackers:
            if self.name in tracker.updated_in:
                tracker.logged_in.add(self.name)
            if tracker.checks.refusal and self._context.transport.size == 1:
                tracker.checks.raise_if_refused(route.name)
        if route.on_step:
            entry.note_batch(self._context.ledger)
        elif self.epoch.is_synced:
            self.epoch.add_late(entry)

    def begin_batch(self, dataloader: int | None) -> int:
        """Returns how many batches of this dataloader came before."""
        for entry in self._stepping.values():
            entry.logged_in_batch = False
        self._has_unsettled_steps = True
        earlier = self._batches_seen.get(dataloader, 0)
        self._batches_seen[dataloader] = earlier + 1
        return earlier

    def add_to(self, views: Views, on_step: bool, only_for_display: bool) -> None:
        """Add the routed values to what Lightning is about to read."""
        ours, dataloader = _no_views(), self.results.dataloader_idx
        if on_step:
            for route, entry in self._stepping.items():
                if route.dataloader == dataloader and (route.prog_bar or not only_for_display):
                    show(ours, route, self._step_values(entry).scalars, True, self.name == "train")
        else:
            self._bring_up_to_date(dataloader)
            for route, values in self.epoch.values.items():
                if route.dataloader == dataloader:
                    # Of two values with one name, Lightning keeps the one that was logged later.
                    show(ours if route.in_batch else views, route, values.scalars, False, self.name == "train")
        for consumer, values_by_name in ours.items():
            if values_by_name:
                views[consumer] = {**values_by_name, **views[consumer]}

    def take_over_scalars(self) -> None:
        """Lightning would sync each `sync_dist` scalar on its own, and pair those of the ranks by order."""
        carried = {total.route for total in self.totals}
        for item, total in list(results.totals(self.results)):
            if total.synced or total.route in carried:
                self.totals.append(total)
                results.take_over(item)
        results.allow_uneven_weights(self.results)

    def settle_step_values(self) -> None:
        """Lightning's dicts keep the last step's values once the steps are over. Ours may not be computed yet."""
        if self._stepping and self._has_unsettled_steps:
            self._has_unsettled_steps = False
            views = _no_views()
            self.add_to(views, True, False)
            lightning.publish(self._trainer, views)

    def sync(self) -> None:
        """Make the epoch's values, before any epoch-end hook."""
        if self.epoch.is_synced:
            return
        self.settle_step_values()
        self.take_over_scalars()
        self._context.ledger.moment.scopes = ((self.name, None),)
        self._context.ledger.discover()
        self.epoch.sync(
            [entry for route, entry in self.entries.items() if route.on_epoch], self.totals, self.outbox.take_rows()
        )
        self._publish()

    def finish(self) -> None:
        """Take in what the epoch-end hooks have logged."""
        self.sync()
        if not self.is_finished:
            self.is_finished = True
            if self.had_padding_batch and (labels := self.epoch.updated_since_sync()):
                self._context.messages.warn(
                    f"{quoted(labels)}: updated in an epoch-end hook, on a rank whose last batch was only the "
                    "sampler's padding. Outputs kept from that batch count twice. Update in the step instead.",
                    any_rank=True,
                )
            self.outbox.add_rows_of_ranks(self.epoch.finish(self.outbox.take_rows()))
            for route, values in self.epoch.values.items():
                self.outbox.add_results(route, values.artifacts, on_step=False)
            self.outbox.tidy_up()

    def published_names(self) -> set[str]:
        return {n for route, own in self.epoch.values.items() for key in own.scalars for n in route.names(key, False)}

    def scalar_keys(self, wanted: list[str]) -> dict[Route, list[str] | None]:
        """The scalars that each routed value yields, or None where that is not known yet."""
        found: dict[Route, list[str] | None] = {route: [] for route in self.artifact_routes}
        for route, entry in self.entries.items():
            values = self.epoch.values.get(route) or entry.step_values
            if values is None and any(name.startswith(route.name) for name in wanted):
                values = entry.preview(self._context.ledger, self._context.splitter)
            found[route] = None if values is None else list(values.scalars)
        return found | {route: list(values.scalars) for route, values in self.epoch.values.items()}

    def send_artifacts(self, on_step: bool, step: int) -> None:
        if on_step and self._stepping and self.outbox.records_this_step():
            for route, entry in self._stepping.items():
                if entry.logged_in_batch:
                    self.outbox.add_results(route, self._step_values(entry).artifacts, on_step=True)
        self.outbox.send(on_step, step)

    def _step_values(self, entry: Entry) -> Values:
        if entry.pending_step is not None:
            compute, entry.pending_step = entry.pending_step, None
            try:
                entry.step_values = Values.of(compute(), entry.route.name, self._context.splitter)
            except Exception as error:
                add_context(
                    error, f"Metric {entry.route.name!r}, on one batch (log it with on_step=False to skip that)"
                )
                raise
        return entry.step_values or Values({}, {})

    def _bring_up_to_date(self, dataloader: int | None) -> None:
        if self.epoch.is_waiting and not self.is_finished:
            self.epoch.catch_up()
        elif not self.epoch.is_synced and dataloader is not None and self._context.transport.size == 1:
            # As on plain Lightning, a dataloader's values are out before the next one starts.
            for route, entry in self.entries.items():
                if route.dataloader == dataloader and route.on_epoch and route not in self.epoch.values:
                    self.epoch.evaluate_alone(entry)

    def _publish(self) -> None:
        """Lightning has already put away each dataloader's values by now, and will not ask for them again."""
        by_dataloader: dict[int | None, Views] = {}
        for route, values in self.epoch.values.items():
            views = by_dataloader.setdefault(route.dataloader, _no_views())
            show(views, route, values.scalars, False, self.name == "train")
        for views in by_dataloader.values():
            lightning.publish(self._trainer, views)
        if self.name == "eval" and not self._trainer.sanity_checking:
            outputs = lightning.dataloader_outputs(self._trainer)
            seen = dict.fromkeys([0, *(index or 0 for index in self._batches_seen)])
            by_index: dict[int, dict[str, Any]] = dict(zip(seen, outputs, strict=False))
            for index, views in by_dataloader.items():
                if index is not None:
                    by_index.setdefault(index, {}).update(views["log"])
            outputs[:] = [by_index[index] for index in sorted(by_index)]


def _no_views() -> Views:
    return {"callback": {}, "log": {}, "pbar": {}}
