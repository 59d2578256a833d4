"""One logged metric in one stage, and its value for a batch."""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._messages import add_context
from ...metrics.tracking.tracked import TrackedMetric
from ...metrics.tracking.unit import Unrepeatable, Update
from ...routing.route import Route
from ...routing.values import Deferred, Entries, Splitter
from ..context import Context
from .scalars import named


class Values(NamedTuple):
    scalars: dict[str, Tensor]
    artifacts: dict[str, Deferred]

    @classmethod
    def of(cls, result: object, name: str, splitter: Splitter) -> "Values":
        if type(result) is Tensor and result.ndim == 0:
            return cls({name: result.detach().clone()}, {})
        values = cls({}, {})
        for key, part in splitter.split(name, result, is_result=True):
            if isinstance(part, Deferred):
                values.artifacts[key] = part
            elif isinstance(part, Entries):
                values.scalars.update(named(key, part.values.detach().clone(), part.names))
            elif isinstance(part, Tensor | numbers.Number):
                values.scalars[key] = torch.as_tensor(part).detach().clone()
        return values


class Entry:
    def __init__(self, route: Route, metric: Metric, context: Context) -> None:
        self.route, self.metric, self._context = route, metric, context
        self.batch: int | None = None
        """The one in which it was last logged for a step."""
        self.step_values: Values | None = None
        self._returned: object = None
        self._updates: dict[TrackedMetric, list[Update]] | None = None
        """One of these two says how to get the latest batch's value, should anything read it."""

    @property
    def trackers(self) -> list[TrackedMetric]:
        return self._context.registry.trackers_of(self.metric, self.route.name)

    def note_batch(self, batch: int | None, trackers: list[TrackedMetric]) -> None:
        self.batch, self._returned, self._updates = batch, vars(self.metric)[compat.FORWARD_CACHE], None
        for tracker in trackers:
            updates, was_called = tracker.this_batch()
            if updates and (self._returned is None or not was_called):
                self._returned, self._updates = None, {own: own.this_batch()[0] for own in trackers}
                break

    def batch_values(self, may_lag: bool) -> Values:
        context = self._context
        if self._returned is not None:
            returned, self._returned = self._returned, None
            if context.origins.of(returned) is None:
                context.origins.note(returned, self.metric)
            self.step_values = Values.of(returned, self.route.name, context.splitter)
        # A user's `compute` may talk to other ranks, and only rank 0 has a progress bar.
        elif self._updates and not (
            may_lag and context.transport.size > 1 and not all(t.unit.is_stock for t in self._updates)
        ):
            updates, self._updates = self._updates, None
            self.step_values = self._computed(updates)
        return self.step_values or Values({}, {})

    def _computed(self, updates: dict[TrackedMetric, list[Update]]) -> Values | None:
        context, name = self._context, self.route.name
        try:
            states = {tracker: tracker.state_after(own) for tracker, own in updates.items()}
            return Values.of(context.registry.compute(self.metric, states, None), name, context.splitter)
        except Unrepeatable:
            context.messages.warn(
                f"Metric {name!r} has no value for this step: that would take a second `update`, on a copy. Call "
                "`metric(...)` instead of `update`, or log it with `on_step=False`."
            )
            return None
        except Exception as error:
            add_context(error, f"Metric {name!r}, on one batch (log it with on_step=False to skip that)")
            raise
