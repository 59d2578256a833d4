"""Runs of a graph on its real inputs, or copies of them. They repeat none of the user's Python, and leave no trace."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import autograd
from ..._compat.inductor import Runnable
from ..autograd.lineage import Lineage
from ..autograd.traced import Traced
from ..tensors import ForwardSettings, RandomState, bytes_of, copy_of, needs_gradient, noise_like, stays_until_backward
from . import comparison, reference
from .comparison import GRADIENT, Difference, Digest, Digests, digest

_BACKOFFS = (1, 2**-8, 2**-16)
"""Of the loss scale, for as long as gradients overflow."""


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

    def probe(self) -> Probe:
        """It keeps no activations, so it fits wherever the real call does."""
        traced = self._traced
        sizes: dict[object, int] = {}

        def drop(tensor: Tensor) -> None:
            if (index := given.get(autograd.memory_id(tensor))) is None:
                sizes[autograd.lasting_memory_id(tensor)] = bytes_of(tensor)
            else:
                sizes[index] = 0 if stays_until_backward(self._inputs[index]) else bytes_of(tensor)

        with self._settings.again(), autograd.dropping_saved_tensors(drop):
            inputs, random_state = self._copies(), RandomState(self._settings.devices)
            given = {autograd.memory_id(value): i for i, value in enumerate(inputs) if isinstance(value, Tensor)}
            outputs = traced.pure(*inputs)
            lineage, draws_random_numbers = Lineage(inputs, outputs), random_state.has_moved()
        free = {*given.values()} - {*traced.written, *traced.aliased, *traced.statistics}
        unsaved = [index for index in free if index not in sizes and not stays_until_backward(self._inputs[index])]
        kept = sum(sizes.values())
        outsized = [index for index in unsaved if bytes_of(inputs[index]) > kept and not inputs[index].requires_grad]
        results = [*outputs, *(inputs[i] for i in given.values() if inputs[i].requires_grad or i in self._changed)]
        return Probe(lineage, draws_random_numbers, unsaved, outsized, kept + sum(map(bytes_of, results)))

    def guess(self) -> Probe:
        """For a graph that cannot be run once more: from the fake tensors with which it was traced."""
        return Probe(Lineage(self._traced.examples, self._traced.outputs), True, [], [], 0)

    def compare(
        self, compiled: Runnable, probe: Probe, dtype: torch.dtype, loss_scale: float
    ) -> tuple[dict[str, Difference], dict[str, Difference]]:
        """The results that differ from eager mode, and the results in which a fault could have gone unseen."""
        traced, settings = self._traced, self._settings
        for backoff in _BACKOFFS:
            eager, found = self._run(traced.pure, loss_scale, backoff), self._run(compiled, loss_scale, backoff)
            if dtype != torch.float16 or not comparison.has_overflowed([*eager.items(), *found.items()]):
                break
        if not comparison.differences(found, eager, dtype, {}):
            return {}, self._blank(eager)
        if (wide := reference.wider_than(dtype, settings.devices)) == dtype:
            exact, rounding = eager, comparison.assumed_rounding_errors(eager, dtype)
        else:
            forward = partial(reference.run, traced, traced.pure, wide)
            exact = self._run(reference.Window(forward, self._copies, settings, probe.memory // 3), loss_scale, backoff)
            rounding = comparison.rounding_errors(eager, exact)
        for name in comparison.mostly_rounding(found, eager, rounding):
            # If it is zero in theory, it shrinks in higher precision. But attention may have kept its type there.
            if wide == dtype or traced.has_attention or 2 * exact[name].size <= max(eager[name].size, found[name].size):
                del eager[name]
        unclear = self._blank(eager) | comparison.drowned(found, eager, exact)
        return comparison.differences(found, eager, dtype, rounding), unclear

    def _blank(self, eager: Digests) -> dict[str, Difference]:
        """A factor or a wrong sign does not show in zeros. A mask or a counter among other results may be zero."""
        tensors = {name: value for name, value in eager.items() if value.values is not None and len(value.values)}
        blank = [name for name, value in tensors.items() if not value.size]
        if len(blank) < len(tensors):
            trained = dict(zip(self._traced.names, map(needs_gradient, self._traced.outputs), strict=True))
            blank = [name for name in blank if name.startswith(GRADIENT) or trained.get(name)]
        return dict.fromkeys(blank, Difference("is zero or not finite, in eager mode too"))

    def _run(self, function: Runnable, loss_scale: float, backoff: float) -> dict[str, Digest]:
        """The outputs, changed inputs and gradients by name."""
        traced, settings = self._traced, self._settings

        def take_gradient(name: str, leaf: Tensor) -> None:
            results[name], leaf.grad = digest(leaf.grad), None

        with settings.again():
            inputs = self._copies()
            outputs = function(*inputs)
            results: dict[str, Digest] = dict(zip(traced.names, map(comparison.digest_output, outputs), strict=True))
            for index in sorted(self._changed):
                results[f"the new value of {traced.name_of(index)} (input {index})"] = digest(inputs[index])
            roots = [value for value in outputs if isinstance(value, Tensor) and value.grad_fn]
            for index, value in enumerate(inputs):
                if needs_gradient(value):
                    results[name := f"{GRADIENT}{traced.name_of(index)} (input {index})"] = digest(None)
                    value.register_post_accumulate_grad_hook(partial(take_gradient, name))
            # As large as under a scaled mean over the output, so that they underflow no sooner than in training.
            sizes = [max(1, loss_scale / max(1, root.numel())) * backoff for root in roots]
            seeds = [noise_like(root, seed).mul_(sizes[seed]) for seed, root in enumerate(roots)]
            # The generators are not rewound for this, or a backward graph that draws a mask again would go unseen.
            with settings.again(with_autocast=self._in_autocast):
                torch.autograd.backward(roots, seeds)
        return results

    def _copies(self) -> list[Any]:
        copies = list(self._inputs)
        for index, value in enumerate(copies):
            if isinstance(value, Tensor):
                copy = copy_of(value.detach()) if index in self._changed else value.detach()
                copies[index] = copy.requires_grad_(value.requires_grad and self._traced.is_differentiable)
        return copies
