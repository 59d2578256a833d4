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
    wholes: set[str] = field(default_factory=set)
    """Keys that hold no single number: dicts, vectors and artifacts."""
    unresolved: set[str] = field(default_factory=set)
    """Keys of metrics that have had no result yet."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """By key: the metric that was logged, or whose result was."""
    from_training: set[str] = field(default_factory=set)

    def take_in(self, stage: Stage) -> None:
        self.metrics |= {route.name: metric for route, metric in stage.batch_results.by_identity.items()}
        self.metrics |= {route.name: entry.metric for route, entry in stage.entries.items()}
        for route, keys in stage.scalar_keys().items():
            self._add(route, stage.stage == "train", [route.name] if keys is None else keys)
            (self.unresolved.add if keys is None else self.unresolved.discard)(route.name)

    def _add(self, route: Route, is_training: bool, keys: list[str]) -> None:
        """`keys` are the scalars that `route` yields, before Lightning's suffixes."""
        for key in keys:
            forms: tuple[str, ...] = route.names(key, False) if route.on_epoch else ()
            if route.on_step and is_training:
                forms += route.names(key, True)
            self.scalars.update(dict.fromkeys(forms, route))
            if is_training:
                self.from_training.update(forms)
        if route.name not in keys:
            self.wholes.update((route.name, *route.names(route.name, False)))

    def may_yet_appear(self, name: str) -> bool:
        return any(name.startswith(f"{key}/") for key in self.unresolved)
