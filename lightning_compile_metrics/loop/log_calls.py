"""Takes over `LightningModule.log` itself, beneath any `log` of the user's, while a Trainer with the callback runs.

No other place is reached by a `super().log(...)`. For a module without a run, the call goes on to Lightning.
"""

import functools
from collections.abc import Callable
from typing import Protocol

import torch

from .._compat import lightning
from .._patch import Patches

Method = Callable[..., None]


class Destination(Protocol):
    """Its methods get Lightning's own, unbound, before the user's arguments."""

    @property
    def log(self) -> Method: ...

    @property
    def log_dict(self) -> Method: ...


Find = Callable[[lightning.LightningModule], Destination | None]


def take_over_log_calls(trainer: lightning.Trainer, find: Find, log_rows: Method, patches: Patches) -> None:
    cls, module = lightning.module_class(trainer), trainer.lightning_module
    patches.share(cls, "log_rows", lambda _: log_rows)
    for name in ("log", "log_dict"):
        patches.share(cls, name, functools.partial(_redirected, find, name))
        for callback in trainer.callbacks:  # Lightning has bound theirs to the module's before any hook
            if getattr(vars(callback).get(name), "__self__", None) is module:
                patches.set(callback, name, getattr(module, name))


def _redirected(find: Find, name: str, plain: Method) -> Method:
    @functools.wraps(plain)
    def method(module: lightning.LightningModule, /, *args: object, **kwargs: object) -> None:
        if (destination := find(module)) is None:
            plain(module, *args, **kwargs)
        else:
            getattr(destination, name)(plain, *args, **kwargs)

    return torch.compiler.disable(method)
