"""The backward pass of one run of a compiled graph.

To autograd a compiled graph is one operation, which can be differentiated once and treats an unused output as a zero.
Whether a program needs more shows only in the backward pass. There the traced graph is run again, eagerly, with the
inputs and random numbers of the forward.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..._compat import autograd, inductor
from ..._compat.autograd import Gradients
from ..graph.tensors import RandomState, Surroundings, copy_of, needs_gradient, now
from ..inputs import users_line
from .lineage import Lineage
from .traced import Traced
from .unused import pass_by


@dataclass
class Needs:
    """What backward passes have shown about a target's graphs."""

    eager: str | None = None
    """Why the target must run eagerly from now on."""
    line: str = ""
    """That of the backward pass, if the user started it."""
    retains_graph: bool = False
    has_lost_random_numbers: bool = False
    pending: "WeakSet[Backward]" = field(default_factory=WeakSet)
    """The runs under CUDA graphs whose backward pass may still come."""

    def go_eager(self, reason: str) -> None:
        if self.eager is None:
            self.eager, self.line = reason, users_line(within_step=True)


@dataclass
class Plan:
    """What all runs of one graph share."""

    traced: Traced
    lineage: Lineage
    around: Surroundings
    needs: Needs
    keeps_saved_tensors: bool
    has_cuda_graphs: bool
    can_redraw: bool
    changed_later: set[int] = field(default_factory=set)
    """The inputs that the program has been seen to change between a forward and its backward."""
    seconds: list[float] = field(default_factory=list)


class Replay:
    """Holds one run's inputs until its backward pass is over."""

    def __init__(self, plan: Plan, inputs: Sequence[object], random_state: RandomState | None) -> None:
        self._plan, self._random_state = plan, random_state
        self._inputs: Sequence[Any] | None = inputs
        self._versions = autograd.versions(inputs)
        self._run: tuple[int, list[object], Sequence[object]] | None = None

    @property
    def is_possible(self) -> bool:
        return self._inputs is not None

    def inputs(self, indices: Iterable[int]) -> list[Tensor]:
        assert self._inputs is not None
        return [self._inputs[index] for index in indices]

    def changed(self) -> set[int]:
        """The inputs that have been changed in place since the graph ran."""
        pairs = enumerate(zip(self._versions, autograd.versions(self._inputs or ()), strict=True))
        return {index for index, (then, now) in pairs if then != now} - {*self._plan.traced.written}

    def run(self) -> tuple[list[object], Sequence[object]]:
        """The eager graph's inputs and outputs, once per backward pass."""
        assert self._inputs is not None
        if self._run is None or self._run[0] != autograd.backward_pass():
            plan = self._plan
            plan.needs.has_lost_random_numbers |= self._random_state is not None and not plan.can_redraw
            with plan.around.again(self._random_state):
                with torch.enable_grad():
                    inputs = list(map(_stand_in, self._inputs, plan.traced.examples))
                self._run = autograd.backward_pass(), inputs, plan.traced.pure(*inputs)
        return self._run[1:]

    def release(self, inputs_too: bool) -> None:
        self._run, self._inputs = None, None if inputs_too else self._inputs


def _stand_in(value: object, as_traced: object) -> object:
    """A view keeps the gradient from reaching the tensor's hooks twice. A copy keeps statistics from moving twice."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:  # it may have been frozen for the call
        return value.view_as(value) if needs_gradient(as_traced) else value.detach()
    return value if isinstance(value, nn.Parameter) else copy_of(value)


class Backward:
    def __init__(
        self,
        plan: Plan,
        replay: Replay,
        node: Node,
        outputs: Sequence[object],
        watched: Mapping[int, Tensor],
        is_timed: bool,
    ) -> None:
        """`watched` are the inputs that the program is free to change."""
        self._plan, self._replay, self._is_timed = plan, replay, is_timed
        self._watched = [(index, tensor.detach(), autograd.version(tensor)) for index, tensor in watched.items()]
        self._slots = _slots(node, outputs, plan.lineage)
        self._used: list[int] = []
        self._is_spent = False
        if plan.has_cuda_graphs:
            plan.needs.pending.add(self)
        node.register_prehook(self._note_used)
        autograd.divert_backward(node, len(plan.traced.examples), self)

    def __call__(self, node: Node, gradients: Gradients, compiled: Callable[[], Gradients]) -> Gradients:
        plan, is_retained = self._plan, autograd.retains_graph()
        if not self._used:
            return [None] * len(plan.traced.examples)
        if not self._replay.is_possible:
            return compiled()  # for autograd's own error about a second backward pass
        used = [self._slots[slot][0] for slot in self._used]
        plan.changed_later.update(i for i, tensor, version in self._watched if autograd.version(tensor) != version)
        is_partial = len(used) < len(self._slots) and plan.lineage.leaves_out(used)
        reached = plan.lineage.reached_inputs(used) if is_partial else None
        if reached is not None:
            pass_by(self._replay.inputs(index for index, is_reached in enumerate(reached) if not is_reached))
        if torch.is_grad_enabled():
            plan.needs.go_eager("the program takes second derivatives through it, with `create_graph`")
        elif self._is_spent:
            plan.needs.go_eager("its outputs get separate backward passes")
        elif is_retained and not plan.keeps_saved_tensors:
            plan.needs.retains_graph = True
        else:
            # The zero that stands for an unused output becomes NaN where that has an infinite derivative.
            kept = list(gradients) if is_partial and not plan.traced.talks_to_ranks else None
            try:
                results = self._compiled(compiled, reached)
            except RuntimeError as error:
                if not autograd.is_about_a_changed_tensor(error) or plan.traced.talks_to_ranks:
                    raise
                plan.needs.go_eager("the program changes a tensor in place that only its compiled backward pass needs")
            else:
                self._is_spent = not is_retained
                if kept is None or _are_finite(results):
                    return self._done(results, is_retained or is_partial)
                gradients = kept
        if lost := self._replay.changed() & plan.traced.sources_of(used):
            raise RuntimeError(
                f"{plan.traced.name_of(min(lost))} was modified by an inplace operation after a compiled call, whose "
                'backward pass needs its old value. Change it later, or leave that part out, as in `compile="!critic"`.'
            )
        return self._done(self._eager(gradients, is_retained), is_retained or is_partial)

    def _note_used(self, gradients: Gradients) -> None:
        """Later, autograd has put zeros in place of those that are missing."""
        self._used = [slot for slot in self._slots if gradients[slot] is not None]

    def _compiled(self, compiled: Callable[[], Gradients], reached: list[bool] | None) -> Gradients:
        plan = self._plan
        started = now(plan.around.devices) if self._is_timed else 0.0
        with inductor.backward_settings(plan.keeps_saved_tensors):
            results = compiled()
        if reached is not None:
            results = [result if keep else None for result, keep in zip(results, reached, strict=True)]
        if plan.has_cuda_graphs:  # `.grad` would take over memory that the next step overwrites
            copies = [None if result is None else torch.empty_like(result) for result in results]
            autograd.copy_all([c for c in copies if c is not None], [r for r in results if r is not None])
            results = copies
        if self._is_timed:
            plan.seconds.append(now(plan.around.devices) - started)
        return results

    def _eager(self, gradients: Gradients, is_retained: bool) -> Gradients:
        inputs, outputs = self._replay.run()
        roots, seeds = [], []
        for slot in self._used:
            (place, is_base), gradient = self._slots[slot], gradients[slot]
            output = outputs[place]
            assert isinstance(output, Tensor) and gradient is not None
            roots.append(root := autograd.base(output) if is_base else output)
            seeds.append(gradient.reshape(root.shape))
        leaves = [value for value in inputs if isinstance(value, Tensor) and value.requires_grad]
        found = iter(torch.autograd.grad(roots, leaves, seeds, True, torch.is_grad_enabled(), allow_unused=True))
        return [next(found) if needs_gradient(value) else None for value in inputs]

    def _done(self, results: Gradients, may_come_again: bool) -> Gradients:
        if not autograd.retains_graph():
            self._plan.needs.pending.discard(self)
        self._replay.release(inputs_too=not may_come_again)
        self._watched = self._watched if may_come_again else []
        return results


def _slots(node: Node, outputs: Sequence[object], lineage: Lineage) -> dict[int, tuple[int, bool]]:
    """For each of the node's results: which output it is, or is the base of."""
    slots = {}
    for place in lineage.own:
        output = outputs[place]
        assert isinstance(output, Tensor)
        if output.grad_fn is node:
            slots[output.output_nr] = place, False
        elif (base := autograd.base(output)).grad_fn is node:
            slots.setdefault(base.output_nr, (place, True))
    return slots


def _are_finite(gradients: Gradients) -> bool:
    return bool(torch.nn.utils.get_total_norm([g for g in gradients if g is not None]).isfinite())
