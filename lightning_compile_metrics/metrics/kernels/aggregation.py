"""Update kernels for sums and means: the aggregation metrics, MSE, MAE and perplexity."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import MaxMetric, MeanAbsoluteError, MeanMetric, MeanSquaredError, MinMetric, SumMetric
from torchmetrics.text import Perplexity

from ..unit import Delta
from .batch import Batch, Checks, are_tensors, out_of_range, shared


def mean(metric: Any, batch: Batch, checks: Checks, value: Any, weight: Any = None) -> Delta | None:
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


def total(metric: Any, batch: Batch, checks: Checks, value: Any) -> Delta | None:
    if (values := _without_nan(metric, checks, value, 0)) is None:
        return None
    return {"sum_value": values.sum(dtype=metric.sum_value.dtype)}


def maximum(metric: Any, batch: Batch, checks: Checks, value: Any) -> Delta | None:
    values = _without_nan(metric, checks, value, -torch.inf)
    return None if values is None else {"max_value": values.max()}


def minimum(metric: Any, batch: Batch, checks: Checks, value: Any) -> Delta | None:
    values = _without_nan(metric, checks, value, torch.inf)
    return None if values is None else {"min_value": values.min()}


def squared_error(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    if (errors := _errors(batch, preds, target, metric.num_outputs)) is None:
        return None
    return {"sum_squared_error": errors.square().sum(0), "total": len(errors)}


def absolute_error(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    if (errors := _errors(batch, preds, target, metric.num_outputs)) is None:
        return None
    return {"sum_abs_error": errors.abs().sum(0), "total": len(errors)}


def perplexity(metric: Any, batch: Batch, checks: Checks, preds: Tensor, target: Tensor) -> Delta | None:
    if not are_tensors(preds, target) or preds.ndim != 3 or preds.shape[:2] != target.shape:
        return None
    if not preds.is_floating_point() or target.dtype != torch.int64:
        return None
    kept = batch.kept(target, metric.ignore_index)
    tokens, found = batch.labels(target, preds.shape[2], kept)
    checks.flag(found, out_of_range("target", preds.shape[2]).replace("`num_classes`", "the vocabulary's size"))
    log_probabilities = preds.log_softmax(2).gather(2, tokens.unsqueeze(2)).squeeze(2)
    if kept is None:
        return {"total_log_probs": -log_probabilities.sum(), "count": target.numel()}
    return {"total_log_probs": -log_probabilities.where(kept, 0).sum(), "count": kept.sum()}


def _values(metric: Any, value: Any) -> Tensor | None:
    if metric.nan_strategy not in ("warn", "error", "ignore"):
        return None
    if isinstance(value, int | float):
        return torch.full((), value, dtype=metric.dtype, device=metric.device)
    return value.to(metric.dtype) if type(value) is Tensor and value.numel() else None


def _without_nan(metric: Any, checks: Checks, value: Any, neutral: float) -> Tensor | None:
    values = _values(metric, value)
    return None if values is None else values.masked_fill(_missing(metric, checks, values.isnan()), neutral)


def _missing(metric: Any, checks: Checks, is_nan: Tensor) -> Tensor:
    if metric.nan_strategy != "ignore":
        is_fatal = metric.nan_strategy == "error"
        text = "Encountered `nan` values in tensor" + ("." if is_fatal else ". They were left out.")
        checks.flag(is_nan.any() if is_nan.ndim else is_nan, text, fatal=is_fatal)
    return is_nan


@shared
def _errors(batch: Batch, preds: Tensor, target: Tensor, outputs: int) -> Tensor | None:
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
