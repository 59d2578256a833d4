"""Work on one batch that several metrics need, done once."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
SMALL = 4096
"""Up to this many elements, an operation costs its call and not its size."""


class Check(NamedTuple):
    """Something about the input that holds if any element of `found` is true."""

    found: Tensor
    text: str
    is_fatal: bool = True


def shared(function: _Function) -> _Function:
    """Run `function(batch, tensor, ...)` once per batch for the same arguments. Tensors count by identity."""

    @wraps(function)
    def once(batch: "Batch", *args: Any) -> Any:
        key = (function, *[id(arg) if type(arg) is Tensor else arg for arg in args])
        known = batch.results.get(key)
        if known is None:
            known = batch.results[key] = (function(batch, *args), args)
        return known[0]

    return cast(_Function, once)


class Batch:
    __slots__ = ("may_wait", "results")

    def __init__(self) -> None:
        self.may_wait = False
        """Whether the kernel that is being called may leave its counting for later."""
        # Each result is kept with its inputs, so that their ids stay taken.
        self.results: dict[Hashable, tuple[Any, Any]] = {}

    def remember(self, key: Hashable, inputs: object, work: Callable[[], Any]) -> Any:
        if key not in self.results:
            self.results[key] = (work(), inputs)
        return self.results[key][0]

    @shared
    def looks_like_logits(self, scores: Tensor) -> Tensor:
        if not scores.is_cpu:
            return ((scores < 0) | (scores > 1)).any()
        # On the CPU, torchmetrics also takes a NaN for a logit.
        telling = scores.detach() if scores.numel() <= SMALL else torch.stack(scores.detach().aminmax())
        return (telling.clamp(0, 1) != telling).any()

    @shared
    def probabilities(self, scores: Tensor, kept: Tensor | None, softmax: bool) -> Tensor:
        """Scores as torchmetrics normalises them, judged by the samples that are `kept`."""
        judged = scores if kept is None else scores.where(kept.unsqueeze(1) if softmax else kept, 0.5)
        is_logits, scores = self.looks_like_logits(judged), scores.detach()
        return torch.where(is_logits, scores.softmax(1) if softmax else scores.sigmoid(), scores)

    @shared
    def labels(self, values: Tensor, classes: int, ignore_index: int | None) -> tuple[Tensor, Tensor | None, Tensor]:
        """Labels that are safe to index with, which of them count (None for all), and which are out of range."""
        if values.dtype != torch.int64:
            values = values.long()
        safe = values.clamp(0, classes - 1)
        if ignore_index is None:
            return safe, None, safe != values
        kept = values != ignore_index
        return safe, kept, (safe != values) & kept


@lru_cache(maxsize=256)
def constant(value: int, size: int, device: torch.device) -> Tensor:
    """An int64 vector that takes no memory, and must not be written to."""
    with torch.inference_mode(False):
        return torch.full((1,), value, dtype=torch.int64, device=device).expand(size)


def has_more_values_than(values: Tensor, limit: int) -> Tensor:
    return values.flatten().sort().values.diff().count_nonzero() >= limit


@lru_cache(maxsize=64)
def out_of_range(argument: str, classes: int) -> str:
    return f"`{argument}` has a label outside 0 to {classes - 1}. Check the labels, the class count and `ignore_index`."


def are_tensors(preds: object, target: object) -> bool:
    """Plain tensors with samples in them."""
    return type(preds) is Tensor and type(target) is Tensor and target.ndim > 0 and target.numel() > 0
