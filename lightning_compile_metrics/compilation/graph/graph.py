"""One compiled graph: examined at its first call, and then run with what that has shown."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import autograd, dynamo, inductor
from ..._devices import ran_out
from ..._messages import summary
from ...options import Options
from ..autograd.backward import Backward, BackwardPlan, BackwardRequirements, Replay, why_it_failed
from ..autograd.inner_values import linked
from ..autograd.traced import Traced
from ..tensors import ForwardSettings, RandomState, accelerators, copy_of, is_large, is_parameter, with_marks
from . import comparison, memory
from .record import CURRENT_CALL, CallRecord, GraphRun
from .undo import Undo
from .verifier import GraphVerifier, Probe

_SHORT_OF_MEMORY = "memory was short"
_MOST_VERIFICATIONS = 3
_MOST_DROPPED_INPUTS = 4


@dataclass(frozen=True)
class Recipe:
    """How a target's graphs are made."""

    kwargs: Mapping[str, Any]
    verify: bool
    has_backward_in_autocast: bool = False
    has_cache_file: bool = field(default=False, compare=False)
    only_checked: bool = False
    """Whether a graph that could not be verified runs eagerly, as under "auto"."""

    @classmethod
    def of(cls, options: Options, has_backward_in_autocast: bool = False, **kwargs: object) -> "Recipe":
        return cls(
            {**options.compile_kwargs, **kwargs},
            options.verify,
            has_backward_in_autocast,
            has_cache_file=bool(options.compile_cache),
            only_checked=options.only_if_faster,
        )

    @cached_property
    def has_cuda_graphs(self) -> bool:
        return inductor.wants_cuda_graphs(self.kwargs)


class Verdict(NamedTuple):
    """The outcome of a graph's verification. Without either reason, it agreed with eager execution."""

    unchecked: str | None = None
    """Why it was not compared with eager execution, or why the comparison was inconclusive."""
    rejection: str | None = None
    """Why its compiled form is not used."""


_CHECKED = Verdict()


class Graph:
    """What dynamo calls in place of a backend's compiled graph.

    The first call probes and verifies it. Every call then runs the compiled form, or the traced graph eagerly where
    that would be wrong, and prepares for a backward pass that needs more than the compiled form gives.
    """

    _plan: BackwardPlan
    _probe: Probe
    _dtype: torch.dtype
    """The coarsest type that it computes in."""
    _backed_up: list[int] | None
    """The inputs that a run may have changed by the time that it fails. None if that cannot be undone."""

    def __init__(
        self, traced: Traced, compiled: inductor.Runnable, recipe: Recipe, needs: BackwardRequirements
    ) -> None:
        self._traced, self._compiled, self._recipe, self._needs = traced, compiled, recipe, needs
        self.has_lost_an_except = traced.frame.handles_errors
        """If so, its traced form cannot stand in for the user's Python."""
        self.runs = 0
        self.weights: set[int] = set()
        """The ids of the parameters that it has run with. Blocks that share it differ in the first or the last."""
        self._weight_places = [i for i, value in enumerate(traced.examples) if isinstance(value, nn.Parameter)]
        self.verdict: Verdict | None = None
        self.devices: tuple[torch.device, ...] = ()
        self._verified_in: list[int | None] = []
        """The steps in which a verification was completed."""
        self._is_undecided = False
        """Whether another batch may settle an inconclusive verification."""
        self._is_withheld = False
        """Whether it runs eagerly until then."""
        self._failed_blocks: set[int | None] = set()
        """Those in which the compiled form has raised an error, by the id of their first parameter."""
        self._saved: set[int] | None = None
        """Of the inputs that eager autograd does not keep, those that the compiled graph does."""
        self._outsized: list[tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = []
        """Outsized inputs, each as a replay holds it and as the program does."""

    def __call__(self, *inputs: object) -> Sequence[object]:
        traced = self._traced
        if self.verdict is None and any(map(dynamo.is_fake, inputs)):
            outputs = self._compiled(*inputs)
            return outputs if traced.obstacle else traced.arrange(inputs, outputs)
        call = CURRENT_CALL.get(None) or CallRecord()
        if call.stand_in:
            return call.stand_in(traced, inputs)
        call.graphs_run += 1
        if autograd.is_transformed():
            return traced.original(*inputs)
        if self.verdict is None:
            self.verdict = self._judged(self._examine(inputs, call))
        elif self._is_undecided and call.due_in not in (None, *self._verified_in):
            self.verdict = self._judged(self._verify(self._verifier(inputs), call))
            if self.verdict.rejection:
                self._needs.go_eager(self.verdict.rejection)
        self.runs += 1
        undo = self._record(inputs, call)
        try:
            return self._run(inputs, undo.copies if undo else {})
        except Exception as error:
            self.runs -= 1
            # Tracing has dropped any `except` of the user's, so their own code gets its turn.
            if len(call.runs) == call.graphs_run and (call.graphs_run == 1 or traced.frame.is_whole):
                call.harmless_error = error
            raise

    def _run(self, inputs: Sequence[Any], copies: Mapping[Tensor, Tensor]) -> Sequence[object]:
        """The compiled form, or the traced form where that would be wrong, or fails."""
        traced, places = self._traced, self._weight_places
        if self.verdict and self.verdict.rejection:
            return traced.original(*inputs)
        block = id(inputs[places[0]]) if places else None
        if places and not (block in self.weights and id(inputs[places[-1]]) in self.weights):
            self.weights.update(id(inputs[place]) for place in places)
        if reason := self._why_eager_now():
            self._needs.go_eager(reason)
        # A checkpoint must recompute each block as it has run, so only a block that has failed is eager at once.
        if reason or self._is_withheld or block in self._failed_blocks:
            return traced.original(*inputs)
        backup = Undo([inputs[index] for index in self._backed_up or ()], self.devices)
        try:
            if traced.is_differentiable:
                return self._run_with_gradients(inputs, copies, backup.random_state)
            return self._owned(self._compiled(*inputs))
        except Exception as error:
            if self._backed_up is None or autograd.backward_pass() >= 0:
                raise
            reason = why_it_failed(error)
        backup.restore()
        outputs = traced.original(*inputs)  # raises if the error is the user's own
        self._failed_blocks.add(block)
        self._needs.go_eager(reason)
        return outputs

    def _record(self, inputs: Sequence[Any], call: CallRecord) -> Undo | None:
        """Make this run one that can be taken back, if the user's Python may have to run after it."""
        traced, frame = self._traced, self._traced.frame
        is_due = call.due_in is not None or (self.runs == 1 and autograd.backward_pass() < 0)
        is_compared = is_due and self._verified_in and frame.is_whole and not frame.has_side_effects
        if not (is_compared or frame.handles_errors) or not traced.can_be_undone:
            return None
        written = {*traced.written, *traced.statistics} - traced.internal
        kept = {*traced.may_change(inputs)} - traced.internal if is_compared else written
        undo = Undo([inputs[index] for index in kept], self.devices)
        named = {f"the new value of {traced.name_of(i)}": inputs[i] for i in written} if is_compared else {}
        call.runs.append(GraphRun(undo, self._plan.settings, named, self._dtype if is_compared else None))
        return undo

    def _why_eager_now(self) -> str | None:
        traced = self._traced
        if traced.copied and autograd.packs_saved_tensors():
            return "it changes a buffer under activation checkpointing, which eager code does twice"
        if traced.has_attention and autograd.attention_kernels() != self._plan.settings.attention_kernels:
            return "it is called under different `sdpa_kernel` settings, and a compiled graph keeps the first"
        if self._outsized:
            self._outsized = [pair for pair in self._outsized if pair[0]() is not None]
            if sum(original() is None for _, original in self._outsized) >= _MOST_DROPPED_INPUTS:
                return (
                    "it is called many times before a backward pass, and would keep large inputs that eager code "
                    'frees. Name its frozen part to compile that, as in `compile="net.backbone"`'
                )
        return None

    def _run_with_gradients(
        self, inputs: Sequence[Any], copies: Mapping[Tensor, Tensor], before: RandomState
    ) -> Sequence[object]:
        traced, plan, probe = self._traced, self._plan, self._probe
        is_first, is_packing = self._saved is None, autograd.packs_saved_tensors()
        exposed = probe.unsaved if self._saved is None else [*(self._saved | plan.changed_later)]
        given = list(inputs)
        for index in traced.copied:
            given[index] = copies[inputs[index]] if inputs[index] in copies else copy_of(inputs[index])
        for index in exposed:
            given[index] = copy_of(inputs[index])
        for index in traced.statistics:
            given[index] = inputs[index].data
        for index in probe.outsized:
            given[index] = given[index].detach()  # so that the replay's reference can be told from the program's
            self._outsized.append((weakref.ref(given[index]), weakref.ref(autograd.base(inputs[index]))))
        random_state = before if probe.draws_random_numbers else None
        versions = autograd.versions(given[index] for index in exposed)
        outputs: Sequence[Any] = self._compiled(*given)
        for index, version in zip(exposed, versions, strict=True):
            if autograd.version(given[index]) != version:  # by an operation that does not declare it
                inputs[index].copy_(given[index])
        results = [outputs[place] for place in plan.lineage.computed]
        if (node := autograd.compiled_node(results)) is None:
            self._saved = set()
            if is_first and autograd.function_names(results) - plan.lineage.function_names:
                self.verdict = Verdict(
                    rejection="its backend, or this version of torch, makes an unknown autograd node"
                )
                return traced.finish(inputs, Replay(plan, given, random_state).run()[1])
            return traced.finish(inputs, self._owned(outputs))
        if is_first and not is_packing:
            saved = set(map(autograd.memory_id, autograd.saved_tensors(node)))
            self._saved = {index for index in exposed if autograd.memory_id(given[index]) in saved}
        replay = Replay(plan, given, random_state)
        watched = {i: inputs[i] for i in probe.unsaved if not is_packing and (is_first or i not in exposed)}
        Backward(plan, replay, node, outputs, watched)
        outputs = self._owned(outputs)
        is_linked = plan.lineage.inner or plan.has_unused_outputs
        return traced.finish(inputs, linked(plan, replay, outputs) if is_linked else outputs)

    def _owned(self, outputs: Sequence[object]) -> Sequence[object]:
        """A CUDA graph's next run overwrites what it has returned."""
        if not self._recipe.has_cuda_graphs:
            return outputs
        copies: dict[int, Tensor] = {}

        def copied(output: Tensor) -> Tensor:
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
                with_marks(copied(out), out) if isinstance(out, Tensor) and i not in views else out
                for i, out in enumerate(outputs)
            ]

    def _verifier(self, inputs: Sequence[object]) -> GraphVerifier:
        in_autocast = not inductor.backward_autocast_is_off(self._recipe.has_backward_in_autocast)
        return GraphVerifier(self._traced, inputs, ForwardSettings(self.devices), in_autocast)

    def _examine(self, inputs: Sequence[object], call: CallRecord) -> Verdict:
        traced, recipe = self._traced, self._recipe
        if traced.obstacle:
            return Verdict(rejection=traced.obstacle)
        self.devices = accelerators([*inputs, *traced.outputs])
        verifier, probe, unchecked = self._verifier(inputs), None, traced.why_not_repeatable
        try:
            probe = None if unchecked else verifier.probe()
        except Exception as error:
            if not ran_out(error):
                call.harmless_error = error if call.graphs_run == 1 else None
                raise
        self._probe = probe or verifier.guess()
        self._plan = BackwardPlan(
            traced,
            self._probe.lineage,
            ForwardSettings(self.devices),
            self._needs,
            recipe.has_cuda_graphs,
            can_redraw=not inductor.draws_its_own_numbers(recipe.kwargs),
            activations=[i for i, value in enumerate(inputs) if isinstance(value, Tensor) and not is_parameter(value)],
        )
        self._dtype = comparison.coarsest([*traced.dtypes, *self._plan.settings.autocast.values()])
        # Batch norm changes its statistics only in training, where it also writes its count of batches.
        written = [i for i in (*traced.written, *traced.statistics) if traced.written and i not in traced.copied]
        is_dear = any(is_parameter(inputs[i]) or (is_large(inputs[i]) and not recipe.only_checked) for i in written)
        self._backed_up = None if unchecked or is_dear else written
        if self._probe.draws_random_numbers and traced.is_differentiable and inductor.recomputes_freely():
            return Verdict(rejection="with `activation_memory_budget`, its backward pass would draw new random numbers")
        if not recipe.verify:
            return Verdict(unchecked=unchecked or "`verify` is off")
        if probe is None or not memory.fits(probe.memory, self.devices):
            return Verdict(unchecked=unchecked or _SHORT_OF_MEMORY)
        if probe.draws_random_numbers and not self._plan.can_redraw:
            return Verdict(unchecked="it draws random numbers, and `fallback_random` is off")
        return self._verify(verifier, call)

    def _verify(self, verifier: GraphVerifier, call: CallRecord) -> Verdict:
        self._is_undecided = self._is_withheld = False
        try:
            found, unclear = verifier.compare(self._compiled, self._probe, self._dtype, call.loss_scale())
        except Exception as error:
            if ran_out(error):
                return Verdict(unchecked=_SHORT_OF_MEMORY)
            return Verdict(rejection=f"verifying its graph raised {summary(error)}")
        self._verified_in.append(call.due_in)
        may_repeat = len(self._verified_in) < _MOST_VERIFICATIONS
        if found and not (may_repeat and all(difference.may_be_chance for difference in found.values())):
            return Verdict(rejection=f"its compiled graph differs from eager execution: {comparison.described(found)}")
        if not (found or unclear):
            return _CHECKED
        self._is_undecided, self._is_withheld = may_repeat, bool(found) or self._recipe.only_checked
        return Verdict(unchecked=f"inconclusive, because {comparison.described(found or unclear)}")

    def _judged(self, verdict: Verdict) -> Verdict:
        """Under "auto", a graph that could not be verified is not used."""
        if verdict.unchecked and self._recipe.only_checked and self._recipe.verify and not self._is_undecided:
            return verdict._replace(rejection=f"it could not be verified: {verdict.unchecked}")
        return verdict
