"""Makes a shallow copy of a patched module, as meta-learning makes in a step, run with its own parameters.

No hook sees a `__dict__` being copied. So a copy loses our replacements when it is first assigned to, or called.
"""

import sys
from collections.abc import Callable

import torch
from torch import nn

from ..._patch import Patches, remove_inherited_replacements

Assign = Callable[[nn.Module, str, object], None]
_MODULE_GLOBALS = vars(nn.modules.module)


def release_when_assigned_to(root: nn.Module, patches: Patches) -> None:
    """`root` is no copy, and is left out because Lightning assigns to it many times per step."""

    root_id = id(root)  # the patch may outlive this run, in another thread

    def replace(original: Assign) -> Assign:
        def assign(module: nn.Module, name: str, value: object) -> None:
            original(module, name, value)
            if not torch.compiler.is_dynamo_compiling() and id(module) != root_id:
                remove_inherited_replacements(module)

        return assign

    patches.share(nn.Module, "__setattr__", replace)


def shallow_copy_in_call(owner: nn.Module) -> nn.Module | None:
    """For a replaced `forward`: the module that is being called, released, if it is a shallow copy of `owner`."""
    frame = sys._getframe(2)  # noqa: SLF001
    called = frame.f_locals.get("self") if frame.f_globals is _MODULE_GLOBALS else None
    if called is owner or type(called) is not type(owner):
        return None
    for part in called.modules():
        remove_inherited_replacements(part)
    return called
