"""What a device can do. No other module asks for a device by its name."""

from typing import NamedTuple

import torch


class Abilities(NamedTuple):
    """The properties of one type of device. The defaults are safe on an accelerator that is not listed."""

    has_float64: bool = False
    has_events: bool = False
    """Whether `torch.Event` can tell, without a host-device sync, that a copy to the host has arrived."""
    has_generator: bool = True
    """Whether it has a random generator of its own, which `torch.get_device_module` reaches."""
    has_cuda_graphs: bool = False
    is_lazy: bool = False
    """Whether it traces and compiles all operations itself, as XLA does."""


ABILITIES = {
    "cpu": Abilities(has_float64=True, has_generator=False),
    "meta": Abilities(has_float64=True, has_generator=False),
    "cuda": Abilities(has_float64=True, has_events=True, has_cuda_graphs=True),
    "xpu": Abilities(has_float64=True, has_events=True),
    "mps": Abilities(),
    "xla": Abilities(has_generator=False, is_lazy=True),
}
_UNLISTED = Abilities()


def abilities(device: torch.device) -> Abilities:
    """What this device can do."""
    return ABILITIES.get(device.type, _UNLISTED)
