"""Gradients for an output that other outputs are computed from, such as the features that Grad-CAM looks at.

The outputs of a compiled graph are siblings to autograd. Here each gets a node with edges to its ancestors. Those edges
carry nothing until someone looks. Then they carry the gradients of an eager replay, which the ancestor's node takes off
again, because the compiled backward counts them already.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat import autograd
from ..._compat.autograd import Gradients
from ..tensors import with_marks
from .backward import BackwardPlan, Replay


def linked(plan: BackwardPlan, replay: Replay, outputs: Sequence[object]) -> list[object]:
    """The outputs, each with an autograd node of its own."""
    lineage, links = plan.lineage, _Links(plan, replay)
    results: list[Any] = list(outputs)
    for place, ancestors in lineage.ancestors.items():
        output = results[place]
        if place in lineage.bases:
            results[place] = results[lineage.bases[place]].as_strided(
                output.shape, output.stride(), output.storage_offset()
            )
        elif ancestors or place in lineage.inner or autograd.base(output) is output:
            results[place] = _Link.apply(links, place, links.bystander, output, *(results[a] for a in ancestors))
        with_marks(results[place], output)
        if plan.has_unused_outputs:
            results[place].grad_fn.metadata["claim"] = _Claim(replay, place)
        if place in lineage.inner:
            links.watch(results[place])
    return results


class _Claim:
    """Lives as long as an output's node, and so as long as a backward pass could start from that output."""

    def __init__(self, replay: Replay, place: int) -> None:
        self._replay, self._place = replay, place

    def __del__(self) -> None:
        self._replay.forget([self._place])


class _Links:
    """The backward steps of one run's outputs, and whether anyone looks at the gradients of inner ones."""

    def __init__(self, plan: BackwardPlan, replay: Replay) -> None:
        self._plan, self._replay = plan, replay
        self.bystander = torch.empty(0, requires_grad=True).view(0)
        """A backward pass skips it if it was given `inputs`, and any inner value may be among those."""
        self._watched: list[tuple[weakref.ref[Tensor], Iterable[Callable[..., object]]]] = []
        self._is_observed: dict[int, bool] = {}
        self._lent: dict[tuple[int, int], Tensor] = {}

    def watch(self, tensor: Tensor) -> None:
        self._watched.append((weakref.ref(tensor), autograd.live_hooks(tensor)))

    def backward(self, place: int, gradient: Tensor | None) -> Gradients:
        """For the compiled output, and for each ancestor."""
        lineage, this_pass = self._plan.lineage, autograd.backward_pass()
        ancestors = lineage.ancestors[place]
        if gradient is None:
            return [None] * (1 + len(ancestors))
        lent = self._lent.pop((this_pass, place), None)
        direct = gradient if lent is None else gradient - lent
        if this_pass not in self._is_observed:
            self._is_observed[this_pass] = self._replay.is_possible and self._has_observer()
        if not ancestors or not self._is_observed[this_pass]:
            return [direct, *[None] * len(ancestors)]
        self._plan.needs.go_eager("the program takes gradients of its intermediate activations")
        outputs: Sequence[Any] = self._replay.run()[1]
        shares = _direct_gradients(outputs[place], gradient, [outputs[a] for a in ancestors])
        for ancestor, share in zip(ancestors, shares, strict=True):
            if share is not None:
                self._lend(this_pass, ancestor, share, outputs)
        return [direct, *shares]

    def _lend(self, this_pass: int, place: int, share: Tensor, outputs: Sequence[Tensor]) -> None:
        if (base := self._plan.lineage.bases.get(place)) is not None:  # autograd passes it on to that one
            create = torch.is_grad_enabled()
            place, (share,) = base, torch.autograd.grad(outputs[place], outputs[base], share, True, create)
        before = self._lent.get((this_pass, place))
        self._lent[this_pass, place] = share if before is None else before + share

    def _has_observer(self) -> bool:
        assert self.bystander.grad_fn is not None
        return not autograd.will_run(self.bystander.grad_fn) or any(
            getattr(tensor(), "retains_grad", False) or not all(map(_is_from_a_strategy, hooks))
            for tensor, hooks in self._watched
        )


class _Link(torch.autograd.Function):
    """An identity for one output, with edges to its ancestors."""

    @staticmethod
    def forward(context: Any, links: _Links, place: int, bystander: Tensor, output: Tensor, *_: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        context.step = partial(links.backward, place)
        return output.detach()  # `output` itself would become a view that must not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *context.step(gradient)


def _is_from_a_strategy(hook: Callable[..., object]) -> bool:
    """FSDP hooks every output, to learn when the backward pass arrives."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed")


def _direct_gradients(output: Tensor, gradient: Tensor, ancestors: list[Tensor]) -> Gradients:
    """Without what flows through one ancestor to another, which that one's node passes on."""

    def stop(number: int, gradients: Gradients) -> tuple[Tensor | None, ...]:
        return tuple(None if index == number else value for index, value in enumerate(gradients))

    with ExitStack() as hooks:
        for ancestor in ancestors:
            if ancestor.grad_fn is not None:
                hooks.enter_context(ancestor.grad_fn.register_prehook(partial(stop, ancestor.output_nr)))
        return torch.autograd.grad(output, ancestors, gradient, True, torch.is_grad_enabled(), allow_unused=True)
