"""A logged metric's value over all named dataloaders."""

from collections.abc import Mapping

from torchmetrics import Metric

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ...routing.route import Route
from ..context import Context
from .evaluation import Source


def over_all_sets(metrics: Mapping[Route, Metric], context: Context) -> dict[Route, list[Source]]:
    """For each key that named dataloaders have logged a metric under: where their samples are."""
    found: dict[Route, list[Source]] = {}
    for route in sorted(metrics, key=repr):
        if whole := route.over_all_sets():
            found.setdefault(whole, []).append((metrics[route], [("eval", route.dataloader)]))
    loaders = len(lightning.loaders_of(context.trainer, "eval"))
    for whole, sources in list(found.items()):
        first = sources[0][0]
        has_seen_all = [metric is first for metric, _ in sources] == [True] * loaders
        if has_seen_all and not any(own.was_reset_in_a_dataloader for own in context.registry.trackers_of(first)):
            found[whole] = [(first, [("eval", None)])]
        elif len(sources) > 1 and not all(_can_be_merged(first, metric, context) for metric, _ in sources):
            del found[whole]
            context.messages.warn(
                f"{whole.name!r} has no value over all dataloaders: the metrics that they log under it differ, or "
                "do not declare how their states add up. Log one metric object in all of them, and leave "
                "its reset to the epoch's end."
            )
    return found


def _can_be_merged(first: Metric, other: Metric, context: Context) -> bool:
    units = [tracker.unit for tracker in context.registry.trackers_of(other)]
    return _settings(first) == _settings(other) and all(
        unit.adds_up() or (unit.is_stock and not unit.unregistered()) for unit in units
    )


def _settings(metric: Metric) -> list[tuple[type, dict[str, object]]]:
    def of(node: Metric) -> dict[str, object]:
        own = {name: value for name, value in vars(node).items() if name not in compat.machinery()}
        simple = {n: v for n, v in own.items() if isinstance(v, int | float | str | None)}
        return simple | {name: buffer.tolist() for name, buffer in node.named_buffers(recurse=False)}

    return [(type(node), of(node)) for node in metric.modules() if isinstance(node, Metric)]
