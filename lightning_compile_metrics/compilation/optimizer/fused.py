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
from ..._compat.optim import Group, OptimizerView, State

_PLAIN_TENSORS = (nn.Parameter, Tensor)


def is_available(optimizer: Optimizer) -> bool:
    """Whether torch can fuse some of the step, and the user has not decided against that."""
    groups = optimizer.param_groups
    kind: type = type(optimizer)
    if any(group.get("fused") is False or group.get("capturable") or torch.is_tensor(group["lr"]) for group in groups):
        return False
    weights = [weight for group in groups for weight in group["params"] if type(weight) in _PLAIN_TENSORS]
    return any(_works(kind, weight.device, weight.dtype) for weight in weights)


def needs_state(optimizer: Optimizer, group: Group) -> bool:
    """Whether torch's own step must first create a state for each parameter of this group."""
    return not isinstance(optimizer, torch.optim.SGD) or bool(group["momentum"])


def step(optimizer: Optimizer, view: type[OptimizerView]) -> None:
    """Update all parameters. Those that the fused operation does not fit get the ordinary step."""
    kind: type = type(optimizer)
    for group in optimizer.param_groups:
        batches: dict[tuple[torch.device, torch.dtype], dict[Tensor, State]] = defaultdict(dict)
        others, is_stateless = [], not needs_state(optimizer, group)
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            if (state or is_stateless) and _is_laid_out_alike(weight, state):
                batches[weight.device, weight.dtype][weight] = state
            else:
                others.append(weight)
        for (device, dtype), states in batches.items():
            if _works(kind, device, dtype):
                fused_group = {**group, "params": list(states), "fused": True, "foreach": None}
                view([fused_group], _with_counters_on(device, states)).step()
                torch.autograd.graph.increment_version(states)  # the ordinary step does, and autograd relies on it
            else:
                others += states
        if others:
            view([{**group, "params": others}], optimizer.state, optimizer.defaults).step()


def _with_counters_on(device: torch.device, states: dict[Tensor, State]) -> dict[Tensor, State]:
    """The fused operation wants the step counters on the device. It gets copies, and the originals count here."""
    first = next(iter(states.values()))
    if "step" not in first or first["step"].device == device:
        return states
    counters = [state["step"] for state in states.values()]
    copies = torch.stack(counters).to(device, torch.float32, non_blocking=True)
    optim.count_step(counters)
    return {weight: {**states[weight], "step": copy} for weight, copy in zip(states, copies, strict=True)}


def _is_laid_out_alike(weight: Tensor, state: State) -> bool:
    """The fused operation walks the memory of all tensors side by side, without a look at their strides."""
    grad = weight.grad
    if type(weight) not in _PLAIN_TENSORS or grad is None or grad.layout != torch.strided or grad.dtype != weight.dtype:
        return False
    stride = weight.stride()
    for value in state.values():
        if value is None or (type(value) is Tensor and value.stride() not in (stride, ())):
            return False
    return grad.stride() == stride


@functools.cache
def _works(kind: type, device: torch.device, dtype: torch.dtype) -> bool:
    """Try one fused step. With these numbers, every optimizer that has one takes the parameter to about a half.

    A list of devices would not do: on the CPU, torch's fused SGD gives wrong results in half precision.
    """
    try:
        weight = torch.ones(100, device=device, dtype=dtype)
        weight.grad = weight.clone()
        optimizer = kind([weight], lr=0.5, fused=True)
        optim.view_class(kind)(optimizer.param_groups, optimizer.state).step()
        return bool((weight - 0.5).abs().max() < 0.02)
    except Exception:
        return False
