"""Finds, by watching a step, the inner modules that it calls outside any target."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from ..._compat import autograd
from ..patches import MethodPatch
from ..session import Session
from .selection import Selection, Target
from .shallow_copies import shallow_copy_in_call
from .tree import has_forward, has_weights, is_layer, walk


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
            is_candidate = module not in taken and has_forward(module) and has_weights(module)
            if is_candidate and selection.is_whole(module) and selection.allows(target):
                yield MethodPatch(module, "forward", partial(self._watch, target))

    def _watch(self, target: Target, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if (clone := shallow_copy_in_call(module := target.owners[0])) is not None:
            return clone.forward(*args, **kwargs)
        if not self._session.is_open or self._depth or autograd.backward_pass() >= 0:
            return original(*args, **kwargs)
        if is_layer(module):
            self.layers.add(module)
        else:
            self.found.append(target)
        with self:
            return original(*args, **kwargs)
