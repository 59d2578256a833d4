"""The names that have been logged so far, and how a monitor's name relates to them."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchmetrics import Metric

from ..epoch.stage import Stage
from ..routing.route import Route

_STAGE = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test|eval)(?![a-z])", re.IGNORECASE)
_SUFFIXES = re.compile(r"(_epoch|_step)?(/dataloader_idx_\d+)?$")


@dataclass
class Catalog:
    scalars: dict[str, Route] = field(default_factory=dict)
    """Each name that can be monitored."""
    wholes: dict[str, list[str]] = field(default_factory=dict)
    """Keys that hold no single number, with the scalars that they are split into."""
    unresolved: set[str] = field(default_factory=set)
    """Keys of metrics that have had no result yet."""
    metrics: dict[str, Metric] = field(default_factory=dict)
    """By key: the metric that was logged, or whose result was."""

    def take_in(self, stage: Stage, wanted: list[str]) -> None:
        self.metrics |= {route.name: metric for route, metric in stage.batch_results.by_identity.items()}
        self.metrics |= {route.name: entry.metric for route, entry in stage.entries.items()}
        for route, keys in stage.scalar_keys(wanted).items():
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


def bare(name: str) -> str:
    return _SUFFIXES.sub("", name, count=1)


def nearest(name: str, known: Iterable[str], cutoff: float = 0.5) -> list[str]:
    def closeness(other: str) -> float:
        pairs = ((name, other), (_letters(bare(name)), _letters(bare(other))))
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs) / 2

    ranked = sorted(((closeness(other), other) for other in set(known)), key=lambda pair: (-pair[0], pair[1]))
    return [other for score, other in ranked[:4] if score >= cutoff]


def looks_like(name: str, other: str, across_stages: bool) -> bool:
    """Whether `name` could be a slip for `other`. "val_loss" is none for "train_loss" before validation has run."""
    stages = [[match[0][:2].lower() for match in _STAGE.findall(text)] for text in (name, other)]
    if not across_stages and stages[0] != stages[1]:
        return False
    ours, theirs = _letters(bare(name)), _letters(bare(other))
    is_part = min(len(ours), len(theirs)) >= 3 and (ours in theirs or (across_stages and theirs in ours))
    return is_part or difflib.SequenceMatcher(None, ours, theirs).ratio() >= 0.8


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
