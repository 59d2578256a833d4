"""What a device can do. No other module asks for a device by its name."""

import re
from typing import NamedTuple

import torch


class Abilities(NamedTuple):
    """The properties of one type of device. The defaults are safe on any accelerator."""

    has_float64: bool = False
    has_events: bool = False
    """Whether `torch.Event` can tell, without a host-device sync, that a copy to the host has arrived."""
    has_generator: bool = True
    """Whether it has a random generator of its own, which `torch.get_device_module` reaches."""
    has_cuda_graphs: bool = False
    is_lazy: bool = False
    """Whether it traces and compiles all operations itself, as XLA does."""


HOST = Abilities(has_float64=True, has_generator=False)
MPS = Abilities()
CUDA = Abilities(has_float64=True, has_events=True, has_cuda_graphs=True)
XPU = Abilities(has_float64=True, has_events=True)
XLA = Abilities(has_generator=False, is_lazy=True)
OTHER_TYPES: dict[str, Abilities] = {}
"""The abilities of third-party device types, by name. A type without an entry is tested on first use."""


def abilities(device: torch.device) -> Abilities:
    """What this device can do."""
    match device.type:
        case "cpu" | "meta":
            return HOST
        case "mps":
            return MPS
        case "cuda":
            return CUDA
        case "xpu":
            return XPU
        case "xla":
            return XLA
    if device.type not in OTHER_TYPES:
        OTHER_TYPES[device.type] = Abilities(has_float64=_computes_in_float64(device))
    return OTHER_TYPES[device.type]


def widest_float(device: torch.device) -> torch.dtype:
    """float64 where the device has it, else float32."""
    return torch.float64 if abilities(device).has_float64 else torch.float32


def ran_out(error: BaseException) -> bool:
    """Whether it is about a lack of memory. Triton, cuBLAS and the CPU's allocator raise a plain `RuntimeError`."""
    words = re.search("out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(words)


def _computes_in_float64(device: torch.device) -> bool:
    try:
        return torch.ones(1, device=device).double().dtype == torch.float64
    except (RuntimeError, TypeError):
        return False
