"""One logged metric in one stage."""

import numbers
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._compat.results import Route
from ..metrics.ledger import Ledger
from ..metrics.tracker import Tracker
from ..metrics.unit import nested_metrics
from .values import Deferred, Entries, Splitter

Views = dict[str, dict[str, Any]]
"""Values by name, for each of Lightning's consumers: "callback", "log" and "pbar"."""


class Values(NamedTuple):
    scalars: dict[str, Tensor]
    artifacts: dict[str, Deferred]

    @classmethod
    def of(cls, result: Any, name: str, splitter: Splitter) -> "Values":
        if type(result) is Tensor and result.ndim == 0:
            return cls({name: result.detach()}, {})
        values = cls({}, {})
        for key, part in splitter.split(name, result, is_result=True):
            if isinstance(part, Deferred):
                values.artifacts[key] = part
            elif isinstance(part, Entries):
                values.scalars.update({own: part.values[index].detach() for own, index in part.names.items()})
            elif isinstance(part, Tensor | numbers.Number):
                values.scalars[key] = torch.as_tensor(part).detach()
        return values


@dataclass(eq=False)
class Entry:
    route: Route
    metric: Metric
    path: str
    trackers: list[Tracker]
    step_values: Values | None = None
    pending_step: Callable[[], Any] | None = None
    """Computes the latest batch's value, should anything read it."""
    logged_in_batch: bool = False
    held: dict[str, Any] = field(default_factory=dict)
    """States, by tracker, as they were when an epoch-end hook logged the metric."""

    @property
    def is_local(self) -> bool:
        """Whether its value is this rank's own business."""
        return self.route.rank_zero_only or all(map(keeps_to_its_rank, self.trackers))

    def note_batch(self, ledger: Ledger) -> None:
        """Remember how to get this batch's value, without computing it."""
        self.logged_in_batch = True
        cached = vars(self.metric)[compat.FORWARD_CACHE]
        fed = [tracker for tracker in self.trackers if tracker.batch]
        if not fed or (cached is not None and all(tracker.ended_with_forward for tracker in fed)):
            origin = ledger.moment.origins.get(id(cached))

            def reuse() -> Any:
                ledger.moment.origins.update({id(cached): origin} if origin else {})
                return cached

            self.pending_step = reuse
        else:
            records = {tracker: tracker.batch_record() for tracker in fed}
            self.pending_step = lambda: ledger.compute(
                self.metric, {tracker: tracker.state_of(records.get(tracker, [])) for tracker in self.trackers}, None
            )

    def preview(self, ledger: Ledger, splitter: Splitter) -> Values | None:
        """A stock metric's values so far on this rank, to learn their names ahead of the epoch's end."""
        nodes = nested_metrics(self.metric)
        if not all(compat.is_stock(node) and node.dist_sync_fn is None for node in nodes):
            return None
        with warnings.catch_warnings(), suppress(Exception):  # one batch may be too little, which is no fault yet
            warnings.simplefilter("ignore")
            result = ledger.compute(self.metric, {tracker: tracker.unit.take() for tracker in self.trackers}, None)
            return Values.of(result, self.route.name, splitter)
        return None


def keeps_to_its_rank(tracker: Tracker) -> bool:
    """True also for a metric with a `dist_sync_fn`, which is then left to do its own sync."""
    return any(not node.sync_on_compute or node.dist_sync_fn is not None for node in tracker.unit.nodes)


def show(views: Views, route: Route, scalars: dict[str, Tensor], on_step: bool, training: bool) -> None:
    """Put scalars where Lightning puts its own."""
    for key, value in scalars.items():
        name, forked = route.names(key, on_step)
        if route.logger:
            views["log"][forked] = value
        if training or not on_step:
            views["callback"][name] = views["callback"][forked] = value
        if route.prog_bar:
            views["pbar"][forked] = value.item()
