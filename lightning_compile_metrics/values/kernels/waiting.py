"""Buffers small batches and counts them together, because per-operation overhead dominates at that size."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .batch import SMALL, Batch, Check, Groups, is_on_host, shared
from .increments import StateDict

if TYPE_CHECKING:
    from .counts import StatCounter

_FEW_SCORES = 4 * SMALL
GROUP_SIZES = "group_sizes"
"""The state that counts each group's samples."""


class Uncounted(NamedTuple):
    """A buffered batch: copies of its predictions and labels, and the settings to count them with."""

    counter: "StatCounter"
    work: Batch
    """The later work on it, which the members of a collection share."""
    preds: Tensor
    target: Tensor


Increment = StateDict | Uncounted


def can_wait_as_scores(scores: Tensor) -> bool:
    # Only on the CPU is `topk` known to order a sample's ties the same way in a batch of any size. Under autocast,
    # `cat` rejects the other half type.
    return scores.numel() <= _FEW_SCORES and is_on_host(scores) and scores.dtype in (torch.float32, torch.float64)


def counted(increments: Iterable[Increment]) -> tuple[list[StateDict], list[Check]]:
    """The increments with all waiting batches counted, and what is left to check of those."""
    done, checks, alike = [], [], defaultdict(list)
    for increment in increments:
        if isinstance(increment, Uncounted):
            alike[increment.counter, increment.preds.dtype, increment.preds.ndim].append(increment[1:])
        else:
            done.append(increment)
    for (count, *_), batches in alike.items():
        works, *columns = zip(*batches, strict=True)
        work = _joined_work(*works)
        values, found = _counted(work, count, *(_joined(work, *column) for column in columns))
        done.append(values)
        checks += found
    return done, checks


def with_group_sizes(batch: Batch, values: StateDict) -> StateDict:
    return values if batch.groups is None else {**values, GROUP_SIZES: batch.counted(len(batch.groups.indices))}


@shared
def _joined_work(first: Batch, *others: Batch) -> Batch:
    groups = [work.groups for work in (first, *others) if work.groups]
    return Batch(Groups(torch.cat([part.indices for part in groups]), groups[0].number) if groups else None)


@shared
def _joined(work: Batch, *parts: Tensor) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@shared
def _counted(work: Batch, count: "StatCounter", preds: Tensor, target: Tensor) -> tuple[StateDict, list[Check]]:
    work.checks = []
    return with_group_sizes(work, count(work, preds, target)), work.checks
