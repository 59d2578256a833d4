"""All metrics of one Trainer call: where each is kept, and who tracks it."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from torchmetrics import Metric, MetricCollection, MetricTracker

from ..._compat import distributed, lightning
from ..._compat import torchmetrics as compat
from ..._patch import Patches, remove_inherited_replacements
from ...options import Options
from ..kernels import speed_up_functions
from ..loop.events import LoopEvents
from ..loop.position import Scope
from ..metrics.epoch_metric import EpochMetric
from .adapter import State
from .builtin import settle_when_read
from .collection import SharedWork
from .discovery import Holder, find_metrics, metrics_within, owns_state
from .precision import Constants
from .results import Origins
from .tracked import TrackedMetric
from .variances import keep_variances_exact

if TYPE_CHECKING:
    from ..listener import Values


class Registry:
    """Finds the metrics of the module, the callbacks and the datamodule, and gives each a `TrackedMetric`.

    A metric's path, such as "metrics.f1", identifies it across ranks and in checkpoints.
    """

    def __init__(
        self, trainer: lightning.Trainer, loop: LoopEvents, options: Options, listener: "Values", patches: Patches
    ) -> None:
        self.trainer, self.loop, self.options, self.listener = trainer, loop, options, listener
        self._module = trainer.lightning_module
        self.origins, self.shared_work, self.constants = Origins(), SharedWork(), Constants()
        self.trackers: list[TrackedMetric] = []
        self.being_computed: list[TrackedMetric] = []
        """Those of the collection whose `compute()` the user is calling."""
        self._by_path: dict[str, Holder] = {}
        self._paths: dict[int, str] = {}
        self._out_of_sight: dict[str, Metric] = {}
        """Logged metrics that are kept where no search finds them, by a path made of their key."""
        self._tracker_of_node: dict[int, TrackedMetric] = {}
        self._trackers_of: dict[int, list[TrackedMetric]] = {}
        self._collections: dict[int, Patches] = {}
        self._after_sanity_check: ExitStack | None = None
        self._used_before = {id(metric) for metric in self._metrics_now() if metric.update_called}
        if options.tracks_metrics:
            settle_when_read(patches)
            keep_variances_exact(patches)
            patches.share(Metric, "__setstate__", _releasing_copies)
        if options.tracks_metrics and options.fast_metrics:
            compat.speed_up_assignments(patches)
            speed_up_functions(patches)
        patches.callback(self._drop, set())

    def note_constants(self) -> None:
        for metric in self._metrics_now():
            self.constants.note(module for module in metric.modules() if isinstance(module, Metric))

    def discover(self, in_use: Iterable[Metric]) -> None:
        """Track the metrics that have appeared, and let go of those that are gone and not `in_use` either."""
        found = self._search()
        paths = {id(metric): path for path, metric in found.items()}
        if paths == self._paths:
            return
        self._out_of_sight = {path: metric for path, metric in self._out_of_sight.items() if id(metric) not in paths}
        gone = {self.path_of(metric) + "'": metric for metric in in_use if id(metric) not in paths}
        found |= find_metrics({**self._out_of_sight, **gone})
        self._drop(set(map(id, found.values())))
        self._paths, self._by_path = {}, {}
        self._add(found)

    def trackers_of(self, metric: Metric, key: str = "") -> list[TrackedMetric]:
        """Those of a metric's state. A metric that is new, and logged as `key`, is tracked from now on."""
        if (known := self._trackers_of.get(id(metric))) is None:
            if id(metric) not in self._paths:
                path = f"<{key}>"
                while path in self._by_path:
                    path += "+"
                self._out_of_sight[path] = metric
                self._add(dict(find_metrics({path: metric})))
            trackers = (self._tracker_of_node.get(id(node)) for node in metrics_within(metric))
            known = self._trackers_of[id(metric)] = list(dict.fromkeys(filter(None, trackers)))
        return known

    def path_of(self, metric: Metric) -> str:
        return self._paths[id(metric)]

    def at(self, path: str) -> Metric | None:
        metric = self._by_path.get(path)
        return metric if isinstance(metric, Metric) else None

    def compute(self, metric: Metric, states: Mapping[TrackedMetric, State | None], scope: Scope | None) -> object:
        """`metric`'s result on the given states, where None is a tracker's own. `scope` is None for a batch's value."""
        with ExitStack() as stack, torch.no_grad():
            for tracker, state in states.items():
                stack.enter_context(tracker.showing(state, scope))
            # A result on its own samples is cached as on plain Lightning, unless that one would be a synced one.
            if scope is None or any(states.values()) or distributed.is_running():
                for node in metrics_within(metric):  # wrappers cache results too
                    vars(node)[compat.RESULT_CACHE] = None
                    stack.callback(vars(node).__setitem__, compat.RESULT_CACHE, None)
            result = metric.compute()
        if self.origins.of(result) is None:  # as for an operator, whose `compute` is not intercepted
            self.origins.note(result, metric)
        return result

    def begin_sanity_check(self) -> None:
        self._after_sanity_check = ExitStack()
        for tracker in self.trackers:
            self._after_sanity_check.callback(tracker.savepoint())

    def close_stage(self, stage: str, logged: Iterable[Metric]) -> None:
        self.origins.forget()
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
        return [start for start in itertools.accumulate(path.split("."), "{}.{}".format) if start in self._by_path]

    def _search(self) -> dict[str, Holder]:
        trainer = self.trainer
        if not self.options.tracks_metrics:
            return {}
        roots: dict[str, object] = {"": self._module}
        for index, callback in enumerate(trainer.callbacks):
            roots[f"<{type(callback).__name__} {index}>"] = callback
        if trainer.datamodule is not None:
            roots["<datamodule>"] = trainer.datamodule
        # Prediction has no epoch values, but outputs that are collected there need their order too.
        wanted = EpochMetric if trainer.state.fn == "predict" else object
        return {path: holder for path, holder in find_metrics(roots) if isinstance(holder, wanted)}

    def _metrics_now(self) -> list[Metric]:
        return [metric for metric in self._search().values() if isinstance(metric, Metric)]

    def _add(self, found: Mapping[str, Holder]) -> None:
        new = {path: metric for path, metric in found.items() if self._paths.setdefault(id(metric), path) == path}
        self._by_path.update(new)
        with torch.inference_mode(False):
            for metric in new.values():
                if isinstance(metric, MetricCollection) and id(metric) not in self._collections:
                    self._collections[id(metric)] = Patches()
                    self.shared_work.take_over(metric, self._collections[id(metric)])
                    self._collections[id(metric)].wrap(metric, "compute", partial(self._compute_together, metric))
            inside: set[int] = set()
            for path, metric in new.items():
                if isinstance(metric, Metric) and id(metric) not in inside and owns_state(metric):
                    nodes = metrics_within(metric)
                    inside.update(map(id, nodes))
                    if id(metric) not in self._tracker_of_node:
                        self._track(nodes, path)

    def _compute_together(self, collection: MetricCollection, compute: Callable[[], object]) -> object:
        outer, members = self.being_computed, compat.by_base_name(collection).values()
        self.being_computed = [tracker for member in members for tracker in self.trackers_of(member)]
        try:
            return compute()
        finally:
            self.being_computed = outer

    def _track(self, nodes: list[Metric], path: str) -> None:
        for node in nodes:
            if (inner := self._tracker_of_node.get(id(node))) is not None:
                self._untrack(inner)  # met first on its own, through a shorter path
        tracker = TrackedMetric(nodes, path, self)
        # Emptied, the sanity check's entry in a MetricTracker would be NaN, and so would its best value.
        is_history = any(isinstance(self._by_path[holder], MetricTracker) for holder in self._holders_of(path))
        if self._after_sanity_check is not None and not is_history:
            self._after_sanity_check.callback(tracker.savepoint())
        if any(node.update_called for node in nodes) and self.loop.position.scopes:
            tracker.adopt()
        self._tracker_of_node.update(dict.fromkeys(map(id, nodes), tracker))
        self.trackers = [*self.trackers, tracker]  # a new list, since somebody may be looping over the old one

    def holds_old_samples(self, nodes: list[Metric]) -> bool:
        """Samples from before this call, or from a state dict. What `setup` hooks feed a metric is meant to count."""
        root = nodes[0]
        if compat.keeps_real_features(root):
            return False  # FID and its kin are often given their real images ahead of the run
        was_loaded = not root.update_called and bool(compat.defaults(root).keys() & root.state_dict())
        return was_loaded or any(id(node) in self._used_before for node in nodes)

    def _drop(self, kept: set[int]) -> None:
        """Let go of all metrics and collections but these."""
        with ExitStack() as stack:
            for tracker in self.trackers:
                if id(tracker.adapter.root) not in kept:
                    stack.callback(self._untrack, tracker)
            for key in self._collections.keys() - kept:
                stack.callback(self._collections.pop(key).close)
        self._trackers_of = {}

    def _untrack(self, tracker: TrackedMetric) -> None:
        for node in tracker.adapter.nodes:
            self._tracker_of_node.pop(id(node), None)
        self.trackers, self._trackers_of = [other for other in self.trackers if other is not tracker], {}
        tracker.close()


def _releasing_copies(set_state: Callable[[Metric, object], None]) -> Callable[[Metric, object], None]:
    """So that a `copy.copy` of a tracked metric does not feed and reset the original."""

    def set_own_state(copy: Metric, state: object) -> None:
        set_state(copy, state)
        remove_inherited_replacements(copy)

    return set_own_state
