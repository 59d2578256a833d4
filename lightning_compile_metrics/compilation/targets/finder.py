"""Finds, by watching a step, the modules that it calls outside any target: an inner module, or a large loss."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ..._compat import autograd
from ..inputs import tensors_in
from ..patches import MethodPatch
from ..session import Session
from .selection import Selection, Target
from .shallow_copies import shallow_copy_in_call
from .tree import has_forward, has_weights, is_layer, walk

_LARGE_LOSS = 2**18
"""From this many scores on, fusing a loss saves more than its compiled call costs."""


class TargetFinder:
    """Wraps the `forward` of each module for a step. A target's call runs `with` the finder, which then looks away."""

    def __init__(self, session: Session) -> None:
        self._session, self._depth = session, 0
        self.found: list[Target] = []
        self.layers: set[nn.Module] = set()
        """Those that were called outside any target, and are too small to be one."""

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1

    def watchers(self, root: nn.Module, selection: Selection) -> Iterator[MethodPatch]:
        taken = {root, *(owner for target in selection.targets for owner in target.owners)}
        for name, module in walk("", root):
            target = Target(name, [module])
            if module not in taken and has_forward(module) and selection.is_whole(module) and selection.allows(target):
                yield MethodPatch(module, "forward", partial(self._watch, target))

    def _watch(self, target: Target, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if (clone := shallow_copy_in_call(module := target.owners[0])) is not None:
            return clone.forward(*args, **kwargs)
        if not self._session.is_open or self._depth or autograd.backward_pass() >= 0:
            return original(*args, **kwargs)
        with self:
            result = original(*args, **kwargs)
        if not has_weights(module):
            is_large = any(value.numel() >= _LARGE_LOSS for _, value in tensors_in((args, kwargs)))
            if is_large and isinstance(result, Tensor) and result.ndim == 0 and result.requires_grad:
                self.found.append(target)
        elif is_layer(module):
            self.layers.add(module)
        else:
            self.found.append(target)
        return result
