"""What a compiled call costs per step, eagerly and compiled, with its backward pass."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch.autograd.graph import Node

from .._compat import autograd
from .._devices import abilities
from .inputs import leaves

Result = TypeVar("Result")
_TIMED_STEPS = 7
"""Only the first steps are timed, because timing causes host-device syncs."""


class Workload:
    """Those calls of a module or optimizer that can share their graphs, such as all with the usual training batch."""

    def __init__(self, is_compiled: bool, shapes: list[torch.Size]) -> None:
        self.is_compiled = is_compiled
        self.first_shapes, self.has_varying_shapes = shapes, False
        self.steps = 0
        self.eager: list[float] = []
        """The seconds of its first eager steps."""
        self.compiled: list[float] = []
        self.seconds = 0.0
        """In the running step."""
        self.is_differentiated_twice = False

    @property
    def samples(self) -> list[float]:
        return self.compiled if self.is_compiled else self.eager

    def discard_step(self) -> None:
        """Take no sample from the running step."""
        self.seconds = -math.inf

    def end_step(self) -> None:
        self.steps += 1
        if self.seconds > 0:
            self.samples.append(self.seconds)
        self.seconds = 0.0


class Workloads(dict[Hashable, Workload]):
    """The workloads of one compiled call. Where everything is compiled from the start, there is one per stage."""

    def __init__(self, start_eagerly: bool) -> None:
        self._start_eagerly = start_eagerly
        self._first_shapes: dict[Hashable, list[torch.Size]] = {}
        self._in_this_step: set[Workload] = set()
        self.steps = 0
        """Including the steps that made no call."""

    def of_call(self, stage: str, inputs: tuple[object, ...]) -> Workload:
        key: tuple[object, ...] = (stage,)
        shapes = []
        if self._start_eagerly:  # calls that differ in any of these need different graphs
            shapes = [value.shape for _, value in leaves(inputs) if type(value) is torch.Tensor and not value.is_nested]
            key += (torch.is_grad_enabled(), any(shape[:1] == (1,) for shape in shapes))
            key += (self._first_shapes.setdefault(key, shapes) == shapes,)
        if key not in self:
            self[key] = Workload(not self._start_eagerly, shapes)
        workload = self[key]
        workload.has_varying_shapes |= shapes != workload.first_shapes
        self._in_this_step.add(workload)
        return workload

    def end_step(self) -> None:
        self.steps += 1
        while self._in_this_step:
            self._in_this_step.pop().end_step()


class Stopwatch:
    """Charges time to one workload after another: for a call, and again for that call's part of the backward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._running: Workload | None = None
        self._since = 0.0

    def call(self, workload: Workload, function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        """`function(*args, **kwargs)`, timed if the workload lacks samples."""
        if len(workload.samples) >= _TIMED_STEPS:
            return function(*args, **kwargs)
        # Autograd runs the newest operations first, so a call's backward lies between its outputs and its inputs.
        for node in _nodes([*args, kwargs]):
            node.register_prehook(partial(self._end_backward, workload))
        outer = self._switch_to(workload)
        try:
            result = function(*args, **kwargs)
        finally:
            self._switch_to(outer)
        for node in _nodes([result]):
            node.register_prehook(partial(self._begin_backward, workload))
        return result

    def _begin_backward(self, workload: Workload, gradients: object) -> None:
        workload.is_differentiated_twice |= torch.is_grad_enabled()
        self._switch_to(workload)
        autograd.after_this_pass(partial(self._end_backward, workload))

    def _end_backward(self, workload: Workload, gradients: object = None) -> None:
        if self._running is workload:
            self._switch_to(None)

    def _switch_to(self, workload: Workload | None) -> Workload | None:
        if abilities(self._device).has_generator:  # an accelerator that works in the background
            torch.accelerator.synchronize(self._device)
        previous, now = self._running, time.perf_counter()
        if previous is not None:
            previous.seconds += now - self._since
        self._running, self._since = workload, now
        return previous


def seconds_per_step(timed: Iterable[tuple[list[float], int]]) -> float | None:
    """The mean over several workloads, given the samples and the number of steps of each."""
    medians = [(statistics.median(samples), steps) for samples, steps in timed if samples]
    return statistics.fmean(*zip(*medians, strict=True)) if medians else None


def _nodes(values: list[object]) -> Iterator[Node]:
    for _, value in leaves(values):
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            yield value.grad_fn
