"""Finds the samples that a DistributedSampler repeats to give all ranks the same number.

Each rank has at most one, its last. Steps get it, and `tracking/padding.py` leaves it out where it would be counted.
With `drop_padding="shorten"` it is dropped from the batch's indices instead, unless the batch holds nothing else.
"""

from collections.abc import Iterator, Mapping, Sized
from typing import cast

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..._compat import distributed, lightning
from ..._messages import Messages
from ..._patch import Patches

Layout = tuple[int | None, int | None]
"""A batch's number of samples, and the row of the repeated one. None for what is unknown, or absent."""


class Padding:
    """Knows the batches of the evaluation dataloaders that have padding on this rank, for one pass at a time."""

    def __init__(self, trainer: lightning.Trainer, messages: Messages, drop_padding: bool | str) -> None:
        self._trainer, self._messages, self._drop_padding = trainer, messages, drop_padding
        self._patches = Patches()
        self._layouts: dict[int, list[Layout]] = {}

    def prepare(self) -> None:
        """Call before the evaluation loop starts to iterate."""
        self.release()
        for index, loader in enumerate(lightning.loaders_of(self._trainer, "eval") if self._drop_padding else ()):
            sampler = sampler_of(loader)
            is_padded = sampler is not None and sampler.total_size > len(cast(Sized, sampler.dataset))
            if is_padded and not self._follow(index, cast(DataLoader, loader)):
                self._messages.warn(
                    f"The sampler of evaluation dataloader {index} repeats samples to even out the ranks, and they "
                    "cannot be told apart, so this padding counts in the epoch's values. Use a plain "
                    "DistributedSampler and one batch per step, or evaluate on one device."
                )

    def release(self) -> None:
        self._patches.close()
        self._layouts = {}

    def of_batch(self, dataloader: int | None, batch_idx: int) -> Layout:
        layouts = self._layouts.get(dataloader or 0, ())
        return layouts[batch_idx] if batch_idx < len(layouts) else (None, None)

    def of_epoch(self, batches: Mapping[int | None, int]) -> Layout:
        """The layout of all samples so far, given each dataloader's number of batches. A hook may join them."""
        size, repeated = 0, None
        for dataloader, count in batches.items():
            for rows, row in self._layouts.get(dataloader or 0, [])[:count]:
                if row is not None:
                    repeated = size + row
                size += rows or 0
        return size if repeated is not None and len(batches) == 1 else None, repeated

    def _follow(self, index: int, loader: DataLoader) -> bool:
        """False if the repeated sample cannot be found."""
        sampler, batches = cast(DistributedSampler, sampler_of(loader)), cast(BatchSampler | None, loader.batch_sampler)
        by_place = batches is None or has_stock_batches(loader)
        by_value = type(sampler).__iter__ is DistributedSampler.__iter__
        if not (by_value or (by_place and is_lightnings(sampler))):
            return False
        if not lightning.evaluates_one_batch_per_step(self._trainer) or not distributed.can_steer(loader):
            return False
        if sampler.total_size - sampler.num_replicas + sampler.rank < len(cast(Sized, sampler.dataset)):
            return True  # another rank has the padding
        if not loader.in_order:  # or a batch's index would not tell which one it is
            distributed.steer_loader(loader, "in_order", True, self._patches)
        shortens = self._drop_padding == "shorten"
        if batches is not None and (shortens or not by_place):
            followed = FollowedBatches(batches, sampler, by_place, shortens)
            distributed.steer_loader(loader, "batch_sampler", followed, self._patches)
            self._layouts[index] = followed.layouts
        else:
            size = 1 if batches is None else batches.batch_size
            full_batches, row = divmod(len(sampler) - 1, size)
            self._layouts[index] = [(size, None)] * full_batches
            self._layouts[index].append((row + 1, row))
        return True


class FollowedBatches:
    """A batch sampler that notes where this rank's last sample goes, and on request takes it out."""

    def __init__(self, batches: BatchSampler, sampler: DistributedSampler, is_builtin: bool, shortens: bool) -> None:
        self._batches, self._sampler, self._shortens = batches, sampler, shortens
        self.is_builtin = is_builtin
        self.layouts: list[Layout] = []

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __iter__(self) -> Iterator[list[int]]:
        repeated = None if self.is_builtin else list(self._sampler)[-1]
        self.layouts.clear()
        seen = 0
        for batch in self._batches:
            seen += len(batch)
            if self.is_builtin:
                row = len(batch) - 1 if seen == len(self._sampler) else None
            else:
                row = list(batch).index(repeated) if repeated in batch else None
            if self._shortens and row is not None and len(batch) > 1:
                batch, row = [*batch[:row], *batch[row + 1 :]], None
            self.layouts.append((len(batch), row))
            yield batch


def sampler_of(loader: object) -> DistributedSampler | None:
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


def has_stock_batches(loader: object) -> bool:
    """Whether the loader cuts its sampler's order into batches of one size."""
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(batches, FollowedBatches):
        return batches.is_builtin
    return getattr(type(batches), "__iter__", None) is BatchSampler.__iter__


def is_sharded(loader: object) -> bool:
    """Whether the ranks are known to get different samples from it."""
    return getattr(sampler_of(loader), "num_replicas", 1) > 1


def is_lightnings(sampler: DistributedSampler) -> bool:
    """Its wrapper around a user's own sampler."""
    return type(sampler).__name__ == "DistributedSamplerWrapper" and type(sampler).__module__.startswith("lightning")
