"""The names that have been logged so far, and how a monitor's name relates to them."""

from dataclasses import dataclass, field

from torchmetrics import Metric

from ..routing.route import Route
from ..stage import Stage


@dataclass
class Catalog:
    """The names that `self.log` has produced in this `fit`, including its sanity check."""

    scalars: dict[str, Route] = field(default_factory=dict)
    """Each name that can be monitored."""
    unresolved: set[str] = field(default_factory=set)
    """Keys of metrics that have had no result yet."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """By key: the metric that was logged, or whose result was."""

    def take_in(self, stage: Stage) -> None:
        self.metrics |= {route.name: metric for route, metric in stage.batch_results.by_identity.items()}
        self.metrics |= {route.name: entry.metric for route, entry in stage.entries.items()}
        for route, keys in stage.scalar_keys().items():
            if keys is None:
                self.unresolved.add(route.name)
            else:
                self.unresolved.discard(route.name)
            for key in [route.name] if keys is None else keys:
                if route.on_epoch:
                    self.scalars.update(dict.fromkeys(route.names(key, False), route))
                if route.on_step and stage.stage == "train":
                    self.scalars.update(dict.fromkeys(route.names(key, True), route))

    def may_yet_appear(self, name: str) -> bool:
        return any(name.startswith(f"{key}/") for key in self.unresolved)
