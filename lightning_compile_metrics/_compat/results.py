"""Lightning's private `_ResultCollection`: what `self.log` has recorded in one loop.

All of Lightning's consumers read it through `metrics(on_step)`, and it is cleared by `reset()`. Wrapping those two
lets routed values appear exactly when Lightning's own do.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from .lightning import Trainer

_EPOCH_HOOKS = {
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test")
    for moment in ("start", "epoch_start", "epoch_end")
}


class Route(NamedTuple):
    """One `self.log` call's name and options, with Lightning's defaults filled in."""

    hook: str
    name: str
    dataloader: int | None
    add_dataloader_idx: bool
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
    rank_zero_only: bool

    @property
    def in_batch(self) -> bool:
        return self.hook not in _EPOCH_HOOKS

    def names(self, name: str, on_step: bool) -> tuple[str, str]:
        """What Lightning would call `name`: without, and with, `_step` or `_epoch`."""
        suffix = f"/dataloader_idx_{self.dataloader}" if self.add_dataloader_idx and self.dataloader is not None else ""
        fork = ("_step" if on_step else "_epoch") if self.on_step and self.on_epoch else ""
        return name + suffix, name + fork + suffix


class Total(NamedTuple):
    """What one rank has accumulated for a scalar that is logged on_epoch."""

    route: Route
    reduction: str
    synced: bool
    value: Tensor
    weight: Tensor


class _Placeholder(Metric):
    def update(self) -> None:
        pass

    def compute(self) -> None:
        pass


def route_of(item: Any) -> Route:
    meta = item.meta
    options = (meta.add_dataloader_idx, meta.on_step, meta.on_epoch, meta.prog_bar, meta.logger)
    return Route(meta.fx.partition(".")[0], meta.name, meta.dataloader_idx, *options, meta.sync.rank_zero_only)


def routes(results: Any) -> Iterator[tuple[Route, bool]]:
    """Each route that was ever logged to, and whether Lightning itself holds its value."""
    return ((route_of(item), not _is_placeholder(item)) for item in results.values())


def item_for(results: Any, hook: str | None, name: str, add_dataloader_idx: bool) -> Any:
    index = results.dataloader_idx
    return results.get(f"{hook}.{name}.{index}" if add_dataloader_idx and index is not None else f"{hook}.{name}")


def reserve(results: Any, log: Callable[..., None], hook: str | None, name: str, options: dict[str, Any]) -> Route:
    """Let Lightning's `log` check a routed call and resolve its defaults. The entry that it makes stays silent."""
    log(name, _Placeholder(), **{**options, "metric_attribute": name})
    item = item_for(results, hook, name, options["add_dataloader_idx"])
    item.has_reset = True
    return route_of(item)


def drop_placeholders(results: Any) -> None:
    for key in [key for key, item in results.items() if _is_placeholder(item)]:
        del results[key]


def _is_placeholder(item: Any) -> bool:
    return isinstance(getattr(item, "value", None), _Placeholder)


def check_results_with(item: Any, check: Callable[[Any], None]) -> None:
    """Have `check` see each value of a metric that Lightning computes itself."""
    if item._forward_cache is not None and item.meta.on_step:
        check(item._forward_cache)
    if not hasattr(item.compute, "is_checked"):
        compute = item.compute

        def checked() -> Any:
            check(value := compute())
            return value

        checked.is_checked = True  # type: ignore[attr-defined]
        item.compute = checked


def log_again(trainer: Trainer, results: Any, hook: str, item: Any, value: Tensor, batch_size: int | None) -> None:
    """The part of Lightning's `log` that depends on the value, for a call that it has already checked."""
    connector = trainer._logger_connector
    if connector.should_reset_tensors(hook):
        results.reset(metrics=False, fx=hook)
    if item.value.device != value.device:
        item.to(value.device)
    item.forward(value, results._extract_batch_size(item, batch_size, item.meta))
    item.has_reset = False
    connector._current_fx = hook


def totals(results: Any) -> Iterator[tuple[Any, Total]]:
    """The running epoch totals of the scalars that batch hooks log, each with Lightning's entry."""
    for item in results.values():
        if item.is_tensor and item.meta.on_epoch and not item.has_reset and (route := route_of(item)).in_batch:
            sync = item.meta.sync
            synced = sync.should and not sync.rank_zero_only and sync.group is None
            weight = getattr(item, "cumulated_batch_size", torch.ones(()))
            yield item, Total(route, item.meta.reduce_fx.__name__, synced, item.value.detach(), weight)


def take_over(item: Any) -> None:
    """Keep Lightning from publishing this entry until it is logged again."""
    item.reset()


def allow_uneven_weights(results: Any) -> None:
    """Lightning averages the ranks' sample counts as integers, which truncates unless they are all equal."""
    for item in results.values():
        if item.is_tensor and item.meta.is_mean_reduction and item.meta.sync.should and not item.has_reset:
            item.cumulated_batch_size = item.cumulated_batch_size.to(item.value.dtype)


def ignore_scalars_from_here(results: Any) -> Callable[[], None]:
    """Returns a function that takes whatever was logged in between out of the epoch totals."""
    before = {id(item): item.metric_state for item, _ in totals(results)}

    def roll_back() -> None:
        for item, total in totals(results):
            if id(item) in before:
                vars(item).update(before[id(item)])
            elif total.synced:  # an unsynced mean of nothing would be NaN, and could stop the training
                vars(item).update({name: value.to(total.value.device) for name, value in item._defaults.items()})

    return roll_back
