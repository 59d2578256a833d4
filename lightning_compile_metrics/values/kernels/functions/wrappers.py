"""How `MultioutputWrapper` and `BootStrapper` share a batch out, which takes longer than most updates."""

from typing import Any

import torch
from torch import Tensor

from ..batch import is_on_host, require
from .operations import Original


def split_outputs(_: Original, wrapper: Any, *args: Tensor) -> list[tuple[object, dict[str, Tensor]]]:
    """Each output's arguments, where there is no NaN to remove."""
    require(args and wrapper.squeeze_outputs)
    by_argument = []
    for values in args:
        require(values.ndim > 1 and is_on_host(values) and not values.isnan().any())
        outputs = values.movedim(wrapper.output_dim, 0).clone(memory_format=torch.contiguous_format)
        by_argument.append([outputs[index] for index in range(len(wrapper.metrics))])
    return [(own, {}) for own in zip(*by_argument, strict=True)]


def resample(_: Original, size: int, sampling_strategy: str) -> Tensor:
    """The same random numbers, without building and validating a distribution."""
    require(sampling_strategy == "poisson")
    return torch.repeat_interleave(torch.poisson(torch.ones(size)).long())
