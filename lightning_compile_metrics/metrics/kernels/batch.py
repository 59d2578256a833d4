"""Work on one batch that several metrics need, done once."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Checks(Protocol):
    def flag(self, found: Tensor, text: str, *, fatal: bool = True) -> None: ...


def shared(function: _Function) -> _Function:
    """Run `function(batch, ...)` once per batch for the same tensors and settings."""

    @wraps(function)
    def once(batch: "Batch", *args: Any) -> Any:
        key = (function, *[id(arg) if type(arg) is Tensor or isinstance(arg, Tensor) else arg for arg in args])
        known = batch.results.get(key)
        if known is None:
            known = batch.results[key] = (function(batch, *args), args)
        return known[0]

    return cast(_Function, once)


class Batch:
    def __init__(self) -> None:
        # Each result is kept with its inputs, so that their ids stay taken.
        self.results: dict[Hashable, tuple[Any, Any]] = {}

    def remember(self, key: Hashable, inputs: object, work: Callable[[], Any]) -> Any:
        if key not in self.results:
            self.results[key] = (work(), inputs)
        return self.results[key][0]

    def detached(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad:
            return self.remember(id(value), value, value.detach)
        return value

    @shared
    def looks_like_logits(self, scores: Tensor) -> Tensor:
        if scores.is_cpu:  # only there does torchmetrics take a NaN for a logit
            low, high = scores.aminmax()
            return ~((low >= 0) & (high <= 1))
        return ((scores < 0) | (scores > 1)).any()

    @shared
    def kept(self, target: Tensor, ignore_index: int | None) -> Tensor | None:
        return None if ignore_index is None else target != ignore_index

    @shared
    def probabilities(self, scores: Tensor, kept: Tensor | None, softmax: bool) -> Tensor:
        """Scores as torchmetrics normalises them, judged by the samples that are `kept`."""
        judged = scores if kept is None else scores.where(kept.unsqueeze(1) if softmax else kept, 0.5)
        return torch.where(self.looks_like_logits(judged), scores.softmax(1) if softmax else scores.sigmoid(), scores)

    @shared
    def labels(self, values: Tensor, classes: int, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        """Labels that are safe to index with, and whether any that is `kept` was out of range."""
        values = values.long()
        safe = values.clamp(0, classes - 1)
        changed = safe != values
        return safe, (changed if kept is None else changed & kept).any()

    @shared
    def has_more_values_than(self, values: Tensor, limit: int) -> Tensor:
        return values.flatten().sort().values.diff().count_nonzero() >= limit

    @shared
    def is_not_binary(self, values: Tensor, ignore_index: int | None) -> Tensor:
        other = (values != 0) & (values != 1)
        return (other if ignore_index is None else other & (values != ignore_index)).any()


def out_of_range(argument: str, classes: int) -> str:
    return f"`{argument}` has a label outside 0 to {classes - 1}. Check the labels, `num_classes` and `ignore_index`."


def not_binary(argument: str) -> str:
    return f"`{argument}` has a label other than 0 and 1. Check the labels and `ignore_index`."


def are_tensors(preds: object, target: object) -> bool:
    """Plain tensors with samples in them."""
    return type(preds) is Tensor and type(target) is Tensor and target.ndim > 0 and target.numel() > 0
