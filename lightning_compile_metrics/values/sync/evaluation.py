"""Computes a metric over given samples: this rank's, or those that an exchange has reduced across ranks."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchmetrics import Metric

from ..._messages import Messages, add_context, quoted
from ..log.stage_log import StageLog
from ..loop.position import LIVE, Scope
from ..tracking.adapter import State
from ..tracking.registry import Registry
from ..tracking.tracked import TrackedMetric
from .exchange import Payload, Reduced
from .states import payload_of, state_from

_NOT_APART = (
    "is shared by several stages or dataloaders, but cannot be copied or updated twice, so this value includes the "
    "samples of the others. Give each stage and dataloader its own metric object."
)
_NOT_REDUCED = (
    "keeps {} outside its states, so that part of it covers only one rank's or one dataloader's samples, unless its "
    "`compute` gathers it. Declare it with `add_state`."
)

SampleSource = tuple[Metric, Sequence[Scope]]
"""A metric, and the scopes in which to look for its samples. The first scope that has any is used."""


class LocalState(NamedTuple):
    """This rank's samples of one tracked metric."""

    choice: int
    """The index of the source's scope that they are from."""
    state: State | None
    """None for the metric's own attributes."""
    payload: Payload | None
    """None if there is nothing to reduce them with."""
    is_live: bool
    """Whether they are the samples that the metric itself holds."""


@dataclass
class Request:
    """A result that is wanted: the states that go into it, and after an exchange their reduced form."""

    key: Hashable
    """The same on every rank."""
    name: str
    scope: Scope
    sources: Sequence[SampleSource]
    local: dict[TrackedMetric, LocalState | None]
    reduced: dict[TrackedMetric, Reduced] = field(default_factory=dict)

    def payloads(self) -> dict[Hashable, Payload]:
        return {
            ("metric", self.key, index, local.choice): local.payload
            for index, (tracker, local) in enumerate(self.local.items())
            if local and local.payload and not tracker.keeps_to_its_rank
        }

    def receive(self, results: Mapping[Hashable, Reduced]) -> None:
        """Take the first scope in which any rank has samples."""
        for index, tracker in enumerate(self.local):
            for choice in reversed(range(len(self.sources[0][1]))):
                if ("metric", self.key, index, choice) in results:
                    self.reduced[tracker] = results["metric", self.key, index, choice]


class Evaluator:
    """Makes requests, and computes their results. Within a round, the same samples are sent and computed once."""

    def __init__(self, registry: Registry, messages: Messages) -> None:
        self._registry, self._messages = registry, messages
        self._payloads: dict[Hashable, Payload] = {}
        self._results: dict[Hashable, object] = {}
        self._doubts: dict[tuple[TrackedMetric, str], str] = {}
        """What may be wrong with a metric's result, and the name under which that was asked for."""

    def request(
        self,
        key: Hashable,
        name: str,
        scope: Scope,
        sources: Sequence[SampleSource],
        *,
        is_shared: bool,
        or_cleared: bool = False,
        is_frozen: bool = False,
    ) -> Request:
        """Collect this rank's samples.

        Args:
            is_shared: Whether they go to other ranks.
            or_cleared: Whether those count that an epoch-end hook has reset.
            is_frozen: Whether the metric may change before the result is computed.
        """
        request = Request(key, name, scope, sources, {})
        for trackers in zip(*(self._registry.trackers_of(metric) for metric, _ in sources), strict=True):
            first, states, rows, choice, is_live = trackers[0], [], [], 0, False
            for tracker, (_, scopes) in zip(trackers, sources, strict=True):
                if samples := tracker.samples(scopes, or_cleared):
                    if (state := tracker.state_of(samples.row)) is None:
                        self._doubts[tracker, _NOT_APART] = name
                    choice, is_live = scopes.index(samples.scope), state is None or samples.row.state is None
                    states += [state or tracker.adapter.take(), *samples.inherited]
                    rows.append((tracker, samples.row))
            if not states:
                request.local[first] = None
                continue
            identity, payload = tuple(rows), None
            if (is_shared and not first.keeps_to_its_rank) or len(states) > 1:
                if is_frozen or identity not in self._payloads:
                    self._payloads[identity] = payload_of(first.adapter, states)
                payload = self._payloads[identity]
            is_live = is_live and len(rows) == 1 and rows[0][0] is first
            state = None if is_live and not is_frozen and len(states) == 1 else first.adapter.copied(states[0])
            request.local[first] = LocalState(choice, state, payload, is_live)
        return request

    def forget_payloads(self) -> None:
        """The user's code has run, and may have written to the states."""
        self._payloads.clear()

    def live_request(self, tracker: TrackedMetric, is_shared: bool, or_cleared: bool = False) -> Request:
        """For the samples that the metric itself holds, which the user's `compute()` covers."""
        root = tracker.adapter.root
        path = self._registry.path_of(root)
        return self.request(path, tracker.label, LIVE, [(root, [LIVE])], is_shared=is_shared, or_cleared=or_cleared)

    def result(self, request: Request, inner: Metric | None = None) -> object:
        """The result of the requested metric, or of one inside it."""
        metric = request.sources[0][0] if inner is None else inner
        identity = (id(metric), *map(id, request.reduced.values()))
        is_cached = len(request.reduced) == len(request.local) and metric.compute_with_cache
        if is_cached and identity in self._results:
            return self._results[identity]
        try:
            result = self._compute(request, metric, joins_lists=True)
        except Exception as error:
            add_context(error, f"Metric {request.name!r}")
            raise
        if is_cached:
            self._results[identity] = result
        return result

    def warn_of_doubts(self, log: StageLog | None) -> None:
        """This comes late, because the key under which the user logs a result is known only after `compute()`."""
        for (tracker, text), name in self._doubts.items():
            described = log.described(name, tracker) if log else repr(name)
            self._messages.warn(f"Metric {described} {text}", topic=(name, text[:16]), any_rank=True)

    def _compute(self, request: Request, metric: Metric, joins_lists: bool) -> object:
        states: dict[TrackedMetric, State | None] = {}
        may_reject_joined_lists = False
        for tracker, local in request.local.items():
            adapter, reduced = tracker.adapter, request.reduced.get(tracker)
            with tracker.passing_through():
                state = adapter.blank() if local is None else local.state
                if reduced is None and local and local.payload:
                    reduced = local.payload.unreduced()
                if reduced is not None:
                    pairs = zip(state or adapter.take(), state_from(adapter, reduced, joins_lists), strict=True)
                    state = [undeclared | declared for undeclared, declared in pairs]
                    may_reject_joined_lists |= joins_lists and not adapter.is_builtin
                    if not adapter.is_builtin and ((names := adapter.unregistered()) or not adapter.can_be_copied()):
                        self._doubts[tracker, _NOT_REDUCED.format(quoted(names) or "something")] = request.name
            states[tracker] = state
        try:
            return self._registry.compute(metric, states, request.scope)
        except Exception:
            if not may_reject_joined_lists:
                raise
            # torchmetrics' sync turns a list into a tensor, which a `compute` written for one device may reject.
            return self._compute(request, metric, joins_lists=False)
