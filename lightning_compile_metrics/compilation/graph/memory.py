"""Whether there is room for a second run of a graph."""

import re
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def fits(size: int, devices: tuple[torch.device, ...]) -> bool:
    """An accelerator that runs out raises an error, so trying is harmless there. The host kills the process."""
    return bool(devices) or size < _free_on_host()


def free_on(device: torch.device) -> float:
    """The bytes that torch can still allocate there. Infinite where that is unknown."""
    if device.type == "cpu":
        return _free_on_host()
    module = torch.get_device_module(device)
    try:
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    except (AttributeError, RuntimeError):  # this kind of device does not tell
        return float("inf")


def _free_on_host() -> float:
    limits, folder = [float("inf")], Path("/sys/fs/cgroup")
    with suppress(OSError, IndexError):
        limits.append(1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0]))
    for limit, usage in _CGROUPS:
        with suppress(OSError, ValueError):  # no such file, or no limit
            stats = (folder / limit).with_name("memory.stat").read_text()
            reclaimable = max(map(int, re.findall(r"inactive_file (\d+)", stats)), default=0)
            limits.append(int((folder / limit).read_text()) - int((folder / usage).read_text()) + reclaimable)
    return min(limits)
