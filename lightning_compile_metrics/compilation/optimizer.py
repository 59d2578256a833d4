"""An optimizer step with one steady graph.

The closure runs eagerly, so that dynamo never sees `training_step`. For the arithmetic the optimizer gets stand-in
parameter groups, in which whatever schedulers change is a tensor. Its own groups, which schedulers, monitors and
checkpoints read, are never touched, and so neither is the `capturable` flag that dynamo sets on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._compat import dynamo
from .._patch import Patches
from .call import CompiledCall, Session
from .optimizer_steps import STEPS

_COMPILABLE = {
    "SGD",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adadelta",
    "Adagrad",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "Rprop",
    "Muon",
}
_OBSTACLES = {
    "LBFGS": "it calls the closure from within its own loop",
    "SparseAdam": "it works on sparse gradients",
    "Adafactor": "it reads tensor values on the host",
}


def obstacle(optimizer: Optimizer) -> str | None:
    """Why this optimizer is not compiled, if it is not."""
    name = type(optimizer).__name__
    if type(optimizer) is not getattr(torch.optim, name, None) or name not in _COMPILABLE:
        return _OBSTACLES.get(name, "it is not one of torch's own optimizers, so its step is unknown")
    if any(group.get("fused") for group in optimizer.param_groups):
        return "it is fused, which is as fast"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    return "other code has replaced its `step`" if dynamo.has_foreign_step(optimizer) else None


class CompiledOptimizer:
    def __init__(self, optimizer: Optimizer, call: CompiledCall, session: Session, patches: Patches) -> None:
        self._optimizer, self._call, self._session = optimizer, call, session
        self._stock_step = dynamo.bare_step(optimizer)
        self._arithmetic = STEPS.get(type(optimizer), self._stock_step)
        self._hooked_step = dynamo.with_step_hooks(self._step)
        self._groups: list[dict[str, Any]] = []
        self._tensors: dict[tuple[int, str], tuple[Tensor, float]] = {}
        if reason := obstacle(optimizer):
            self._run_eagerly(reason)
        else:
            patches.wrap(optimizer, "step", self._entry)
            dynamo.keep_schedulers_informed(optimizer)

    def _entry(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._call.has_failed or dynamo.is_switched_off():
            return original(*args, **kwargs)
        dynamo.mark_stepped(self._optimizer)
        return self._hooked_step(self._optimizer, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            if self._is_ready():
                own_groups, optimizer.param_groups = optimizer.param_groups, self._stand_in_groups()
                try:
                    self._call.run(self._arithmetic, optimizer, (), {})
                finally:
                    optimizer.param_groups = own_groups
            else:
                self._stock_step(optimizer)
        return loss

    def _is_ready(self) -> bool:
        """False for a step that has yet to create some state, or has nothing to do."""
        state, has_work = self._optimizer.state, False
        for group in self._optimizer.param_groups:
            has_momentum = type(self._optimizer) in STEPS and group["momentum"] != 0
            needs_state = has_momentum or type(self._optimizer) is not torch.optim.SGD
            for weight in group["params"]:
                if (gradient := weight.grad) is None:
                    continue
                if gradient.is_sparse or gradient.is_complex():
                    self._run_eagerly(f"it has {'sparse' if gradient.is_sparse else 'complex'} gradients")
                    return False
                own = state.get(weight)
                if needs_state and (not own or (has_momentum and own.get("momentum_buffer") is None)):
                    return False
                has_work = True
        return has_work

    def _stand_in_groups(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        self._groups += [{} for _ in groups[len(self._groups) :]]
        del self._groups[len(groups) :]
        for index, (group, stand_in) in enumerate(zip(groups, self._groups, strict=True)):
            stand_in.update(group)
            if not group["params"]:
                continue
            stand_in["lr"] = self._tensor(index, "lr", group["lr"])
            if "betas" in group:
                stand_in["betas"] = tuple(self._tensor(index, f"beta{i}", b) for i, b in enumerate(group["betas"]))
            if group.get("momentum"):
                stand_in["momentum"] = self._tensor(index, "momentum", group["momentum"])
            if group.get("foreach"):
                stand_in["foreach"] = None  # its explicit form refuses a tensor `lr`
        return self._groups

    def _tensor(self, group: int, name: str, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        tensor, known = self._tensors.get((group, name), (None, None))
        if tensor is None:
            device = self._optimizer.param_groups[group]["params"][0].device
            tensor = torch.empty((), dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
        if known != value:
            self._tensors[group, name] = (tensor.fill_(value), value)
        return tensor

    def _run_eagerly(self, reason: str) -> None:
        self._call.has_failed, self._call.report.fallback = True, reason
        text = f"The {self._call.report.name} runs eagerly: {reason}."
        if "fused" in reason:
            self._session.messages.info(text)
        else:
            self._session.messages.warn(text)
