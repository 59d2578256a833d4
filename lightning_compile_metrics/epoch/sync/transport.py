"""The collectives that all talk between ranks is made of."""

import hashlib
import io
import itertools
import math
import pickle
import time
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat import distributed, lightning
from ..._messages import summary

_Message = TypeVar("_Message")
_ALIGNMENT = _ENVELOPE = 16  # the envelope holds the size of the pickled outline
_roll_calls = itertools.count()


class Transport:
    def __init__(self, trainer: lightning.Trainer) -> None:
        self._strategy = strategy = trainer.strategy
        self.rank, self.size = trainer.global_rank, trainer.world_size
        self._on_torch = distributed.is_running() and strategy.root_device.type != "xla"
        self.device = strategy.root_device if self._on_torch else torch.device("cpu")
        self.shard, self.shards = self.rank, self.size
        """This rank's share of the data. Under tensor parallelism several ranks have the same."""
        if self.size > 1 and (sampler := getattr(strategy, "distributed_sampler_kwargs", None)):
            self.shard, self.shards = sampler["rank"], sampler["num_replicas"]

    @property
    def is_connected(self) -> bool:
        """A user's last hook may destroy the process group."""
        return not self._on_torch or distributed.is_running()

    def reduce(self, buffer: Tensor, is_sum: bool) -> Tensor:
        """The sum or else the maximum over all ranks, of a vector of 8-byte numbers on `device`. It may be in place."""
        if not self._on_torch:
            gathered = self._through_strategy(buffer)
            return gathered.sum(0) if is_sum else gathered.amax(0)
        dist.all_reduce(buffer, dist.ReduceOp.SUM if is_sum else dist.ReduceOp.MAX)
        return buffer

    def numbers(self, own: Tensor) -> Tensor:
        """Every rank's few numbers, a row each."""
        rows = own.new_zeros((self.size, len(own)), device=self.device)
        rows[self.rank] = own
        return self.reduce(rows.view(-1), True).view(self.size, -1)

    def compare(self, message: _Message) -> list[_Message]:
        """Only this rank's message if all have the same `repr`, which costs 16 bytes. Otherwise every rank's."""
        if self.size > 1:
            digest = int.from_bytes(hashlib.blake2b(repr(message).encode(errors="replace"), digest_size=7).digest())
            highest, lowest = self.reduce(torch.tensor([digest, -digest], device=self.device), False).tolist()
            if highest != -lowest:
                return self.gather(message)
        return [message]

    def gather(self, message: _Message) -> list[_Message]:
        """Every rank's message, by rank. Tensors in it travel as raw bytes."""
        if self.size == 1:
            return [message]
        parcel = _Parcel(message)
        sizes = self.numbers(torch.tensor([parcel.size])).flatten().tolist()
        if self._on_torch:  # summing disjoint slices needs neither padding nor a second buffer, as all_gather would
            everything = torch.zeros(sum(sizes), dtype=torch.uint8, device=self.device)
            received = list(everything.split(sizes))
            parcel.write(received[self.rank])
            self.reduce(everything.view(torch.int64), True)
        else:
            parcel.write(own := torch.zeros(max(sizes), dtype=torch.uint8))
            received = list(self._through_strategy(own))
        device = self._strategy.root_device
        messages = [parcel.message if rank == self.rank else _read(own, device) for rank, own in enumerate(received)]
        for rank, other in enumerate(messages):
            if isinstance(other, _Unsendable):
                raise RuntimeError(f"Rank {rank} cannot send its metric state or rows to the others ({other}).")
        return cast(list[_Message], messages)

    def are_all_here(self, seconds: float) -> bool:
        """Whether all ranks ask this within `seconds`. It takes no collective, and all that ask get one answer."""
        if self.size == 1 or not self._on_torch:
            return self.size == 1
        store, key, deadline = distributed.store(), f"{__name__}/{next(_roll_calls)}", time.monotonic() + seconds
        count = store.add(key, 1)
        while count < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
            count = store.add(key, 0)
        return store.compare_set(f"{key}/answer", "", str(count == self.size)) == b"True"

    def _through_strategy(self, buffer: Tensor) -> Tensor:
        """XLA's way. It has no 8-byte numbers, and compiles each shape, so those are powers of two."""
        words = buffer.view(torch.int32)
        padded = torch.nn.functional.pad(words, (0, (1 << (len(words) - 1).bit_length()) - len(words)))
        gathered = self._strategy.all_gather(padded).cpu().reshape(self.size, -1)
        return gathered[:, : len(words)].contiguous().view(buffer.dtype)


class _Unsendable(str):
    """Sent in place of a message, so that every rank raises and none waits."""


class _Parcel:
    """A message as a pickled outline, followed by the bytes of its tensors."""

    def __init__(self, message: object) -> None:
        try:
            self._pack(message)
        except Exception as error:
            self._pack(_Unsendable(summary(error)))

    def _pack(self, message: object) -> None:
        self.message = message
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._tensor_bytes = 0
        stream = io.BytesIO()
        _Pickler(stream, self).dump(message)
        self._outline = bytearray(stream.getbuffer())

    def place(self, tensor: Tensor) -> tuple[object, ...]:
        if type(tensor) is not Tensor and hasattr(tensor, "device_mesh"):
            raise TypeError("it holds a DTensor; give metrics `tensor.full_tensor()`")
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = (self._tensor_bytes, tensor)
            self._tensor_bytes += _aligned(tensor.numel() * tensor.element_size())
        return self._tensors[id(tensor)][0], tensor.dtype, tuple(tensor.shape), tensor.is_cpu

    @property
    def size(self) -> int:
        return _ENVELOPE + _aligned(len(self._outline)) + self._tensor_bytes

    def write(self, buffer: Tensor) -> None:
        buffer[:_ENVELOPE] = torch.tensor([len(self._outline), 0]).view(torch.uint8)
        buffer[_ENVELOPE : _ENVELOPE + len(self._outline)] = torch.frombuffer(self._outline, dtype=torch.uint8)
        start = self.size - self._tensor_bytes
        for offset, tensor in self._tensors.values():
            _view(buffer, start + offset, tensor.dtype, tensor.shape).copy_(tensor.detach().to_dense())


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, parcel: _Parcel) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._parcel = parcel

    def persistent_id(self, obj: object) -> object:
        return self._parcel.place(obj) if isinstance(obj, Tensor) else None


def _read(buffer: Tensor, device: torch.device) -> object:
    outline_size = int(buffer[:_ENVELOPE].view(torch.int64)[0])
    start = _ENVELOPE + _aligned(outline_size)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: tuple[int, torch.dtype, tuple[int, ...], bool]) -> Tensor:
            offset, dtype, shape, is_cpu = pid
            return _view(buffer, start + offset, dtype, shape).to("cpu" if is_cpu else device)

    return Unpickler(io.BytesIO(buffer[_ENVELOPE : _ENVELOPE + outline_size].cpu().numpy().tobytes())).load()


def _view(buffer: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
