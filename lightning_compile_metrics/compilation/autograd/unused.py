"""What lies behind an unused output. Eager autograd never goes there, and a compiled graph sends it "no gradient".

Built-in operations pass that on. A custom function would get zeros instead, and a tensor's hooks None.
"""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge

from ..._compat import autograd
from ..._compat.autograd import Gradients
from ..tensors import needs_gradient


def pass_by(inputs: Iterable[Tensor]) -> None:
    """For the running backward pass, have all that these inputs come from do nothing unless a gradient arrives."""
    tensors = list(filter(needs_gradient, inputs))
    waiting: list[Node | None] = [get_gradient_edge(tensor).node for tensor in tensors]
    seen = set[Node]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (child for child, _ in node.next_functions)
            if (weight := getattr(node, "variable", None)) is not None and not node.next_functions:
                tensors.append(weight)
            elif isinstance(node, BackwardCFunction):
                autograd.after_this_pass(node.register_hook(_nothing_for_nothing).remove)
    for tensor in tensors:
        for hooks, guard in zip(autograd.hooks_of(tensor), (_if_there_is_one, _if_it_has_one), strict=True):
            for key, hook in list(hooks.items()):
                if not (isinstance(hook, partial) and hook.func is guard):
                    hooks[key] = partial(guard, hook)
                    autograd.after_this_pass(partial(_put_back, hooks, key, hook))


def _nothing_for_nothing(results: Gradients, given: Gradients) -> tuple[None, ...] | None:
    return (None,) * len(results) if all(gradient is None for gradient in given) else None


def _if_there_is_one(hook: Callable[[Tensor], object], gradient: Tensor | None) -> object:
    return None if gradient is None else hook(gradient)


def _if_it_has_one(hook: Callable[[Tensor], object], weight: Tensor) -> object:
    return None if weight.grad is None else hook(weight)


def _put_back(hooks: autograd.Hooks, key: int, hook: Callable[..., object]) -> None:
    if key in hooks:
        hooks[key] = hook
