"""Small programs that `torch.compile` gets wrong unaided. They show whether our repairs hold on an untested torch."""

import functools
import random
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import dynamo
from .._patch import Patches
from .graph.backend import Compiled
from .graph.interruptions import held_back


def check_autograd(compiled: Compiled) -> None:
    """Raise if an unused output, a second derivative or a buffer write differs from eager mode."""
    with held_back():
        torch.testing.assert_close(_train(functools.partial(compiled.run, _probe)), _train(_probe))


def check_graph_breaks() -> None:
    """Raise if a graph freezes Python state. A patch of dynamo can find its name, and still no longer be called."""
    with Patches() as patches, held_back():
        dynamo.break_at_known_faults(patches)
        settings = dynamo.SETTINGS.apply(falls_back=False, may_break=True)
        patches.callback(dynamo.SETTINGS.restore, settings)
        found = _train_with_state(dynamo.compile_without_trace(_reads_state, {"backend": "aot_eager"}))
    torch.testing.assert_close(found, _train_with_state(_reads_state))


def _probe(x: Tensor, used: Tensor, unused: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
    """What compiled autograd gets wrong unaided: an output that goes unused, and a buffer that is overwritten."""
    hidden = (x * used * buffer.clone()).tanh()
    buffer.add_(1)
    return hidden.sum(), x * unused


def _train(forward: Callable[..., Any]) -> list[Tensor | None]:
    """The gradients and the buffer after a backward pass and a second derivative."""
    x, used, unused = (nn.Parameter(torch.ones(2)) for _ in range(3))
    buffer = torch.ones(2)
    forward(x, used, unused, buffer)[0].backward()
    torch.autograd.grad(forward(x, used, unused, buffer)[0], x, create_graph=True)[0].sum().backward()
    return [used.grad, unused.grad, buffer]


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, state: SimpleNamespace) -> Tensor:
        context.state = state
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.state.factor, None


@functools.cache
def _cached_ones() -> Tensor:
    return torch.ones(2)


def _reads_state(x: Tensor, state: SimpleNamespace) -> Tensor:
    hidden = x * state.generator.random()
    hidden = hidden * _cached_ones()
    hidden = hidden * 2
    hidden.register_hook(lambda gradient: gradient * state.factor)
    return _Scaled.apply(hidden.tanh(), state).sum()


def _train_with_state(forward: Callable[..., Any]) -> Tensor | None:
    """The gradient after two steps, in which the state changes between the forward and the backward pass."""
    x, state = nn.Parameter(torch.ones(2)), SimpleNamespace(generator=random.Random(0), factor=1)
    _cached_ones.cache_clear()
    _cached_ones().div_(2)
    for _ in range(2):
        loss = forward(x, state)
        state.factor += 1
        loss.backward()
    return x.grad
