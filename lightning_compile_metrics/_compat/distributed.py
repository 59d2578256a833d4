"""The private names of torch.distributed and of torch's DataLoader."""

import torch.distributed as dist
from torch.utils.data import DataLoader

from .._patch import Patches


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def collectives_so_far() -> int:
    """A number that changes whenever this rank talks to others."""
    if not is_running():
        return 0
    groups = [group for group in dist.distributed_c10d._world.pg_map if dist.get_backend(group) in ("gloo", "nccl")]
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]


def store() -> "dist.Store":
    """The key-value store through which the ranks found each other. Its use pairs with no collective."""
    return dist.distributed_c10d._get_default_store()


def steer_loader(loader: DataLoader, name: str, value: object, patches: Patches) -> None:
    """Set `batch_sampler` or `in_order`. DataLoader forbids the first, and persistent workers have copies of both."""

    def tell_workers() -> None:
        if (iterator := loader._iterator) is not None:
            vars(iterator).update(_index_sampler=loader._index_sampler, _in_order=loader.in_order)

    patches.callback(tell_workers)
    patches.set(loader, name, value)
    tell_workers()
