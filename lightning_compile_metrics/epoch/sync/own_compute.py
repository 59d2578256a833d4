"""The user's own `compute()`: the samples that the metric holds, from all ranks."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._messages import add_context
from ...loop.position import LIVE
from ...metrics.tracking.tracked import TrackedMetric
from ..context import Context
from . import pooling
from .evaluation import Evaluation, Share
from .exchange import Exchange, Offer, Pooled

_SMALL_STATE = 1024


def compute_between_rounds(metric: Metric, tracker: TrackedMetric, context: Context) -> tuple[object] | None:
    """Outside the epoch-end hooks, in place of torchmetrics' sync of a list, which all ranks are about to enter.

    That one hangs or fails where their lists differ in length or one is empty, as they do without the padding.
    """
    is_alone = context.transport.size == 1 or tracker.keeps_to_its_rank
    if is_alone or not tracker.unit.has_lists() or not compat.is_about_to_sync(metric):
        return None
    if metric is not tracker.unit.root or pooling.process_group(tracker.unit) is not None:
        return None
    evaluation = Evaluation(context)
    (share,) = evaluation.shares(tracker.label, [(metric, [LIVE])], offers=True)
    pooled = Exchange(context.transport).pool({"live": share.offer} if share and share.offer else {})
    tracker.raise_if_refused(may_wait=True)
    result = evaluation.result(tracker.label, metric, LIVE, [share], [pooled.get("live")])
    evaluation.say_doubts({})
    return (result,)


class OwnCompute:
    """In an epoch-end hook."""

    def __init__(self, stage: str, context: Context, evaluation: Evaluation) -> None:
        self._stage, self._context, self._registry, self._evaluation = stage, context, context.registry, evaluation
        self._offered: dict[TrackedMetric, tuple[int, str]] = {}
        """Each one's version and path when it was last pooled."""
        self._pooled: dict[str, Pooled] = {}
        self._has_been_called = False
        self._logged_by_steps: set[TrackedMetric] = set()
        self._answered: set[TrackedMetric] = set()
        """Those whose result this rank has given out since the last round, without asking the others."""

    def note_logged_by_steps(self, metrics: Iterable[Metric]) -> None:
        """On all ranks. Lightning computes those before an evaluation's hooks, so one rank alone may ask again."""
        if self._stage == "eval":
            self._logged_by_steps = {own for metric in metrics for own in self._registry.trackers_of(metric)}

    def at_hand(self, key: str, metric: Metric, shares: list[Share | None]) -> tuple[object] | None:
        """The metric's result over all ranks, if that takes no round and covers the samples of `shares`."""
        trackers = self._registry.trackers_of(metric)
        for tracker, share in zip(trackers, shares, strict=True):
            if not self._is_at_hand(tracker):
                return None
            if ((live := self._share(tracker, offers=True)) and live.offer) is not (share and share.offer):
                return None
        pooled = [self._pooled.get(self._offered[tracker][1]) for tracker in trackers]
        return (self._evaluation.result(key, metric, LIVE, shares, pooled),)

    def to_be_pooled(self, tracker: TrackedMetric) -> list[TrackedMetric]:
        """What a round must pool first. One serves all calls, so it takes the metrics that are likely to follow."""
        if self._is_alone(tracker):
            return []
        if self._is_at_hand(tracker):
            self._answered.add(tracker)
            return []
        self._has_been_called = True
        cheap = [own for own in self._registry.trackers if self._stage in own.updated_in and _has_small_state(own)]
        likely = [*self._registry.beside(tracker), *cheap, *self._offered]
        return [tracker, *(own for own in dict.fromkeys(likely) if own is not tracker and not self._is_alone(own))]

    def check_answers(self, own: list[str], by_rank: Iterable[list[str]]) -> None:
        """Each list starts with the path of the metric for which a rank needs this round."""
        outdated = {path for paths in by_rank for path in paths[:1]} - set(own[:1])
        answered, self._answered = self._answered, set()
        for tracker in answered:
            if self._offered[tracker][1] in outdated:
                self._context.messages.warn(
                    f"Metric {tracker.label!r} was changed in an epoch-end hook on another rank only, and this rank's "
                    "`compute()` has missed that. Update it on all ranks, if need be with no samples.",
                    any_rank=True,
                )

    def offers(
        self, paths: Iterable[str], logged: Iterable[Metric], or_cleared: bool
    ) -> dict[tuple[object, ...], Offer]:
        """Also of what is logged: on plain Lightning, one rank alone may ask for that result later."""
        metrics = [*logged, *(metric for path in paths if (metric := self._registry.at(path)) is not None)]
        offers: dict[tuple[object, ...], Offer] = {}
        for tracker in dict.fromkeys(own for metric in metrics for own in self._registry.trackers_of(metric)):
            path = self._registry.path_of(tracker.unit.root)
            self._offered[tracker] = (tracker.version, path)
            self._pooled.pop(path, None)
            if (share := self._share(tracker, offers=True, or_cleared=or_cleared)) and share.offer:
                offers["live", path] = share.offer
        return offers

    def take_in(self, pooled: Mapping[tuple[object, ...], Pooled]) -> None:
        self._pooled |= {str(key[1]): own for key, own in pooled.items() if key[0] == "live"}

    def result(self, metric: Metric, tracker: TrackedMetric) -> tuple[object] | None:
        is_alone, share = self._is_alone(tracker), self._share(tracker)
        has_inherited = share is not None and len(share.states) > 1
        if not (has_inherited if is_alone else self._is_current(tracker)):
            return None
        pooled = None if is_alone else self._pooled.get(self._offered[tracker][1])
        try:
            return (self._evaluation.result(tracker.label, metric, LIVE, [share], [pooled]),)
        except Exception as error:
            add_context(error, f"Metric {tracker.label!r}")
            raise

    def _share(self, tracker: TrackedMetric, **options: bool) -> Share | None:
        return self._evaluation.shares(tracker.label, [(tracker.unit.root, [LIVE])], **options)[0]

    def _is_alone(self, tracker: TrackedMetric) -> bool:
        return self._context.transport.size == 1 or tracker.keeps_to_its_rank

    def _is_at_hand(self, tracker: TrackedMetric) -> bool:
        """As a rule not before the first call, because another rank's hook may have updated its metrics."""
        return (self._has_been_called or tracker in self._logged_by_steps) and self._is_current(tracker)

    def _is_current(self, tracker: TrackedMetric) -> bool:
        return tracker in self._offered and self._offered[tracker][0] == tracker.version


def _has_small_state(tracker: TrackedMetric) -> bool:
    """So that it costs less to take it along than to hold another round for it."""
    states = [getattr(node, name) for node in tracker.unit.nodes for name in compat.defaults(node)]
    sizes = [state.numel() if isinstance(state, Tensor) else _SMALL_STATE for state in states]
    return sum(sizes) < _SMALL_STATE and tracker.unit.adds_up()
