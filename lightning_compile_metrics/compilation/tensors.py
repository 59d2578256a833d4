"""Copies of a graph's inputs, and the state around it that a second run must share with the first."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from .._compat import autograd
from .._devices import abilities

_SMALL_WEIGHT = 1 << 16
_LARGE_BYTES = 1 << 20
_NOISE_PERIOD = 8191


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


def bytes_of(value: object) -> int:
    return value.numel() * value.itemsize if isinstance(value, Tensor) else 0


def is_large(value: object) -> bool:
    """Whether a tensor is too large to be copied merely as a precaution."""
    return bytes_of(value) > _LARGE_BYTES


def is_parameter(value: object) -> bool:
    """FSDP gives a module views of one flat parameter in place of its own."""
    return isinstance(value, Tensor) and isinstance(autograd.base(value), nn.Parameter)


def stays_until_backward(value: object) -> bool:
    """A parameter, as a rule. But a step may move an average's small tensors, or clamp a temperature."""
    if not (isinstance(value, Tensor) and is_parameter(value)):
        return False
    return autograd.base(value).numel() > (1 if value.requires_grad else _SMALL_WEIGHT)


def noise_like(tensor: Tensor, seed: int) -> Tensor:
    """Normal noise that draws from no generator of the user's. A short pattern, alike in all types, is repeated."""
    count, generator = tensor.numel(), torch.Generator().manual_seed(seed)
    pattern = torch.randn(min(count, _NOISE_PERIOD), generator=generator, dtype=torch.float32, device="cpu")
    return pattern.to(tensor).repeat(count // _NOISE_PERIOD + 1)[:count].view(tensor.shape)


def accelerators(values: Iterable[object]) -> tuple[torch.device, ...]:
    """The devices of these tensors that have random generators of their own."""
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return tuple(device for device in devices if abilities(device).has_generator)


class RandomState:
    """The state of the random generators of the CPU and some accelerators. Reading it causes no host-device sync."""

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self._devices = devices
        self._states = [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]

    def has_moved(self) -> bool:
        return not all(map(torch.equal, self._states, RandomState(self._devices)._states))  # noqa: SLF001

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


class ForwardSettings:
    """The settings under which a graph's forward runs: grad mode, autocast, default dtype and attention kernels.

    Dynamo runs a graph only under those that it was traced with. `Graph` sees to that for the attention kernels.
    """

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self.devices, self._has_gradients, self._dtype = devices, torch.is_grad_enabled(), torch.get_default_dtype()
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
        self.autocast = {k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds}
        self.attention_kernels = autograd.attention_kernels()

    @contextmanager
    def again(self, random_state: RandomState | None = None, with_autocast: bool = True) -> Iterator[None]:
        """For a run that leaves the generators, autocast's cache and a checkpoint's count of tensors as they are."""
        with ExitStack() as stack:
            stack.callback(RandomState(self.devices).restore)
            if random_state is not None:
                random_state.restore()
            stack.callback(_leave_autocast_until, _autocast_depth())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            stack.enter_context(sdpa_kernel(self.attention_kernels))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, with_autocast and dtype is not None, False))
            yield


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _leave_autocast_until(depth: int) -> None:
    """A traced graph that raises never leaves its `autocast` blocks, and torch would keep stale casts of weights."""
    while _autocast_depth() > depth:
        torch.autocast_decrement_nesting()
