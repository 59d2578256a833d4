"""Replaces an optimizer's `step` with a fused or a compiled one.

The closure runs eagerly, so that dynamo never sees `training_step`. The arithmetic works on copies of the parameter
groups. The optimizer's own groups, which schedulers, monitors and checkpoints read, are never touched.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat import optim
from ..._compat.optim import Group, OptimizerView, State, Step
from ..._devices import abilities
from ..._messages import Messages
from ...options import Options
from ..call import CompiledCall
from ..graph.backend import Compiled
from ..graph.graph import Recipe
from ..patches import MethodPatch
from ..session import Session
from . import fused
from .rounds import Round, dominant_parameter, rounds_of
from .steps import STEPS, has_state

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
_SCHEDULED = ("momentum", "weight_decay")
"""What the steps of `STEPS` take as tensors, beside `lr` and `betas`. torch's own steps branch on these."""
_WRAPPED = "other code has replaced its `step`"


class CompiledOptimizer:
    """One optimizer under `compile_optimizer=True`.

    Without `compile_kwargs`, it takes torch's fused step if there is one. Otherwise its arithmetic is compiled, in
    graphs that neither grow with the depth of the model nor change when a scheduler changes a hyperparameter.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        name: str,
        session: Session,
        options: Options,
        messages: Messages,
        cleanup: ExitStack,
    ) -> None:
        self._optimizer, self._session = optimizer, session
        kwargs = options.compile_kwargs or {}
        recipe = Recipe({**kwargs, "dynamic": False}, options.verify, has_cache_file=bool(options.compile_cache))
        self.call = CompiledCall(name, Compiled(recipe), session, options, messages)
        self._is_fused = False
        self._rounds: tuple[list[list[int]], list[Round]] = [], []
        """The ids of each group's parameters that had gradients, and their rounds."""
        self._dominant: Tensor | None = None
        if any(group.get("fused") for group in optimizer.param_groups):
            self.call.fall_back("it has `fused=True`, which is faster than a compiled step", warns=False)
        elif reason := _obstacle(optimizer):
            self.call.fall_back(reason)
        else:
            self._view = optim.view_class(type(optimizer))  # type: ignore[arg-type]
            self._hooked_step = optim.with_step_hooks(self._step)
            patch = MethodPatch(optimizer, "step", self._entry)
            patch.install()
            cleanup.callback(patch.remove)
            optim.keep_schedulers_informed(optimizer)
            if fused.is_available(optimizer):
                self._is_fused = True
                self.call.fall_back("it uses torch's fused step, which is faster than a compiled step", warns=False)

    def _entry(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        if optim.has_foreign_class_step(self._optimizer):
            self.call.fall_back(_WRAPPED)
            return original(*args, **kwargs)
        optim.mark_stepped(self._optimizer)
        return self._hooked_step(self._optimizer, *args, **kwargs)

    def _step(self, optimizer: Optimizer, closure: Callable[[], object] | None = None) -> object:
        with torch.enable_grad():
            loss = closure() if closure is not None else None
        with torch.no_grad():
            if self._is_fused:
                fused.step(optimizer, self._view)
            elif self._session.is_open and self.call.is_due() and (weights := self._ready_weights()):
                self._step_in_rounds(weights)
            else:
                self.call.eagerly(self._view.step, (optimizer,), {})
        return loss

    def _step_in_rounds(self, weights: list[list[Tensor]]) -> None:
        optimizer, view = self._optimizer, self._view
        if self._rounds[0] != (identities := [list(map(id, members)) for members in weights]):
            self._dominant = dominant_parameter(weights)
            self._rounds = identities, rounds_of(weights, optimizer.param_groups, self._dominant)
        for group, members in zip(optimizer.param_groups, identities, strict=True):
            if id(self._dominant) in members:
                view([{**group, "params": [self._dominant]}], optimizer.state, optimizer.defaults).step()
        step = STEPS.get(type(optimizer), view.step)
        scheduled = _SCHEDULED if type(optimizer) in STEPS else ()
        groups = [_with_tensors(group, scheduled) for group in optimizer.param_groups]
        for by_group in self._rounds[1]:
            round_groups = [{**groups[index], "params": members} for index, members in by_group.items()]
            states = [optimizer.state.get(weight, {}) for members in by_group.values() for weight in members]
            arguments = (view, round_groups, states)
            if self.call.is_due():
                self.call.run(_update, step, arguments, {}, f"a set of {len(states)} parameters")
            else:  # an earlier round has failed to compile
                _update(step, *arguments)

    def _ready_weights(self) -> list[list[Tensor]] | None:
        """Each group's parameters that have gradients. None if torch's own step is needed, as to create the state."""
        found = []
        for group in self._optimizer.param_groups:
            found.append(weights := [weight for weight in group["params"] if weight.grad is not None])
            for weight in weights:
                if weight.grad.is_sparse or weight.is_complex():
                    self.call.fall_back("it has sparse or complex gradients")
                    return None
                if not has_state(self._optimizer, group, self._optimizer.state.get(weight, {})):
                    return None
        return found


def _obstacle(optimizer: Optimizer) -> str | None:
    """Why this optimizer's step must be left as it is, if it must."""
    name = type(optimizer).__name__
    if type(optimizer) is not getattr(torch.optim, name, None) or name not in _COMPILABLE:
        return _OBSTACLES.get(name, "it is not one of torch's own optimizers, so its step is unknown")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "it is differentiable"
    return _WRAPPED if optim.has_foreign_step(optimizer) or optim.has_foreign_class_step(optimizer) else None


def _with_tensors(group: Group, scheduled: tuple[str, ...]) -> Group:
    """A copy of the group in which whatever schedulers change is a tensor, and so an input of the graph."""
    if not group["params"]:
        return group
    device = group["params"][0].device
    dtype = torch.float64 if abilities(device).has_float64 else torch.float32

    def scalar(value: float | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        # It must be where the step counters are. A device takes a scalar on the host without a sync.
        return torch.full((), value, dtype=dtype, device=device if group.get("capturable") else "cpu")

    copy = {**group, "lr": scalar(group["lr"]), "foreach": False}  # the foreach steps reject tensors
    if "betas" in group:
        copy["betas"] = tuple(map(scalar, group["betas"]))
    return copy | {name: scalar(group[name]) for name in scheduled if group.get(name)}


def _update(step: Step, view: type[OptimizerView], groups: list[Group], states: list[State]) -> None:
    weights = [weight for group in groups for weight in group["params"]]
    step(view(groups, dict(zip(weights, states, strict=True))))
