"""All metrics of one Trainer call: where each is kept, and who tracks it."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torchmetrics import Metric, MetricCollection, MetricTracker

from ..._compat import distributed
from ..._compat import torchmetrics as compat
from ..._patch import Patches
from ...loop.position import Scope
from .discovery import Holder, find_metrics, metrics_within, owns_state
from .known import settle_when_read
from .tracked import Surroundings, TrackedMetric
from .unit import State


class Found(NamedTuple):
    metric: Holder
    path: str


class Registry:
    def __init__(self, roots: Callable[[], Mapping[str, object]], around: Surroundings, patches: Patches) -> None:
        self._roots, self._around = roots, around
        self._found: dict[int, Found] = {}
        self._by_path: dict[str, Holder] = {}
        self._out_of_sight: dict[str, Metric] = {}
        """Logged metrics that are kept where no search finds them, by a path made of their key."""
        self._tracker_of_node: dict[int, TrackedMetric] = {}
        self._trackers_of: dict[int, list[TrackedMetric]] = {}
        self._collections: dict[int, Patches] = {}
        self._after_sanity_check: ExitStack | None = None
        self._used_before = {id(metric) for metric in self._metrics_now() if metric.update_called}
        settle_when_read(patches)
        patches.callback(self._drop, set())

    @property
    def trackers(self) -> list[TrackedMetric]:
        return list(dict.fromkeys(self._tracker_of_node.values()))

    def note_constants(self) -> None:
        self._around.constants.note(
            m for metric in self._metrics_now() for m in metric.modules() if isinstance(m, Metric)
        )

    def discover(self, in_use: Iterable[Metric]) -> None:
        """Track the metrics that have appeared, and let go of those that are gone and not `in_use` either."""
        found = {id(metric): Found(metric, path) for path, metric in find_metrics(self._roots())}
        self._out_of_sight = {path: metric for path, metric in self._out_of_sight.items() if id(metric) not in found}
        gone = {self._found[id(metric)].path + "'": metric for metric in in_use if id(metric) not in found}
        for path, metric in find_metrics({**self._out_of_sight, **gone}):
            found.setdefault(id(metric), Found(metric, path))
        self._drop(set(found))
        self._found, self._by_path = {}, {}
        self._add(found.values())

    def trackers_of(self, metric: Metric, key: str = "") -> list[TrackedMetric]:
        """Those of a metric's state. A metric that is new, and logged as `key`, is tracked from now on."""
        if (known := self._trackers_of.get(id(metric))) is None:
            if id(metric) not in self._found:
                path = next(own for count in itertools.count() if (own := f"<{key}>{'+' * count}") not in self._by_path)
                self._out_of_sight[path] = metric
                self._add(Found(inner, own) for own, inner in find_metrics({path: metric}))
            trackers = (self._tracker_of_node.get(id(node)) for node in metrics_within(metric))
            known = self._trackers_of[id(metric)] = list(dict.fromkeys(filter(None, trackers)))
        return known

    def path_of(self, metric: Metric) -> str:
        return self._found[id(metric)].path

    def at(self, path: str) -> Metric | None:
        metric = self._by_path.get(path)
        return metric if isinstance(metric, Metric) else None

    def beside(self, tracker: TrackedMetric) -> list[TrackedMetric]:
        """The trackers within the same collection or wrapper, whose results are likely to be asked for together."""
        outer = self._holders_of(self.path_of(tracker.unit.root))[0]
        return [own for own in self.trackers if f"{self.path_of(own.unit.root)}.".startswith(f"{outer}.")]

    def compute(self, metric: Metric, states: Mapping[TrackedMetric, State | None], scope: Scope | None) -> object:
        """`metric`'s result on the given states, where None is a tracker's own. `scope` is None for a batch's value."""
        with ExitStack() as stack, torch.no_grad():
            for tracker, state in states.items():
                stack.enter_context(tracker.showing(state, scope))
            # A result on its own samples is cached as on plain Lightning, unless that one would be a synced one.
            is_own = scope is not None and not any(states.values()) and not distributed.is_running()
            for node in () if is_own else metrics_within(metric):  # wrappers cache results too
                vars(node)[compat.RESULT_CACHE] = None
                stack.callback(vars(node).__setitem__, compat.RESULT_CACHE, None)
            return metric.compute()

    def begin_sanity_check(self) -> None:
        self._after_sanity_check = ExitStack()
        for tracker in self.trackers:
            self._after_sanity_check.callback(tracker.savepoint())

    def close_stage(self, stage: str, logged: Iterable[Metric]) -> None:
        self._around.origins.forget()
        for metric in logged:
            metric.reset()
        for tracker in self.trackers:
            tracker.close_stage(stage)
        if self._after_sanity_check is not None:
            self._after_sanity_check.close()
            self._after_sanity_check = None

    def stand_aside(self, patches: Patches) -> None:
        """Until `patches` closes, another Trainer call has the metrics."""
        for tracker in self.trackers:
            patches.enter_context(tracker.passing_through())

    def _holders_of(self, path: str) -> list[str]:
        """The paths of the metrics and collections on the way to `path`, outermost first."""
        return [own for own in itertools.accumulate(path.split("."), "{}.{}".format) if own in self._by_path]

    def _metrics_now(self) -> list[Metric]:
        return [metric for _, metric in find_metrics(self._roots()) if isinstance(metric, Metric)]

    def _add(self, found: Iterable[Found]) -> None:
        new = [own for own in found if self._found.setdefault(id(own.metric), own) is own]
        self._by_path.update({path: metric for metric, path in new})
        with torch.inference_mode(False):
            for metric, _ in new:
                if isinstance(metric, MetricCollection) and id(metric) not in self._collections:
                    self._collections[id(metric)] = Patches()
                    self._around.shared_work.take_over(metric, self._collections[id(metric)])
            inside: set[int] = set()
            for metric, path in new:
                if isinstance(metric, Metric) and id(metric) not in inside and owns_state(metric):
                    nodes = metrics_within(metric)
                    inside.update(map(id, nodes))
                    if id(metric) not in self._tracker_of_node:
                        self._track(nodes, path)

    def _track(self, nodes: list[Metric], path: str) -> None:
        for node in nodes:
            if (inner := self._tracker_of_node.get(id(node))) is not None:
                self._untrack(inner)  # met first on its own, through a shorter path
        tracker = TrackedMetric(nodes, path, self._holds_old_samples(nodes), self._around)
        # Emptied, the sanity check's entry in a MetricTracker would be NaN, and so would its best value.
        is_history = any(isinstance(self._by_path[holder], MetricTracker) for holder in self._holders_of(path))
        if self._after_sanity_check is not None and not is_history:
            self._after_sanity_check.callback(tracker.savepoint())
        if any(node.update_called for node in nodes) and self._around.loop.position.scopes:
            tracker.adopt()
        self._tracker_of_node.update(dict.fromkeys(map(id, nodes), tracker))

    def _holds_old_samples(self, nodes: list[Metric]) -> bool:
        """Samples from before this call, or from a state dict. What `setup` hooks feed a metric is meant to count."""
        root = nodes[0]
        if hasattr(root, "reset_real_features"):
            return False  # FID and its kin are often given their real images ahead of the run
        was_loaded = not root.update_called and bool(compat.defaults(root).keys() & root.state_dict())
        return was_loaded or any(id(node) in self._used_before for node in nodes)

    def _drop(self, kept: set[int]) -> None:
        """Let go of all metrics and collections but these."""
        with ExitStack() as stack:
            for tracker in self.trackers:
                if id(tracker.unit.root) not in kept:
                    stack.callback(self._untrack, tracker)
            for key in self._collections.keys() - kept:
                stack.callback(self._collections.pop(key).close)
        self._trackers_of = {}

    def _untrack(self, tracker: TrackedMetric) -> None:
        for node in tracker.unit.nodes:
            self._tracker_of_node.pop(id(node), None)
        self._trackers_of = {}
        tracker.close()
