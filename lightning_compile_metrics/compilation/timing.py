"""What a target costs per step, eagerly and compiled."""

import statistics
import time
from collections.abc import Callable

import torch

from .graph.graph import Graph
from .graph.tensors import now

_SAMPLED_CALLS = 10
_FORWARD_AND_BACKWARD = 3
"""A backward pass takes about twice as long as its forward."""


class Timing:
    """Only the first steps are timed, because that waits for the device."""

    def __init__(self, graphs: list[Graph]) -> None:
        self._graphs, self._runs_before = graphs, {graph: graph.runs for graph in graphs}
        self.steps = 0
        """Those in which the target ran compiled."""
        self._calls = 0
        self._in_graphs = 0.0
        self._overheads: list[float] = []
        self._trial_step = [0.0, 0.0]
        self.trials: list[tuple[float, float]] = []
        """Of each eager step: the seconds in the forward, and an estimate with the backward pass."""

    @property
    def graphs_run(self) -> dict[Graph, int]:
        return {graph: runs for graph in self._graphs if (runs := graph.runs - self._runs_before.get(graph, 0))}

    def try_out(self, function: Callable[[], object], devices: tuple[torch.device, ...]) -> object:
        started = now(devices)
        result = function()
        seconds = now(devices) - started
        self._trial_step[0] += seconds
        self._trial_step[1] += seconds * (_FORWARD_AND_BACKWARD if torch.is_grad_enabled() else 1)
        return result

    def start(self) -> float:
        self._calls += 1
        if self._calls > _SAMPLED_CALLS or not self._graphs:
            return time.perf_counter()
        self._in_graphs = self._timed_in_graphs()
        return now(self._graphs[0].devices)

    def stop(self, started: float) -> None:
        """For a call that compiled nothing: what guards, and Python between the graphs, have taken."""
        if self._calls <= _SAMPLED_CALLS and (in_graphs := self._timed_in_graphs() - self._in_graphs):
            self._overheads.append(time.perf_counter() - started - in_graphs)

    def end_step(self, was_compiled: bool) -> None:
        self.steps += was_compiled
        if self._trial_step[0]:
            self.trials.append((self._trial_step[0], self._trial_step[1]))
            self._trial_step = [0.0, 0.0]

    def per_step(self, has_breaks: bool) -> tuple[float | None, float | None]:
        """The eager and the compiled seconds, where they are known."""
        runs = self.graphs_run
        eager = {graph: seconds for graph in runs if (seconds := graph.verdict and graph.verdict.eager_seconds)}
        compiled = {graph: seconds for graph in eager if (seconds := graph.compiled_seconds)}
        if not (timed := compiled or eager) or not self.steps:
            return (statistics.median(whole for _, whole in self.trials) if self.trials else None), None
        steps = self.steps * sum(runs[graph] for graph in timed) / sum(runs.values())
        overhead = statistics.median(self._overheads or [0.0]) * self._calls / self.steps
        forward = sum(eager[graph].forward * runs[graph] for graph in timed) / steps + overhead * has_breaks
        if self.trials:
            forward = statistics.median(seconds for seconds, _ in self.trials)
        eager_step = forward + sum(eager[graph].backward * runs[graph] for graph in timed) / steps
        compiled_step = overhead + sum(sum(seconds) * runs[graph] for graph, seconds in compiled.items()) / steps
        return eager_step, compiled_step if compiled else None

    def _timed_in_graphs(self) -> float:
        return sum(sum(graph.forward_seconds) for graph in self._graphs)
