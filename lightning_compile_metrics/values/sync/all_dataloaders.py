"""A logged metric's value over all named dataloaders."""

from collections.abc import Mapping

from torchmetrics import Metric

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ..log.stage_log import StageLog
from ..routing.route import Route
from ..tracking.registry import Registry
from .evaluation import SampleSource


def over_all_dataloaders(metrics: Mapping[Route, Metric], log: StageLog) -> dict[Route, list[SampleSource]]:
    """For each key that named dataloaders have logged a metric under: where their samples are."""
    found: dict[Route, list[SampleSource]] = {}
    for route in sorted((route for route in metrics if route.set_name is not None), key=repr):
        if whole := route.over_all_sets():
            found.setdefault(whole, []).append((metrics[route], [("eval", route.dataloader)]))
    for whole, sources in list(found.items()):
        first = sources[0][0]
        has_seen_all = sum(metric is first for metric, _ in sources) == len(lightning.loaders_of(log.trainer, "eval"))
        if has_seen_all and not any(tracker.was_reset_in_a_dataloader for tracker in log.registry.trackers_of(first)):
            found[whole] = [(first, [("eval", None)])]
        elif len(sources) > 1 and not all(_can_be_merged(first, metric, log.registry) for metric, _ in sources):
            del found[whole]
            log.messages.warn(
                f"{whole.name!r} has no value over all dataloaders: the metrics that they log under it differ, or "
                "do not declare how their states add up. Log one metric object in all of them, and leave "
                "its reset to the epoch's end."
            )
    return found


def _can_be_merged(first: Metric, other: Metric, registry: Registry) -> bool:
    adapters = [tracker.adapter for tracker in registry.trackers_of(other)]
    return _settings(first) == _settings(other) and all(
        adapter.adds_up() or (adapter.is_builtin and not adapter.unregistered()) for adapter in adapters
    )


def _settings(metric: Metric) -> list[object]:
    settings: list[object] = []
    for node in metric.modules():
        if isinstance(node, Metric):
            plain = {name: value for name, value in vars(node).items() if isinstance(value, int | float | str | None)}
            settings += [type(node), {name: plain[name] for name in plain.keys() - compat.base_metric_attributes()}]
            settings += [buffer.tolist() for buffer in node.buffers(recurse=False)]
    return settings
