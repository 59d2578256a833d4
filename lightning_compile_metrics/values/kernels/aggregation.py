"""Update kernels for sums and means: the aggregation metrics, MSE, MAE and perplexity."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torchmetrics import MaxMetric, MeanAbsoluteError, MeanMetric, MeanSquaredError, MinMetric, SumMetric
from torchmetrics.aggregation import BaseAggregator
from torchmetrics.text import Perplexity

from ..._devices import widest_float
from .batch import Batch, UnsupportedInput, are_tensors, is_on_host, require
from .increments import StateDict

_Amount = TypeVar("_Amount", bound=Tensor | int)
_BLOCK_ELEMENTS = 1 << 18
_ACCELERATOR_BLOCKS = 16


def mean(metric: MeanMetric, batch: Batch, value: object, weight: object = None) -> StateDict:
    values = _values(metric, batch, value)
    if weight is None:
        if (missing := _missing(metric, batch, values)) is None:
            return {"mean_value": _sum(batch, values), "weight": _flat(batch.counted(values.numel()))}
        return {"mean_value": _sum(batch, values.masked_fill(missing, 0)), "weight": _flat(batch.summed(~missing))}
    weights = _values(metric, Batch(), weight)
    require(weights.shape in (values.shape, ()))
    weights = weights.expand_as(values)
    if (missing := _missing(metric, batch, values, weights)) is not None:
        values, weights = values.masked_fill(missing, 0), weights.masked_fill(missing, 0)
    return {"mean_value": _sum(batch, values * weights), "weight": _sum(batch, weights)}


def total(metric: SumMetric, batch: Batch, value: object) -> StateDict:
    return {"sum_value": _sum(batch, _without_nan(metric, batch, value, 0))}


def maximum(metric: MaxMetric, batch: Batch, value: object) -> StateDict:
    return {"max_value": _extreme(batch, _without_nan(metric, batch, value, -torch.inf), "amax", -torch.inf)}


def minimum(metric: MinMetric, batch: Batch, value: object) -> StateDict:
    return {"min_value": _extreme(batch, _without_nan(metric, batch, value, torch.inf), "amin", torch.inf)}


def squared_error(metric: MeanSquaredError, batch: Batch, preds: Tensor, target: Tensor) -> StateDict:
    return _summed_errors("sum_squared_error", batch, _errors(preds, target).square(), metric.num_outputs)


def absolute_error(metric: MeanAbsoluteError, batch: Batch, preds: Tensor, target: Tensor) -> StateDict:
    return _summed_errors("sum_abs_error", batch, _errors(preds, target).abs(), metric.num_outputs)


def perplexity(metric: Perplexity, batch: Batch, preds: Tensor, target: Tensor) -> StateDict:
    require(are_tensors(preds, target) and preds.ndim == 3 and preds.shape[:2] == target.shape)
    require(preds.is_floating_point() and target.dtype == torch.int64)
    tokens, kept = batch.labels(target, preds.shape[2], metric.ignore_index, "target")
    if preds.requires_grad and torch.is_grad_enabled() and preds.numel() > _BLOCK_ELEMENTS:
        # Autograd would keep every block's softmax, for a backward pass that rarely comes.
        probabilities = checkpoint(_probabilities_of, preds, tokens, use_reentrant=False, preserve_rng_state=False)
    else:
        probabilities = _probabilities_of(preds, tokens)
    logs = (probabilities if kept is None else probabilities.where(kept, 1)).log()
    count = batch.counted(target.numel()) if kept is None else batch.summed(kept)
    return {"total_log_probs": -_flat(batch.summed(logs)), "count": _flat(count)}


def _probabilities_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each token's probability. The logits are widened and normalised in blocks, to spare a copy of them all."""
    # On the CPU a block should fit the cache. An accelerator wants few launches, so its blocks grow with the input.
    elements = _BLOCK_ELEMENTS if is_on_host(logits) else max(_BLOCK_ELEMENTS, logits.numel() // _ACCELERATOR_BLOCKS)
    rows, dtype = max(1, elements // logits.shape[2]), torch.promote_types(logits.dtype, torch.float32)
    pairs = zip(_blocks(logits, rows), _blocks(tokens.unsqueeze(2), rows), strict=True)
    found = [block.softmax(-1, dtype=dtype).gather(-1, chosen).flatten() for block, chosen in pairs]
    return (torch.cat(found) if len(found) > 1 else found[0]).view_as(tokens)


def _blocks(sequences: Tensor, rows: int) -> Sequence[Tensor]:
    """Views of at most `rows` tokens. Flattening would copy shifted logits, such as `logits[:, :-1]`."""
    if rows >= sequences.shape[1]:
        return sequences.split(rows // sequences.shape[1])
    return [block for sequence in sequences for block in sequence.split(rows)]


def _values(metric: BaseAggregator, batch: Batch, value: object) -> Tensor:
    if metric.nan_strategy in ("warn", "error", "ignore"):
        if type(value) is Tensor and value.numel():
            return value.to(metric.dtype)
        if isinstance(value, int | float) and not batch.groups:
            return torch.full((), value, dtype=metric.dtype, device=metric.device)
    raise UnsupportedInput


def _sum(batch: Batch, values: Tensor) -> Tensor:
    """In float64 where there is one, so that whole numbers stay exact."""
    return _flat(batch.summed(values, widest_float(values.device)))


def _flat(column: _Amount) -> _Amount:
    """The groups' amounts in the shape of a stacked state that has no dimensions of its own."""
    return column.flatten() if isinstance(column, Tensor) and column.ndim > 1 else column  # type: ignore[return-value]


def _extreme(batch: Batch, values: Tensor, reduction: str, neutral: float) -> Tensor:
    if batch.groups is None:
        return getattr(values, reduction)()
    indices, number = batch.groups
    by_sample = getattr(values.reshape(len(indices), -1), reduction)(1)
    return values.new_full((number,), neutral).scatter_reduce(0, indices, by_sample, reduction)


def _without_nan(metric: BaseAggregator, batch: Batch, value: object, neutral: float) -> Tensor:
    values = _values(metric, batch, value)
    missing = _missing(metric, batch, values)
    return values if missing is None else values.masked_fill(missing, neutral)


def _missing(metric: BaseAggregator, batch: Batch, *parts: Tensor) -> Tensor | None:
    """Where there is a NaN. None if there is known to be none."""
    is_nan = parts[0].isnan() if len(parts) == 1 else parts[0].isnan() | parts[1].isnan()
    if is_on_host(is_nan) and not is_nan.numpy().any():
        return None
    if metric.nan_strategy != "ignore":
        is_fatal = metric.nan_strategy == "error"
        text = "Encountered `nan` values in tensor." + ("" if is_fatal else " They were left out.")
        batch.check(is_nan, text, is_fatal)
    return is_nan


def _errors(preds: Tensor, target: Tensor) -> Tensor:
    require(are_tensors(preds, target) and preds.shape == target.shape and preds.is_floating_point())
    return preds - target


def _summed_errors(state: str, batch: Batch, errors: Tensor, outputs: int) -> StateDict:
    require(outputs <= 1 or errors.shape[1:] == (outputs,))
    return {state: batch.summed(errors, columns=outputs), "total": _flat(batch.counted(errors.numel() // outputs))}


UPDATES = {
    MeanMetric.update: mean,
    SumMetric.update: total,
    MaxMetric.update: maximum,
    MinMetric.update: minimum,
    MeanSquaredError.update: squared_error,
    MeanAbsoluteError.update: absolute_error,
    Perplexity.update: perplexity,
}
