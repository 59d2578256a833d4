"""The names that have been logged so far, and how a monitor's name relates to them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from torchmetrics import Metric

from ..routing.route import Route
from ..stage import Stage
from .names import bare, without_stage


@dataclass
class Catalog:
    """The names that `self.log` has produced in this `fit`, including its sanity check."""

    scalars: dict[str, Route] = field(default_factory=dict)
    """Each name that can be monitored."""
    wholes: dict[str, list[str]] = field(default_factory=dict)
    """Keys that hold no single number, with the scalars that they are split into."""
    unresolved: set[str] = field(default_factory=set)
    """Keys of metrics that have had no result yet."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """By key: the metric that was logged, or whose result was."""
    from_training: set[str] = field(default_factory=set)

    def take_in(self, stage: Stage, wanted: list[str]) -> None:
        self.metrics |= {route.name: metric for route, metric in stage.batch_results.by_identity.items()}
        self.metrics |= {route.name: entry.metric for route, entry in stage.entries.items()}
        for route, keys in stage.scalar_keys().items():
            self._add(route, stage.stage == "train", [route.name] if keys is None else keys)
            (self.unresolved.add if keys is None else self.unresolved.discard)(route.name)

    def _add(self, route: Route, is_training: bool, keys: Iterable[str]) -> None:
        """`keys` are the scalars that `route` yields, before Lightning's suffixes."""
        names: list[str] = []
        for key in keys:
            forms = (route.names(key, False) if route.on_epoch else ()) + (
                route.names(key, True) if route.on_step and is_training else ()
            )
            names += forms[:1]
            self.scalars.update(dict.fromkeys(forms, route))
            self.from_training.update(forms if is_training else ())
        if route.name not in keys:
            self.wholes.update(dict.fromkeys((route.name, *route.names(route.name, False)), names))

    def choices_within(self, name: str) -> list[str] | None:
        """If `name` is a whole dict, vector or artifact: its scalars."""
        if name in self.wholes:
            return self.wholes[name]
        inside = [known for known in self.scalars if known.startswith(f"{bare(name)}/") and bare(known) != bare(name)]
        return inside or None

    def may_yet_appear(self, name: str) -> bool:
        return any(name.startswith(f"{key}/") for key in self.unresolved)

    def panels(self, names: list[str], monitored: Collection[str]) -> dict[str, list[str]]:
        """Group names for the learning curves: a name's stages share a panel, and so do a vector's entries."""
        # Of "loss", "loss_step" and "loss_epoch", the last says it all.
        forked = {name.replace("_epoch", form) for name in names if "_epoch" in name for form in ("", "_step")}
        panels: dict[str, list[str]] = {}
        for name in sorted(names, key=lambda name: name not in monitored):
            if name in monitored or name not in forked:
                key = self.scalars[name].name if name in self.scalars else ""
                panels.setdefault(without_stage(key) or without_stage(name) or name, []).append(name)
        return panels
