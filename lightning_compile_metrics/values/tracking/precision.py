"""Keeps accumulators wide, whatever precision the model trains in."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TypeGuard

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..._devices import abilities
from ..kernels.increments import StateDict
from .variances import CANCELLING

HALF = (torch.float16, torch.bfloat16)
_EXACT_IN_FLOAT32 = 2**24


class WideSums:
    """A float32 sum stops counting at 2^24. These count in float64, while the metric shows the float32 it knows."""

    def __init__(self, metric: Metric) -> None:
        self._attributes, reductions = vars(metric), compat.reductions(metric)
        dtypes = {name: v.dtype for name, v in compat.defaults(metric).items() if isinstance(v, Tensor)}
        self._names = [name for name in dtypes if dtypes[name] == torch.float32 and reductions[name] == "sum"]
        self._cancels = isinstance(metric, CANCELLING)  # `variances.py` then chooses the result's dtype
        self._narrows_results = not self._cancels and torch.float64 not in dtypes.values()
        self._remainders: dict[str, tuple[Tensor, Tensor]] = {}
        """For each sum: the tensor that the metric was given, and what that lost in the rounding."""

    def widened(self, values: StateDict) -> StateDict:
        for name in self._names:
            if isinstance(value := values[name], Tensor) and abilities(value.device).has_float64:
                known = self._remainders.get(name)
                values[name] = value.double() + known[1] if known and known[0] is value else value.double()
        return values

    def rounded(self, values: StateDict) -> StateDict:
        return values | {name: values[name].float() for name in self._names}

    def narrowed(self, values: StateDict) -> StateDict:
        """What the metric is to show. `widened` gives the exact values back."""
        if not self._names:
            return values
        with torch.inference_mode(False):
            shown = self.rounded(values)
            for name in self._names:
                self._remainders[name] = (shown[name], (values[name] - shown[name]).nan_to_num(0, 0, 0))
        return shown

    def compute(self, compute: Callable[[], object], is_final: bool) -> object:
        """On the float32 sums, as torchmetrics would, unless those cancel or have rounded a final count."""
        if not (self._names and (is_final or self._cancels)):
            return compute()
        shown = {name: self._attributes[name] for name in self._names}
        wide = self.widened(dict(shown))
        if not (self._cancels or any(map(_holds_large_counts, wide.values()))):
            return compute()
        self._attributes.update(wide)
        try:
            result = compute()
        finally:
            self._attributes.update(shown)
        return apply_to_collection(result, Tensor, _narrowed) if self._narrows_results else result


class Constants:
    """Initial states and buffers, such as thresholds, which the Trainer rounds to half precision with the model."""

    def __init__(self) -> None:
        self._unrounded: dict[int, dict[str, Tensor]] = {}

    def note(self, metrics: Iterable[Metric]) -> None:
        for metric in metrics:
            found = {**compat.defaults(metric), **dict(metric.named_buffers(recurse=False))}
            # Copies, because FSDP rounds a buffer in place.
            wide = {n: v.clone() for n, v in found.items() if isinstance(v, Tensor) and v.dtype.is_floating_point}
            self._unrounded[id(metric)] = wide

    def restore(self, metric: Metric) -> None:
        unrounded, initial = self._unrounded.get(id(metric), {}), compat.defaults(metric)

        def widen(name: str, value: Tensor) -> Tensor:
            original = unrounded.get(name)
            if original is not None and original.dtype not in HALF and torch.equal(original.to(value), value):
                return original.to(value.device, copy=True)
            return value.float()

        for values in (initial, vars(metric)[compat.BUFFERS]):
            values.update({name: widen(name, value) for name, value in values.items() if _is_half(value)})
        for name in initial:
            if _is_half(value := getattr(metric, name)):
                setattr(metric, name, widen(name, value))
        if metric.dtype in HALF:
            compat.set_input_dtype(metric, torch.float32)


def has_rounded_buffers(metric: Metric) -> bool:
    return any(map(_is_half, vars(metric)[compat.BUFFERS].values()))


def gains_from_wide_input(metric: Metric) -> bool:
    """Not where the input meets a network's weights, nor where it is only compared and counted."""
    if next(metric.parameters(), None) is not None:
        return False
    classifies = any(cls.__module__.startswith("torchmetrics.classification") for cls in type(metric).__mro__)
    states = compat.defaults(metric).values()
    return not classifies or any(isinstance(state, Tensor) and state.is_floating_point() for state in states)


def widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def use_float32_by_default(stack: ExitStack) -> None:
    """Under true half precision Lightning changes torch's default dtype, which metrics build their tensors in."""
    if (default := torch.get_default_dtype()) in HALF:
        torch.set_default_dtype(torch.float32)
        stack.callback(torch.set_default_dtype, default)


def _is_half(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in HALF


def _narrowed(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 and not _holds_large_counts(tensor) else tensor


def _holds_large_counts(tensor: Tensor) -> bool:
    return bool(((tensor.abs() > _EXACT_IN_FLOAT32) & (tensor == tensor.round()) & (tensor != tensor.float())).any())
