"""Plain scalars stay with Lightning. This makes logging them cheaper, and their sync across ranks safer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat.results import Route, Total


def as_logged(value: Any, device: torch.device) -> Tensor:
    """The tensor that Lightning makes of a scalar."""
    if isinstance(value, Tensor):
        return value.detach().clone().squeeze() if value.ndim else value.detach().clone()
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    return torch.tensor(value, device=device, dtype=dtype)


def reduce_totals(totals: Iterable[Total]) -> dict[Route, Tensor]:
    """Each scalar's epoch value, from the totals of several ranks or runs."""
    grouped: dict[Route, list[Total]] = {}
    for total in totals:
        grouped.setdefault(total.route, []).append(total)
    return {route: _reduce(group) for route, group in grouped.items()}


def _reduce(totals: list[Total]) -> Tensor:
    last = totals[-1]
    values = torch.stack([total.value.to(last.value) for total in totals])
    if last.reduction == "mean":
        return values.sum() / sum(total.weight.to(values.device) for total in totals)
    return getattr(values, last.reduction)()
