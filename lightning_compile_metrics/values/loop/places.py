"""Where a rank's samples stand in the dataset, and what the user calls each dataloader."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from .padding import FollowedBatches, has_stock_batches, is_lightnings, sampler_of


def places_by_batch(loader: object) -> Sequence[Tensor | list[int]]:
    """In the dataset, or in the user's own sampler. Empty where that is not known."""
    sampler, batches = sampler_of(loader), getattr(loader, "batch_sampler", None)
    if sampler is None or (bool(getattr(loader, "num_workers", False)) and not getattr(loader, "in_order", True)):
        return ()
    if hasattr(batches, "seen_batch_indices"):  # in `predict`, Lightning notes them as they are drawn
        return vars(batches)["seen_batch_indices"]
    if type(sampler).__name__.startswith("UnrepeatedDistributedSampler") and not sampler.shuffle:
        order = torch.arange(sampler.rank, sampler.total_size, sampler.num_replicas)
    elif type(sampler).__iter__ is DistributedSampler.__iter__ or is_lightnings(sampler):
        order = torch.tensor(list(DistributedSampler.__iter__(sampler)), dtype=torch.long)
    else:
        return ()
    if batches is None:
        return order.split(1)
    if not has_stock_batches(loader):
        return ()
    return (order[:-1] if type(batches) is FollowedBatches else order).split(batches.batch_size)


def set_names(loaders: object) -> list[str | None]:
    """A name for each dataloader: its key in a dict, or Lightning's own. None for a single one without a key."""
    paths = list(_paths(loaders))
    numbered = [f"dataloader_idx_{index}" if len(paths) > 1 else None for index in range(len(paths))]
    return ["/".join(path) if path else number for path, number in zip(paths, numbered, strict=True)]


def _paths(loaders: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if isinstance(loaders, Mapping):
        for key, inner in loaders.items():
            yield from _paths(inner, (*path, str.__str__(key) if isinstance(key, str) else str(key)))
    elif isinstance(loaders, list | tuple) and not any(isinstance(inner, Tensor | int | float) for inner in loaders):
        for index, inner in enumerate(loaders):
            yield from _paths(inner, (*path, str(index)) if path else ())
    else:
        yield path
