"""Update kernels for sums and means: the aggregation metrics, MSE, MAE and perplexity."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchmetrics import MaxMetric, MeanAbsoluteError, MeanMetric, MeanSquaredError, MinMetric, SumMetric
from torchmetrics.text import Perplexity

from ..unit import Delta
from .batch import Batch, Check, are_tensors, out_of_range

_BLOCK_ELEMENTS = 1 << 18
_ACCELERATOR_BLOCKS = 16


def mean(metric: Any, batch: Batch, checks: list[Check], value: Any, weight: Any = None) -> Delta | None:
    values = _values(metric, value)
    if values is None:
        return None
    if weight is None:
        missing = _missing(metric, checks, values.isnan())
        total = values.nansum(dtype=metric.mean_value.dtype)
        return {"mean_value": total, "weight": values.numel() - missing.sum()}
    weights = _values(metric, weight)
    if weights is None or weights.shape not in (values.shape, ()):
        return None
    missing = _missing(metric, checks, values.isnan() | weights.isnan())
    values, weights = values.masked_fill(missing, 0), weights.expand_as(values).masked_fill(missing, 0)
    dtype = metric.weight.dtype
    return {"mean_value": (values * weights).sum(dtype=dtype), "weight": weights.sum(dtype=dtype)}


def total(metric: Any, batch: Batch, checks: list[Check], value: Any) -> Delta | None:
    if (values := _without_nan(metric, checks, value, 0)) is None:
        return None
    return {"sum_value": values.sum(dtype=metric.sum_value.dtype)}


def maximum(metric: Any, batch: Batch, checks: list[Check], value: Any) -> Delta | None:
    values = _without_nan(metric, checks, value, -torch.inf)
    return None if values is None else {"max_value": values.max()}


def minimum(metric: Any, batch: Batch, checks: list[Check], value: Any) -> Delta | None:
    values = _without_nan(metric, checks, value, torch.inf)
    return None if values is None else {"min_value": values.min()}


def squared_error(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    if (errors := _errors(preds, target, metric.num_outputs)) is None:
        return None
    return {"sum_squared_error": errors.square().sum(0), "total": len(errors)}


def absolute_error(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    if (errors := _errors(preds, target, metric.num_outputs)) is None:
        return None
    return {"sum_abs_error": errors.abs().sum(0), "total": len(errors)}


def perplexity(metric: Any, batch: Batch, checks: list[Check], preds: Tensor, target: Tensor) -> Delta | None:
    if not are_tensors(preds, target) or preds.ndim != 3 or preds.shape[:2] != target.shape:
        return None
    if not preds.is_floating_point() or target.dtype != torch.int64:
        return None
    tokens, kept, found = batch.labels(target, preds.shape[2], metric.ignore_index)
    checks.append(Check(found, out_of_range("target", preds.shape[2])))
    if preds.requires_grad and torch.is_grad_enabled() and preds.numel() > _BLOCK_ELEMENTS:
        # Autograd would keep every block's softmax, for a backward pass that rarely comes.
        probabilities = checkpoint(_probabilities_of, preds, tokens, use_reentrant=False, preserve_rng_state=False)
    else:
        probabilities = _probabilities_of(preds, tokens)
    if kept is None:
        return {"total_log_probs": -probabilities.log().sum(), "count": target.numel()}
    return {"total_log_probs": -probabilities.where(kept, 1).log().sum(), "count": kept.sum()}


def _probabilities_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each token's probability. The logits are widened and normalised in blocks, to spare a copy of them all."""
    # On the CPU a block should fit the cache. An accelerator wants few launches, so its blocks grow with the input.
    elements = _BLOCK_ELEMENTS if logits.is_cpu else max(_BLOCK_ELEMENTS, logits.numel() // _ACCELERATOR_BLOCKS)
    rows, dtype = max(1, elements // logits.shape[2]), torch.promote_types(logits.dtype, torch.float32)
    pairs = zip(_blocks(logits, rows), _blocks(tokens.unsqueeze(2), rows), strict=True)
    found = [block.softmax(-1, dtype=dtype).gather(-1, own).flatten() for block, own in pairs]
    return (torch.cat(found) if len(found) > 1 else found[0]).view_as(tokens)


def _blocks(sequences: Tensor, rows: int) -> Sequence[Tensor]:
    """Views of at most `rows` tokens. Flattening would copy shifted logits, such as `logits[:, :-1]`."""
    if rows >= sequences.shape[1]:
        return sequences.split(rows // sequences.shape[1])
    return [block for sequence in sequences for block in sequence.split(rows)]


def _values(metric: Any, value: Any) -> Tensor | None:
    if metric.nan_strategy not in ("warn", "error", "ignore"):
        return None
    if isinstance(value, int | float):
        return torch.full((), value, dtype=metric.dtype, device=metric.device)
    return value.to(metric.dtype) if type(value) is Tensor and value.numel() else None


def _without_nan(metric: Any, checks: list[Check], value: Any, neutral: float) -> Tensor | None:
    values = _values(metric, value)
    return None if values is None else values.masked_fill(_missing(metric, checks, values.isnan()), neutral)


def _missing(metric: Any, checks: list[Check], is_nan: Tensor) -> Tensor:
    if metric.nan_strategy != "ignore":
        is_fatal = metric.nan_strategy == "error"
        text = "Encountered `nan` values in tensor" + ("." if is_fatal else ". They were left out.")
        checks.append(Check(is_nan, text, is_fatal))
    return is_nan


def _errors(preds: Tensor, target: Tensor, outputs: int) -> Tensor | None:
    if not are_tensors(preds, target) or preds.shape != target.shape or not preds.is_floating_point():
        return None
    if outputs == 1:
        return (preds - target).flatten()
    return preds - target if preds.shape[1:] == (outputs,) else None


UPDATES: dict[Any, Any] = {
    MeanMetric.update: mean,
    SumMetric.update: total,
    MaxMetric.update: maximum,
    MinMetric.update: minimum,
    MeanSquaredError.update: squared_error,
    MeanAbsoluteError.update: absolute_error,
    Perplexity.update: perplexity,
}
