"""Warns of two slips in logging a metric's result instead of the metric. Only the user knows what was meant."""

from collections.abc import Iterable

import numpy as np
from torchmetrics import MaxMetric, Metric, MinMetric, SumMetric
from torchmetrics.wrappers import Running

from ..._compat import distributed
from ..._messages import quoted
from ..routing.route import Route
from ..tracking.adapter import update_count
from ..tracking.tracked import TrackedMetric
from .batch_results import numbers_in
from .stage_log import StageLog

_MEANS = ("Accuracy", "HammingDistance", "ExactMatch", "HingeLoss")
"""The classification metrics whose micro average is the mean of their batches' values."""


def warn_of_earlier_epochs(trackers: Iterable[TrackedMetric], log: StageLog) -> None:
    """`self.log("x", metric.compute())` without a `reset()` covers the earlier epochs too."""
    for tracker in trackers:
        metric = tracker.adapter.root
        is_running_total = isinstance(metric, SumMetric) and log.stage == "train"
        if is_running_total or isinstance(metric, MaxMetric | MinMetric | Running):
            continue
        routes = [route for route, (source, _) in log.batch_results.sources().items() if source is metric]
        if tracker.was_called:  # a step may log the batch's value, and only look at `compute()`
            routes = [route for route in routes if not route.in_batch or route in log.batch_results.computed]
        if keys := [route.name for route in routes]:
            log.messages.warn(
                f"The value of {quoted(keys)} covers earlier epochs too: it is the `compute()` of a metric that "
                "nothing resets. Call its `reset()` after `compute()`, or log the metric itself.",
                topic=(keys[0], "earlier epochs"),
            )


def warn_of_batch_means(log: StageLog) -> None:
    """`self.log("auc", metric(p, y))` gives the mean of the batches' values. Warn where that is not the epoch's."""
    by_source: dict[tuple[int, int | None], tuple[Metric, dict[Route, slice]]] = {}
    for route, (metric, entries) in log.batch_results.sources().items():
        if route.on_epoch and route.in_batch:
            by_source.setdefault((id(metric), route.dataloader), (metric, {}))[1][route] = entries
    for (_, dataloader), (metric, routes) in by_source.items():
        topic = (next(iter(routes)).name, "mean of batches")
        if not log.messages.has_said(topic) and (differences := _differences(metric, dataloader, routes, log)):
            name, *others = differences
            also = f" The same holds for {quoted(others)}." if others else ""
            log.messages.warn(
                f"{name!r} is the mean of its batches' values, which is not the metric over the epoch"
                f"{differences[name]}.{also} Log the metric itself: `metric.update(...)`, then "
                f"`self.log({name!r}, metric)`.",
                topic=topic,
                any_rank=True,
            )


def _differences(metric: Metric, dataloader: int | None, routes: dict[Route, slice], log: StageLog) -> dict[str, str]:
    """The keys whose mean is no part of the metric's result, each with the two numbers if there are just two."""
    tracker, *others = log.registry.trackers_of(metric)
    samples = tracker.samples([(log.stage, dataloader)])
    # A custom `compute` may communicate with other ranks, which need not be here.
    is_safe = tracker.adapter.is_builtin or not distributed.is_running()
    if others or not (samples and is_safe and (state := tracker.state_of(samples.row))):
        return {}
    updates = update_count([state[tracker.adapter.nodes.index(metric)]])
    means = {route: numbers_in(log.scalars.mean_of(route))[entries] for route, entries in routes.items()}
    if any(log.batch_results.times_logged[route] != updates for route in routes):
        # The metric holds other samples too, so only its kind can tell.
        classifies = type(metric).__module__.startswith("torchmetrics.classification")
        is_mean = type(metric).__name__.endswith(_MEANS) and getattr(metric, "average", "micro") == "micro"
        return {route.name: "" for route in routes if means[route] and classifies and not is_mean}
    exact, differences = numbers_in(log.try_to_compute(metric, {tracker: state})), {}
    for route, mean in means.items():
        pairs = np.isclose(np.array(mean)[:, None], exact, 1e-4, 1e-6, equal_nan=True)
        if exact and not pairs.any(1).all():
            differences[route.name] = f" ({mean[0]:.4g} instead of {exact[0]:.4g})" if pairs.size == 1 else ""
    return differences
