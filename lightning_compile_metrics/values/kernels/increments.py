"""What a batch adds to a metric's states, and the adding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

StateDict = dict[str, Any]
"""A metric's states by name, or what a batch adds to each: a tensor, a number, a list to append, or `Scattered`."""

EXTREMES = {"max": torch.maximum, "min": torch.minimum}
REDUCE: dict[object, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}
"""The standard reductions, along one dimension."""


class Scattered(NamedTuple):
    """Counts to add at a few flat positions of a large state."""

    positions: Tensor
    counts: Tensor


def add_all(states: StateDict, reductions: Mapping[str, object], increments: Sequence[StateDict]) -> None:
    """Add many batches to `states` in a few operations."""
    for name, reduction in reductions.items():
        changes = [increment[name] for increment in increments]
        if isinstance(states[name], list):
            states[name].extend(chain.from_iterable(changes))
            continue
        if changes and isinstance(last := changes[-1], Tensor) and last.device.type != "cpu":
            states[name] = states[name].to(last.device)  # an `update` may move its states to its input's device
        if reduction == "sum":
            states[name] = _summed(states[name], changes)
        else:
            states[name] = functools.reduce(EXTREMES[str(reduction)], changes, states[name])


def size_of(increment: StateDict) -> int:
    """The elements that holding it back keeps in memory."""
    size = 0
    for change in increment.values():
        if type(change) is Tensor:
            size += change.numel()
        elif type(change) is Scattered:
            size += change.positions.numel()
    return size


def _summed(state: Tensor, changes: list[Tensor | Scattered | int]) -> Tensor:
    by_shape: dict[torch.Size, list[Tensor]] = {}
    scattered, number = [], 0
    for change in changes:
        if isinstance(change, Tensor):
            by_shape.setdefault(change.shape, []).append(change)
        elif isinstance(change, Scattered):
            scattered.append(change)
        else:
            number += change
    for alike in by_shape.values():
        dtype = torch.promote_types(state.dtype, alike[0].dtype)
        state = state + (alike[0].to(dtype) if len(alike) == 1 else torch.stack(alike).sum(0, dtype=dtype))
    if scattered:
        positions, counts = scattered[0] if len(scattered) == 1 else map(torch.cat, zip(*scattered, strict=True))
        state = state.clone() if state.is_inference() else state
        state.view(-1).scatter_add_(0, positions, counts)
    return state + number if number else state
