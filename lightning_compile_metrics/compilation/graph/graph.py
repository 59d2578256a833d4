"""One compiled graph: examined at its first call, and then run with what that has shown."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import autograd, dynamo, inductor
from ..._messages import summary
from ..autograd.backward import Backward, Needs, Plan, Replay
from ..autograd.inner_values import linked
from ..autograd.traced import Traced
from . import memory
from .comparison import OUTPUT
from .tensors import RandomState, Seconds, Surroundings, accelerators, copy_of, now, with_marks
from .verifier import Probe, Rehearsal

_TIMED_RUNS = range(3, 8)
"""CUDA graphs warm up in the first run and are recorded in the second."""


@dataclass(frozen=True)
class Recipe:
    """How a target's graphs are made."""

    kwargs: Mapping[str, Any]
    verify: bool
    has_backward_in_autocast: bool = False
    keeps_saved_tensors: bool = False
    has_cache_file: bool = field(default=False, compare=False)


class Verdict(NamedTuple):
    unchecked: str | None = None
    """Why it was not compared with eager execution."""
    rejection: str | None = None
    """Why its compiled form is not used."""
    eager_seconds: Seconds | None = None


class TracedGraphError(Exception):
    """A graph has failed, and has changed none of its inputs."""


class Graph:
    def __init__(self, traced: Traced, compiled: inductor.Runnable, recipe: Recipe, needs: Needs) -> None:
        self._traced, self._compiled, self._recipe, self._needs = traced, compiled, recipe, needs
        self._has_cuda_graphs = inductor.wants_cuda_graphs(recipe.kwargs)
        self.runs = 0
        self.last_inputs: list[int] = []
        """Their ids, for a graph without gradients."""
        self.weights: set[int] = set()
        """The ids of the weights that it has run with. Blocks that share it differ in the first or the last."""
        self._weight_places = [i for i, value in enumerate(traced.examples) if isinstance(value, nn.Parameter)]
        self.verdict: Verdict | None = None
        self.forward_seconds: list[float] = []
        self._plan: Plan | None = None
        self._probe: Probe | None = None
        self._saved: set[int] | None = None
        """Of the inputs that eager autograd does not keep, those that the compiled graph does."""

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return self._plan.around.devices if self._plan else ()

    @property
    def eager_seconds(self) -> float:
        return sum((self.verdict and self.verdict.eager_seconds) or ())

    @property
    def compiled_seconds(self) -> Seconds | None:
        if not self.forward_seconds or self._plan is None:
            return None
        return Seconds(statistics.median(self.forward_seconds), statistics.median(self._plan.seconds or [0.0]))

    def __call__(self, *inputs: object) -> Sequence[object]:
        if autograd.is_transformed():
            return self._traced.original(*inputs)
        if self.verdict is None:
            if any(map(dynamo.is_fake, inputs)):
                outputs = self._compiled(*inputs)
                return self._traced.arrange(inputs, outputs) if not self._traced.obstacle else outputs
            self.verdict = self._examine(inputs)
        self.runs += 1
        if not self._traced.is_differentiable:
            self.last_inputs = list(map(id, inputs))
        if self.verdict.rejection:
            return self._traced.original(*inputs)
        if self._traced.copied and autograd.packs_saved_tensors():
            self._needs.go_eager("it changes a buffer under activation checkpointing, which eager code does twice")
            return self._traced.original(*inputs)
        if (places := self._weight_places) and not (
            id(inputs[places[0]]) in self.weights and id(inputs[places[-1]]) in self.weights
        ):
            self.weights.update(id(inputs[place]) for place in places)
        # Under activation checkpointing, the backward pass would be charged with recomputing other parts.
        if self.runs not in _TIMED_RUNS or autograd.packs_saved_tensors():
            return self._run(inputs, is_timed=False)
        started = now(self.devices)
        outputs = self._run(inputs, is_timed=True)
        self.forward_seconds.append(now(self.devices) - started)
        return outputs

    def _run(self, inputs: Sequence[Any], is_timed: bool) -> Sequence[object]:
        traced, plan, probe = self._traced, self._plan, self._probe
        assert plan is not None and probe is not None
        if not traced.is_differentiable:
            return self._owned(self._attempt(inputs))
        exposed = probe.unsaved if self._saved is None else [*(self._saved | plan.changed_later)]
        given = list(inputs)
        for index in (*traced.copied, *exposed):
            given[index] = copy_of(inputs[index])
        for index in traced.statistics:
            given[index] = inputs[index].data
        random_state = RandomState(plan.around.devices) if probe.draws_random_numbers else None
        outputs: Sequence[Any] = self._attempt(given)
        for index in exposed:
            if autograd.version(given[index]):  # by an operation that does not declare it
                inputs[index].copy_(given[index])
        if node := autograd.compiled_node(outputs[place] for place in plan.lineage.own):
            if self._saved is None and not autograd.packs_saved_tensors():
                saved = set(map(autograd.memory_id, autograd.saved_tensors(node)))
                self._saved = {index for index in exposed if autograd.memory_id(given[index]) in saved}
            if plan.keeps_saved_tensors:
                autograd.allow_retaining(node)
            replay, watched = Replay(plan, given, random_state), {index: inputs[index] for index in probe.unsaved}
            Backward(plan, replay, node, outputs, watched, is_timed)
            outputs = self._owned(outputs)
            return traced.finish(inputs, linked(plan, replay, outputs) if plan.lineage.inner else outputs)
        self._saved = set()
        return traced.finish(inputs, self._owned(outputs))

    def _attempt(self, inputs: Sequence[object]) -> Sequence[object]:
        """Tracing has dropped any `except` of the user's, so after an error their own code gets its turn."""
        traced = self._traced
        try:
            return self._compiled(*inputs)
        except Exception as error:
            if len(traced.written) > len(traced.copied) or traced.statistics or traced.why_not_repeatable:
                raise
            self.runs -= 1
            raise TracedGraphError from error

    def _owned(self, outputs: Sequence[object]) -> Sequence[object]:
        """A CUDA graph's next run overwrites what it has returned."""
        if not self._has_cuda_graphs:
            return outputs
        copies: dict[int, Tensor] = {}

        def own(output: Tensor) -> Tensor:
            whole = autograd.base(output)
            if whole is output or whole.requires_grad != output.requires_grad or whole.dtype != output.dtype:
                return copies.setdefault(id(output), copy_of(output))
            if id(whole) not in copies:  # views of one tensor stay so
                copies[id(whole)] = copy_of(whole)
            offset = output.storage_offset() - whole.storage_offset()
            return copies[id(whole)].as_strided(output.shape, output.stride(), offset)

        views = self._traced.views_of_inputs
        with torch.enable_grad():
            return [
                with_marks(own(out), out) if isinstance(out, Tensor) and i not in views else out
                for i, out in enumerate(outputs)
            ]

    def _examine(self, inputs: Sequence[object]) -> Verdict:
        traced, recipe = self._traced, self._recipe
        if traced.obstacle:
            return Verdict(rejection=traced.obstacle)
        around = Surroundings(accelerators([*inputs, *traced.outputs]))
        rehearsal = Rehearsal(
            traced, inputs, around, not inductor.backward_autocast_is_off(recipe.has_backward_in_autocast)
        )
        probe, unchecked = None, traced.why_not_repeatable
        try:
            probe = None if unchecked else rehearsal.probe()
        except Exception as error:
            if not memory.ran_out(error):
                raise TracedGraphError from error
            unchecked = "memory was short"
        known = probe or rehearsal.guess()
        unsaved = [
            index for index in known.unsaved if index not in {*traced.written, *traced.aliased, *traced.statistics}
        ]
        self._probe = known._replace(unsaved=unsaved)
        can_redraw = not inductor.draws_its_own_numbers(recipe.kwargs)
        self._plan = Plan(
            traced, known.lineage, around, self._needs, recipe.keeps_saved_tensors, self._has_cuda_graphs, can_redraw
        )
        if probe is None or not memory.has_room(probe.memory, around.devices):
            return Verdict(unchecked or "memory was short")
        return self._check(rehearsal, probe)

    def _check(self, rehearsal: Rehearsal, probe: Probe) -> Verdict:
        try:
            eager, first = rehearsal.run(self._traced.pure)
            seconds = rehearsal.eager_seconds(first)
        except Exception as error:  # such as an operation without a derivative, on a path that no loss takes
            return Verdict("memory was short" if memory.ran_out(error) else f"its eager run raised {summary(error)}")
        if not self._recipe.verify:
            return Verdict("`verify` is off", eager_seconds=seconds)
        try:
            with inductor.backward_settings(self._recipe.keeps_saved_tensors):
                found = rehearsal.differences(eager, self._compiled)
        except Exception as error:
            if memory.ran_out(error):
                return Verdict("memory was short", eager_seconds=seconds)
            return Verdict(rejection=f"its compiled graph raised {summary(error)}")
        # Other outputs may come from other random numbers. With the same outputs, the rest must agree.
        if probe.draws_random_numbers and (not found or any(name.startswith(OUTPUT) for name in found)):
            return Verdict("it draws random numbers", eager_seconds=seconds)
        if found:
            name, how = next(iter(found.items()))
            more = f", and {len(found) - 1} more results differ" if len(found) > 1 else ""
            what = name.partition(" (input")[0]
            return Verdict(rejection=f"its compiled graph differs from eager execution: {what} {how}{more}")
        return Verdict(eager_seconds=seconds)
