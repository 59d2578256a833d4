"""Loads state dicts whichever parts were wrapped by `torch.compile` when they were saved."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .._compat import dynamo

_WRAPPER = "_orig_mod"


def load_either_form(
    module: nn.Module, load: Callable[..., Any], state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    own_wrappers = {
        _bare(name): name for name, _ in module.named_modules(remove_duplicate=False) if name.endswith(_WRAPPER)
    }
    if not own_wrappers and not any(_WRAPPER in key for key in state_dict):
        return load(state_dict, *args, **kwargs)

    def rename(key: str) -> str:
        bare = _bare(key)
        prefix = max((prefix for prefix in own_wrappers if f"{bare}.".startswith(f"{prefix}.")), key=len, default=None)
        return bare if prefix is None else own_wrappers[prefix] + bare.removeprefix(prefix)

    renamed = OrderedDict((rename(key), value) for key, value in state_dict.items())
    dynamo.copy_state_dict_metadata(state_dict, renamed, rename)
    return load(renamed, *args, **kwargs)


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != _WRAPPER)
