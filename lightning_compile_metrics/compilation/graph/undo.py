"""Takes back what a failed call has done to its module, so that the eager call in its place is the only one."""

import copy

from torch import nn

from . import memory
from .tensors import RandomState, accelerators

_TORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}


class Snapshot:
    """Of the buffers, the attributes and the lists and dicts among those, and the random state."""

    def __init__(self, module: nn.Module) -> None:
        buffers = [buffer for buffer in module.buffers() if not nn.parameter.is_lazy(buffer)]
        devices = accelerators([*buffers, *module.parameters()])
        self.is_whole = memory.has_room(sum(buffer.numel() * buffer.itemsize for buffer in buffers), devices)
        self._buffers = [(buffer, buffer.detach().clone()) for buffer in buffers if self.is_whole]
        self._random_state = RandomState(devices)
        # A lazy layer cannot be made lazy again.
        parts = [part for part in module.modules() if not isinstance(part, nn.modules.lazy.LazyModuleMixin)]
        self._attributes = [(part, {k: v for k, v in vars(part).items() if k not in _TORCHS_OWN}) for part in parts]
        values = [value for _, attributes in self._attributes for value in attributes.values()]
        self._containers = [(value, copy.copy(value)) for value in values if type(value) in (list, dict, set)]

    def restore(self) -> None:
        self._random_state.restore()
        for buffer, before in self._buffers:
            if buffer.shape == before.shape:
                buffer.data.copy_(before)  # unseen, since an earlier call's backward pass may need that value
        for part, attributes in self._attributes:
            for name in vars(part).keys() - attributes.keys() - _TORCHS_OWN:
                del vars(part)[name]
            vars(part).update(attributes)
        for container, before in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
