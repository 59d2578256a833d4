"""autograd's private names: what kind of backward pass is running, and the node of a compiled graph."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.multiprocessing.reductions import StorageWeakRef

NEEDED = (
    "_dynamo",  # reading it imports `symbolic_shapes`
    "_C._are_functorch_transforms_active",
    "_C._autograd._get_current_graph_task_keep_graph",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._current_graph_task_id",
    "_C._will_engine_execute_node",
    "_foreach_copy_",
    "autograd.Variable._execution_engine.queue_callback",
    "autograd.forward_ad._current_level",
    "fx.experimental.symbolic_shapes.statically_known_true",
    "nn.attention._cur_sdpa_kernel_backends",
    "Tensor._backward_hooks",
    "Tensor._base",
    "Tensor._post_accumulate_grad_hooks",
    "Tensor._version",
    "UntypedStorage._cdata",
)
"""The private names that this module uses, as dotted paths from `torch`. Nothing reads them at import time."""

Gradients = Sequence[Tensor | None]
Hooks = dict[int, Callable[..., Any]]


def backward_pass() -> int:
    """A number for the running backward pass, or -1 outside any."""
    return torch._C._current_graph_task_id()


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def will_run(node: Node) -> bool:
    return torch._C._will_engine_execute_node(node)


def is_transformed() -> bool:
    """Whether forward-mode derivatives, or a transform of torch.func, are under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def version(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def versions(values: Iterable[object]) -> list[int]:
    return [value._version if isinstance(value, Tensor) and not value.is_inference() else 0 for value in values]


def after_this_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_of(tensor: Tensor) -> tuple[Hooks, Hooks]:
    """Those that get its gradient, and those that come once that is accumulated."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def memory_id(tensor: Tensor) -> int:
    """The same for tensors that share memory, fake ones included."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def lasting_memory_id(tensor: Tensor) -> Hashable:
    """Unlike `memory_id`, it is not given to another tensor once this one is freed."""
    return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else object()


def fills_memory(tensor: Tensor) -> bool:
    """False where that is not known for certain. Asking adds no guard on a symbolic size."""
    size = tensor.untyped_storage().nbytes() if tensor.layout == torch.strided else None
    is_known = torch.fx.experimental.symbolic_shapes.statically_known_true
    return size is not None and is_known(size == tensor.numel() * tensor.itemsize)


def live_hooks(tensor: Tensor) -> Iterable[Callable[..., object]]:
    """A view of the tensor's gradient hooks, later ones included, that does not keep the tensor alive."""
    tensor.register_hook(lambda gradient: None).remove()
    assert tensor._backward_hooks is not None
    return tensor._backward_hooks.values()


def copies_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Made with one launch per dtype."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    for dtype in {tensor.dtype for tensor in tensors}:
        torch._foreach_copy_([c for c in copies if c.dtype == dtype], [t.detach() for t in tensors if t.dtype == dtype])
    return copies


def compiled_node(outputs: Iterable[Tensor]) -> Node | None:
    """The node that AOTAutograd has made for a graph with these outputs. Backends without it make none."""
    nodes = (node for tensor in outputs for node in (tensor.grad_fn, base(tensor).grad_fn))
    return next((node for node in nodes if hasattr(getattr(node, "_forward_cls", None), "_aot_id")), None)


def function_names(outputs: Iterable[Tensor]) -> set[str]:
    """The names of the custom autograd functions that have made these tensors."""
    nodes = (node for tensor in outputs for node in (tensor.grad_fn, base(tensor).grad_fn))
    return {type(node).__name__ for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)}


def attention_kernels() -> list[Any]:
    """Those that `sdpa_kernel` allows at present."""
    return torch.nn.attention._cur_sdpa_kernel_backends()


def saved_tensors(node: Any) -> tuple[Tensor, ...]:
    return node.saved_tensors


def packs_saved_tensors() -> bool:
    """True under activation checkpointing, where reading a saved tensor has effects."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def dropping_saved_tensors(see: Callable[[Tensor], None] = lambda _: None) -> AbstractContextManager[None]:
    """For a forward that no backward pass follows."""
    return torch.autograd.graph.saved_tensors_hooks(see, lambda _: torch.empty(0))


def allow_retaining(node: Any) -> None:
    """torch judges a `retain_graph=True` by the present `donated_buffer`, not by the one that it compiled with."""
    node._forward_cls.metadata.bw_donated_idxs = []


def divert_backward(node: Any, inputs: int, backward: Callable[..., Gradients]) -> None:
    """Have `backward(node, gradients, compiled)` stand in for this node's. AOTAutograd makes a class per graph."""
    node.diverted_to, node.given_inputs = backward, inputs
    function = node._forward_cls
    if "is_diverted" in vars(function):
        return
    compiled = function.backward

    def diverted(context: Any, *arguments: Any) -> Gradients:
        if (stand_in := getattr(context, "diverted_to", None)) is None:
            return compiled(context, *arguments)
        # Newer versions pass one list, which they empty to free each gradient early.
        gradients = arguments[0] if isinstance(arguments[0], list) else arguments
        constants = len(context.needs_input_grad) - context.given_inputs  # the graph's own tensors come first
        return (None,) * constants + tuple(
            stand_in(context, gradients, lambda: compiled(context, *arguments)[constants:])
        )

    function.backward, function.is_diverted = staticmethod(diverted), True
