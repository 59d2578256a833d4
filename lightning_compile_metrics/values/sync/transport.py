"""The collectives that all communication between ranks is made of."""

import hashlib
import io
import itertools
import math
import time
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat import distributed, lightning
from ..._devices import abilities
from ..._messages import summary
from .lockstep import Lockstep

_Message = TypeVar("_Message")
_roll_calls = itertools.count()


class Transport:
    """Reduces, compares and gathers across ranks. Every rank must make the same calls."""

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._strategy = strategy = trainer.strategy
        self.rank, self.size = trainer.global_rank, trainer.world_size
        self._has_group = distributed.is_running()
        self._can_all_reduce = self._has_group and abilities(strategy.root_device).has_float64
        self.device = strategy.root_device if self._can_all_reduce else torch.device("cpu")
        self.lockstep = Lockstep(trainer)
        self.shard, self.shards = self.rank, self.size
        """This rank's shard of the data, and their number. Tensor-parallel ranks have the same shard."""
        if self.size > 1 and (sampler := getattr(strategy, "distributed_sampler_kwargs", None)):
            self.shard, self.shards = sampler["rank"], sampler["num_replicas"]

    @property
    def can_communicate(self) -> bool:
        """False in one process, and after a user's last hook has destroyed the process group."""
        return self.size > 1 and (distributed.is_running() or not self._has_group)

    def reduce(self, buffer: Tensor, is_sum: bool) -> Tensor:
        """The sum, or else the maximum, over all ranks of a vector of 8-byte numbers on `device`. May work in place."""
        if self._can_all_reduce:
            dist.all_reduce(buffer, dist.ReduceOp.SUM if is_sum else dist.ReduceOp.MAX)
            return buffer
        # A device without 8-byte numbers only carries them. XLA compiles each shape, so the length is a power of two.
        words = buffer.view(torch.int32)
        padded = torch.nn.functional.pad(words, (0, (1 << (len(words) - 1).bit_length()) - len(words)))
        gathered = self._strategy.all_gather(padded.to(self._strategy.root_device)).cpu().reshape(self.size, -1)
        by_rank = gathered[:, : len(words)].contiguous().view(buffer.dtype)
        return by_rank.sum(0) if is_sum else by_rank.amax(0)

    def numbers(self, numbers: Tensor) -> Tensor:
        """Gather a few 8-byte numbers from every rank, as one row each."""
        rows = numbers.new_zeros((self.size, len(numbers)), device=self.device)
        rows[self.rank] = numbers
        return self.reduce(rows.view(-1), True).view(self.size, -1)

    def compare(self, message: _Message) -> list[_Message]:
        """Only this rank's message if all have the same `repr`, which costs 16 bytes. Otherwise every rank's."""
        digest = int.from_bytes(hashlib.blake2b(repr(message).encode(errors="replace"), digest_size=7).digest())
        highest, lowest = self.reduce(torch.tensor([digest, -digest], device=self.device), False).tolist()
        return [message] if highest == -lowest else self.gather(message)

    def gather(self, message: _Message) -> list[_Message]:
        """Every rank's message, by rank."""
        device = self._strategy.root_device
        try:
            sent = _serialized(message)
        except Exception as error:  # sent in place of the message, so that every rank raises and none waits
            message = RuntimeError(f"Rank {self.rank} cannot send its metric state or rows: {summary(error)}")  # type: ignore[assignment]
            sent = _serialized(message)
        sizes, indices = self.numbers(torch.tensor([len(sent), device.index or 0])).T.tolist()
        # Summing disjoint slices needs neither padding nor a second buffer, as `all_gather` would.
        buffer = torch.zeros(math.ceil(sum(sizes) / 8), dtype=torch.int64, device=self.device)
        buffer.view(torch.uint8)[: sum(sizes)].split(sizes)[self.rank].copy_(sent)
        del sent
        received = self.reduce(buffer, True).view(torch.uint8)[: sum(sizes)].split(sizes)
        to_this_rank = {f"{device.type}:{index}": str(device) for index in indices}
        messages = [message] * self.size
        for rank, data in enumerate(received):
            if rank != self.rank:
                messages[rank] = torch.load(io.BytesIO(data.cpu().numpy().data), to_this_rank, weights_only=False)
            if isinstance(failure := messages[rank], RuntimeError):
                raise failure
        return messages

    def all_ranks_arrived(self, seconds: float) -> bool:
        """Whether all ranks call this within `seconds`. It uses no collective, and all callers get the same answer."""
        if (store := distributed.store()) is None:
            return False
        key, deadline = f"{__name__}/{next(_roll_calls)}", time.monotonic() + seconds
        count = store.add(key, 1)
        while count < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
            count = store.add(key, 0)
        return store.compare_set(f"{key}/answer", "", str(count == self.size)) == b"True"


def _serialized(message: object) -> Tensor:
    torch.save(message, stream := io.BytesIO())
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
