"""Takes back what a compiled call has done, so that an eager call in its place is the only one."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._compat import autograd
from ..tensors import RandomState, accelerators, is_large

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"_buffers"}


class Undo:
    """Copies of some tensors and of the random state."""

    def __init__(self, tensors: Sequence[Tensor], devices: tuple[torch.device, ...]) -> None:
        self.copies = dict(zip(tensors, autograd.copies_of(tensors), strict=True))
        self.random_state = RandomState(devices)

    def restore(self) -> None:
        self.random_state.restore()
        for tensor, before in self.copies.items():
            # Some are copied only as a precaution, and may be read-only or expanded.
            if tensor.layout == torch.strided and tensor.shape == before.shape and not _is_same(tensor, before):
                tensor.data.copy_(before)  # unseen by autograd, since a pending backward pass may need that value


class ModuleSnapshot:
    """A copy of a module's buffers, attributes and random state, restored when a compiled call fails."""

    def __init__(self, module: nn.Module) -> None:
        buffers = [buffer for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)]
        self._large = list(filter(is_large, buffers))
        self._versions = autograd.versions(self._large)
        small = [buffer for buffer in buffers if not is_large(buffer)]
        self._undo = Undo(small, accelerators([*buffers, *module.parameters()]))
        # A lazy layer cannot be made lazy again.
        parts = [part for part in module.modules() if not isinstance(part, nn.modules.lazy.LazyModuleMixin)]
        self._attributes = {part: {k: v for k, v in vars(part).items() if k not in _MODULE_INTERNALS} for part in parts}
        values = [value for attributes in self._attributes.values() for value in attributes.values()]
        self._containers = [(value, copy.copy(value)) for value in values if type(value) in (list, dict, set)]

    @property
    def is_complete(self) -> bool:
        """Large buffers are not copied, so a call that has changed one cannot be taken back."""
        return autograd.versions(self._large) == self._versions

    def restore(self) -> None:
        self._undo.restore()
        for part, attributes in self._attributes.items():
            for name in vars(part).keys() - attributes.keys() - _MODULE_INTERNALS:
                del vars(part)[name]
            vars(part).update(attributes)
        for container, before in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)


def _is_same(tensor: Tensor, before: Tensor) -> bool:
    return 0 in tensor.stride() or torch.equal(tensor, before)
