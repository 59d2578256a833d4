"""Compute kernels for AUROC, and for exact average precision, ROC and precision-recall curves.

torchmetrics sorts each class's scores together with their indices. Sorting the values alone is many times faster, and
the rank of each positive sample is then one binary search away. Classes are taken one after the other, so that no copy
of all scores is ever made.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchmetrics import classification as stock
from torchmetrics.utilities import dim_zero_cat

from .._devices import abilities
from .._messages import warn

_Values = TypeVar("_Values", Tensor, np.ndarray)
"""Arrays on the CPU, where NumPy's sort is vectorised and its small operations cost a fraction of torch's."""

Column = tuple[Any, Any]
"""One class's scores, and those of its positive samples, as `_Values`. The next class's may overwrite them."""

_MIN_SAMPLES = 256  # below this, torchmetrics' fewer calls win
_BLOCK_ROWS = 512  # this many are transposed within the CPU's cache
_BLOCK_ELEMENTS = 1 << 18
_PASSES = 6  # over the scores. More take less memory, but each reads more than it needs
_RUNS = 8


def area(score: Callable[..., Tensor | float], metric: Any) -> Tensor | None:
    """`score` gets a class's scores and its positives, each as a few runs in ascending order."""
    average = getattr(metric, "average", "macro")
    if getattr(metric, "max_fpr", None) is not None or average == "micro":
        return None
    if metric.thresholds is not None and score is _auroc:
        return _binned_auroc(metric.confmat, average)
    if (columns := _columns(metric)) is None:
        return None
    by_class, counts, is_finite, is_one_sided = [], [], True, False
    for scores, positives in columns:
        # An accelerator's sort, and the ranks anywhere, take several times their input, so a long class goes in parts.
        length = max(_BLOCK_ELEMENTS, -(-len(scores) // _RUNS))
        runs = _sorted_runs(scores, length if isinstance(scores, Tensor) else len(scores))
        if 0 < len(positives) < len(scores):
            by_class.append(score(runs, _sorted_runs(positives, length)))
        elif score is _auroc and not isinstance(metric, stock.BinaryAUROC):
            by_class.append(0.0)
            is_one_sided = True
        else:
            return None  # what torchmetrics returns and says here depends on the task
        counts.append(len(positives))
        for run in runs:
            is_finite = (run[0] > -np.inf) & (run[-1] < np.inf) & is_finite  # NaN sorts last
    if not is_finite:
        return None
    if is_one_sided:
        warn(
            f"{type(metric).__name__}: a class has no positive or no negative samples, so its AUROC counts as 0, as "
            "in torchmetrics. Evaluate on data that covers all classes, or pass `average=None` to see each class."
        )
    device = metric.preds[0].device
    result = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=device) for value in by_class])
    return _averaged(result, result.new_tensor(counts), average).to(torch.get_default_dtype())


def curve(points: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]], metric: Any) -> Any:
    if getattr(metric, "average", None) is not None or (columns := _columns(metric)) is None:
        return None
    curves = []
    for column in columns:
        scores, positives = (torch.as_tensor(_sorted(values), device=metric.preds[0].device) for values in column)
        if len(positives) in (0, len(scores)) or not -np.inf < scores[0].item() < scores[-1].item() < np.inf:
            return None
        thresholds, counts = scores.unique_consecutive(return_counts=True)
        true_positives = len(positives) - torch.searchsorted(positives, thresholds)
        false_positives = len(scores) - counts.cumsum(0) + counts - true_positives
        curves.append(points(true_positives, false_positives, thresholds.to(metric.preds[0].dtype)))
    is_binary = isinstance(metric, stock.BinaryPrecisionRecallCurve)
    return curves[0] if is_binary else tuple(map(list, zip(*curves, strict=True)))


def _binned_auroc(confmat: Tensor, average: str | None) -> Tensor:
    """torchmetrics' own formula, without its search for NaN, which is a host-device sync in every step."""
    totals = confmat.sum(-1)
    false_rate, true_rate = (confmat[..., 1] / totals.clamp(min=1)).flip(0).unbind(-1)
    return _averaged(torch.trapezoid(true_rate, false_rate, dim=0), totals[0, ..., 1], average)


def _averaged(by_class: Tensor, positives: Tensor, average: str | None) -> Tensor:
    if average == "weighted":
        return (by_class * positives).sum() / positives.sum().clamp(min=1)
    return by_class.mean() if average == "macro" else by_class.squeeze()


def _auroc(scores: list[_Values], positives: list[_Values]) -> Tensor | float:
    count = sum(map(len, positives))
    negatives = sum(map(len, scores)) - count
    # Twice the Mann-Whitney statistic, in which a tie counts half.
    doubled_ranks = sum(_doubled_ranks(run, keys) for run in scores for keys in positives)
    return _as_float64(doubled_ranks - count * count) / (2 * count * negatives)


def _doubled_ranks(ascending: _Values, keys: _Values) -> Any:
    if isinstance(keys, Tensor):
        return torch.searchsorted(ascending, keys).sum() + torch.searchsorted(ascending, keys, right=True).sum()
    # On the CPU the run holds all scores, the keys too. So only a key that has an equal needs the second search.
    below = ascending.searchsorted(keys)
    is_tied = ascending.take(below + 1, mode="clip") == keys
    equals = ascending.searchsorted(keys[is_tied], "right") - below[is_tied]
    return 2 * below.sum() + len(keys) + (equals - 1).sum()


def _average_precision(scores: list[_Values], positives: list[_Values]) -> Tensor | float:
    sums = [(_as_float64(_not_below(positives, keys)) / _not_below(scores, keys)).sum() for keys in positives]
    return sum(sums) / sum(map(len, positives))


def _not_below(runs: list[_Values], keys: _Values) -> Any:
    search = torch.searchsorted if isinstance(keys, Tensor) else np.searchsorted
    return sum(map(len, runs)) - sum(search(run, keys) for run in runs)


def _as_float64(counts: Any) -> Any:
    """torch would divide integers in float32."""
    return counts.double() if isinstance(counts, Tensor) else counts


def _roc_points(tp: Tensor, fp: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    return _append(fp / fp[0], 0).flip(0), _append(tp / tp[0], 0).flip(0), _append(thresholds, 1).flip(0)


def _precision_recall_points(tp: Tensor, fp: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    return _append(tp / (tp + fp), 1), _append(tp / tp[0], 0), thresholds


def _append(values: Tensor, last: float) -> Tensor:
    return torch.cat([values, values.new_full((1,), last)])


def _columns(metric: Any) -> Iterator[Column] | None:
    if metric.thresholds is not None or not len(metric.preds):
        return None
    preds, targets = (state if isinstance(state, list) else [state] for state in (metric.preds, metric.target))
    device = preds[0].device
    if sum(map(len, targets)) < _MIN_SAMPLES or targets[0].device != device or not abilities(device).has_float64:
        return None
    if hasattr(metric, "num_labels") and metric.ignore_index is not None:
        return None
    if hasattr(metric, "num_classes"):
        target = dim_zero_cat(targets).long()
        if target.min() < 0 or target.max() >= metric.num_classes:
            return None
        members = _members_by_class(target, metric.num_classes)
    elif targets[0].ndim == 1:
        members = map(_native, [torch.cat([chunk == 1 for chunk in targets])])
    else:
        members = (labels == 1 for labels in _by_class(targets, torch.int64))
    dtype = torch.float64 if any(chunk.dtype == torch.float64 for chunk in preds) else torch.float32
    return ((scores, scores[chosen]) for scores, chosen in zip(_by_class(preds, dtype), members, strict=True))


def _members_by_class(target: Tensor, classes: int) -> Iterator[Tensor | np.ndarray]:
    # NumPy sorts small integers by counting.
    narrow = np.min_scalar_type(classes)
    order = target.numpy().astype(narrow).argsort(kind="stable") if target.is_cpu else target.argsort()
    bounds = [0, *target.bincount(minlength=classes).cumsum(0).tolist()]
    return (order[start:stop] for start, stop in pairwise(bounds))


def _by_class(chunks: list[Tensor], dtype: torch.dtype) -> Iterator[Any]:
    """Each class's values over all samples. A few classes at a time are copied into one buffer, which is reused."""
    samples, classes = sum(map(len, chunks)), chunks[0].shape[1:].numel()
    width = min(classes, max(-(-classes // _PASSES), _BLOCK_ELEMENTS // samples))
    buffer = chunks[0].new_empty((width, samples), dtype=dtype)
    blocks = [chunk.detach().reshape(len(chunk), classes) for chunk in chunks]
    if buffer.is_cpu and classes > 1:
        blocks = [part for rows in blocks for part in _cache_sized(rows)]
    by_numpy = buffer.is_cpu and all(block.dtype != torch.bfloat16 for block in blocks)  # NumPy has no bfloat16
    arrays = [block.numpy().T for block in blocks] if by_numpy else []
    for start in range(0, classes, width):
        rows = buffer[: classes - start]
        if by_numpy:
            np.concatenate([array[start : start + width] for array in arrays], 1, out=rows.numpy(), casting="unsafe")
        else:
            for block, place in zip(blocks, rows.split([len(block) for block in blocks], 1), strict=True):
                place.copy_(block[:, start : start + width].T)
        yield from _native(rows)


def _cache_sized(rows: Tensor) -> Sequence[Tensor]:
    return rows.split(_BLOCK_ROWS) if len(rows) > _BLOCK_ROWS else [rows]


def _native(values: Tensor) -> Tensor | np.ndarray:
    return values.numpy() if values.is_cpu else values


def _sorted_runs(values: _Values, length: int) -> list[_Values]:
    return [_sorted(values[start : start + length]) for start in range(0, len(values), length)]


def _sorted(values: _Values) -> _Values:
    """In place."""
    if isinstance(values, Tensor):
        return values.copy_(values.sort().values)
    values.sort()
    return values


COMPUTES: dict[type, Callable[[Any], Any]] = {
    getattr(stock, task + name): kernel
    for task in ("Binary", "Multiclass", "Multilabel")
    for name, kernel in {
        "AUROC": partial(area, _auroc),
        "AveragePrecision": partial(area, _average_precision),
        "ROC": partial(curve, _roc_points),
        "PrecisionRecallCurve": partial(curve, _precision_recall_points),
    }.items()
}
