"""Where a logged value goes, and under which names."""

from collections.abc import Collection
from typing import NamedTuple

_EPOCH_HOOKS = {
    f"on_{stage}_{moment}"
    for stage in ("train", "validation", "test", "predict")
    for moment in ("start", "epoch_start", "epoch_end", "end")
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
    set_name: str | None = None
    """Under `name_dataloaders`, its dataloader's name."""

    @property
    def in_batch(self) -> bool:
        return self.hook not in _EPOCH_HOOKS

    def names(self, name: str, on_step: bool) -> tuple[str, str]:
        """What Lightning would call `name`: without, and with, `_step` or `_epoch`."""
        if self.set_name is not None:
            suffix = f"/{self.set_name}"
        elif self.add_dataloader_idx and self.dataloader is not None:
            suffix = f"/dataloader_idx_{self.dataloader}"
        else:
            suffix = ""
        fork = ("_step" if on_step else "_epoch") if self.on_step and self.on_epoch else ""
        return name + suffix, name + fork + suffix

    def is_among(self, names: Collection[str]) -> bool:
        """Whether one of them refers to the epoch's value."""
        return any(name in names for name in self.names(self.name, False))

    def over_all_sets(self) -> "Route | None":
        """The route of the epoch's value over all named dataloaders, if there is to be one."""
        return self._replace(dataloader=None, set_name=None) if self.set_name is not None and self.on_epoch else None


class Reduction(NamedTuple):
    """How a scalar's batches, and with `is_synced` its ranks, make one value."""

    name: str
    is_synced: bool
    group: object = None
    keeps_graph: bool = False
    """`enable_graph`: whether its step value can be differentiated."""
