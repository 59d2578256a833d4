"""What each rank has told the others at the end of one stage.

Each message names its entries, so their order does not matter and a rank may lack some.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch.distributed as dist

from .._compat.results import Route, Total
from ..artifacts.rows import Rows
from ..metrics.checks import Findings, refused
from ..metrics.scopes import Scope
from ..metrics.tracker import Tracker
from ..metrics.unit import State
from .context import Context
from .entry import keeps_to_its_rank

States = dict[Scope, list[State]]


class Logged(NamedTuple):
    """An entry, as other ranks need to know it."""

    path: str
    tracker_paths: list[str]
    held: dict[str, States]


@dataclass
class Message:
    shard: int
    is_done: bool
    logged: dict[Route, Logged] = field(default_factory=dict)
    states: dict[str, States] = field(default_factory=dict)
    for_compute: dict[str, States] = field(default_factory=dict)
    """Newer states, for the user's own `compute()`. What was logged keeps the older ones."""
    findings: dict[str, Findings] = field(default_factory=dict)
    metric_paths: set[str] = field(default_factory=set)
    totals: list[Total] = field(default_factory=list)
    rows: list[dict[str, Rows]] = field(default_factory=list)

    def absorb(self, later: "Message") -> None:
        for name in ("logged", "states", "for_compute", "findings", "metric_paths"):
            getattr(self, name).update(getattr(later, name))
        self.totals += later.totals
        self.rows += later.rows
        self.is_done = later.is_done


class Ranks:
    def __init__(self, context: Context) -> None:
        self._ledger, self._transport, self._messages = context.ledger, context.transport, context.messages
        self.all = [Message(rank, False) for rank in range(context.transport.size)]
        """For each rank, all its messages in one."""
        self.own = self.all[context.transport.rank]

    def exchange(self, message: Message) -> list[Route]:
        """Every rank must call this. Returns the routes that any of them has just announced."""
        message.metric_paths = self._ledger.metrics.keys() - self.own.metric_paths
        for path, tracker in self._ledger.trackers.items():
            findings = tracker.checks.collect()
            if any(findings):
                message.findings[path] = findings.joined(self.own.findings.get(path))

        received = self._transport.exchange(self._sendable(message) if self._transport.size > 1 else message)
        received[self._transport.rank] = message
        for rank, later in zip(self.all, received, strict=True):
            rank.shard = later.shard
            rank.absorb(later)
        return list(dict.fromkeys(route for later in received for route in later.logged))

    def first_to_log(self, route: Route) -> Logged:
        return next(rank.logged[route] for rank in self.all if route in rank.logged)

    def can_evaluate(self, rank: Message, route: Route) -> bool:
        return route in rank.logged or self.first_to_log(route).path in rank.metric_paths

    def contributing(self, tracker: Tracker, by_rank: list[States]) -> list[States]:
        if keeps_to_its_rank(tracker):
            return [by_rank[self._transport.rank]]
        group = next((node.process_group for node in tracker.unit.nodes if node.process_group is not None), None)
        if group is not None and self._transport.size > 1:
            return [by_rank[rank] for rank in dist.get_process_group_ranks(group)]
        states_of = {id(message): states for message, states in zip(self.all, by_rank, strict=True)}
        return self.one_per_shard(lambda message: states_of[id(message)])

    def one_per_shard(self, pick: Callable[[Message], Any]) -> list[Any]:
        """Tensor-parallel ranks see the same samples, which must count once."""
        found: dict[int, Any] = {}
        for message in self.all:
            if not found.get(message.shard):
                found[message.shard] = pick(message)
        return list(found.values())

    def raise_if_refused(self, key: str, paths: Iterable[str]) -> None:
        for path in paths:
            for message in self.all:
                if path in message.findings and (reason := message.findings[path].refusal):
                    raise refused(key, reason)

    def report_findings(self) -> None:
        for path in dict.fromkeys(path for message in self.all for path in message.findings):
            label = self._ledger.trackers[path].label if path in self._ledger.trackers else path
            self.raise_if_refused(label, [path])
            found = [message.findings[path] for message in self.all if path in message.findings]
            for text in {text for findings in found for text in findings.warnings}:
                self._messages.warn(f"Metric {label!r}: {text}")
            if any(f.took_logits for f in found) and any(f.took_probabilities for f in found):
                self._messages.warn(
                    f"Metric {label!r} took some batches for logits and others, which lay within [0, 1], for "
                    "probabilities, so its value may be wrong. Give it probabilities: apply sigmoid or softmax first.",
                    topic=("guess", path),
                )

    def _sendable(self, message: Message) -> Message:
        """Without what stays on this rank. Scopes that share a state still do, so it travels once."""
        stripped: dict[int, State] = {}

        def strip(by_path: dict[str, States]) -> dict[str, States]:
            trackers = {path: self._ledger.trackers.get(path) for path in by_path}
            return {
                path: {
                    scope: [stripped.setdefault(id(part), tracker.unit.registered(part)) for part in parts]
                    for scope, parts in by_path[path].items()
                }
                for path, tracker in trackers.items()
                if tracker is not None and not keeps_to_its_rank(tracker)
            }

        logged = {route: entry._replace(held=strip(entry.held)) for route, entry in message.logged.items()}
        return replace(message, states=strip(message.states), for_compute=strip(message.for_compute), logged=logged)


def most_specific(by_rank: list[States], scopes: list[Scope]) -> list[State]:
    """The parts of the first scope in which any rank has some."""
    return next(filter(None, ([part for own in by_rank for part in own.get(scope, [])] for scope in scopes)), [])
