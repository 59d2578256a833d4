"""Sends one message from every rank to every rank, in one or two collectives."""

import io
import math
import pickle
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._messages import summary

_ALIGNMENT = 16
_ENVELOPE = 16  # two int64: the size of the pickled outline, and of the whole message
_INLINE = 16384  # a message up to this size travels in the first collective, along with its size


class Transport:
    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self.rank: int = strategy.global_rank
        self.size: int = strategy.world_size
        self._on_torch = dist.is_available() and dist.is_initialized() and strategy.root_device.type != "xla"
        self.shard, self.shards = self.rank, self.size
        """This rank's share of the data. Under tensor parallelism several ranks have the same."""
        if self.size > 1 and (sampler := strategy.distributed_sampler_kwargs):
            self.shard, self.shards = sampler["rank"], sampler["num_replicas"]

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, by rank. Tensors in it travel as raw bytes on the strategy's device."""
        if self.size == 1:
            return [message]
        device, on_torch = self._strategy.root_device, self._on_torch
        parcel = _Parcel(message, device if on_torch else torch.device("cpu"))
        first = torch.zeros(_INLINE, dtype=torch.uint8, device=parcel.device)
        parcel.write(first)
        received = self._gather(first)
        sizes = torch.stack([buffer[:_ENVELOPE] for buffer in received]).view(torch.int64)[:, 1].tolist()
        if max(sizes) > _INLINE:
            received = self._gather_uneven(parcel, sizes) if on_torch else self._gather_padded(parcel, max(sizes))
        messages = [
            parcel.message if rank == self.rank else _read(buffer, device) for rank, buffer in enumerate(received)
        ]
        for rank, other in enumerate(messages):
            if isinstance(other, _Unsendable):
                raise RuntimeError(f"Rank {rank} cannot send its metric state or rows to the others ({other}).")
        return messages

    def _gather(self, buffer: Tensor) -> list[Tensor]:
        if not self._on_torch:
            gathered = self._strategy.all_gather(buffer.view(torch.int32)).cpu().contiguous()
            return list(gathered.view(torch.uint8).reshape(self.size, -1))
        received = [torch.empty_like(buffer) for _ in range(self.size)]
        dist.all_gather(received, buffer)
        return received

    def _gather_uneven(self, parcel: "_Parcel", sizes: list[int]) -> list[Tensor]:
        # Summing disjoint slices needs neither padding nor a second buffer, as all_gather would.
        everything = torch.zeros(sum(sizes), dtype=torch.uint8, device=parcel.device)
        slices = list(everything.split(sizes))
        parcel.write(slices[self.rank])
        dist.all_reduce(everything.view(torch.int64))
        return slices

    def _gather_padded(self, parcel: "_Parcel", size: int) -> list[Tensor]:
        # A power of two, so that a compiling backend meets few shapes.
        buffer = torch.zeros(1 << (size - 1).bit_length(), dtype=torch.uint8)
        parcel.write(buffer)
        return self._gather(buffer)


class _Unsendable(str):
    """Sent in place of a message, so that every rank raises and none waits."""


class _Parcel:
    """A message as a pickled outline, followed by the bytes of its tensors."""

    def __init__(self, message: Any, device: torch.device) -> None:
        self.device = device
        try:
            self._pack(message)
        except Exception as error:
            self._pack(_Unsendable(summary(error)))

    def _pack(self, message: Any) -> None:
        self.message = message
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._tensor_bytes = 0
        stream = io.BytesIO()
        _Pickler(stream, self).dump(message)
        self._outline = bytearray(stream.getbuffer())

    def place(self, tensor: Tensor) -> tuple[Any, ...]:
        if type(tensor) is not Tensor and hasattr(tensor, "device_mesh"):
            raise TypeError("it holds a DTensor; give metrics `tensor.full_tensor()`")
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = (self._tensor_bytes, tensor)
            self._tensor_bytes += _aligned(tensor.numel() * tensor.element_size())
        return self._tensors[id(tensor)][0], tensor.dtype, tuple(tensor.shape), tensor.is_cpu

    def write(self, buffer: Tensor) -> None:
        """Write the envelope, and the rest if it fits."""
        start = _ENVELOPE + _aligned(len(self._outline))
        size = start + self._tensor_bytes
        buffer[:_ENVELOPE] = torch.tensor([len(self._outline), size]).view(torch.uint8)
        if size <= len(buffer):
            buffer[_ENVELOPE : _ENVELOPE + len(self._outline)] = torch.frombuffer(self._outline, dtype=torch.uint8)
            for offset, tensor in self._tensors.values():
                _view(buffer, start + offset, tensor.dtype, tensor.shape).copy_(tensor.detach().to_dense())


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, parcel: _Parcel) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._parcel = parcel

    def persistent_id(self, obj: Any) -> Any:
        return self._parcel.place(obj) if isinstance(obj, Tensor) else None


def _read(buffer: Tensor, device: torch.device) -> Any:
    outline_size = int(buffer[:_ENVELOPE].view(torch.int64)[0])
    start = _ENVELOPE + _aligned(outline_size)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            offset, dtype, shape, is_cpu = pid
            return _view(buffer, start + offset, dtype, shape).to("cpu" if is_cpu else device)

    return Unpickler(io.BytesIO(buffer[_ENVELOPE : _ENVELOPE + outline_size].cpu().numpy().tobytes())).load()


def _view(buffer: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
