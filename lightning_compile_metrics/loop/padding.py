"""Takes out the samples that a DistributedSampler repeats to give all ranks the same number.

Each rank has at most one, its last. It is dropped from the batch's indices, before anything is loaded, so that the
batch may have any structure. A batch of nothing else still runs, because sharded models need every rank in every step.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from .._compat import lightning
from .._messages import Messages
from .._patch import Patches


class Padding:
    def __init__(self, trainer: lightning.Trainer, messages: Messages, enabled: bool, for_the_run: Patches) -> None:
        self._trainer, self._messages, self._enabled = trainer, messages, enabled
        self._patches, self._for_the_run, self._evens_out_gathers = Patches(), for_the_run, False
        self._padding_only: dict[int, set[int]] = {}
        self._positions: dict[int, tuple[Tensor, ...]] = {}

    def prepare(self) -> None:
        """Call before the evaluation loop starts to iterate."""
        self.release()
        loaders = dict(enumerate(lightning.evaluation_loaders(self._trainer)))
        padded = {index: loader for index, loader in loaders.items() if self._enabled and _is_padded(_sampler(loader))}
        for index, loader in padded.items():
            if not self._trim(index, loader):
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
        self.forget_order()

    def forget_order(self) -> None:
        """Samplers shuffle anew for each epoch."""
        self._positions.clear()

    def positions_in(self, loader: Any, batch_idx: int) -> Tensor | None:
        """Where a batch's samples stand in the dataset, if the sampler makes that known."""
        if id(loader) not in self._positions:
            self._positions[id(loader)] = _positions_by_batch(loader)
        known = self._positions[id(loader)]
        return known[batch_idx] if batch_idx < len(known) else None

    def is_padding_only(self, dataloader: int, batch_idx: int) -> bool:
        return batch_idx in self._padding_only.get(dataloader, ())

    def _all_gather(self, all_gather: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._trainer.training and lightning.is_in_batch(self._trainer):
            return all_gather(tensor, *args, **kwargs)
        return _gather_uneven(all_gather, tensor, *args, **kwargs)

    def _trim(self, index: int, loader: DataLoader) -> bool:
        sampler = _sampler(loader)
        batches: Any = loader.batch_sampler
        by_place = batches is None or type(batches).__iter__ is BatchSampler.__iter__
        by_value = type(sampler).__iter__ is DistributedSampler.__iter__
        if not (by_value or (by_place and _is_lightnings(sampler))):
            return False
        if not lightning.evaluates_one_batch_per_step(self._trainer):
            return False
        padding_only = self._padding_only[index] = set()
        if sampler.total_size - sampler.num_replicas + sampler.rank < len(sampler.dataset):
            return True  # another rank has the padding
        if batches is None:
            padding_only.add(len(sampler) - 1)
        else:
            lightning.replace_batch_sampler(loader, _Trimmed(batches, sampler, by_place, padding_only))
            self._patches.callback(lightning.replace_batch_sampler, loader, batches)
        return True


class _Trimmed:
    """A batch sampler without this rank's last sample."""

    def __init__(self, batches: Any, sampler: Any, is_stock: bool, padding_only: set[int]) -> None:
        self._batches, self._sampler, self._padding_only = batches, sampler, padding_only
        self.is_stock = is_stock

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __iter__(self) -> Iterator[list[Any]]:
        repeated = None if self.is_stock else list(self._sampler)[-1]
        seen = 0
        for batch_idx, batch in enumerate(self._batches):
            seen += len(batch)
            if self.is_stock:
                kept = batch[:-1] if seen == len(self._sampler) else batch
            else:
                kept = [index for index in batch if index != repeated]
            if not kept:
                self._padding_only.add(batch_idx)
            yield kept or batch


def _sampler(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(batches, "sampler", None) if batches is not None else getattr(loader, "sampler", None)


def _is_padded(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]


def _is_lightnings(sampler: Any) -> bool:
    return type(sampler).__name__ == "DistributedSamplerWrapper" and type(sampler).__module__.startswith("lightning")


def _positions_by_batch(loader: Any) -> tuple[Tensor, ...]:
    """Where this rank's samples stand in the dataset, or in the user's own sampler. Empty where that is not known."""
    sampler, batches = _sampler(loader), getattr(loader, "batch_sampler", None)
    if not isinstance(sampler, DistributedSampler):
        return ()
    if type(sampler).__iter__ is not DistributedSampler.__iter__ and not _is_lightnings(sampler):
        return ()
    order = torch.tensor(list(DistributedSampler.__iter__(sampler)), dtype=torch.long)
    if batches is None:
        return order.split(1)
    if type(batches) is _Trimmed:
        return order[:-1].split(batches.batch_size) if batches.is_stock else ()
    return order.split(batches.batch_size) if type(batches).__iter__ is BatchSampler.__iter__ else ()


def _gather_uneven(all_gather: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The user's `self.all_gather` needs equal shapes, so a rank that lost its padding repeats its last rows."""
    if tensor.ndim:
        lengths = all_gather(torch.tensor([len(tensor)], device=tensor.device), group=kwargs.get("group"))
        if missing := int(lengths.max()) - len(tensor):
            rows = tensor[torch.arange(-missing, 0) % len(tensor)] if len(tensor) else None
            tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:]) if rows is None else rows])
    return all_gather(tensor, *args, **kwargs)
