"""Batches that are counted later, many at once: for a small batch, each operation costs its call alone."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..unit import Delta
from .batch import SMALL, Batch, Check, shared

_FEW_SCORES = 4 * SMALL


class Count(Protocol):
    """Equal for metrics that count alike."""

    def __call__(self, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta: ...


class Uncounted(NamedTuple):
    counter: Count
    work: Batch
    """The later work on it, which the members of a collection share."""
    preds: Tensor
    target: Tensor

    def delta(self) -> Delta:
        return self.counter(Batch(), [], self.preds, self.target)


def can_wait_as_scores(scores: Tensor) -> bool:
    # Only on the CPU is `topk` known to order a sample's ties the same way in a batch of any size. Under autocast,
    # `cat` refuses the other half type.
    return scores.numel() <= _FEW_SCORES and scores.is_cpu and scores.dtype in (torch.float32, torch.float64)


@shared
def kept_for_later(batch: Batch, preds: Tensor, target: Tensor) -> tuple[Batch, Tensor, Tensor]:
    """The fields of an `Uncounted`, from the user's scores or from labels that a kernel has made of them."""
    return Batch(), _own_copy(batch, preds) if preds.is_floating_point() else preds, _own_copy(batch, target)


def count_together(batches: list[Uncounted]) -> Iterator[tuple[Delta, list[Check]]]:
    alike = defaultdict(list)
    for count, work, preds, target in batches:
        alike[count, preds.dtype, preds.ndim].append((work, preds, target))
    for (count, *_), group in alike.items():
        (work, *_), *columns = zip(*group, strict=True)
        yield _counted(work, count, *(_joined(work, *column) for column in columns))


@shared
def _own_copy(batch: Batch, values: Tensor) -> Tensor:
    return values.detach().clone()


@shared
def _joined(work: Batch, *parts: Tensor) -> Tensor:
    return torch.cat(parts)


@shared
def _counted(work: Batch, count: Count, preds: Tensor, target: Tensor) -> tuple[Delta, list[Check]]:
    checks: list[Check] = []
    return count(work, checks, preds, target), checks
