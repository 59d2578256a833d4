"""An optimizer step with steady graphs, which do not grow with the number of equal blocks.

The closure runs eagerly, so that dynamo never sees `training_step`. For the arithmetic the stock step gets stand-in
parameter groups, in which whatever schedulers change is a tensor. The optimizer's own groups, which schedulers,
monitors and checkpoints read, are never touched.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat import optim
from ..._compat.optim import Group, State, Step
from ..._patch import Patches
from ..call import CompiledCall, Way
from ..graph.backend import Compiled
from ..graph.graph import Recipe
from ..session import Session
from . import adam as optimizer_adam
from .rounds import Round, rounds_of
from .steps import STEPS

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
_WRAPPED = "other code has replaced its `step`"


def obstacle(optimizer: Optimizer) -> str | None:
    """Why this optimizer is not compiled, if it is not."""
    name = type(optimizer).__name__
    if type(optimizer) is not getattr(torch.optim, name, None) or name not in _COMPILABLE:
        return _OBSTACLES.get(name, "it is not one of torch's own optimizers, so its step is unknown")
    if any(group.get("fused") for group in optimizer.param_groups):
        return "it is fused, which is as fast"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    is_wrapped = optim.has_foreign_step(optimizer) or optim.has_foreign_class_step(optimizer)
    return _WRAPPED if is_wrapped else None


def _update(step: Step, gather: Step, groups: list[Group], states: list[State]) -> None:
    weights = [weight for group in groups for weight in group["params"]]
    step(optim.Part(gather, groups, dict(zip(weights, states, strict=True))))


class CompiledOptimizer:
    def __init__(self, optimizer: Optimizer, name: str, session: Session, patches: Patches) -> None:
        self._optimizer, self._session = optimizer, session
        kwargs = {**(session.options.compile_kwargs or {}), "dynamic": False}
        recipe = Recipe(kwargs, session.options.verify, has_cache_file=bool(session.options.compile_cache))
        self.call = CompiledCall(name, Compiled(recipe), session)
        self._adam = optimizer_adam.AdamRounds(self.call)
        self._stock_step = optim.bare_step(optimizer)
        self._arithmetic = STEPS.get(type(optimizer), self._stock_step)
        self._hooked_step = optim.with_step_hooks(self._step)
        self._tensors: dict[tuple[int, str], tuple[Tensor, float]] = {}
        self._rounds: tuple[list[list[int]], list[Round]] = [], []
        if reason := obstacle(optimizer):
            self._run_eagerly(reason)
        else:
            patches.wrap(optimizer, "step", self._entry)
            optim.keep_schedulers_informed(optimizer)

    def _entry(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if self.call.way is not Way.EAGER and optim.has_foreign_class_step(self._optimizer):
            self._run_eagerly(_WRAPPED)
        if self.call.way in (Way.EAGER, Way.UNPROFITABLE) or not self._session.is_open:
            return original(*args, **kwargs)
        optim.mark_stepped(self._optimizer)
        return self._hooked_step(self._optimizer, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], object] | None = None) -> object:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            if not self.call.is_due() or (weights := self._ready_weights()) is None:
                self.call.eagerly(self._stock_step, (optimizer,), {})
                return loss
            if self._rounds[0] != (identities := [list(map(id, own)) for own in weights]):
                self._rounds = identities, rounds_of(weights, optimizer.param_groups)
            if optimizer_adam.suits(optimizer):
                self._adam.step(self._rounds[1], optimizer.param_groups, optimizer.state)
            else:
                self._step_in_rounds(self._rounds[1])
        return loss

    def _step_in_rounds(self, rounds: list[Round]) -> None:
        groups, gather, state = self._stand_in_groups(), optim.bare_gather(self._optimizer), self._optimizer.state
        for members in rounds:
            own_groups = [{**groups[index], "params": own} for index, own in members.items()]
            states = [state.get(weight, {}) for own in members.values() for weight in own]
            arguments = (gather, own_groups, states)
            if self.call.way is Way.COMPILED:
                self.call.run(_update, self._arithmetic, arguments, {}, f"a set of {len(states)} weights")
            else:  # an earlier round has failed to compile
                _update(self._arithmetic, *arguments)

    def _ready_weights(self) -> list[list[Tensor]] | None:
        """Each group's weights that have gradients. None for a step that has yet to create some state."""
        state, found = self._optimizer.state, []
        for group in self._optimizer.param_groups:
            has_momentum = isinstance(self._optimizer, torch.optim.SGD | torch.optim.RMSprop) and group["momentum"] != 0
            needs_state = has_momentum or type(self._optimizer) is not torch.optim.SGD
            found.append(weights := [weight for weight in group["params"] if weight.grad is not None])
            for weight in weights:
                if weight.grad.is_sparse or weight.is_complex():
                    self._run_eagerly(f"it has {'sparse' if weight.grad.is_sparse else 'complex'} gradients")
                    return None
                own = state.get(weight)
                if needs_state and (not own or (has_momentum and own.get("momentum_buffer") is None)):
                    return None
        return found

    def _stand_in_groups(self) -> list[Group]:
        stand_ins = []
        for index, group in enumerate(self._optimizer.param_groups):
            stand_ins.append(stand_in := dict(group))
            if not group["params"]:
                continue
            stand_in["lr"] = self._tensor(index, "lr", group["lr"])
            if "betas" in group:
                stand_in["betas"] = tuple(self._tensor(index, f"beta{i}", b) for i, b in enumerate(group["betas"]))
            if group.get("momentum"):
                stand_in["momentum"] = self._tensor(index, "momentum", group["momentum"])
            if group.get("foreach"):
                stand_in["foreach"] = None  # its explicit form refuses a tensor `lr`
        return stand_ins

    def _tensor(self, group: int, name: str, value: float | Tensor) -> Tensor:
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
        self.call.settle(Way.EAGER, reason)
        text = f"The {self.call.name} runs eagerly: {reason}."
        if "fused" in reason:
            self._session.messages.info(text)
        else:
            self._session.messages.warn(text)
