"""Work on one batch that several metrics need, done once."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., object])
SMALL = 4096
"""Up to this many elements, an operation costs its call and not its size."""


class Check(NamedTuple):
    """A problem with the input, present if any element of `found` is true. Reading `found` is a host-device sync."""

    found: Tensor
    text: str
    is_fatal: bool = True


class UnsupportedInput(Exception):
    """No kernel supports this input. It goes to torchmetrics, which handles or rejects it."""


def require(condition: object) -> None:
    """Leave the input to torchmetrics, unless `condition` holds."""
    if not condition:
        raise UnsupportedInput


class Groups(NamedTuple):
    """The group of each sample. A kernel then gives one increment per group, stacked."""

    indices: Tensor
    number: int


def is_on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without a host-device sync."""
    return tensor.is_cpu


def is_large(values: object) -> bool:
    """Whether it is a plain tensor on the CPU whose size counts for more than the number of operations on it."""
    return type(values) is Tensor and is_on_host(values) and values.numel() > SMALL


def as_array(values: Tensor) -> np.ndarray:
    """A CPU tensor's values. Narrow types become float32, since NumPy lacks bfloat16 and is slow on the others."""
    return (values.float() if values.element_size() < 4 else values).numpy(force=True)


def shared(function: _Function) -> _Function:
    """Run `function(batch, tensor, ...)` once per batch for the same arguments. Tensors count by identity."""

    @wraps(function)
    def once(batch: "Batch", *args: object) -> object:
        key = (function, *[id(arg) if type(arg) is Tensor else arg for arg in args])
        known = batch.results.get(key)
        if known is None:
            known = batch.results[key] = (function(batch, *args), args)
        return known[0]

    return cast(_Function, once)


class Batch:
    """The intermediate results of one batch, such as its `argmax`, which the members of a collection share."""

    __slots__ = ("checks", "groups", "is_scored", "results")

    def __init__(self, groups: Groups | None = None, is_scored: bool = False) -> None:
        self.groups = groups
        self.is_scored = is_scored
        """Whether the caller wants the batch's own value."""
        self.checks: list[Check] = []
        """What the running kernel could not check without a host-device sync."""
        # Each result is kept with its inputs, so that their ids stay taken.
        self.results: dict[Hashable, tuple[Any, object]] = {}

    def check(self, found: Tensor, text: str, is_fatal: bool = True) -> None:
        """Reject the batch if any of `found` is true: at once on the host, and from an accelerator when it is read."""
        if not is_on_host(found):
            self.checks.append(Check(found, text, is_fatal))
        else:
            require(not found.numpy().any())

    def labels(
        self, values: Tensor, classes: int, ignore_index: int | None, argument: str
    ) -> tuple[Tensor, Tensor | None]:
        """Labels that are safe to index with, and which of them count (None for all)."""
        safe, kept, outside = self._labels(values, classes, ignore_index)
        if outside is not None:
            fix = "Check the labels, the class count and `ignore_index`."
            self.check(outside, f"`{argument}` has a label outside 0 to {classes - 1}. {fix}")
        return safe, kept

    @shared
    def _labels(
        self, values: Tensor, classes: int, ignore_index: int | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not values.is_floating_point():
            values = values.long()
            # Read as unsigned, a negative label is a large one.
            if ignore_index is None and is_on_host(values) and values.numpy().view("u8").max() < classes:
                return values, None, None
        safe = values.long().clamp(0, classes - 1)
        if ignore_index is None:
            return safe, None, safe != values
        kept = values != ignore_index
        return safe, kept, (safe != values) & kept

    @shared
    def extremes(self, scores: Tensor) -> tuple[Any, Any]:
        """The lowest and the highest score: floats on the host, tensors on an accelerator."""
        if not is_on_host(scores):
            return scores.detach().aminmax()
        values = as_array(scores)
        return float(values.min()), float(values.max())

    @shared
    def probabilities(self, scores: Tensor, kept: Tensor | None, softmax: bool) -> Tensor:
        """A copy of the scores as torchmetrics normalises them, judged by the samples that are `kept`."""
        judged = scores if kept is None else scores.where(kept.unsqueeze(1) if softmax else kept, 0.5)
        scores = scores.detach()
        if not is_on_host(scores):
            is_logits = ((judged < 0) | (judged > 1)).any()
            return torch.where(is_logits, scores.softmax(1) if softmax else scores.sigmoid(), scores)
        if all(0 <= end <= 1 for end in self.extremes(judged)):  # on the CPU, a NaN counts as a logit
            return scores.clone()
        return scores.softmax(1) if softmax else scores.sigmoid()

    def placed(self, positions: Tensor, size: int) -> Tensor:
        """Flat positions in a state of `size` entries, sample by sample, as positions in the groups' stacked states."""
        if self.groups is None:
            return positions
        indices = self.groups.indices
        return positions.reshape(len(indices), -1).add(indices.unsqueeze(1), alpha=size).view(-1)

    def zeros(self, size: int, device: torch.device) -> Tensor:
        """A flat state of `size` counts for each group, to scatter into."""
        return constant(0, size * (self.groups.number if self.groups else 1), device)

    def summed(self, values: Tensor, dtype: torch.dtype | None = None, columns: int = 1) -> Tensor:
        """The sum of all values, or of each column: one for each group."""
        if self.groups is None:
            if values.dtype == torch.bool and is_large(values):  # `sum` would first copy them to int64
                return values.count_nonzero()
            return values.sum(dtype=dtype) if columns == 1 else values.sum(0, dtype=dtype)
        indices, number = self.groups
        by_sample = values.reshape(len(indices), -1, columns).sum(1, dtype=dtype)
        return by_sample.new_zeros(number, columns).index_add_(0, indices, by_sample)

    def counted(self, count: int) -> Tensor | int:
        """`count` things that the samples have equally many of: each group's share."""
        if self.groups is None:
            return count
        each = count // len(self.groups.indices)
        return self._sizes() if each == 1 else self._sizes() * each

    @shared
    def _sizes(self) -> Tensor:
        assert self.groups is not None
        indices = self.groups.indices
        return self.zeros(1, indices.device).scatter_add(0, indices, constant(1, len(indices), indices.device))


@lru_cache(maxsize=256)
def constant(value: int, size: int, device: torch.device) -> Tensor:
    """An int64 vector that takes no memory, and must not be written to."""
    with torch.inference_mode(False):
        return torch.full((1,), value, dtype=torch.int64, device=device).expand(size)


def as_rows(values: Tensor, columns: int | None) -> Tensor:
    """One row per sample, where extra dimensions become more samples. Without `columns`, a vector."""
    if columns is None:
        return values.flatten()
    return values if values.ndim == 2 else values.movedim(1, -1).reshape(-1, columns)


def are_tensors(preds: object, target: object) -> bool:
    """Plain tensors with samples in them."""
    return type(preds) is Tensor and type(target) is Tensor and target.ndim > 0 and target.numel() > 0
