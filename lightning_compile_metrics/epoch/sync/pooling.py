"""A metric's states as an offer to the other ranks, and one state from what comes back, by each `dist_reduce_fx`."""

import functools
from collections.abc import Callable, Collection, Hashable
from itertools import chain, zip_longest
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..._compat import torchmetrics as compat
from ..._messages import quoted
from ...metrics.tracking.unit import State, Unit, copy_of_state, holds_samples
from .exchange import GATHER, Field, Mismatch, Offer, Pooled

_GAP = object()
_PARTS = "parts"
_REDUCE: dict[object, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


def offer_of(unit: Unit, parts: list[State]) -> Offer:
    """A snapshot of the registered states. A metric without samples offers none, so it does not dilute a mean."""
    fields: dict[Hashable, Field] = {}
    group = process_group(unit)
    for index, (node, reductions) in enumerate(zip(unit.nodes, unit.reductions, strict=True)):
        own = [part[index] for part in parts if holds_samples(node, part[index])]
        counts = [sum(values[compat.UPDATE_COUNT] for values in own), len(own)]
        fields[index, _PARTS] = Field(GATHER, [counts]) if group else Field("sum", torch.tensor(counts))
        for name, reduction in reductions.items() if own else ():
            values = [copy_of_state(values[name]) for values in own]
            if group is None and reduction in _REDUCE and all(map(_is_plain_tensor, values)):
                operation = "sum" if reduction == "mean" else str(reduction)
                fields[index, name] = Field(operation, _reduce(name, values, operation) if own[1:] else values[0])
            else:
                fields[index, name] = Field(GATHER, values)
    return Offer(fields, from_every_rank=group is not None)


def state_from(unit: Unit, pooled: Pooled, ranks: Collection[int] | None, joins_lists: bool) -> State:
    """With `joins_lists`, states take the form that torchmetrics gives them after its own sync."""
    state, reductions = unit.registered(unit.blank()), unit.reductions
    if any(
        i >= len(state) or name not in (*reductions[i], _PARTS) for i, name in cast(dict[tuple[int, str], Any], pooled)
    ):
        raise ValueError("the ranks hold different kinds of metric. Build the same one on every rank.")
    for index, values in enumerate(state):
        counts = pooled.get((index, _PARTS), torch.zeros(2, dtype=torch.int64))
        counts = counts if isinstance(counts, Tensor) else torch.tensor(_of_ranks(counts, ranks)).view(-1, 2).sum(0)
        values[compat.UPDATE_COUNT], parts = counts.tolist()
        for name, reduction in reductions[index].items() if parts else ():
            value = pooled.get((index, name))
            if value is None or isinstance(value, Mismatch):
                raise _different_shapes(name, value.shapes if value else [])
            if isinstance(value, Tensor):
                values[name] = (value / parts if reduction == "mean" else value.clone()).to(unit.nodes[index].device)
            else:
                values[name] = _reduce(name, _of_ranks(value, ranks), reduction, joins_lists)
    return state


def process_group(unit: Unit) -> "dist.ProcessGroup | None":
    return next((node.process_group for node in unit.nodes if node.process_group is not None), None)


def _of_ranks(gathered: object, ranks: Collection[int] | None) -> list[Any]:
    pairs = cast(list[tuple[int, list[object]]], gathered)
    return [value for rank, values in pairs if ranks is None or rank in ranks for value in values]


def _is_plain_tensor(value: object) -> bool:
    return type(value) is Tensor and not value.is_complex() and value.layout == torch.strided


def _reduce(name: str, values: list[Any], reduction: compat.Reduction, joins_lists: bool = True) -> object:
    if reduction == "cat":
        items = list(chain.from_iterable(value if isinstance(value, list) else [value] for value in values))
        can_join = items and (joins_lists or not isinstance(values[0], list))
        return _concatenate(name, items) if can_join and all(isinstance(item, Tensor) for item in items) else items
    if isinstance(values[0], list):
        # Interleaved, as torchmetrics does. Under a distributed sampler that is also the dataset's order.
        values = [item for row in zip_longest(*values, fillvalue=_GAP) for item in row if item is not _GAP]
        if reduction is None or not values or not joins_lists:
            return values
        if not isinstance(reduction, str):
            return reduction(values)
    if len(shapes := {tuple(value.shape) for value in values}) > 1:
        raise _different_shapes(name, shapes)
    stacked = torch.stack([value.to(values[0].device) for value in values])
    if reduction is None:
        return stacked
    if reduction == "mean" and not stacked.is_floating_point():
        stacked = stacked.float()
    return _REDUCE[reduction](stacked, 0) if isinstance(reduction, str) else reduction(stacked)


def _concatenate(name: str, chunks: list[Tensor]) -> Tensor:
    chunks = [torch.atleast_1d(chunk) for chunk in chunks]
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks[:1]
    if len(shapes := {("n", *chunk.shape[1:]) for chunk in chunks}) > 1:
        raise _different_shapes(name, shapes)
    dtype = functools.reduce(torch.promote_types, {chunk.dtype for chunk in chunks})
    return torch.cat([chunk.to(chunks[0].device, dtype) for chunk in chunks])


def _different_shapes(name: str, shapes: Collection[tuple[object, ...]]) -> ValueError:
    return ValueError(
        f"its state {name!r} has different shapes across ranks or batches: {quoted(sorted(shapes, key=repr))}. "
        "Build the same metric on every rank, and give it samples of one shape."
    )
