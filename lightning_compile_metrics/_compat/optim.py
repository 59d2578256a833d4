"""torch.optim's private names."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]
State = dict[str, Any]
Step = Callable[..., object]


class Part:
    """Some weights with their state, as a stock `step` needs them.

    Dynamo ties a real optimizer's graph to its very tensors. This is a plain object, so its graph fits any like them.
    """

    def __init__(self, gather: Step, param_groups: list[Group], state: dict[Tensor, State]) -> None:
        self._gather, self.param_groups, self.state = gather, param_groups, state

    def _init_group(self, *args: object) -> object:
        return self._gather(self, *args)

    def _cuda_graph_capture_health_check(self) -> None:
        """A compiled step is never captured by the user."""

    _accelerator_graph_capture_health_check = _cuda_graph_capture_health_check


def bare_step(optimizer: Optimizer) -> Step:
    """The class's `step` without its wrappers for hooks and grad mode, which break the graph."""
    return inspect.unwrap(type(optimizer).step)


def bare_gather(optimizer: Optimizer) -> Step:
    """The class's method that lists a group's tensors for its `step`, without dynamo's mark to leave it out."""
    return inspect.unwrap(type(optimizer)._init_group)  # type: ignore[attr-defined]


def with_step_hooks(step: Step) -> Step:
    """Run the optimizer's pre and post hooks around `step(optimizer, ...)`, as a stock `step` does."""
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


def count_step(counters: list[Tensor]) -> None:
    one = torch.ones((), dtype=counters[0].dtype, device=counters[0].device)  # a number would be wrapped for each
    torch._foreach_add_(counters, one, alpha=1)


def mark_stepped(optimizer: Optimizer) -> None:
    vars(optimizer)["_opt_called"] = True
