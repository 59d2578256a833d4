"""torch's private names around backends: choosing one, its settings, and CUDA graphs."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx

NEEDED = (
    "_dynamo",  # first, because reading it imports `_functorch.config`
    "_functorch.config.activation_memory_budget",
    "_functorch.config.aggressive_recomputation",
    "_functorch.config.enable_autograd_cache",
    "_functorch.config.enable_remote_autograd_cache",
    "_functorch.config.backward_pass_autocast",
    "_functorch.config.donated_buffer",
    "_inductor.config.fallback_random",
    "_inductor.config.triton.cudagraphs",
    "_TorchCompileInductorWrapper",
    "_TorchCompileWrapper",
    "compiler.config.cache_key_tag",
)
"""The private names that this module uses, as dotted paths from `torch`. Nothing reads them at import time."""

Runnable = Callable[..., Sequence[object]]
Backend = Callable[[fx.GraphModule, Sequence[object]], Runnable]
_AT_ONCE = "force_non_lazy_backward_lowering"


def is_inductor(kwargs: Mapping[str, Any]) -> bool:
    return kwargs.get("backend") in (None, "inductor")


def backend_for(kwargs: Mapping[str, Any]) -> Backend:
    """What `torch.compile(**kwargs)` would hand its graphs to."""
    options = {key: value for key, value in (kwargs.get("options") or {}).items() if key != "guard_filter_fn"}
    arguments = kwargs.get("mode"), options, kwargs.get("dynamic")
    if is_inductor(kwargs):
        return torch._TorchCompileInductorWrapper(*arguments)
    return torch._TorchCompileWrapper(kwargs["backend"], *arguments)


@contextmanager
def settings(has_backward_in_autocast: bool, reads_floats: bool, has_random_operations: bool) -> Iterator[None]:
    """For the length of one backend call, during which dynamo holds its lock."""
    functorch = torch._functorch.config
    # A backward graph that fails to compile must do so at once, and it must see these settings too.
    changes: dict[str, object] = {_AT_ONCE: True} if hasattr(functorch, _AT_ONCE) else {}
    if not has_backward_in_autocast and functorch.backward_pass_autocast == "same_as_forward":
        changes["backward_pass_autocast"] = "off"
    if reads_floats:  # that cache forgets that a graph holds for one value of the float only
        changes.update(enable_autograd_cache=False, enable_remote_autograd_cache=False)
    with ExitStack() as stack:
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())  # inductor raises it
        stack.enter_context(functorch.patch(changes))
        # With torch's eager generators, an eager replay draws the numbers that the compiled graph drew.
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        if has_random_operations and torch.__version__ < "2.13":  # it would fill a mask in its own memory order
            stack.enter_context(torch._inductor.config.patch(layout_optimization=False))
        yield


@contextmanager
def keeping_saved_tensors() -> Iterator[None]:
    """A backward graph that is compiled in here does not overwrite its saved tensors, so it can run twice."""
    # That setting is not in inductor's cache key, so a backward that overwrites them could be found there.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag}+keeps-saved-tensors"
    with config.patch(cache_key_tag=tag), torch._functorch.config.patch(donated_buffer=False):
        yield


def backward_autocast_is_off(has_backward_in_autocast: bool) -> bool:
    setting = torch._functorch.config.backward_pass_autocast
    return setting == "off" or (setting == "same_as_forward" and not has_backward_in_autocast)


def drops_linalg_errors() -> bool:
    """Whether a compiled `inv`, `solve` or `cholesky` of a singular matrix returns NaN instead of raising."""
    return torch.__version__ < "2.13"


def recomputes_freely() -> bool:
    """Whether a backward graph may recompute any operation of the forward, including a random one."""
    return torch._functorch.config.activation_memory_budget < 1 or torch._functorch.config.aggressive_recomputation


def draws_its_own_numbers(kwargs: Mapping[str, Any]) -> bool:
    return (kwargs.get("options") or {}).get("fallback_random") is False


def wants_cuda_graphs(kwargs: Mapping[str, Any]) -> bool:
    default = is_inductor(kwargs) and torch._inductor.config.triton.cudagraphs
    return (
        kwargs.get("mode") in ("reduce-overhead", "max-autotune")
        or kwargs.get("backend") == "cudagraphs"
        or bool((kwargs.get("options") or {}).get("triton.cudagraphs", default))
    )


def forget_address(placeholder: fx.Node) -> None:
    """CUDA graphs take a buffer to stay where it is, and would be recorded again for each copy of it."""
    marks = placeholder.meta.get("tensor_dict", {})
    placeholder.meta["tensor_dict"] = {key: mark for key, mark in marks.items() if key != "_dynamo_static_input_type"}
