"""What a custom `update` can change outside its metric: variables, networks and random generators."""

import logging
import math
import numbers
import random
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._devices import abilities
from ..._patch import Patches
from .adapter import copy_of_state
from .copies import is_network

_ITEMS = 50
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


class Outside:
    """The objects within reach of a metric's methods: class attributes, closures, module globals and networks."""

    def __init__(self, nodes: list[Metric], networks: WeakSet[nn.Module]) -> None:
        self._nodes, self._networks = nodes, networks
        held: list[object] = []
        variables: list[object] = []
        for node in nodes:
            held += [value for name, value in vars(node).items() if name not in compat.base_metric_attributes()]
            for cls in type(node).__mro__:
                if issubclass(cls, Metric) and not cls.__module__.startswith("torchmetrics."):
                    variables += vars(cls).values()
        reached = {id(value): value for value in (*held, *variables)}
        functions = [value for value in reached.values() if isinstance(value, FunctionType)]
        for function in functions:  # it grows by the functions in their closures
            enclosed = _enclosed_by(function)
            functions += [value for value in enclosed if isinstance(value, FunctionType) and id(value) not in reached]
            reached.update({id(value): value for value in (*enclosed, *function.__globals__.values())})
        self.generators = [value for value in reached.values() if type(value) in _GENERATORS]
        networks.update(filter(is_network, reached.values()))
        for value in held:  # changes to these are the metric's own
            reached.pop(id(value), None)
        self._variables = list(reached.values())

    def outline(self) -> set[Hashable]:
        """A summary from which something is missing after an update that has changed a variable or a parameter."""
        return {(id(value), _outline(value, 2)) for value in (*self._variables, *self._layers())}

    def moment(self, devices: Iterable[torch.device]) -> "Moment":
        return Moment(
            self.generators, self._layers(), [device for device in devices if abilities(device).has_generator]
        )

    def _layers(self) -> list[nn.Module]:
        for node in self._nodes:  # the user may have replaced one
            self._networks.update(filter(is_network, node.children()))
        return [layer for network in self._networks for layer in network.modules() if not isinstance(layer, Metric)]


class Moment:
    """The random state and the networks' buffers before an update, so that a second run sees the same ones."""

    def __init__(self, generators: list[object], layers: list[nn.Module], devices: list[torch.device]) -> None:
        self._generators, self._devices = [torch.default_generator, random, np.random, *generators], devices
        self._random_state = self._saved_random_state()
        self._buffers = [(layer, _copies(vars(layer)[compat.BUFFERS])) for layer in layers]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Go back to the moment. Nothing that is drawn, or written to a buffer, outlasts the block."""
        with Patches() as patches:
            for restore in self._saved_random_state():
                patches.callback(restore)
            for restore in self._random_state:
                restore()
            for layer, buffers in self._buffers:
                patches.set(layer, compat.BUFFERS, _copies(buffers))
            yield

    def _saved_random_state(self) -> list[Callable[[], object]]:
        saved = list(map(_saved_generator, self._generators))
        for device in self._devices:
            module = torch.get_device_module(device)
            saved.append(partial(module.set_rng_state, module.get_rng_state(device), device))
        return saved


def _saved_generator(generator: object) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())  # type: ignore[attr-defined]
    return partial(generator.set_state, generator.get_state())  # type: ignore[attr-defined]


def _copies(buffers: dict[str, object]) -> dict[str, object]:
    return {name: copy_of_state(buffer) for name, buffer in buffers.items()}


def _enclosed_by(function: FunctionType) -> list[object]:
    found = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it has no value yet
            found.append(cell.cell_contents)
    return found


def _outline(value: object, depth: int) -> Hashable:
    if isinstance(value, numbers.Number | str):
        return repr(value)
    if isinstance(value, np.ndarray) or (type(value) is Tensor and value.is_cpu and value.layout == torch.strided):
        return repr(value.tolist()) if math.prod(value.shape) <= _ITEMS else id(value)
    if not depth or isinstance(value, (type, ModuleType, FunctionType, Metric, logging.Logger, *_GENERATORS)):
        return id(value)
    if isinstance(value, nn.Module):  # `Moment` looks after its buffers
        attributes = [part for name, part in vars(value).items() if name not in compat.MODULE_INTERNALS]
        return _outline(attributes, depth), *map(compat.changes_in_place, value.parameters(recurse=False))
    parts = value if isinstance(value, dict | list | set | deque) else getattr(value, "__dict__", {})
    items = parts.values() if isinstance(parts, dict) else parts
    return len(parts), *(_outline(item, depth - 1) for item in islice(items, _ITEMS))
