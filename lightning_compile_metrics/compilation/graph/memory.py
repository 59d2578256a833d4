"""Whether there is room for a second run of a graph."""

import re
from contextlib import suppress
from pathlib import Path

import torch

_CGROUPS = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def has_room(size: int, devices: tuple[torch.device, ...]) -> bool:
    """Twice over, since `size` is an estimate. An accelerator that runs out raises; the host kills the process."""
    return all(2 * size < free for free in (map(free_on, devices or [torch.device("cpu")])))


def ran_out(error: BaseException) -> bool:
    words = re.search("out of memory|can't allocate memory|not enough memory|bad_alloc", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(words)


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
