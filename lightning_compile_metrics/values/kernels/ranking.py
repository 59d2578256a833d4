"""Compute kernels for AUROC, and for exact average precision, ROC and precision-recall curves.

torchmetrics sorts each class's scores together with their indices. On the CPU, NumPy sorts the values alone many times
faster, and the rank of each positive sample is then one binary search away. Classes are taken one after the other, so
that no copy of all scores is ever made. Scores on an accelerator are left to torchmetrics.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import classification as stock

from ..._messages import warn
from .batch import is_on_host

_MIN_SAMPLES = 256  # below this, torchmetrics' fewer calls win
_BLOCK_ROWS = 512  # this many are transposed within the CPU's cache
_BLOCK_ELEMENTS = 1 << 18
_BLOCK_KEYS = 1 << 16  # this many are ranked at once, since ranks take several times the memory of their scores
_PASSES = 6  # over the scores. More take less memory, but each reads more than it needs


def area(score: Callable[[np.ndarray, np.ndarray], float], metric: Any) -> Tensor | None:
    """`score` gets a class's scores and those of its positive samples, both in ascending order."""
    average = getattr(metric, "average", "macro")
    if getattr(metric, "max_fpr", None) is not None or average == "micro":
        return None
    if metric.thresholds is not None and score is _auroc:
        return _binned_auroc(metric.confmat, average)
    if not _is_supported(metric):
        return None
    by_class, counts, is_one_sided = [], [], False
    for scores, positives in _sorted_classes(metric):
        if not np.isfinite(scores[[0, -1]]).all():  # NaN sorts last
            return None
        if 0 < len(positives) < len(scores):
            by_class.append(score(scores, positives))
        elif score is _auroc and not isinstance(metric, stock.BinaryAUROC):
            by_class.append(0.0)
            is_one_sided = True
        else:
            return None  # what torchmetrics returns and says here depends on the task
        counts.append(len(positives))
    if is_one_sided:
        warn(
            f"{type(metric).__name__}: a class has no positive or no negative samples, so its AUROC counts as 0, as "
            "in torchmetrics. Evaluate on data that covers all classes, or pass `average=None` to see each class."
        )
    result = _averaged(torch.from_numpy(np.array(by_class)), torch.tensor(counts, device="cpu"), average)
    return result.to(torch.get_default_dtype())


def curve(points: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]], metric: Any) -> Any:
    """`points` gets a class's true positives, false positives and thresholds, in ascending order of the last."""
    if getattr(metric, "average", None) is not None or not _is_supported(metric):
        return None
    curves = []
    for arrays in _sorted_classes(metric):
        scores, positives = map(torch.from_numpy, arrays)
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


def _auroc(scores: np.ndarray, positives: np.ndarray) -> float:
    """The Mann-Whitney statistic, in which a tie counts half."""
    count, doubled_ranks = len(positives), 0
    for keys in _in_blocks(positives, _BLOCK_KEYS):
        # The scores hold the keys too, so only a key that has an equal needs the second search.
        below = scores.searchsorted(keys)
        is_tied = scores.take(below + 1, mode="clip") == keys
        equals = scores.searchsorted(keys[is_tied], "right") - below[is_tied]
        doubled_ranks += 2 * below.sum() + len(keys) + (equals - 1).sum()
    return (doubled_ranks - count * count) / (2 * count * (len(scores) - count))


def _average_precision(scores: np.ndarray, positives: np.ndarray) -> float:
    total = 0.0
    for keys in _in_blocks(positives, _BLOCK_KEYS):
        total += ((len(positives) - positives.searchsorted(keys)) / (len(scores) - scores.searchsorted(keys))).sum()
    return total / len(positives)


def _in_blocks(values: np.ndarray, length: int) -> list[np.ndarray]:
    return [values[start : start + length] for start in range(0, len(values), length)]


def _roc_points(tp: Tensor, fp: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    return _append(fp / fp[0], 0).flip(0), _append(tp / tp[0], 0).flip(0), _append(thresholds, 1).flip(0)


def _precision_recall_points(tp: Tensor, fp: Tensor, thresholds: Tensor) -> tuple[Tensor, ...]:
    return _append(tp / (tp + fp), 1), _append(tp / tp[0], 0), thresholds


def _append(values: Tensor, last: float) -> Tensor:
    return torch.cat([values, values.new_full((1,), last)])


def _is_supported(metric: Any) -> bool:
    if metric.thresholds is not None or (hasattr(metric, "num_labels") and metric.ignore_index is not None):
        return False
    preds, targets = _chunks(metric.preds), _chunks(metric.target)
    if sum(map(len, targets)) < _MIN_SAMPLES or not all(map(is_on_host, preds + targets)):
        return False
    if hasattr(metric, "num_classes"):
        low, high = torch.cat(targets).aminmax()
        return bool(low >= 0 and high < metric.num_classes)
    return True


def _sorted_classes(metric: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each class's scores, and those of its positive samples. The next class's may overwrite them."""
    preds, targets = _chunks(metric.preds), _chunks(metric.target)
    members: Iterable[np.ndarray]
    if hasattr(metric, "num_classes"):
        # NumPy sorts small integers by counting.
        target = torch.cat(targets).numpy().astype(np.min_scalar_type(metric.num_classes))
        members = np.split(
            target.argsort(kind="stable"), np.bincount(target, minlength=metric.num_classes).cumsum()[:-1]
        )
    else:
        members = _by_class([chunk == 1 for chunk in targets], torch.bool)
    dtype = torch.float64 if any(chunk.dtype == torch.float64 for chunk in preds) else torch.float32
    for scores, chosen in zip(_by_class(preds, dtype), members, strict=True):
        positives = scores[chosen]
        scores.sort()
        positives.sort()
        yield scores, positives


def _chunks(state: list[Tensor] | Tensor) -> list[Tensor]:
    """torchmetrics' sync turns a list into one tensor."""
    return state if isinstance(state, list) else [state]


def _by_class(chunks: list[Tensor], dtype: torch.dtype) -> Iterator[np.ndarray]:
    """Each class's values over all samples. A few classes at a time are copied into one buffer, which is reused."""
    samples, classes = sum(map(len, chunks)), chunks[0].shape[1:].numel()
    width = min(classes, max(-(-classes // _PASSES), _BLOCK_ELEMENTS // samples))
    buffer = chunks[0].new_empty((width, samples), dtype=dtype).numpy()
    blocks = []
    for chunk in chunks:
        values = chunk.float() if chunk.dtype == torch.bfloat16 else chunk  # which NumPy lacks
        blocks += _in_blocks(values.numpy(force=True).reshape(-1, classes), _BLOCK_ROWS)
    for start in range(0, classes, width):
        rows = buffer[: classes - start]
        np.concatenate([block.T[start : start + width] for block in blocks], 1, out=rows, casting="unsafe")
        yield from rows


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
