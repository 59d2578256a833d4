"""Notices when the user's code gathers tensors from the other ranks."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from .._patch import Patches

# Each takes its output and then its input. torch 2.13 renamed two of them.
_METHODS = ("allgather", "_allgather_base", "all_gather_single", "gather", "alltoall_base", "all_to_all_single")
_FOR_THEMSELVES = ("torchmetrics.", "deepspeed.", "torch.distributed.fsdp", __name__.partition(".")[0])
_WRAPPERS = ("torch.", "typing_extensions", "warnings", "_py_warnings")  # `deprecated` wraps some gathers

Listener = Callable[[Any], None]
_listeners: list[Listener] = []


def listen(listener: Listener, patches: Patches) -> None:
    """Until `patches` closes, call `listener(output)` before each gather. It may raise to prevent the gather."""
    _listeners.append(listener)
    patches.callback(_listeners.remove, listener)
    for cls in {dist.ProcessGroup, type(dist.group.WORLD)}:  # a backend written in Python overrides the methods
        for name in _METHODS:
            if name in vars(cls):
                patches.share(cls, name, _announced)


def _announced(gather: Callable[..., object]) -> Callable[..., object]:
    def method(group: dist.ProcessGroup, output: object, given: Tensor | list[Tensor], *args: object) -> object:
        if (given[0] if isinstance(given, list) else given).ndim and _is_the_users_call():
            _listeners[-1](output)
        return gather(group, output, given, *args)

    return method


def _is_the_users_call() -> bool:
    """Not a sharding engine's or a metric's sync, and not a gather of objects, whose sizes may differ."""
    for frame, _ in traceback.walk_stack(inspect.currentframe().f_back.f_back):  # type: ignore[union-attr]
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name == "__torch_function__":  # a mode only passes the call on
            continue
        if module.startswith(_FOR_THEMSELVES) or frame.f_code.co_name.endswith("gather_object"):
            return False
        if not module.startswith(_WRAPPERS):
            break
    return True
