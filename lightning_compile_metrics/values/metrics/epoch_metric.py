"""A metric for any function that needs the whole epoch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ..._devices import abilities
from ..._messages import summary
from .checks import BadBatch

_MAX_ARGUMENTS = 8


class FunctionFailed(RuntimeError, ValueError):
    """The function of an `EpochMetric` raised."""


class EpochMetric(Metric):
    """A metric for any function that needs the whole epoch, such as a median or a scikit-learn score.

    `update` takes 1 to 8 tensors of equal length: `fn`'s arguments for one batch. Every batch is kept, so memory grows
    with the number of samples.

    Args:
        fn: Called once per `compute()`. It gets the arguments concatenated over all batches and ranks, as CPU tensors,
            with half precision upcast to float32.
        **kwargs: Those of `torchmetrics.Metric`, with its defaults.

    Returns:
        From `compute()`: `fn`'s result with numbers and NumPy arrays as tensors, also within a dict or a tuple. NaN
        if there are no samples.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: From `update` or `compute()`, if the tensors' number, lengths or shapes do not match, or if `fn`
            raises.

    Examples:
        >>> metric = EpochMetric(lambda predicted, true: (predicted - true).abs().median())
        >>> metric.update(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 4.0]))
        >>> metric.update(torch.tensor([9.0]), torch.tensor([0.0]))
        >>> metric.compute()
        tensor(2.)
    """

    full_state_update = False
    is_differentiable = False
    positions: list[Tensor]

    def __init__(self, fn: Callable[..., object], **kwargs: Any) -> None:
        if not callable(fn):
            raise TypeError(f"EpochMetric(fn) needs a function, such as roc_auc_score, not a {type(fn).__name__}.")
        super().__init__(**kwargs)
        self.fn = fn
        self.batch_positions: Tensor | None = None
        """Where the next batch's samples stand in the dataset. The callback sets it."""
        # Every rank must declare the same states, also one that never sees a batch.
        for name in ("positions", *(f"argument_{index}" for index in range(_MAX_ARGUMENTS))):
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, *tensors: Tensor) -> None:
        batch = self._checked(tensors)
        for index, tensor in enumerate(batch):
            getattr(self, f"argument_{index}").append(tensor.detach().clone())
        rows, known = len(batch[0]), self.batch_positions
        if known is not None and len(known) and rows % len(known) == 0:
            self.positions.append(known.repeat_interleave(rows // len(known)).to(batch[0].device, non_blocking=True))

    def forward(self, *tensors: Tensor) -> object:
        """Collect the batch and return `fn` of it alone, or NaN if `fn` cannot score it. Prefer `update`."""
        self.update(*tensors)
        try:
            return self._call(self._checked(tensors))
        except FunctionFailed:
            return torch.tensor(float("nan"), device=self.device)

    def compute(self) -> object:
        stored = [getattr(self, f"argument_{index}") for index in range(_MAX_ARGUMENTS)]
        arguments = [_joined(index, chunks) for index, chunks in enumerate(stored) if len(chunks)]
        if not arguments:
            return torch.tensor(float("nan"), device=self.device)
        if len({len(argument) for argument in arguments}) > 1:
            raise BadBatch("`update` was called with different numbers of tensors. Always pass the same arguments.")
        if len(self.positions) and len(positions := _joined(0, self.positions)) == len(arguments[0]):
            order = positions.argsort(stable=True)
            for index, argument in enumerate(arguments):
                arguments[index] = argument[order]
        return self._call(arguments)

    def _checked(self, values: tuple[object, ...]) -> list[Tensor]:
        if not 0 < len(values) <= _MAX_ARGUMENTS:
            raise BadBatch(f"EpochMetric.update takes 1 to {_MAX_ARGUMENTS} tensors, but got {len(values)}.")
        try:
            batch = [torch.atleast_1d(torch.as_tensor(value)) for value in values]
        except (TypeError, ValueError, RuntimeError):
            kinds = ", ".join(type(value).__name__ for value in values)
            raise BadBatch(f"EpochMetric.update takes tensors, but got {kinds}.") from None
        if len(set(lengths := [len(tensor) for tensor in batch])) > 1:
            raise BadBatch(f"EpochMetric.update got tensors of lengths {lengths}. Give each one row per sample.")
        return batch

    def _call(self, arguments: list[Tensor]) -> object:
        on_host = [argument.detach().cpu() for argument in arguments]
        widened = [a.float() if a.dtype in (torch.float16, torch.bfloat16) else a for a in on_host]
        try:
            # Every part but a dict or a tuple is a leaf: a list or a dataclass may be an artifact.
            return apply_to_collection(self.fn(*widened), object, _as_tensor, self.device, wrong_dtype=(Mapping, tuple))
        except Exception as error:
            name = getattr(self.fn, "__name__", type(self.fn).__name__)
            raise FunctionFailed(f"EpochMetric's function {name} raised {summary(error)}") from error


def _joined(index: int, chunks: list[Tensor] | Tensor) -> Tensor:
    if isinstance(chunks, list):
        if len(shapes := {tuple(chunk.shape[1:]) for chunk in chunks}) > 1:
            raise BadBatch(
                f"argument {index} of EpochMetric.update has samples of different shapes: {sorted(shapes)[:4]}. "
                "Pad them to one shape, or flatten them."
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
