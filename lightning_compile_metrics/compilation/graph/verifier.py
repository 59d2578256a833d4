"""Runs of a graph on copies of its inputs. They repeat none of the user's Python, and leave no trace."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import autograd
from ..._compat.inductor import Runnable
from ..autograd.lineage import Lineage
from ..autograd.traced import Traced
from ..tensors import (
    ForwardSettings,
    RandomState,
    bytes_of,
    copy_of,
    noise_like,
    stays_until_backward,
    synchronized_time,
)
from . import comparison
from .comparison import GRADIENT, Difference, Digests, digest

# The noise of successive disturbed runs, in units of rounding. Rounding rarely flips a ReLU, which then moves all
# gradients before it by percents. Only more noise is likely to show such a flip too.
_NOISES = (16, 16, 128, 256)
_GENTLE_RUNS = 2


class Probe(NamedTuple):
    """What an eager forward shows."""

    lineage: Lineage
    draws_random_numbers: bool
    unsaved: list[int]
    """The inputs, most parameters aside, that eager autograd does not keep. The user may change them afterwards."""
    outsized: list[int]
    """Those of `unsaved` that are larger than all that eager autograd keeps, such as a frozen backbone's images."""
    memory: int
    """Roughly the bytes that verification needs."""


class GraphVerifier:
    """Compares a graph's compiled form with the traced graph, run eagerly, on one set of inputs.

    Args:
        in_autocast: Whether to run the backward pass under autocast.
    """

    def __init__(self, traced: Traced, inputs: Sequence[Any], settings: ForwardSettings, in_autocast: bool) -> None:
        self._traced, self._inputs, self._settings, self._in_autocast = traced, inputs, settings, in_autocast
        # `pure` leaves the copied inputs alone, and one of them may be most of the model's memory.
        self._changed = {*traced.may_change(inputs)} - {*traced.copied}
        self._seeds = itertools.count(1)
        self.seconds = 0.0
        """Of the last run, forward and backward."""

    def probe(self) -> Probe:
        """It keeps no activations, so it fits wherever the real call does."""
        traced = self._traced
        sizes: dict[int, int] = {}
        activations: list[int] = []

        def drop(tensor: Tensor) -> None:
            if (index := given.get(autograd.memory_id(tensor))) is None:
                activations.append(bytes_of(tensor))
            else:
                sizes[index] = 0 if stays_until_backward(self._inputs[index]) else bytes_of(tensor)

        with self._settings.again(), torch.autograd.graph.saved_tensors_hooks(drop, lambda _: torch.empty(0)):
            inputs, random_state = self._copies(), RandomState(self._settings.devices)
            given = {autograd.memory_id(value): i for i, value in enumerate(inputs) if isinstance(value, Tensor)}
            outputs = traced.pure(*inputs)
            lineage, draws_random_numbers = Lineage(inputs, outputs), random_state.has_moved()
        free = {*given.values()} - {*sizes, *traced.written, *traced.aliased, *traced.statistics}
        unsaved = [index for index in free if not stays_until_backward(self._inputs[index])]
        kept = sum(activations) + sum(sizes.values())
        outsized = [index for index in unsaved if bytes_of(inputs[index]) > kept and not inputs[index].requires_grad]
        results = [*outputs, *(inputs[i] for i in given.values() if inputs[i].requires_grad or i in self._changed)]
        return Probe(lineage, draws_random_numbers, unsaved, outsized, kept + sum(map(bytes_of, results)))

    def guess(self) -> Probe:
        """For a graph that cannot be run once more: from the fake tensors with which it was traced."""
        return Probe(Lineage(self._traced.examples, self._traced.outputs), True, [], [], 0)

    def run(self, function: Runnable, noise: float = 0.0) -> Digests:
        """The outputs, changed inputs and gradients by name. `noise` disturbs the inputs by that share."""
        traced, settings = self._traced, self._settings
        with settings.again():
            inputs = self._copies(noise)
            started = synchronized_time(settings.devices)
            outputs = function(*inputs)
            self.seconds = synchronized_time(settings.devices) - started
            results = dict(zip(traced.names, map(digest, outputs), strict=True))
            for index in sorted(self._changed):
                results[f"the new value of {traced.name_of(index)} (input {index})"] = digest(inputs[index])
            roots = [value for value in outputs if isinstance(value, Tensor) and value.grad_fn]
            leaves = {i: value for i, value in enumerate(inputs) if isinstance(value, Tensor) and value.requires_grad}
            if not (roots and leaves):
                return results
            seeds = [noise_like(root, seed) for seed, root in enumerate(roots)]
            # The generators are not rewound for this, or a backward graph that draws a mask again would go unseen.
            with settings.again(with_autocast=self._in_autocast):
                started = synchronized_time(settings.devices)
                gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
                self.seconds += synchronized_time(settings.devices) - started
        for index, gradient in zip(leaves, gradients, strict=True):
            results[f"{GRADIENT}{traced.name_of(index)} (input {index})"] = digest(gradient)
        return results

    def differences(self, eager: Digests, compiled: Runnable) -> dict[str, Difference]:
        """The results of `compiled` that differ from `eager` by more than rounding explains."""
        found = comparison.differences(eager, self.run(compiled), self.dtype)
        disturbed = self._movements(eager)
        while found and (movements := next(disturbed, None)):
            found = {name: entry for name, entry in found.items() if not entry.is_rounding(movements[name])}
        return found

    def sensitivity(self) -> float:
        """The largest share by which rounding noise in the inputs moves a result of the forward."""
        eager = self.run(self._traced.pure)
        sizes = {name: comparison.size_of(value) for name, value in eager.items() if not name.startswith(GRADIENT)}
        movements = itertools.islice(self._movements(eager), _GENTLE_RUNS)
        shares = [moved[name] / size for moved in movements for name, size in sizes.items() if size]
        return max(shares, default=0.0)

    @property
    def dtype(self) -> torch.dtype:
        """The type that decides on the tolerance."""
        return comparison.coarsest([*self._traced.dtypes, *self._settings.autocast.values()])

    def _movements(self, eager: Digests) -> Iterator[dict[str, float]]:
        """Some results are very sensitive to rounding: a tie in a top-k, or a long chain of normalizations."""
        for units in _NOISES:
            noise = torch.finfo(self.dtype).eps * (1 if self.dtype.itemsize == 2 else units)
            disturbed = self.run(self._traced.pure, noise)
            yield {name: comparison.distance(disturbed[name], value) for name, value in eager.items()}

    def _copies(self, noise: float = 0.0) -> list[Any]:
        copies = list(self._inputs)
        for index, value in enumerate(copies):
            if isinstance(value, Tensor):
                copy = copy_of(value.detach()) if noise or index in self._changed else value.detach()
                if noise and copy.is_floating_point() and copy.ndim and 0 not in copy.stride():
                    copy.addcmul_(copy, noise_like(copy, -next(self._seeds)), value=noise)
                copies[index] = copy.requires_grad_(value.requires_grad and self._traced.is_differentiable)
        return copies
