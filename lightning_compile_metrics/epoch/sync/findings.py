"""What is said at an epoch's end about how metrics were fed and logged."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._messages import quoted
from ...metrics.checks import Findings, refused
from ...metrics.tracking.tracked import TrackedMetric
from ...metrics.tracking.unit import update_count
from ...routing.route import Route
from ..context import Context
from ..log.stage_log import StageLog

_MEANS = ("Accuracy", "HammingDistance", "ExactMatch", "HingeLoss")


class Report:
    """The findings of all ranks about their metrics' input."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_path: dict[str, list[tuple[str, Findings]]] = {}

    def own_findings(self, stage: str) -> dict[str, tuple[str, Findings]]:
        registry = self._context.registry
        found = {registry.path_of(t.unit.root): (t.label, t.findings(stage)) for t in registry.trackers}
        return {path: found[path] for path in sorted(found) if any(found[path][1])}

    def take_in(self, by_rank: Iterable[Mapping[str, tuple[str, Findings]]]) -> None:
        for findings in by_rank:
            for path, own in findings.items():
                self._by_path.setdefault(path, []).append(own)

    def raise_if_refused(self, key: str, trackers: Iterable[TrackedMetric]) -> None:
        for tracker in trackers:
            for _, findings in self._by_path.get(self._context.registry.path_of(tracker.unit.root), ()):
                if findings.refusal:
                    raise refused(key, findings.refusal)
            if self._context.transport.size == 1:
                tracker.raise_if_refused(may_wait=True)

    def conclude(self, keys: Mapping[TrackedMetric, list[str]]) -> None:
        registry, messages = self._context.registry, self._context.messages
        for path, found in self._by_path.items():
            metric = registry.at(path)
            tracker = None if metric is None else registry.trackers_of(metric)[0]
            label = tracker.label if tracker else found[-1][0]
            name = described(label, keys.get(tracker, []) if tracker else [])
            for _, findings in found:
                if findings.refusal:
                    raise refused(label, findings.refusal)
                for text in findings.warnings:
                    messages.warn(f"Metric {name}: {text}", topic=(path, text[:16]))
            if any(own.took_logits for _, own in found) and any(own.took_probabilities for _, own in found):
                messages.warn(
                    f"Metric {name} took some batches for logits and others, which lay within [0, 1], for "
                    "probabilities, so its value may be wrong. Give it probabilities: apply sigmoid or softmax first.",
                    topic=("guess", path),
                )


def described(label: str, keys: list[str]) -> str:
    others = [key for key in keys if key != label]
    return f"{label!r} (logged as {quoted(others)})" if others else repr(label)


def keys_of_results(log: StageLog, context: Context) -> dict[TrackedMetric, list[str]]:
    """The keys under which a stage has logged each metric, or what that has returned."""
    keys: dict[TrackedMetric, dict[str, None]] = {}
    for route, metric in (
        *log.batch_results.by_identity.items(),
        *((route, own.metric) for route, own in log.entries.items()),
    ):
        for tracker in context.registry.trackers_of(metric):
            keys.setdefault(tracker, {})[route.name] = None
    return {tracker: list(own) for tracker, own in keys.items()}


def check_means_of_batch_values(log: StageLog, context: Context) -> None:
    """`self.log("auc", metric(p, y))` gives the mean of the batches' values. Warn where that is not the epoch's."""
    for route, metric in log.batch_results.all().items():
        topic = (route.name, "mean of batches")
        if route.on_epoch and route.in_batch and not context.messages.has_said(topic):
            found = _difference(route, metric, log, context)
            if found is not None:
                context.messages.warn(
                    f"{route.name!r} is the mean of its batches' values, which is not the metric over the epoch"
                    f"{found}. Log the metric itself: `metric.update(...)`, then `self.log({route.name!r}, metric)`.",
                    topic=topic,
                    any_rank=True,
                )


def _difference(route: Route, metric: Metric, log: StageLog, context: Context) -> str | None:
    """None if there is none to be seen."""
    (tracker, *others), mean = context.registry.trackers_of(metric), log.scalars.mean_of(route)
    samples = tracker.samples([(log.stage, route.dataloader)])
    # A user's metric is not updated again for this, nor computed where that may talk to other ranks.
    is_safe = tracker.unit.is_stock or (context.transport.size == 1 and samples and samples.row.state is None)
    if others or mean is None or not (samples and is_safe and (state := tracker.state_of(samples.row))):
        return None
    if update_count([state[tracker.unit.nodes.index(metric)]]) != log.batch_results.times_logged[route]:
        # It serves other keys too.
        classifies = type(metric).__module__.startswith("torchmetrics.classification")
        is_mean = type(metric).__name__.endswith(_MEANS) and getattr(metric, "average", "micro") == "micro"
        return "" if classifies and not is_mean else None
    with warnings.catch_warnings(), suppress(Exception):
        warnings.simplefilter("ignore")
        exact = context.registry.compute(metric, {tracker: tracker.unit.copied(state)}, None)
        if isinstance(exact, Tensor) and not torch.allclose(mean, exact.to(mean), 1e-4, 1e-6, equal_nan=True):
            return f" ({mean.item():.4g} instead of {exact.item():.4g})" if mean.numel() == 1 else ""
    return None
