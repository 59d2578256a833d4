"""Collects the outputs of a whole epoch, for the user or for any function of them."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from ..._compat.object_states import MetricWithObjects, Verbatim
from ..._devices import abilities
from ..._messages import quoted, summary
from ..tracking.precision import widened
from .checks import BadBatch

Column = Tensor | list[object]
_ARGUMENTS = [f"argument_{index}" for index in range(8)]


class FunctionFailed(RuntimeError, ValueError):
    """The function of an `EpochMetric` raised."""


class EpochMetric(MetricWithObjects):
    """Collects the outputs of a whole epoch from all ranks, and optionally scores them with any function.

    `update` takes 1 to 8 columns of equal length: tensors, or lists with one object per sample. Every batch is kept, so
    memory grows with the number of samples.

    Args:
        fn: Called once per `compute()`, with the columns joined over all batches and ranks. Tensors are on the CPU, and
            half precision is upcast to float32. Default: `compute()` returns those columns.
        **kwargs: Those of `torchmetrics.Metric`, with its defaults.

    Returns:
        From `compute()`: `fn`'s result with numbers and NumPy arrays as tensors, also within a dict or a tuple, or NaN
        if there are no samples. Without `fn`, a tuple of the columns, which is empty if there are no samples.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: From `update` or `compute()`, if the columns' number, lengths or shapes do not match, or if `fn`
            raises.

    Examples:
        >>> metric = EpochMetric(lambda predicted, true: (predicted - true).abs().median())
        >>> metric.update(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 4.0]))
        >>> metric.update(torch.tensor([9.0]), torch.tensor([0.0]))
        >>> metric.compute()
        tensor(2.)
        >>> outputs = EpochMetric()
        >>> outputs.update(torch.tensor([3, 5]), ["cat", "horse"])
        >>> outputs.compute()
        (tensor([3, 5]), ['cat', 'horse'])
    """

    full_state_update = False
    is_differentiable = False
    positions: list[Tensor]

    def __init__(self, fn: Callable[..., object] | None = None, **kwargs: Any) -> None:
        if fn is not None and not callable(fn):
            raise TypeError(f"EpochMetric(fn) needs a function, such as roc_auc_score, not a {type(fn).__name__}.")
        super().__init__(**kwargs)
        self.fn = fn
        self.batch_positions: Tensor | None = None
        """Where the next batch's samples stand in the dataset. The callback sets it."""
        # Every rank must declare the same states, also one that never sees a batch.
        for name in ("positions", *_ARGUMENTS):
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, *columns: object) -> None:
        for name, chunk in self.chunks_of(self.columns_of(*columns)).items():
            getattr(self, name).append(chunk)

    def forward(self, *columns: object) -> object:
        """Collect the batch and return `fn` of it alone, or NaN if `fn` cannot score it. Prefer `update`."""
        self.update(*columns)
        return self.batch_result(self.columns_of(*columns))

    def compute(self) -> object:
        stored = [getattr(self, name) for name in _ARGUMENTS]
        columns = [_joined(index, chunks) for index, chunks in enumerate(stored) if len(chunks)]
        if len(set(map(len, columns))) > 1:
            raise BadBatch("`update` was called with different numbers of columns. Always pass the same arguments.")
        if len(self.positions) and len(positions := dim_zero_cat(self.positions)) == len(columns[0]):
            order = positions.argsort(stable=True).cpu()
            for index, column in enumerate(columns):
                columns[index] = column[order] if isinstance(column, Tensor) else [column[i] for i in order.tolist()]
        if self.fn is None:
            return Verbatim(self._result(columns))
        return self._result(columns) if columns else torch.tensor(float("nan"), device=self.device)

    def columns_of(self, *values: object) -> list[Column]:
        """The arguments of `update`, checked. They share no memory with the caller's."""
        if not 0 < len(values) <= len(_ARGUMENTS):
            raise BadBatch(f"EpochMetric.update takes 1 to {len(_ARGUMENTS)} columns, but got {len(values)}.")
        columns = list(map(_column, values))
        if len(set(lengths := list(map(len, columns)))) > 1:
            raise BadBatch(f"EpochMetric.update got columns of lengths {lengths}. Give each one row per sample.")
        return columns

    def chunks_of(self, columns: list[Column]) -> dict[str, Column]:
        """What a batch appends to each state. A batch without samples appends nothing."""
        rows, known = len(columns[0]), self.batch_positions
        if self.compute_on_cpu:
            columns = with_tensors(columns, Tensor.cpu)
        chunks = dict(zip(_ARGUMENTS, columns, strict=False)) if rows else {}
        if rows and known is not None and len(known) and rows % len(known) == 0:
            device = "cpu" if self.compute_on_cpu else self.device
            chunks["positions"] = known.repeat_interleave(rows // len(known)).to(device, non_blocking=True)
        return chunks

    def batch_result(self, columns: list[Column]) -> object:
        try:
            return self._result(with_tensors(columns, torch.clone))
        except FunctionFailed:
            return torch.tensor(float("nan"), device=self.device)

    def _result(self, columns: list[Column]) -> object:
        given = tuple(map(widened, with_tensors(columns, Tensor.cpu)))
        if self.fn is None:
            return given
        try:
            # Every part but a dict or a tuple is a leaf: a list or a dataclass may be an artifact.
            return apply_to_collection(self.fn(*given), object, _as_tensor, self.device, wrong_dtype=(Mapping, tuple))
        except Exception as error:
            name = getattr(self.fn, "__name__", type(self.fn).__name__)
            raise FunctionFailed(f"EpochMetric's function {name} raised {summary(error)}") from error


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of nested dicts, lists and tuples with each tensor changed. Any other object stays the same one."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        return {name: with_tensors(part, change) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)([with_tensors(part, change) for part in value])
    return value.copy() if isinstance(value, np.ndarray) else value


def _column(value: object) -> Column:
    if isinstance(value, Tensor):
        return _detached_copy(value if value.ndim else value[None])
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU" and value.ndim):
        return with_tensors(value.tolist() if isinstance(value, np.ndarray) else list(value), _detached_copy)
    try:
        return _column(torch.as_tensor(value))
    except (TypeError, ValueError, RuntimeError):
        kind = type(value).__name__
        raise BadBatch(f"EpochMetric.update takes tensors, and lists of one object per sample, not a {kind}.") from None


def _detached_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.requires_grad else tensor.clone()


def _joined(index: int, chunks: Any) -> Column:
    if isinstance(chunks, list):
        if all(isinstance(chunk, list) for chunk in chunks):
            return list(chain.from_iterable(chunks))
        if len(shapes := {tuple(chunk.shape[1:]) if isinstance(chunk, Tensor) else list for chunk in chunks}) > 1:
            raise BadBatch(
                f"argument {index} of EpochMetric.update has samples of different shapes: {quoted(shapes, 4)}. "
                "Pad them to one shape, or pass them as a list."
            )
        # XLA would compile a concatenation for every number of batches.
        if abilities(chunks[0].device).is_lazy or len({chunk.device for chunk in chunks}) > 1:
            chunks = [chunk.cpu() for chunk in chunks]
    return dim_zero_cat(chunks).cpu()


def _as_tensor(result: object, device: torch.device) -> object:
    if isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "biuf":
        result = torch.from_numpy(np.array(result))
        result = result.float() if result.ndim == 0 and result.is_floating_point() else result
    elif isinstance(result, int | float):
        result = torch.tensor(result)
    if isinstance(result, Tensor) and (result.dtype != torch.float64 or abilities(device).has_float64):
        return result.to(device)
    return result
