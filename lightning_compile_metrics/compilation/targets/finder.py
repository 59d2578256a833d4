"""Finds, by watching a step, the model's work that no target covers: `encode`, an inner module, or a large loss."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from ..._compat import autograd
from ..inputs import leaves
from ..patches import MethodPatch
from ..session import Session
from .selection import HOOK, Selection, Target
from .shallow_copies import shallow_copy_in_call
from .tree import has_forward, has_weights, is_base_class, is_layer, walk

_MOST_REPEATS = 4
"""A method that calls one module more often is a loop, as for sampling, which dynamo would unroll."""
_LARGE_LOSS = 2**18
"""From this many scores on, fusing a loss saves more than its compiled call costs."""


@dataclass
class _Visit:
    """What a watched method has called."""

    calls: Counter[nn.Module] = field(default_factory=Counter)
    inner: list[Target] = field(default_factory=list)


class TargetFinder:
    """Wraps the model's methods for a step, and notes those that did tensor work outside the known targets.

    A known target's call runs `with` the finder, which does not look into it.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._visits = [_Visit()]
        self._target_calls = self._open_target_calls = 0

    def __enter__(self) -> None:
        self._target_calls += 1
        self._open_target_calls += 1

    def __exit__(self, *error: object) -> None:
        self._open_target_calls -= 1

    def watchers(self, root: nn.Module, selection: Selection) -> Iterator[MethodPatch]:
        taken = {(owner, target.method) for target in selection.targets for owner in target.owners}
        methods: dict[type, list[str]] = {}
        for name, module in walk("", root):
            if type(module) not in methods:
                methods[type(module)] = _methods(module)
            if not name or not selection.is_whole(module):
                continue
            for method in methods[type(module)]:
                target = Target(name if method == "forward" else f"{name}.{method}", [module], method)
                if (module, method) not in taken and (method == "forward" or has_weights(module)):
                    yield MethodPatch(module, method, partial(self._watch, target, selection.allows(target)))

    def take_findings(self) -> list[Target]:
        found, self._visits = self._visits[0].inner, [_Visit()]
        return found

    def _watch(
        self, target: Target, is_allowed: bool, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        session, module = self._session, target.owners[0]
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if (clone := shallow_copy_in_call(module)) is not None:
            return clone.forward(*args, **kwargs)
        if not session.is_open or self._open_target_calls or autograd.backward_pass() >= 0:
            return original(*args, **kwargs)
        outer, target_calls = self._visits[-1], self._target_calls
        self._visits.append(visit := _Visit())
        try:
            result = original(*args, **kwargs)
        finally:
            self._visits.pop()
        outer.calls += visit.calls + Counter([module] if target.method == "forward" and has_weights(module) else [])
        if is_allowed and self._target_calls == target_calls:  # or the work is a target's already
            if max(visit.calls.values(), default=0) <= _MOST_REPEATS and _is_worth_it(
                target, visit, args, kwargs, result
            ):
                outer.inner.append(target._replace(parts=() if target.method == "forward" else tuple(visit.calls)))
            else:
                outer.inner += visit.inner
        return result


def _methods(module: nn.Module) -> list[str]:
    """Those that the model's authors wrote."""
    classes = type(module).__mro__
    inherited = {
        name for cls in classes if is_base_class(cls) or cls.__module__.startswith("torch.") for name in vars(cls)
    }
    names = {name for cls in classes for name in vars(cls)} - inherited - {"generate"}
    functions = [name for name in sorted(names) if inspect.isfunction(inspect.getattr_static(type(module), name))]
    return ["forward"] * has_forward(module) + [
        n for n in functions if not n.startswith("__") and not HOOK.fullmatch(n)
    ]


def _is_worth_it(
    target: Target, visit: _Visit, args: tuple[object, ...], kwargs: dict[str, object], result: object
) -> bool:
    module = target.owners[0]
    inputs = [value for _, value in (*leaves(args), *leaves(kwargs)) if isinstance(value, Tensor)]
    if not has_weights(module):
        is_loss = isinstance(result, Tensor) and result.ndim == 0 and result.requires_grad
        return is_loss and any(value.requires_grad and value.numel() >= _LARGE_LOSS for value in inputs)
    if target.method == "forward":
        return not is_layer(module)
    # A step may also call a getter, or an update of averaged weights.
    outputs = [value for _, value in leaves([result]) if isinstance(value, Tensor)]
    has_gradient = any(output.grad_fn and all(output is not value for value in inputs) for output in outputs)
    return bool(inputs) and (bool(visit.calls) or has_gradient)
