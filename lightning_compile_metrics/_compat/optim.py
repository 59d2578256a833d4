"""torch.optim's private names."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

NEEDED = ("optim.Optimizer.profile_hook_step", "_foreach_add_")

Group = dict[str, Any]
State = dict[str, Any]
Step = Callable[..., object]


class OptimizerView:
    """Some of an optimizer's parameters, with their hyperparameters and state. See `view_class`.

    Dynamo ties the graph of a real optimizer to its very tensors. A view is a plain object, so its graph fits any
    tensors of the same shapes.
    """

    step: Step

    def __init__(self, param_groups: list[Group], state: Mapping[Tensor, State], defaults: Group | None = None) -> None:
        self.param_groups, self.state, self.defaults = param_groups, state, defaults


@functools.cache
def view_class(kind: type[Optimizer]) -> type[OptimizerView]:
    """A view with the methods of `kind`, but not their wrappers for hooks, grad mode and dynamo."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    unwrapped = {name: inspect.unwrap(method) for name, method in methods if not name.startswith("__")}
    return type(f"{kind.__name__}View", (OptimizerView,), unwrapped)


def with_step_hooks(step: Step) -> Step:
    """Run the optimizer's pre and post hooks around `step(optimizer, ...)`, as torch's own `step` does."""
    return Optimizer.profile_hook_step(step)


def has_foreign_class_step(optimizer: Optimizer) -> bool:
    """Whether anything but torch is among the layers of the class's `step`. `functools.wraps` keeps the globals."""
    step: object = type(optimizer).step
    while step is not None:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return True
        step = getattr(step, "__wrapped__", None)
    return False


def has_foreign_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced the instance's `step`."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    )


def keep_schedulers_informed(optimizer: Optimizer) -> None:
    """Schedulers warn about, or wrap again, a `step` without this mark."""
    vars(optimizer)["step"]._wrapped_by_lr_sched = True


def mark_stepped(optimizer: Optimizer) -> None:
    """Without this mark, a scheduler warns that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def count_step(counters: list[Tensor]) -> None:
    torch._foreach_add_(counters, 1)
