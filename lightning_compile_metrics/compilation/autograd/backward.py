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
from torch import Tensor
from torch.autograd.graph import Node

from ..._compat import autograd, inductor
from ..._compat.autograd import Gradients
from ..._devices import ran_out
from ..._messages import summary
from ..inputs import users_line
from ..tensors import ForwardSettings, RandomState, copy_of, is_parameter, needs_gradient
from .lineage import Lineage
from .traced import Traced
from .unused import pass_by


def why_it_failed(error: Exception) -> str:
    if "modified by an inplace operation" in str(error):
        return "the program changes a tensor in place that only its compiled backward pass needs"
    return "its compiled code ran out of memory" if ran_out(error) else f"its compiled code raised {summary(error)}"


@dataclass
class BackwardRequirements:
    """What backward passes have shown about a target's graphs."""

    eager: str | None = None
    """Why the target must run eagerly from now on."""
    line: str = ""
    """That of the backward pass, if the user started it."""
    has_lost_random_numbers: bool = False
    pending: "WeakSet[Backward]" = field(default_factory=WeakSet)
    """The runs under CUDA graphs whose backward pass may still come."""

    def go_eager(self, reason: str) -> None:
        if self.eager is None:
            self.eager, self.line = reason, users_line(within_step=True)


@dataclass
class BackwardPlan:
    """What the backward passes of one graph share, and what they have learnt about the program."""

    traced: Traced
    lineage: Lineage
    settings: ForwardSettings
    needs: BackwardRequirements
    has_cuda_graphs: bool
    can_redraw: bool
    activations: list[int]
    """The inputs that are tensors and not parameters."""
    changed_later: set[int] = field(default_factory=set)
    """The inputs that the program has been seen to change between a forward and its backward."""
    has_unused_outputs: bool = False


class Replay:
    """One run's inputs, held for as long as a backward pass may need to run the traced graph eagerly."""

    def __init__(self, plan: BackwardPlan, inputs: Sequence[Any], random_state: RandomState | None) -> None:
        self._plan, self._random_state = plan, random_state
        self._inputs = list(inputs)
        self._saver: Tensor | None = None
        if autograd.packs_saved_tensors():  # checkpointing and offloading only reach what autograd saves
            with torch.enable_grad():
                self._saver = _Save.apply(torch.empty(0, requires_grad=True), *(inputs[i] for i in plan.activations))
            for index in plan.activations:
                self._inputs[index] = None
        self._versions = autograd.versions(self._inputs)
        self._open_outputs = set(plan.lineage.computed)
        """Those from which a backward pass may still come."""
        self._has_had_last_pass = False
        self._unpacked: tuple[int, list[Any]] | None = None
        self._run: tuple[int, list[object], Sequence[object]] | None = None

    @property
    def is_possible(self) -> bool:
        return bool(self._open_outputs) or not self._has_had_last_pass

    def inputs(self) -> list[Any]:
        if self._saver is None:
            return self._inputs
        # A checkpoint gives each tensor out once per backward pass.
        if self._unpacked is None or self._unpacked[0] != autograd.backward_pass():
            saved = dict(zip(self._plan.activations, autograd.saved_tensors(self._saver.grad_fn), strict=True))
            self._unpacked = autograd.backward_pass(), [saved.get(i, value) for i, value in enumerate(self._inputs)]
        return self._unpacked[1]

    def changed(self) -> set[int]:
        """The inputs that have been changed in place since the graph ran."""
        pairs = enumerate(zip(self._versions, autograd.versions(self._inputs), strict=True))
        return {index for index, (then, now) in pairs if then != now} - {*self._plan.traced.written}

    def run(self) -> tuple[list[object], Sequence[object]]:
        """The eager graph's inputs and outputs, once per backward pass."""
        if self._run is None or self._run[0] != autograd.backward_pass():
            plan, given = self._plan, self.inputs()
            plan.needs.has_lost_random_numbers |= self._random_state is not None and not plan.can_redraw
            with plan.settings.again(self._random_state):
                with torch.enable_grad():
                    inputs = list(map(_stand_in, given, plan.traced.examples))
                self._run = autograd.backward_pass(), inputs, plan.traced.pure(*inputs)
        return self._run[1:]

    def end_pass(self, visited: Iterable[int]) -> None:
        """After a backward pass through these outputs."""
        self._run = self._unpacked = None
        if not autograd.retains_graph():
            self._has_had_last_pass = True
            self.forget(visited)

    def forget(self, outputs: Iterable[int]) -> None:
        """No further backward pass comes from these outputs."""
        self._open_outputs.difference_update(outputs)
        if not self.is_possible:
            self._inputs, self._saver = [], None


class _Save(torch.autograd.Function):
    """Saves tensors as any operation would. No gradient ever flows through it."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return anchor.clone()


def _stand_in(value: object, as_traced: object) -> object:
    """A view keeps the gradient from reaching the tensor's hooks twice. A copy keeps statistics from moving twice."""
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:  # it may have been frozen for the call
        return value.view_as(value) if needs_gradient(as_traced) else value.detach()
    return value if is_parameter(value) else copy_of(value)


class Backward:
    """Stands in for the backward of one run's compiled node, and chooses between that and an eager replay.

    Args:
        watched: The inputs that the program is free to change before the backward pass.
    """

    def __init__(
        self, plan: BackwardPlan, replay: Replay, node: Node, outputs: Sequence[object], watched: Mapping[int, Tensor]
    ) -> None:
        self._plan, self._replay = plan, replay
        self._watched = [(index, tensor.detach(), autograd.version(tensor)) for index, tensor in watched.items()]
        self._slots = _slots(node, outputs, plan.lineage)
        self._used: list[int] = []
        self._is_spent = False
        if plan.has_cuda_graphs:
            plan.needs.pending.add(self)
        node.register_prehook(self._note_used)
        autograd.divert_backward(node, len(plan.traced.examples), self)

    def __call__(self, node: Node, gradients: Gradients, compiled: Callable[[], Gradients]) -> Gradients:
        plan = self._plan
        if not self._used:
            return [None] * len(plan.traced.examples)
        if not self._replay.is_possible:
            return compiled()  # for autograd's own error about a second backward pass
        used = [self._slots[slot][0] for slot in self._used]
        plan.changed_later.update(i for i, tensor, version in self._watched if autograd.version(tensor) != version)
        is_partial = len(used) < len(self._slots) and plan.lineage.leaves_out(used)
        reached, visited = None, plan.lineage.computed
        if is_partial:
            plan.has_unused_outputs = True
            reached = plan.lineage.reached_inputs(used)
            visited = [*used, *(ancestor for place in used for ancestor in plan.lineage.ancestors[place])]
            pass_by(value for value, is_reached in zip(self._replay.inputs(), reached, strict=True) if not is_reached)
        if torch.is_grad_enabled():
            plan.needs.go_eager("the program takes second derivatives through it, with `create_graph`")
        elif self._is_spent:
            plan.needs.go_eager("its outputs get separate backward passes")
        elif plan.traced.has_collectives:  # a replay would repeat them, perhaps on this rank alone
            autograd.allow_retaining(node)
            with inductor.keeping_saved_tensors():  # torch 2.9 compiles it only now
                results = self._compiled(compiled, reached)
            self._is_spent = not autograd.retains_graph()
            return self._done(results, visited)
        elif autograd.retains_graph():  # a compiled backward pass overwrites its saved tensors
            plan.needs.go_eager("the program uses `retain_graph=True`")
        else:
            gradients = list(gradients)  # the compiled backward pass empties its list
            try:
                results = self._compiled(compiled, reached)
            except Exception as error:
                plan.needs.go_eager(why_it_failed(error))
            else:
                self._is_spent = True
                # The zero that stands for an unused output becomes NaN where that has an infinite derivative. Looking
                # for NaN causes a host-device sync, so on an accelerator it takes an operation that can have one.
                is_safe = not is_partial or (plan.settings.devices and not plan.lineage.leaves_out_a_pole(used))
                if is_safe or _are_finite(results) or self._is_overflow(gradients, used):
                    return self._done(results, visited)
        if lost := self._replay.changed() & plan.traced.sources_of(used):
            raise RuntimeError(
                f"{plan.traced.name_of(min(lost))} was modified by an inplace operation after a compiled call, whose "
                "backward pass needs its old value. Change it later, or leave that part out, as in "
                '`compile=["net", "!net.critic"]`.'
            )
        return self._done(self._eager(gradients), visited)

    def _note_used(self, gradients: Gradients) -> None:
        """Later, autograd has put zeros in place of those that are missing."""
        self._used = [slot for slot in self._slots if gradients[slot] is not None]

    def _is_overflow(self, gradients: Gradients, used: list[int]) -> bool:
        """Loss scaling lets some steps overflow on purpose, and skips them. No replay is owed to those."""
        if not _are_finite(gradients):
            return True
        traced = self._plan.traced
        is_half = torch.float16 in (*traced.dtypes, *self._plan.settings.autocast.values())
        return is_half and bool(self._replay.changed() & traced.sources_of(used))

    def _compiled(self, compiled: Callable[[], Gradients], reached: list[bool] | None) -> Gradients:
        results = compiled()
        if reached is not None:
            results = [result if keep else None for result, keep in zip(results, reached, strict=True)]
        if self._plan.has_cuda_graphs:  # `.grad` would take over memory that the next step overwrites
            copies = iter(autograd.copies_of([result for result in results if result is not None]))
            return [None if result is None else next(copies) for result in results]
        return results

    def _eager(self, gradients: Gradients) -> Gradients:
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

    def _done(self, results: Gradients, visited: Iterable[int]) -> Gradients:
        if not autograd.retains_graph():
            self._plan.needs.pending.discard(self)
            self._watched = []
        self._replay.end_pass(visited)
        return results


def _slots(node: Node, outputs: Sequence[object], lineage: Lineage) -> dict[int, tuple[int, bool]]:
    """For each of the node's results: which output it is, or is the base of."""
    slots = {}
    for place in lineage.computed:
        output = outputs[place]
        assert isinstance(output, Tensor)
        if output.grad_fn is node:
            slots[output.output_nr] = place, False
        elif (base := autograd.base(output)).grad_fn is node:
            slots.setdefault(base.output_nr, (place, True))
    return slots


def _are_finite(gradients: Gradients) -> bool:
    """By the largest magnitude, since the 2-norm of finite float16 values can overflow."""
    tensors = [gradient for gradient in gradients if gradient is not None and gradient.numel()]
    return bool(torch.nn.utils.get_total_norm(tensors, torch.inf).isfinite())
