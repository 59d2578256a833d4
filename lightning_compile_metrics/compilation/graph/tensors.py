"""Copies of a graph's inputs, and the state around it that a second run must share with the first."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

_SMALL_WEIGHT = 1 << 16


class Seconds(NamedTuple):
    forward: float
    backward: float


def copy_of(tensor: Tensor) -> Tensor:
    """A clone with the same strides, which a compiled graph relies on."""
    copy = tensor.clone()
    if tensor.layout != torch.strided or copy.stride() == tensor.stride() or not tensor.numel():
        return copy
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def with_marks(tensor: Tensor, source: Tensor) -> Tensor:
    """torch notes on a graph's output which of its sizes vary, for the graph after a break."""
    vars(tensor).update(vars(source))
    return tensor


def needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def accelerators(values: Iterable[object]) -> tuple[torch.device, ...]:
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return tuple(device for device in devices if device.type not in ("cpu", "meta", "xla"))


def now(devices: Iterable[torch.device]) -> float:
    """The time at which the devices have finished their work."""
    for device in devices:
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class RandomState:
    """Of the CPU and some accelerators. Reading it does not wait for them."""

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self._devices = devices
        self._states = [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]

    def has_moved(self) -> bool:
        return not all(map(torch.equal, self._states, RandomState(self._devices)._states))  # noqa: SLF001

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


class Surroundings:
    """Grad mode and autocast as they are now. Dynamo runs a graph only under those that it was traced with."""

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self.devices, self._has_gradients = devices, torch.is_grad_enabled()
        kinds = [kind for kind in {"cpu", *(d.type for d in devices)} if torch.amp.is_autocast_available(kind)]
        self.autocast = {k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds}

    @contextmanager
    def again(self, random_state: RandomState | None = None, with_autocast: bool = True) -> Iterator[None]:
        """For a run that leaves the generators, autocast's cache and a checkpoint's count of tensors as they are."""
        with ExitStack() as stack:
            stack.callback(RandomState(self.devices).restore)
            if random_state is not None:
                random_state.restore()
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, with_autocast and dtype is not None, False))
            yield


def stays_until_backward(value: object) -> bool:
    """A weight, as a rule. But a step may move an average's small tensors, or clamp a temperature, after the call."""
    if not isinstance(value, torch.nn.Parameter):
        return False
    return value.numel() > (1 if value.requires_grad else _SMALL_WEIGHT)
