"""Turns a metric's states into a payload, and the reduced payloads into one state, by each `dist_reduce_fx`."""

import functools
from collections.abc import Collection
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor
from torchmetrics import PearsonCorrCoef

from ..._compat import torchmetrics as compat
from ..._messages import quoted
from ..kernels.increments import REDUCE
from ..tracking.adapter import MetricAdapter, State, copy_of_state, holds_samples
from .exchange import GATHER, Payload, Reduced, ShapeMismatch

_GAP = object()


def payload_of(adapter: MetricAdapter, states: list[State]) -> Payload:
    """A snapshot of the declared states. A metric without samples contributes none, so it does not dilute a mean."""
    fields: dict[tuple[int, str], tuple[str, object]] = {}
    for index, (node, reductions) in enumerate(zip(adapter.nodes, adapter.reductions, strict=True)):
        filled = [state[index] for state in states if holds_samples(node, state[index])]
        if not filled:
            continue
        updates = sum(values[compat.UPDATE_COUNT] for values in filled)
        fields[index, compat.UPDATE_COUNT] = ("sum", torch.tensor([updates, len(filled)]))
        for name, reduction in reductions.items():
            copies = [copy_of_state(values[name]) for values in filled]
            if reduction in REDUCE and all(map(_is_plain_tensor, copies)):
                operation = "sum" if reduction == "mean" else str(reduction)
                fields[index, name] = (operation, _reduce(name, copies, operation) if copies[1:] else copies[0])
            else:
                fields[index, name] = (GATHER, copies)
    return Payload(fields, process_group(adapter))


def state_from(adapter: MetricAdapter, reduced: Reduced, joins_lists: bool) -> State:
    """The declared states. With `joins_lists` they take the form that torchmetrics gives them after its own sync."""
    state, reductions = adapter.registered(adapter.blank()), adapter.reductions
    if any(index >= len(state) or name not in state[index] for index, name in reduced):
        raise ValueError("the ranks hold different kinds of metric. Build the same metric on every rank.")
    for index, (node, values) in enumerate(zip(adapter.nodes, state, strict=True)):
        if (counts := reduced.get((index, compat.UPDATE_COUNT))) is None:
            continue
        values[compat.UPDATE_COUNT], contributions = counts.tolist()
        for name, reduction in reductions[index].items():
            value = reduced.get((index, name))
            if value is None or isinstance(value, ShapeMismatch):
                raise _different_shapes(name, value.shapes if value else [])
            if isinstance(value, Tensor):
                values[name] = (value / contributions if reduction == "mean" else value).to(node.device, copy=True)
            else:
                values[name] = _reduce(name, list(chain.from_iterable(value)), reduction, joins_lists)
        if isinstance(node, PearsonCorrCoef):
            _include_spread_between_ranks(values)
    return state


def process_group(adapter: MetricAdapter) -> object:
    return next((node.process_group for node in adapter.nodes if node.process_group is not None), None)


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
    return REDUCE[reduction](stacked, 0) if isinstance(reduction, str) else reduction(stacked)


def _concatenate(name: str, chunks: list[Tensor]) -> Tensor:
    chunks = [chunk if chunk.ndim else chunk[None] for chunk in chunks]
    chunks = [chunk for chunk in chunks if chunk.shape[0]] or chunks[:1]
    if len(shapes := {("n", *chunk.shape[1:]) for chunk in chunks}) > 1:
        raise _different_shapes(name, shapes)
    dtype = functools.reduce(torch.promote_types, {chunk.dtype for chunk in chunks})
    return torch.cat([chunk.to(chunks[0].device, dtype) for chunk in chunks])


def _include_spread_between_ranks(values: dict[str, Any]) -> None:
    """torchmetrics scales a correlation by the largest deviation within a rank, which is 0 for a single sample."""
    for axis in "xy":
        if (name := f"max_abs_dev_{axis}") in values:
            means = values[f"mean_{axis}"]
            values[name] = values[name].maximum((means - means.mean(0)).abs())


def _different_shapes(name: str, shapes: Collection[tuple[object, ...]]) -> ValueError:
    return ValueError(
        f"its state {name!r} has different shapes across ranks or batches: {quoted(sorted(shapes, key=repr))}. "
        "Build the same metric on every rank, and give it samples of one shape."
    )
