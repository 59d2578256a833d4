"""Replaces an optimizer's `step` with torch's fused step, or with its ordinary step compiled.

The closure runs eagerly, so that dynamo never sees `training_step`. The arithmetic works on copies of the parameter
groups. The optimizer's own groups, which schedulers, monitors and checkpoints read, are never touched.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat import optim
from ..._compat.names import missing_name
from ..._compat.optim import Group, OptimizerView, State, Step
from ..._devices import widest_float
from ..._messages import Messages
from ...options import Options
from ..call import CompiledCall
from ..graph.backend import Compiled
from ..graph.graph import Recipe
from ..patches import MethodPatch
from ..session import Session
from ..tensors import bytes_of, is_large
from . import fused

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
"""LBFGS calls the closure from its own loop, SparseAdam is for sparse gradients, and Adafactor reads tensor values."""
_SHARES, _SHARED_FROM_BYTES = 4, 2**23
_WRAPPED = "other code has replaced its `step`"


class FasterOptimizer:
    """One optimizer under `compile_optimizer=True`.

    It takes torch's fused step from the start, if there is one. Otherwise its arithmetic is compiled in the steps in
    which the model is, with `lr` and `betas` as inputs of the graph.
    """

    def __init__(
        self, optimizer: Optimizer, name: str, session: Session, options: Options, messages: Messages, undo: ExitStack
    ) -> None:
        self._optimizer, self.name = optimizer, name
        self._session, self._options, self._messages = session, options, messages
        self.call: CompiledCall | None = None
        """None until it may be compiled."""
        self.why_not_compiled: str | None = None
        self._is_fused = False
        self._first_groups = [dict(group) for group in optimizer.param_groups]
        if any(group.get("fused") for group in optimizer.param_groups):
            self.why_not_compiled = "it has `fused=True`, which is faster than a compiled step"
        elif reason := _obstacle(optimizer):
            self._give_up(reason)
        else:
            self._view = optim.view_class(type(optimizer))  # type: ignore[arg-type]
            self._hooked_step = optim.with_step_hooks(self._step)
            patch = MethodPatch(optimizer, "step", self._entry)
            patch.install()
            undo.callback(patch.remove)
            optim.keep_schedulers_informed(optimizer)
            if fused.is_available(optimizer):
                self._is_fused = True
                self.why_not_compiled = "it uses torch's fused step, which is faster than a compiled step"

    def _entry(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if optim.has_foreign_class_step(self._optimizer):
            self._give_up(_WRAPPED)
            return original(*args, **kwargs)
        optim.mark_stepped(self._optimizer)
        return self._hooked_step(self._optimizer, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], object] | None = None) -> object:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            if self._is_fused:
                fused.step(optimizer, self._view)
            elif self._session.is_open and (call := self.call or self._new_call()).accept() and self._is_ready():
                self._step_compiled(call)
            else:
                self._view.step(optimizer)
        return loss

    def _new_call(self) -> CompiledCall:
        compiled = Compiled(Recipe.of(self._options, dynamic=False))
        self.call = CompiledCall(self.name, compiled, self._session, self._options, self._messages)
        return self.call

    def _step_compiled(self, call: CompiledCall) -> None:
        """Verifying a graph copies its parameters and their state, so a large model gets a graph for each quarter."""
        optimizer = self._optimizer
        total = sum(bytes_of(weight) for group in optimizer.param_groups for weight in group["params"])
        shares: dict[int, list[Group]] = defaultdict(list)
        done, is_radam = 0, isinstance(optimizer, torch.optim.RAdam)
        for group in optimizer.param_groups:
            members: dict[int, list[Tensor]] = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if is_large(weight) and 2 * bytes_of(weight) > total:
                    self._view([{**group, "params": [weight]}], optimizer.state, optimizer.defaults).step()
                else:
                    members[_SHARES * done // max(total, _SHARED_FROM_BYTES)].append(weight)
                    done += bytes_of(weight)
            for share, weights in members.items():
                shares[share].append(_with_tensors({**group, "params": weights, "is_radam": is_radam}))
        for groups in shares.values():
            states = [optimizer.state.get(weight, {}) for group in groups for weight in group["params"]]
            if call.accept():
                call.run(_update, self._view.step, (self._view, groups, states), {})
            else:  # an earlier share has failed to compile
                _update(self._view.step, self._view, groups, states)

    def _is_ready(self) -> bool:
        """False if torch's own step is needed, as to create the state."""
        optimizer = self._optimizer
        for first, group in zip(self._first_groups, optimizer.param_groups, strict=False):
            for name, value in first.items():
                if name != "lr" and isinstance(value, float) and group.get(name) != value:
                    self._give_up(f"its `{name}` changes, and only `lr` and `betas` can be inputs of a graph")
                    return False
        for group in optimizer.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if weight.grad.is_sparse or weight.is_complex():
                    self._give_up("it has sparse or complex gradients")
                    return False
                if not optimizer.state.get(weight) and fused.needs_state(optimizer, group):
                    return False
        return True

    def _give_up(self, reason: str) -> None:
        self.why_not_compiled = reason
        if self.call:
            self.call.fall_back(reason)
        else:
            self._messages.warn(f"{self.name!r} runs eagerly: {reason}")


def _obstacle(optimizer: Optimizer) -> str | None:
    """Why this optimizer's step must be left as it is, if it must."""
    name = type(optimizer).__name__
    if type(optimizer) is not getattr(torch.optim, name, None) or name not in _COMPILABLE:
        return "it is not one of torch's own optimizers whose step can be compiled"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    if missing_name(torch, optim.NEEDED):
        return f"torch {torch.__version__} is not supported"
    return _WRAPPED if optim.has_foreign_step(optimizer) or optim.has_foreign_class_step(optimizer) else None


def _with_tensors(group: Group) -> Group:
    """A copy of the group in which whatever schedulers change is a tensor, and so an input of the graph."""
    device = group["params"][0].device
    # A device takes a scalar on the host without a sync, but not the condition that RAdam computes from it.
    place = device if group.get("capturable") or group["is_radam"] else "cpu"

    def scalar(value: float | Tensor) -> Tensor:
        return value if isinstance(value, Tensor) else torch.full((), value, dtype=widest_float(device), device=place)

    copy = {**group, "lr": scalar(group["lr"]), "foreach": False}  # the foreach steps reject tensors
    if "betas" in group:
        copy["betas"] = tuple(map(scalar, group["betas"]))
    return copy


def _update(step: Step, view: type[OptimizerView], groups: list[Group], states: list[State]) -> None:
    weights = [weight for group in groups for weight in group["params"]]
    if groups[0]["is_radam"] and torch.compiler.is_dynamo_compiling():  # otherwise it branches on a tensor's value
        groups = [{**group, "capturable": True} for group in groups]
    step(view(groups, dict(zip(weights, states, strict=True))))
