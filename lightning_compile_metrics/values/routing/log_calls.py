"""Takes over `LightningModule.log` itself, beneath any `log` of the user's, while a Trainer with the callback runs.

No other place is reached by a `super().log(...)`. For a module without a run, the call goes on to Lightning.
"""

import functools

import torch

from ..._compat import lightning
from ..._patch import Patches
from . import unmanaged
from .router import Method, Router

_ROUTERS: list[Router] = []
"""Of the running Trainer calls. A hook may start another call, which then comes first."""


def take_over_log_calls(router: Router, patches: Patches) -> None:
    _ROUTERS.insert(0, router)
    patches.callback(_ROUTERS.remove, router)
    cls, module = lightning.module_class(router.trainer), router.module
    patches.share(cls, "log_rows", lambda _: log_rows)
    for name in ("log", "log_dict"):
        patches.share(cls, name, functools.partial(_redirected, name))
        for callback in router.trainer.callbacks:  # Lightning has bound theirs to the module's before any hook
            if getattr(vars(callback).get(name), "__self__", None) is module:
                patches.set(callback, name, getattr(module, name))


def router_of(module: lightning.LightningModule) -> Router | None:
    """None unless a Trainer with the callback is running this module."""
    for router in tuple(_ROUTERS):  # other threads may start and end calls
        if router.module is module and (
            lightning.trainer_of(module) is router.trainer or router.loop.take_module_back()
        ):
            return router
    return None


@torch.compiler.disable
def log_rows(
    self: lightning.LightningModule, name: str, columns: object, *, top_k: int | None = None, by: str | None = None
) -> None:
    """See `CompileMetricsMixin.log_rows`."""
    if (router := router_of(self)) is None:
        raise unmanaged.missing_callback(f"self.log_rows({name!r}, ...)", "a table")
    router.log_rows(name, columns, top_k, by)


def _redirected(name: str, plain: Method) -> Method:
    @functools.wraps(plain)
    def method(module: lightning.LightningModule, /, *args: object, **kwargs: object) -> None:
        if (router := router_of(module)) is None:
            plain(module, *args, **kwargs)
        else:
            getattr(router, name)(plain, *args, **kwargs)

    return torch.compiler.disable(method)
