"""Takes out the samples that a DistributedSampler repeats to give all ranks the same number.

Each rank has at most one, its last. It is dropped from the batch's indices, before anything is loaded, so that the
batch may have any structure. A batch of nothing else still runs, because sharded models need every rank in every step.
"""

from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..._compat import distributed, lightning
from ..._messages import Messages
from ..._patch import Patches


class PaddedBatch(NamedTuple):
    """A batch that holds a repeated sample on at least one rank."""

    loader: DataLoader
    loader_index: int
    size: int
    """With the repeated sample."""
    indices: list[int]
    row: int | None
    """Where the sample was taken out on this rank. None where the batch is unchanged."""
    rows_of_ranks: list[int | None]
    """Where each rank has the sample. Empty under a custom batch sampler, with which no rank knows of the others."""

    def load_whole(self) -> object:
        """Load the batch again, since workers may have loaded the shortened one before any step gathered."""
        names = ("collate_fn", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(self.loader, name) for name in names}
        options.update(num_workers=min(self.loader.num_workers, 1), generator=torch.Generator())
        return next(iter(DataLoader(self.loader.dataset, batch_sampler=[self.indices], **options)))


class Padding:
    """Steers the evaluation dataloaders of this rank, for one pass at a time."""

    def __init__(self, trainer: lightning.Trainer, messages: Messages, enabled: bool, for_the_run: Patches) -> None:
        self._trainer, self._messages, self._enabled = trainer, messages, enabled
        self._patches, self._for_the_run, self._evens_out_gathers = Patches(), for_the_run, False
        self._padding_only: dict[int, set[int]] = {}

    def prepare(self) -> None:
        """Call before the evaluation loop starts to iterate."""
        self.release()
        for index, loader in enumerate(lightning.loaders_of(self._trainer, "eval") if self._enabled else ()):
            sampler = sampler_of(loader)
            is_padded = sampler is not None and sampler.total_size > len(cast(Sized, sampler.dataset))
            if is_padded and not self._trim(index, cast(DataLoader, loader)):
                self._messages.warn(
                    f"The sampler of evaluation dataloader {index} repeats samples to even out the ranks, and they "
                    "cannot be told apart, so this padding counts in the epoch's values. Use a plain "
                    "DistributedSampler and one batch per step, or evaluate on one device."
                )
        if self._padding_only and not self._evens_out_gathers:
            self._evens_out_gathers = True  # from now on, since validation outputs may be gathered later
            self._for_the_run.wrap(self._trainer.strategy, "all_gather", self._all_gather)

    def release(self) -> None:
        self._patches.close()
        self._padding_only = {}

    def has_batch_of_its_own(self) -> bool:
        return any(self._padding_only.values())

    def is_padding_only(self, dataloader: int, batch_idx: int) -> bool:
        return batch_idx in self._padding_only.get(dataloader, ())

    def is_trimming(self, dataloader: int) -> bool:
        """Whether some rank leaves a sample of this dataloader out."""
        return dataloader in self._padding_only

    def padded_batch(self, dataloader: int, batch_idx: int) -> PaddedBatch | None:
        """This batch of a dataloader that is being trimmed, if it has a repeated sample."""
        loader = cast(DataLoader, lightning.loaders_of(self._trainer, "eval")[dataloader])
        sampler, batches = cast(DistributedSampler, sampler_of(loader)), cast(Any, loader.batch_sampler)
        indices, row = [], None
        if isinstance(batches, Trimmed):
            indices, row = batches.shortened.get(batch_idx, ([], None))
        if not has_stock_batches(loader):
            return None if row is None else PaddedBatch(loader, dataloader, len(indices), indices, row, [])
        size = len(sampler) - batch_idx * batches.batch_size
        if size > batches.batch_size:
            return None
        rows = [size - 1 if _has_padding(sampler, rank) else None for rank in range(sampler.num_replicas)]
        return PaddedBatch(loader, dataloader, size, indices, row, rows)

    def _all_gather(self, all_gather: Callable[..., Tensor], tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        if self._trainer.training and lightning.is_in_batch(self._trainer):
            return all_gather(tensor, *args, **kwargs)
        return _gather_uneven(all_gather, tensor, *args, **kwargs)

    def _trim(self, index: int, loader: DataLoader) -> bool:
        sampler, batches = cast(DistributedSampler, sampler_of(loader)), cast(BatchSampler | None, loader.batch_sampler)
        by_place = batches is None or has_stock_batches(loader)
        by_value = type(sampler).__iter__ is DistributedSampler.__iter__
        if not (by_value or (by_place and is_lightnings(sampler))):
            return False
        if not lightning.evaluates_one_batch_per_step(self._trainer) or not distributed.can_steer(loader):
            return False
        padding_only = self._padding_only[index] = set()
        if not _has_padding(sampler, sampler.rank):
            return True  # another rank has the padding
        if not loader.in_order:  # or a batch's index would not tell which one it is
            distributed.steer_loader(loader, "in_order", True, self._patches)
        if batches is None:
            padding_only.add(len(sampler) - 1)
        else:
            trimmed = Trimmed(batches, sampler, by_place, padding_only)
            distributed.steer_loader(loader, "batch_sampler", trimmed, self._patches)
        return True


class Trimmed:
    """A batch sampler without this rank's last sample."""

    def __init__(
        self, batches: BatchSampler, sampler: DistributedSampler, is_builtin: bool, padding_only: set[int]
    ) -> None:
        self._batches, self._sampler, self._padding_only = batches, sampler, padding_only
        self.is_builtin = is_builtin
        self.shortened: dict[int, tuple[list[int], int]] = {}
        """By batch: all its indices, and the row that was left out."""

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __iter__(self) -> Iterator[list[int]]:
        repeated = None if self.is_builtin else list(self._sampler)[-1]
        seen = 0
        for batch_idx, batch in enumerate(self._batches):
            seen += len(batch)
            if self.is_builtin:
                kept = batch[:-1] if seen == len(self._sampler) else batch
            else:
                kept = [index for index in batch if index != repeated]
            if not kept:
                self._padding_only.add(batch_idx)
            elif len(kept) < len(batch):
                self.shortened[batch_idx] = (batch, len(kept) if repeated is None else batch.index(repeated))
            yield kept or batch


def sampler_of(loader: object) -> DistributedSampler | None:
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader if batches is None else batches, "sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


def has_stock_batches(loader: object) -> bool:
    """Whether the loader cuts its sampler's order into batches of one size."""
    batches = getattr(loader, "batch_sampler", None)
    if isinstance(batches, Trimmed):
        return batches.is_builtin
    return getattr(type(batches), "__iter__", None) is BatchSampler.__iter__


def _has_padding(sampler: DistributedSampler, rank: int) -> bool:
    return sampler.total_size - sampler.num_replicas + rank >= len(cast(Sized, sampler.dataset))


def is_lightnings(sampler: DistributedSampler) -> bool:
    """Its wrapper around a user's own sampler."""
    return type(sampler).__name__ == "DistributedSamplerWrapper" and type(sampler).__module__.startswith("lightning")


def _gather_uneven(all_gather: Callable[..., Tensor], tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
    """The user's `self.all_gather` needs equal shapes, so a rank that lost its padding repeats its last rows."""
    if tensor.ndim:
        group = args[0] if args else kwargs.get("group")
        lengths = all_gather(torch.tensor([len(tensor)], device=tensor.device), group=group)
        if missing := int(lengths.max()) - len(tensor):
            rows = tensor[torch.arange(-missing, 0) % len(tensor)] if len(tensor) else None
            tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:]) if rows is None else rows])
    return all_gather(tensor, *args, **kwargs)
