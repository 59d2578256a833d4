"""One state from those of several ranks, by each state's `dist_reduce_fx`."""

import functools
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from .._compat import torchmetrics as compat
from .._messages import quoted
from .unit import State, Unit, copied

_GAP = object()
_REDUCE: dict[str, Any] = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}


def pool(unit: Unit, parts: list[State], *, across_ranks: bool) -> State:
    """Across ranks, states take the form that torchmetrics gives them after its own sync, even for a single part."""
    if not parts:
        return unit.fresh()
    if not all(map(unit.has_names_of, parts)):
        raise ValueError("the ranks hold different kinds of metric. Build the same one on every rank.")
    parts = [part for part in parts if unit.has_samples(part)] or parts[:1]
    if len(parts) == 1 and not across_ranks:
        return copied(parts[0], tensors=False)
    pooled = copied(unit.take(), tensors=False)
    for index, reductions in enumerate(unit.reductions):
        for part in parts:
            pooled[index].update(part[index])  # unregistered state, which only this rank's own part has
        pooled[index][compat.UPDATE_COUNT] = sum(part[index][compat.UPDATE_COUNT] for part in parts)
        for name, reduction in reductions.items():
            pooled[index][name] = _reduce(name, [part[index][name] for part in parts], reduction)
    return pooled


def _reduce(name: str, values: list[Any], reduction: Any) -> Any:
    if reduction == "cat":
        items = list(chain.from_iterable(value if isinstance(value, list) else [value] for value in values))
        return _concatenate(name, items) if items and all(isinstance(item, Tensor) for item in items) else items
    if isinstance(values[0], list):
        # Interleaved, as torchmetrics does. Under a distributed sampler that is also the dataset's order.
        joined: Any = [item for row in zip_longest(*values, fillvalue=_GAP) for item in row if item is not _GAP]
        if reduction is None or not joined:
            return joined
        if not isinstance(reduction, str):
            return reduction(joined)
        values = joined
    _check_shapes(name, {tuple(value.shape) for value in values})
    stacked = torch.stack([value.to(values[0].device) for value in values])
    if reduction is None:
        return stacked
    if reduction == "mean" and not stacked.is_floating_point():
        stacked = stacked.float()
    return _REDUCE[reduction](stacked, 0) if isinstance(reduction, str) else reduction(stacked)


def _concatenate(name: str, chunks: list[Tensor]) -> Tensor:
    chunks = [torch.atleast_1d(chunk) for chunk in chunks]
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks[:1]
    _check_shapes(name, {("n", *chunk.shape[1:]) for chunk in chunks})
    dtype = functools.reduce(torch.promote_types, {chunk.dtype for chunk in chunks})
    return torch.cat([chunk.to(chunks[0].device, dtype) for chunk in chunks])


def _check_shapes(name: str, shapes: set[tuple[Any, ...]]) -> None:
    if len(shapes) > 1:
        raise ValueError(
            f"its state {name!r} has different shapes across ranks or batches: {quoted(sorted(shapes))}. "
            "Build the same metric on every rank, and give it samples of one shape."
        )
