"""Keeps accumulators wide, whatever precision the model trains in."""

from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from .._compat import torchmetrics as compat
from .unit import Unit

HALF = (torch.float16, torch.bfloat16)
_EXACT_IN_FLOAT32 = 2**24


def constants(metric: Metric) -> dict[str, Tensor]:
    """Initial states and buffers, such as thresholds. Noted before the Trainer rounds them to half precision."""
    found = {**compat.defaults(metric), **dict(metric.named_buffers(recurse=False))}
    return {name: value for name, value in found.items() if isinstance(value, Tensor)}


class Precision:
    """Widens one unit's state and input, and narrows its results back to what torchmetrics returns."""

    def __init__(self, unit: Unit, unrounded: dict[int, dict[str, Tensor]]) -> None:
        self._unit = unit
        for node in unit.nodes:
            _undo_half(node, unrounded.get(id(node), {}))
        self._widened = _float32_sums(unit)
        self._has_own_float64 = any(
            getattr(v, "dtype", None) == torch.float64 for v in compat.defaults(unit.root).values()
        )
        _convert_states(unit.root, lambda name, value: value.double() if name in self._widened else value)
        self.widens_input = _gains_from_wide_input(unit)

    def restore(self) -> None:
        _convert_states(self._unit.root, lambda name, value: value.float() if name in self._widened else value)

    def compute(self, compute: Callable[[], Any], *, keep_large: bool, syncs: bool) -> Any:
        """Compute on float32 sums, as torchmetrics would, unless that would round a count that is to be kept."""
        own = vars(self._unit.root)
        wide = {name: own[name] for name in self._widened if isinstance(own[name], Tensor)}
        # Ranks that sync must agree on the dtype, whatever their own counts.
        if syncs or (keep_large and any(map(_holds_large_counts, wide.values()))):
            return self.narrowed(compute(), keep_large=keep_large)
        own.update({name: value.float() for name, value in wide.items()})
        try:
            return compute()
        finally:
            own.update(wide)

    def narrowed(self, value: Any, *, keep_large: bool) -> Any:
        """`keep_large` leaves a count that float32 would round in float64, at the price of a host sync."""
        if not self._widened or self._has_own_float64:
            return value

        def narrow(tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.float64 or (keep_large and _holds_large_counts(tensor)):
                return tensor
            return tensor.float()

        return apply_to_collection(value, Tensor, narrow)


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def without_half_default(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under true half precision Lightning changes torch's default dtype, which metrics build their tensors in."""
    default = torch.get_default_dtype()
    if default not in HALF:
        return function(*args, **kwargs)
    torch.set_default_dtype(torch.float32)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_default_dtype(default)


def _holds_large_counts(tensor: Tensor) -> bool:
    return bool(((tensor.abs() > _EXACT_IN_FLOAT32) & (tensor == tensor.round()) & (tensor != tensor.float())).any())


def _undo_half(metric: Metric, unrounded: dict[str, Tensor]) -> None:
    def widen(name: str, value: Tensor) -> Tensor:
        if value.dtype not in HALF:
            return value
        original = unrounded.get(name)
        if original is not None and original.dtype not in HALF and torch.equal(original.to(value), value):
            return original.to(value.device, copy=True)
        return value.float()

    _convert_states(metric, widen)
    for name, buffer in list(metric.named_buffers(recurse=False)):
        setattr(metric, name, widen(name, buffer))
    if metric.dtype in HALF:
        compat.set_input_dtype(metric, torch.float32)


def _convert_states(metric: Metric, convert: Callable[[str, Tensor], Tensor]) -> None:
    compat.move_defaults(metric, convert)
    for name in compat.defaults(metric):
        if isinstance(value := getattr(metric, name), Tensor):
            setattr(metric, name, convert(name, value))
    vars(metric)[compat.RESULT_CACHE] = None


def _float32_sums(unit: Unit) -> set[str]:
    """Sums that would stop counting at 2^24. A user's own code may need its other tensors to stay float32."""
    root = unit.root
    if len(unit.nodes) > 1 or root.device.type in ("mps", "xla"):
        return set()
    return {
        name
        for name, initial in compat.defaults(root).items()
        if unit.reductions[0][name] == "sum"
        and getattr(initial, "dtype", None) == torch.float32
        and (compat.is_stock(root) or initial.ndim == 0)
    }


def _gains_from_wide_input(unit: Unit) -> bool:
    """Not where the input meets a network's weights, nor where it is only compared and counted."""
    if next(unit.root.parameters(), None) is not None:
        return False
    classifies = any(cls.__module__.startswith("torchmetrics.classification") for cls in type(unit.root).__mro__)
    states = compat.defaults(unit.root).values()
    return not classifies or any(isinstance(state, Tensor) and state.is_floating_point() for state in states)
