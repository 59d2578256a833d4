"""A LightningModule's parts, under the names that its author gave them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from ..._compat import dynamo

METRIC_TYPES = (Metric, MetricCollection, MetricTracker)


def children(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Without metrics, and from within the wrappers that a strategy has put around them."""
    for child_name, child in module.named_children():
        if not isinstance(child, METRIC_TYPES):
            yield f"{name}.{child_name}".lstrip("."), dynamo.without_wrappers(child)


def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """It does not look into what the user has compiled."""
    yield name, module
    if not name or not dynamo.is_compiled(module):
        for child in children(name, module):
            yield from walk(*child)


def has_forward(module: nn.Module) -> bool:
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    is_lightnings = owner.__module__.startswith(("lightning.", "pytorch_lightning.", "lightning_fabric."))
    return owner is not nn.Module and not is_lightnings


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def is_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn") and not any(map(has_weights, module.children()))


def share(weights: Iterable[nn.Parameter], root: nn.Module) -> float:
    def count(some: Iterable[nn.Parameter]) -> int:
        return sum(weight.numel() for weight in some if not nn.parameter.is_lazy(weight))

    return count(weights) / max(1, count(root.parameters()))


def drops_padding(module: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """An encoder's fast path gives zeros for padded positions, and torch takes another path when it traces."""
    if args and isinstance(args[0], torch.Tensor) and args[0].is_nested and args[0].layout == torch.strided:
        return True  # one of its layers, on that path
    if not isinstance(module, nn.TransformerEncoder) or module.training or torch.is_grad_enabled():
        return False
    mask = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    return module.use_nested_tensor and mask is not None
