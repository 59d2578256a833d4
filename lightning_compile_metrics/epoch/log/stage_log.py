"""What one training epoch, or one pass of validation or test, has logged."""

import numbers

from torch import Tensor
from torchmetrics import Metric

from ..._compat import lightning
from ...routing.outbox import Outbox
from ...routing.route import Reduction, Route
from ...routing.values import Deferred, Entries
from ..context import Context
from .batch_results import BatchResults
from .entry import Entry
from .scalars import Scalars, as_logged


class StageLog:
    def __init__(self, stage: str, context: Context, outbox: Outbox) -> None:
        self.stage, self.outbox, self._context, self._loop = stage, outbox, context, context.loop
        self.checked: dict[tuple[object, ...], tuple[Route, Reduction]] = {}
        self.collections: dict[tuple[object, ...], list[Route]] = {}
        """For the router: what it has made of each distinct `log` and `log_dict` call."""
        self.first_calls: dict[Route, int] = {}
        """The order in which those came."""
        self.scalars = Scalars()
        self.entries: dict[Route, Entry] = {}
        self.artifact_routes: set[Route] = set()
        self.batch_results = BatchResults(context.origins)
        self._carried: set[Route] = set()
        self._batch_size: tuple[int | None, int] = (None, 1)

    def add_metric(self, route: Route, metric: Metric) -> Entry:
        entry = self.entries.get(route)
        if entry is None or entry.metric is not metric:
            entry = self._new_entry(route, metric)
        trackers = self._context.registry.trackers_of(metric, route.name)
        for tracker in trackers:
            tracker.note_logged(route.name, self.stage, route.on_step)
        if route.on_step:
            entry.note_batch(self._loop.position.batch, trackers)
        return entry

    def carry_in(self, route: Route, metric: Metric) -> None:
        """A metric that was logged before a resume."""
        self.add_metric(route, metric)
        self._carried.add(route)

    def add_artifact(self, route: Route, artifact: Deferred) -> None:
        self.artifact_routes.add(route)
        self.outbox.add(route, artifact, self._loop.position.is_padding)
        if (whole := route.over_all_sets()) and artifact.is_table():
            self.outbox.add(whole._replace(on_step=False), artifact, self._loop.position.is_padding)

    def add_scalars(
        self, route: Route, reduction: Reduction, value: Tensor | numbers.Number | Entries, batch_size: int | None
    ) -> None:
        if route in self.entries:
            raise _two_values(route, "both a metric and a number")
        given, names = value if isinstance(value, Entries) else (value, None)
        tensor = as_logged(given, self._context.trainer.lightning_module.device)
        tensor = tensor.reshape(()) if names is None and tensor.ndim else tensor
        is_padding = self._loop.position.is_padding
        if route.on_step:
            self.scalars.latest[route] = (self._step_value(tensor, reduction), names, reduction)
        if route.on_epoch:
            self.batch_results.note(route, given, tensor, is_padding)
            weight = batch_size if batch_size is not None or reduction.name != "mean" else self._inferred_size(route)
            self.scalars.add(route, reduction, tensor, names, 1 if weight is None else weight, is_padding)

    def _new_entry(self, route: Route, metric: Metric) -> Entry:
        if route.on_epoch and route in self.entries and route not in self._carried:
            raise _two_values(route, "two different metric objects")
        self._carried.discard(route)
        entry = self.entries[route] = Entry(route, metric, self._context)
        for tracker in entry.trackers if self._context.transport.size == 1 else ():
            tracker.note_logged(route.name, self.stage, route.on_step)
            tracker.raise_if_refused(may_wait=False)
        return entry

    def _step_value(self, value: Tensor, reduction: Reduction) -> Tensor:
        if not reduction.is_synced:
            return value.clone()
        strategy = self._context.trainer.strategy
        return strategy.reduce(value.to(strategy.root_device, copy=True), reduction.group, reduction.name)

    def _inferred_size(self, route: Route) -> int:
        number, batch = self._loop.position.batch, self._loop.batch()
        if number is None or batch is None:
            return 1
        if self._batch_size[0] != number:
            size = lightning.inferred_batch_size(self._context.trainer, batch)
            self._batch_size = (number, size)
            parts = batch.values() if type(batch) is dict else batch if type(batch) in (list, tuple) else [batch]
            for part in list(parts)[:8]:  # type: ignore[call-overload]
                stated = (
                    None
                    if isinstance(part, Tensor)
                    else getattr(part, "num_graphs", None) or getattr(part, "batch_size", None)
                )
                if isinstance(stated, int) and stated != size:
                    self._context.messages.warn(
                        f"{route.name!r}: Lightning takes this batch of {stated} for one of {size}, the length of its "
                        "first tensor, and weights the epoch's mean by that. Give `self.log` the `batch_size=` that "
                        "the value is a mean over, such as `batch.num_graphs`.",
                        topic=(route.name, "batch size"),
                    )
        return self._batch_size[1]


def _two_values(route: Route, what: str) -> ValueError:
    return ValueError(f"`self.log({route.name!r}, ...)` in `{route.hook}` got {what} in one epoch. Use two keys.")
