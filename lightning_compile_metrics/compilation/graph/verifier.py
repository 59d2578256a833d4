"""Runs of a new graph on copies of its first inputs. They repeat none of the user's Python, and leave no trace."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import autograd
from ..._compat.inductor import Runnable
from ..autograd.lineage import Lineage
from ..autograd.traced import Traced
from . import comparison
from .comparison import GRADIENT, Results
from .tensors import RandomState, Seconds, Surroundings, copy_of, needs_gradient, now, stays_until_backward

_LARGE = 2**20
_TIMING_SECONDS, _TIMING_RUNS = 0.2, 5


class Probe(NamedTuple):
    """What an eager forward shows."""

    lineage: Lineage
    draws_random_numbers: bool
    unsaved: list[int]
    """The inputs, most weights aside, that eager autograd does not keep. The user is free to change them afterwards."""
    memory: int
    """Roughly the bytes that a check needs."""


class Rehearsal:
    def __init__(self, traced: Traced, inputs: Sequence[object], around: Surroundings, in_autocast: bool) -> None:
        """`in_autocast` says whether the backward pass is."""
        self._traced, self._inputs, self._around, self._in_autocast = traced, inputs, around, in_autocast
        self._seeds = itertools.count(1)

    def probe(self) -> Probe:
        """It keeps no activations, so it fits wherever the real call does."""
        saved: set[int] = set()
        sizes: list[int] = []

        def drop(tensor: Tensor) -> None:
            if (memory := autograd.memory_id(tensor)) in given:
                saved.add(memory)
            else:
                sizes.append(_bytes(tensor))

        with self._around.again(), torch.autograd.graph.saved_tensors_hooks(drop, lambda _: torch.empty(0)):
            inputs, random_state = self._copies(), RandomState(self._around.devices)
            given = {
                autograd.memory_id(value): index for index, value in enumerate(inputs) if isinstance(value, Tensor)
            }
            outputs = self._traced.pure(*inputs)
            unsaved = [i for m, i in given.items() if m not in saved and not stays_until_backward(self._inputs[i])]
            results = [*outputs, *(value for i, value in enumerate(inputs) if needs_gradient(value) or self._is_own(i))]
            memory = sum(sizes) + 2 * sum(map(_bytes, results))
            return Probe(Lineage(inputs, outputs), random_state.has_moved(), unsaved, memory)

    def guess(self) -> Probe:
        """For a graph that cannot be run once more: from the fake tensors with which it was traced."""
        traced = self._traced
        return Probe(Lineage(traced.examples, traced.outputs), True, [], 0)

    def run(self, function: Runnable, noise: float = 0.0) -> tuple[Results, Seconds]:
        """The outputs, changed inputs and gradients by name, and the seconds that they took."""
        traced, devices = self._traced, self._around.devices
        with self._around.again():
            inputs = self._copies(noise)
            started = now(devices)
            outputs = function(*inputs)
            forward, backward = now(devices) - started, 0.0
            results = {name: _plain(value) for name, value in zip(traced.names, outputs, strict=True)}
        for index, value in enumerate(inputs):
            if self._is_own(index) and not needs_gradient(value):
                results[f"the new value of {traced.name_of(index)} (input {index})"] = value
        roots = [value for value in outputs if isinstance(value, Tensor) and value.grad_fn]
        leaves = {
            index: value for index, value in enumerate(inputs) if isinstance(value, Tensor) and value.requires_grad
        }
        if roots and leaves:
            seeds = [_noise_like(root, seed) for seed, root in enumerate(roots)]
            with self._around.again(with_autocast=self._in_autocast):
                started = now(devices)
                gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
                backward = now(devices) - started
            for index, gradient in zip(leaves, gradients, strict=True):
                results[f"{GRADIENT}{traced.name_of(index)} (input {index})"] = gradient
        return results, Seconds(forward, backward)

    def differences(self, eager: Results, compiled: Runnable) -> dict[str, str]:
        tensors = [value for value in (*self._inputs, *eager.values()) if isinstance(value, Tensor)]
        dtype = comparison.coarsest(
            [*(t.dtype for t in tensors), *self._traced.dtypes, *self._around.autocast.values()]
        )
        return comparison.differences(
            eager, self.run(compiled)[0], dtype, lambda noise: self.run(self._traced.pure, noise)[0]
        )

    def eager_seconds(self, first: Seconds) -> Seconds:
        """A first run is slow, so short ones are repeated."""
        times: list[Seconds] = []
        while len(times) < _TIMING_RUNS and sum(map(sum, [first, *times])) < _TIMING_SECONDS:
            times.append(self.run(self._traced.pure)[1])
        return Seconds(*map(statistics.median, zip(*(times or [first]), strict=True)))

    def _is_own(self, index: int) -> bool:
        """Whether a run needs a copy. Batch norm changes its statistics unseen, so only weights are trusted."""
        value = self._inputs[index]
        is_weight = isinstance(value, nn.Parameter) and (value.requires_grad or _bytes(value) > _LARGE)
        return isinstance(value, Tensor) and (index in self._traced.written or not is_weight)

    def _copies(self, noise: float = 0.0) -> list[object]:
        copies = list(self._inputs)
        for index, value in enumerate(copies):
            if isinstance(value, Tensor):
                copy = copy_of(value.detach()) if noise or self._is_own(index) else value.detach()
                if noise and copy.is_floating_point() and copy.ndim and 0 not in copy.stride():
                    copy.copy_(copy * (1 + noise * _noise_like(copy, -next(self._seeds))))
                copies[index] = copy.requires_grad_(value.requires_grad and self._traced.is_differentiable)
        return copies


def _plain(value: object) -> object:
    """A copy, since the backward pass of a CUDA graph may overwrite an output."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def _bytes(value: object) -> int:
    return value.numel() * value.itemsize if isinstance(value, Tensor) else 0


def _noise_like(tensor: Tensor, seed: int) -> Tensor:
    device = tensor.device if tensor.is_cuda else torch.device("cpu")
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device=device).to(tensor.device)
