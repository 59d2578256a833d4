"""The private names of torch.distributed and of torch's DataLoader."""

import itertools
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

from .._patch import Patches

NEEDED = (
    "distributed.distributed_c10d._world.pg_map",
    "distributed.distributed_c10d._get_default_store",
    "distributed.ProcessGroup._device_types",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._get_sequence_number_for_group",
    "utils.data.DataLoader._index_sampler",
)
"""No gate depends on these: each function below gives its cautious answer without them."""

_unknown_counts = itertools.count(-1, -1)


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def collectives_so_far() -> int:
    """A number that changes whenever this rank communicates. Where torch cannot tell, it changes on every call."""
    if not is_running():
        return 0
    try:
        groups = dist.distributed_c10d._world.pg_map
        return sum(counter._get_sequence_number_for_group() for group in groups for counter in _counters(group))
    except (AttributeError, RuntimeError):
        return next(_unknown_counts)


def _counters(group: Any) -> Any:
    """A group such as "cpu:gloo,cuda:nccl" itself counts for only one of its backends."""
    try:
        return set(map(group._get_backend, group._device_types)) or [group]
    except RuntimeError:  # a process group that is written in Python has no backends
        return [group]


def store() -> "dist.Store | None":
    """The key-value store through which the ranks found each other, if any. Its use pairs with no collective."""
    try:
        return dist.distributed_c10d._get_default_store()
    except (AttributeError, ValueError):
        return None


def can_steer(loader: DataLoader) -> bool:
    """Whether `steer_loader` reaches the copies that persistent workers have."""
    if not loader.persistent_workers:
        return True
    iterator = getattr(loader, "_iterator", loader)
    has_copies = iterator is None or {"_index_sampler", "_in_order"} <= vars(iterator).keys()
    return has_copies and hasattr(loader, "_index_sampler")


def steer_loader(loader: DataLoader, name: str, value: object, patches: Patches) -> None:
    """Set `batch_sampler` or `in_order`. DataLoader forbids the first, and persistent workers have copies of both."""

    def tell_workers() -> None:
        if loader.persistent_workers and (iterator := loader._iterator) is not None:
            vars(iterator).update(_index_sampler=loader._index_sampler, _in_order=loader.in_order)

    patches.callback(tell_workers)
    patches.set(loader, name, value)
    tell_workers()
