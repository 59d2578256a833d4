"""Keeps the extremes of a MaxMetric, MinMetric or MinMaxMetric across a resume. `state_dict` has none of them."""

from collections.abc import Iterable

import torch
from torchmetrics import MaxMetric, Metric, MinMaxMetric, MinMetric

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ..sync.transport import Transport
from ..tracking.registry import Registry
from ..tracking.tracked import TrackedMetric

Extremes = dict[str, dict[str, float]]
"""By a metric's path: its attributes."""


class BestSoFar:
    """Saves and restores the metrics that hold the highest or lowest value of the epochs so far."""

    def __init__(self, trainer: lightning.Trainer, registry: Registry, transport: Transport) -> None:
        self._trainer, self._registry, self._transport = trainer, registry, transport
        self._restored: set[str] = set()

    def saved(self, logged: Iterable[Metric]) -> list[Extremes]:
        """Each rank's, or one for all where they are equal. Metrics that are `logged` are reset with their stage."""
        registry, found = self._registry, {}
        resetting = {tracker for metric in logged for tracker in registry.trackers_of(metric)}
        for tracker in registry.trackers:
            metric = tracker.adapter.root
            path = registry.path_of(metric)
            if path.startswith("<"):  # only its `log` calls reveal it, so neither another rank nor a resume would
                continue
            if isinstance(metric, MinMaxMetric):
                found[path] = {name: float(getattr(metric, name)) for name in compat.EXTREMES}
            elif isinstance(metric, MaxMetric | MinMetric):
                is_kept = tracker not in resetting and (path in self._restored or _outlasts_epochs(tracker))
                names = [metric.state_name] if is_kept and metric.update_count else []
                found[path] = {name: float(getattr(metric, name)) for name in names}
        if found and self._transport.can_communicate and not self._trainer.interrupted:
            return self._transport.compare(found)
        return [found]

    def restore(self, saved: list[Extremes]) -> None:
        for extremes in saved[self._transport.rank :: self._transport.size] or saved[:1]:
            for path, values in extremes.items():
                if (metric := self._registry.at(path)) is None:
                    continue
                with self._registry.trackers_of(metric)[0].passing_through():
                    for name, number in values.items():
                        value = torch.tensor(number, device=metric.device)
                        if isinstance(metric, MinMaxMetric):
                            setattr(metric, name, value)
                        else:
                            metric.update(value)
                            self._restored.add(path)


def _outlasts_epochs(tracker: TrackedMetric) -> bool:
    """One that a running stage's steps have begun may await a reset in a hook, which a resume would skip."""
    is_from_one_hook = tracker.adapter.root.update_count == 1
    return is_from_one_hook or all(map(tracker.holds_earlier_epochs, filter(None, tracker.updated_in)))
