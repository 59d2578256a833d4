"""Shields: patches that keep a method out of the graph that surrounds it."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import nn

from ..patches import MethodPatch
from . import tree
from .selection import Target


def for_model(root: nn.Module, left_out: Iterable[Target]) -> Iterator[MethodPatch]:
    """For metrics, for what the user has left out, and for encoders that drop padding."""
    yield from for_metrics([root])
    for module in root.modules():
        if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            yield MethodPatch(module, "forward", partial(_unless_it_drops_padding, module))
    for target in left_out:
        yield MethodPatch(target.owners[0], target.method, _outside_the_graph)


def for_metrics(modules: Iterable[nn.Module]) -> Iterator[MethodPatch]:
    """For the metrics within these modules."""
    for module in modules:
        for metric in module.modules():
            if isinstance(metric, tree.METRIC_TYPES):
                for method in ("forward", "update", "compute", "reset"):
                    yield MethodPatch(metric, method, _outside_the_graph)


@torch.compiler.disable
def _outside_the_graph(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


def _unless_it_drops_padding(
    encoder: nn.Module, original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    is_eager = tree.drops_padding(encoder, args, kwargs)
    return _outside_the_graph(original, *args, **kwargs) if is_eager else original(*args, **kwargs)
