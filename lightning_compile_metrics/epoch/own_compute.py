"""The user's own `compute()`: the samples that the metric holds, from all ranks."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .._messages import add_context
from ..loop.position import LIVE
from ..metrics.tracked import TrackedMetric
from . import pooling
from .context import Context
from .evaluation import Evaluation, Share
from .exchange import Exchange, Offer, Pooled

_SMALL_STATE = 1024


def compute_between_rounds(metric: Metric, tracker: TrackedMetric, context: Context) -> tuple[object] | None:
    """Outside the epoch-end hooks, in place of torchmetrics' sync of a list, which all ranks are about to enter.

    That one hangs or fails where their lists differ in length or one is empty, as they do without the padding.
    """
    has_lists = any(
        isinstance(initial, list) for node in tracker.unit.nodes for initial in compat.defaults(node).values()
    )
    if context.transport.size == 1 or not has_lists or tracker.keeps_to_its_rank or not compat.is_about_to_sync(metric):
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

    def to_be_pooled(self, tracker: TrackedMetric) -> list[TrackedMetric]:
        """What a round must pool first. One serves all calls, so it takes the metrics that are likely to follow."""
        # Always before the first call, because another rank's hook may have updated its metrics.
        if self._is_alone(tracker) or (self._has_been_called and self._is_current(tracker)):
            return []
        self._has_been_called = True
        cheap = [own for own in self._registry.trackers if self._stage in own.updated_in and _has_small_state(own)]
        likely = [*self._registry.beside(tracker), *cheap, *self._offered]
        return [tracker, *(own for own in dict.fromkeys(likely) if own is not tracker and not self._is_alone(own))]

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

    def _is_current(self, tracker: TrackedMetric) -> bool:
        return tracker in self._offered and self._offered[tracker][0] == tracker.version


def _has_small_state(tracker: TrackedMetric) -> bool:
    """So that it costs less to take it along than to hold another round for it."""
    states = [getattr(node, name) for node in tracker.unit.nodes for name in compat.defaults(node)]
    sizes = [state.numel() if isinstance(state, Tensor) else _SMALL_STATE for state in states]
    return sum(sizes) < _SMALL_STATE and tracker.unit.adds_up()
