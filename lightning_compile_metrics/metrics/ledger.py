"""All metrics of one Trainer call."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection, MetricTracker

from .._compat import torchmetrics as compat
from .._patch import Patches
from . import backlog, precision
from .collection import SharedUpdates
from .discovery import find_metrics
from .moment import Moment
from .scopes import TRAIN, Scope, Scopes
from .tracker import Tracker
from .unit import State, Unit, has_updates, nested_metrics, unit_roots


class Ledger:
    def __init__(self, roots: Callable[[], Mapping[str, object]], fast: bool) -> None:
        self.moment = Moment()
        self.metrics: dict[str, Metric] = {}
        """Every known metric, wrappers too, by path."""
        self.trackers: dict[str, Tracker] = {}
        self._collections: dict[int, MetricCollection] = {}
        self._roots, self._fast = roots, fast
        self._paths: dict[int, str] = {}
        self._tracker_of_node: dict[int, Tracker] = {}
        self._in_history: set[int] = set()
        self._patches = Patches()
        backlog.install_descriptors(self._patches)
        self._after_sanity_check, self._is_sanity_check = Patches(), False
        found = [metric for _, metric in find_metrics(roots()) if isinstance(metric, Metric)]
        self._unrounded = {id(metric): precision.constants(metric) for metric in found}
        self._used_before = {id(metric) for metric in found if vars(metric)[compat.UPDATE_COUNT]}

    def discover(self, extra: Mapping[str, object] | None = None) -> None:
        """Track the metrics that have appeared. One that appears within a stage holds that stage's samples."""
        found = list(find_metrics(extra or self._roots()))
        for path, metric in found:
            if isinstance(metric, MetricCollection):
                self._watch_collection(metric)
            elif isinstance(metric, MetricTracker):
                self._in_history.update(map(id, nested_metrics(metric)))
            elif id(metric) not in self._paths:
                self._forget(path)
                self.metrics[path], self._paths[id(metric)] = metric, path
        with torch.inference_mode(False):
            for _, metric in found:
                for root in () if isinstance(metric, MetricTracker) else unit_roots(metric):
                    if id(root) not in self._tracker_of_node:
                        self._track(root)

    def find(self, key: str, metric: Metric) -> tuple[str, list[Tracker]]:
        """A logged metric's path, and the trackers of its state."""
        if id(metric) not in self._paths:
            self.discover()
        if id(metric) not in self._paths:
            self.discover({f"<{key}>": metric})
        trackers = (self._tracker_of_node.get(id(node)) for node in nested_metrics(metric))
        return self._paths[id(metric)], list(dict.fromkeys(filter(None, trackers)))

    def compute(self, metric: Metric, states: Mapping[Tracker, State], scope: Scope | None) -> Any:
        """`metric`'s result on the given states."""
        with ExitStack() as stack, torch.no_grad():
            for tracker, state in states.items():
                stack.enter_context(tracker.showing(state, scope))
            for node in nested_metrics(metric):  # wrappers cache results too
                vars(node)[compat.RESULT_CACHE] = None
                stack.callback(vars(node).__setitem__, compat.RESULT_CACHE, None)
            return precision.without_half_default(metric.compute)

    def end_batch(self) -> None:
        moment = self.moment
        moment.in_batch = moment.is_padding = False
        for tracker in moment.fed_in_batch:
            tracker.batch = []
        moment.fed_in_batch.clear()
        moment.origins.clear()

    def begin_sanity_check(self) -> None:
        self._is_sanity_check = True
        with torch.inference_mode(False):
            for tracker in self.trackers.values():
                tracker.undo_from_here(self._after_sanity_check)

    def close_stage(self, stage: str, logged: Iterable[Metric]) -> None:
        """Reset what was logged, and whatever an earlier log call has put in our care."""
        self.moment.pooled_compute = None
        self.moment.origins.clear()
        for metric in logged:
            metric.reset()
        for tracker in self.trackers.values():
            was_updated = stage in tracker.updated_in
            if was_updated and tracker.logged_in and has_updates(tracker.unit.take()):
                for node in tracker.unit.nodes:
                    node.reset()
            tracker.updated_in.discard(stage)
            tracker.scopes.close(stage, was_updated, TRAIN[0] in tracker.logged_in)
            tracker.leave_inference_mode()
        self._after_sanity_check.close()
        self._is_sanity_check = False

    def stand_aside(self, patches: Patches) -> None:
        """Until `patches` closes, another Trainer call has the metrics."""
        for tracker in self.trackers.values():
            patches.enter_context(tracker.passing_through())

    def close(self) -> None:
        for tracker in self.trackers.values():
            tracker.patches.close()
        self._patches.close()

    def _track(self, root: Metric) -> None:
        unit = Unit(root)
        for node in unit.nodes:
            if (inner := self._tracker_of_node.get(id(node))) is not None:
                self._untrack(inner)  # met first on its own, through a shorter path
        scopes = Scopes(unit, self._holds_old_samples(unit))
        path = self._paths[id(root)]
        tracker = Tracker(path, unit, precision.Precision(unit, self._unrounded), scopes, self.moment, self._fast)
        tracker.leave_inference_mode()
        # Emptied, the sanity check's entry in a MetricTracker would be NaN, and so would its best value.
        if self._is_sanity_check and id(root) not in self._in_history:
            tracker.undo_from_here(self._after_sanity_check)
        if self.moment.scopes and has_updates(unit.take()):
            scopes.adopt(self.moment.scopes)
            tracker.updated_in.add(self.moment.scopes[0][0])
        self.trackers[path] = tracker
        self._tracker_of_node.update(dict.fromkeys(map(id, unit.nodes), tracker))

    def _holds_old_samples(self, unit: Unit) -> bool:
        """Samples from before this call, or from a state dict. What `setup` hooks feed a metric is meant to count."""
        if hasattr(unit.root, "reset_real_features"):
            return False  # FID and its kin are often given their real images ahead of the run
        was_loaded = not has_updates(unit.take()) and bool(compat.defaults(unit.root).keys() & unit.root.state_dict())
        return was_loaded or any(id(node) in self._used_before for node in unit.nodes)

    def _forget(self, path: str) -> None:
        """The user has put another metric in this place."""
        if (old := self.metrics.pop(path, None)) is not None:
            del self._paths[id(old)]
        if path in self.trackers:
            self._untrack(self.trackers[path])

    def _untrack(self, tracker: Tracker) -> None:
        tracker.patches.close()
        del self.trackers[tracker.path]
        for node in tracker.unit.nodes:
            self._tracker_of_node.pop(id(node), None)

    def _watch_collection(self, collection: MetricCollection) -> None:
        if id(collection) not in self._collections:
            self._collections[id(collection)] = collection
            SharedUpdates(collection, self.moment, self._patches)
