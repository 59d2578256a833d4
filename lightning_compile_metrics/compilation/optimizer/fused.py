"""torch's fused step, for an optimizer that was not created with `fused=True`.

One fused operation is faster than a compiled step, and needs no compiling. It runs on a view of the optimizer, so the
parameter groups and the state, and with them the checkpoints, stay those of the unfused optimizer.
"""

import functools
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._compat import optim
from ..._compat.optim import Group
from .steps import has_state


def is_available(optimizer: Optimizer) -> bool:
    """Whether torch can fuse some of the step, and the user has not decided against that."""
    groups = optimizer.param_groups
    if any(group.get("fused") is False or group.get("capturable") or torch.is_tensor(group["lr"]) for group in groups):
        return False
    return any(_can_fuse(optimizer, weight) for group in groups for weight in group["params"])


def step(optimizer: Optimizer) -> None:
    """Update all parameters. Those that the fused operation does not fit get the ordinary step."""
    view = optim.view_class(type(optimizer))
    for group in optimizer.param_groups:
        by_device, others = defaultdict(list), []
        for weight in group["params"]:
            if _fits(optimizer, group, weight):
                by_device[weight.device].append(weight)
            else:
                others.append(weight)
        view([{**group, "params": others}], optimizer.state, optimizer.defaults).step()
        for device, weights in by_device.items():
            states = [optimizer.state.get(weight, {}) for weight in weights]
            if counters := [state["step"] for state in states if "step" in state]:
                # The fused operation wants them on the device. Checkpoints have them on the host.
                copies = torch.stack(counters).to(device, torch.float32, non_blocking=True)
                states = [{**state, "step": copy} for state, copy in zip(states, copies, strict=True)]
                optim.count_step(counters)
            fused_group = {**group, "params": weights, "fused": True, "foreach": None}
            view([fused_group], dict(zip(weights, states, strict=True))).step()
            torch.autograd.graph.increment_version(weights)  # the ordinary step does, and autograd relies on it


def _fits(optimizer: Optimizer, group: Group, weight: Tensor) -> bool:
    """The fused operation walks the memory of all tensors side by side, without a look at their strides."""
    if weight.grad is None or weight.grad.layout != torch.strided or not has_state(optimizer, group, weight):
        return False
    state = optimizer.state.get(weight, {})
    tensors = [weight.grad, *(value for name, value in state.items() if name != "step" and torch.is_tensor(value))]
    layout = weight.stride(), weight.dtype
    return _can_fuse(optimizer, weight) and all((tensor.stride(), tensor.dtype) == layout for tensor in tensors)


def _can_fuse(optimizer: Optimizer, weight: Tensor) -> bool:
    return type(weight) in (nn.Parameter, Tensor) and _works(type(optimizer), weight.device, weight.dtype)


@functools.cache
def _works(kind: type[Optimizer], device: torch.device, dtype: torch.dtype) -> bool:
    """Try one fused step. With these numbers, every optimizer that has one takes the parameter to about a half."""
    try:
        weight = torch.ones(100, device=device, dtype=dtype)
        weight.grad = weight.clone()
        optimizer = kind([weight], lr=0.5, fused=True)  # type: ignore[call-arg]
        optim.view_class(kind)(optimizer.param_groups, optimizer.state).step()
        return bool((weight - 0.5).abs().max() < 0.02)
    except Exception:
        return False
