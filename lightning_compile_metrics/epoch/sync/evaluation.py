"""A metric's result for an epoch: from this rank's samples, or from those that the ranks have pooled."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch.distributed as dist
from torchmetrics import Metric

from ..._messages import quoted
from ...loop.position import Scope
from ...metrics.tracking.tracked import TrackedMetric
from ...metrics.tracking.unit import State
from ..context import Context
from . import pooling
from .exchange import Offer, Pooled, alone
from .findings import described

Source = tuple[Metric, Sequence[Scope]]
"""A metric, and the scopes in which its samples are looked for, in order."""

_NOT_APART = (
    "serves several stages or dataloaders, but cannot be copied or updated twice, so this value includes the samples "
    "of the others. Give each its own metric object."
)
_NOT_POOLED = (
    "keeps {} outside its states, so that part of it covers only one rank's or one dataloader's samples, unless its "
    "`compute` gathers it. Declare it with `add_state`."
)


class Share(NamedTuple):
    """This rank's samples of one tracked metric."""

    scope: Scope
    states: list[State]
    is_live: bool
    """Whether the one state is still the metric's own."""
    offer: Offer | None


class Evaluation:
    def __init__(self, context: Context) -> None:
        self._context, self._registry = context, context.registry
        self._offers: dict[Hashable, Offer] = {}
        self._results: dict[Hashable, object] = {}
        self._doubts: dict[tuple[str, TrackedMetric, str], None] = {}

    def shares(
        self,
        key: str,
        sources: Sequence[Source],
        *,
        offers: bool = False,
        or_cleared: bool = False,
        keeps: bool = False,
    ) -> list[Share | None]:
        """One for each tracker of the first source's metric. With `keeps`, later changes to it do not reach them."""
        columns = zip(
            *([(t, scopes) for t in self._registry.trackers_of(metric)] for metric, scopes in sources), strict=True
        )
        return [self._share(key, column, offers or keeps, or_cleared, keeps) for column in columns]

    def result(
        self, key: str, metric: Metric, scope: Scope, shares: Sequence[Share | None], pooled: Sequence[Pooled | None]
    ) -> object:
        """`pooled` is None for a tracker whose samples are this rank's alone."""
        trackers = self._registry.trackers_of(metric)
        identity = (id(metric), *map(id, pooled)) if all(pooled) and metric.compute_with_cache else None
        if identity not in self._results:
            parts = {t: self._parts(key, t, share, own) for t, share, own in zip(trackers, shares, pooled, strict=True)}
            try:
                result = self._compute(metric, scope, parts, joins_lists=True)
            except Exception:
                if all(tracker.unit.is_stock or own is None for tracker, (_, own) in parts.items()):
                    raise
                # torchmetrics' sync turns a list into a tensor, which a `compute` written for one device may refuse.
                result = self._compute(metric, scope, parts, joins_lists=False)
            if identity is None:
                return result
            self._results[identity] = result
        return self._results[identity]

    def say_doubts(self, keys: Mapping[TrackedMetric, list[str]]) -> None:
        """`keys` are those under which a metric's own result was logged, which is known only after its `compute()`."""
        doubts, self._doubts = self._doubts, {}
        for key, tracker, text in doubts:
            name = described(key, keys.get(tracker, []))
            self._context.messages.warn(f"Metric {name} {text}", topic=(key, text[:16]), any_rank=True)

    def _share(
        self,
        key: str,
        column: Sequence[tuple[TrackedMetric, Sequence[Scope]]],
        offers: bool,
        or_cleared: bool,
        keeps: bool,
    ) -> Share | None:
        found = [(tracker, own) for tracker, scopes in column if (own := tracker.samples(scopes, or_cleared))]
        if not found:
            return None
        states, is_live = [], False
        for tracker, samples in found:
            if (state := tracker.state_of(samples.row)) is None:
                self._doubts[key, tracker, _NOT_APART] = None
            is_live = state is None or samples.row.state is None
            states += [state or tracker.unit.take(), *samples.inherited]
        (tracker, samples), offer = found[0], None
        if offers and not tracker.keeps_to_its_rank:
            # The very same offer for the same samples, so that they travel once. Own methods change a metric unseen.
            identity = tuple((own, own.version, samples.row) for own, samples in found)
            if identity not in self._offers or (keeps and not tracker.unit.is_stock):
                self._offers[identity] = pooling.offer_of(tracker.unit, states)
            offer = self._offers[identity]
        if keeps or not is_live or len(states) > 1 or tracker is not column[0][0]:
            states, is_live = list(map(tracker.unit.copied, states)), False
        return Share(samples.scope if len(column) == 1 else (samples.scope[0], None), states, is_live, offer)

    def _parts(
        self, key: str, tracker: TrackedMetric, share: Share | None, pooled: Pooled | None
    ) -> tuple[Share | None, Pooled | None]:
        if pooled is None and share and len(share.states) > 1:
            pooled = alone(pooling.offer_of(tracker.unit, share.states))
        unit = tracker.unit
        if pooled is not None and not unit.is_stock and ((names := unit.unregistered()) or not unit.can_be_copied()):
            self._doubts[key, tracker, _NOT_POOLED.format(quoted(names) or "something")] = None
        return share, pooled

    def _compute(
        self,
        metric: Metric,
        scope: Scope,
        parts: Mapping[TrackedMetric, tuple[Share | None, Pooled | None]],
        joins_lists: bool,
    ) -> object:
        states: dict[TrackedMetric, State | None] = {}
        with ExitStack() as stack:
            for tracker, (share, pooled) in parts.items():
                stack.enter_context(tracker.passing_through())
                unit = tracker.unit
                own = unit.blank() if share is None else unit.take() if share.is_live else share.states[0]
                if pooled is not None:
                    group = pooling.process_group(unit) if self._context.transport.size > 1 else None
                    ranks = None if group is None else dist.get_process_group_ranks(group)
                    whole = pooling.state_from(unit, pooled, ranks, joins_lists)
                    own = [mine | all_ranks for mine, all_ranks in zip(own, whole, strict=True)]
                states[tracker] = None if pooled is None and share and share.is_live else own
        return self._registry.compute(metric, states, scope)
