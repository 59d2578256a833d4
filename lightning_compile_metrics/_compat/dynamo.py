"""torch's private names around compile. Nothing public counts graphs, explains a recompile or reports a fallback."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
import torch.fx.experimental._config
from torch import nn
from torch._dynamo import utils

from .._patch import Patches

COMPILE_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)
maybe_mark_dynamic = torch._dynamo.maybe_mark_dynamic

_SETTINGS: tuple[tuple[Any, str, bool], ...] = (
    # A hook added to an inner module after the first call would never fire.
    (torch._dynamo.config, "skip_nnmodule_hook_guards", False),
    # Two sizes that happen to be equal in one batch would be assumed equal in all.
    (torch.fx.experimental._config, "use_duck_shape", False),
    # A backward graph that fails to compile must do so in the forward call, where falling back is still possible.
    (torch._functorch.config, "force_non_lazy_backward_lowering", True),
    # That early, torch cannot know of a `retain_graph=True` to come, which reusing saved tensors would break.
    (torch._functorch.config, "donated_buffer", False),
)


def apply_settings(patches: Patches) -> None:
    for config, name, value in _SETTINGS:
        if hasattr(config, name):
            patches.callback(setattr, config, name, getattr(config, name))
            setattr(config, name, value)


def isolation_options(sharers: int) -> dict[str, Any]:
    """`torch.compile` arguments that give one call its own recompile limit, where this torch has them."""
    known = inspect.signature(torch.compile).parameters
    options = {"isolate_recompiles": True, "recompile_limit": torch._dynamo.config.recompile_limit * sharers}
    return {name: value for name, value in options.items() if name in known and (sharers > 1 or value is True)}


def is_compiled(module: nn.Module) -> bool:
    forward = module.forward
    return (
        isinstance(module, torch._dynamo.OptimizedModule | torch.jit.ScriptModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        or (hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False))
    )


def is_switched_off() -> bool:
    """Whether the user has asked torch itself for eager calls."""
    stance = getattr(getattr(torch._dynamo.eval_frame, "_stance", None), "stance", None)
    return stance == "force_eager" or bool(torch._dynamo.config.disable)


def progress() -> tuple[int, int]:
    """Graphs compiled and graph breaks met so far in this process."""
    return utils.counters["stats"]["unique_graphs"], len(utils.graph_break_reasons)


def graph_breaks_since(count: int) -> list[str]:
    """The place and reason of each graph break after the first `count`."""
    found = []
    for entry in utils.graph_break_reasons[count:]:
        frames = [frame for frame in entry.user_stack if not is_library_file(frame.filename)] or entry.user_stack
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "unknown line"
        found.append(f"{place}: {str(entry.reason).strip().splitlines()[0]}")
    return found


def is_library_file(path: str) -> bool:
    packages = ("torch", "lightning", "pytorch_lightning", "torchmetrics", __name__.partition(".")[0])
    folders = tuple(f"{sys.modules[name].__path__[0]}/" for name in packages if name in sys.modules)
    return path.replace("\\", "/").startswith(tuple(folder.replace("\\", "/") for folder in folders))


class GuardFailures:
    """torch's own words for why its graphs did not fit."""

    def __init__(self) -> None:
        self._read: dict[object, int] = {}
        self.newest()

    def newest(self) -> str:
        """The reason that was added first since the last call, for the graph that was compiled last."""
        found = ""
        for code, failures in utils.guard_failures.items():
            if len(failures) > self._read.get(code, 0):
                found = found or str(failures[self._read.get(code, 0)])
            self._read[code] = len(failures)
        return found


class FallbackLog(logging.Filter):
    """Takes in the long log records with which dynamo gives up on a frame."""

    def __init__(self) -> None:
        super().__init__()
        self.listening = False
        self.error: BaseException | None = None
        self.hit_limit = False

    def install(self, patches: Patches) -> None:
        logger = logging.getLogger("torch._dynamo.convert_frame")
        logger.addFilter(self)
        patches.callback(logger.removeFilter, self)

    def filter(self, record: logging.LogRecord) -> bool:
        if not self.listening or record.levelno < logging.WARNING:
            return True
        if "hit config." in str(record.msg):
            self.hit_limit = True
        elif record.exc_info:
            self.error = self.error or record.exc_info[1]
        else:
            return True
        return False

    @contextmanager
    def listen(self, fall_back: bool) -> Iterator[None]:
        """With `fall_back`, a frame that fails to compile runs eagerly in place, so that nothing runs twice."""
        config = torch._dynamo.config
        before = config.suppress_errors
        config.suppress_errors = fall_back and not config.fail_on_recompile_limit_hit
        self.listening, self.error, self.hit_limit = True, None, False
        try:
            yield
        finally:
            self.listening, config.suppress_errors = False, before


def root_cause(error: BaseException) -> BaseException:
    return getattr(error, "inner_exception", None) or error


def copy_state_dict_metadata(source: Any, target: Any, rename: Callable[[str], str]) -> None:
    """Carry over the per-module versions that torch hangs on a state dict."""
    if (metadata := getattr(source, "_metadata", None)) is not None:
        target._metadata = {rename(key): value for key, value in metadata.items()}


# Optimizers.


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The class's `step` without its wrappers for hooks and grad mode, which break the graph."""
    return inspect.unwrap(type(optimizer).step)


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Run the optimizer's pre and post hooks around `step(optimizer, ...)`, as a stock `step` does."""
    return torch.optim.Optimizer.profile_hook_step(step)


def has_foreign_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether something other than a scheduler has replaced the instance's `step`."""
    step = vars(optimizer).get("step")
    return step is not None and not (
        hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    )


def keep_schedulers_informed(optimizer: torch.optim.Optimizer) -> None:
    """Schedulers warn about, or wrap again, a `step` without this mark."""
    vars(optimizer)["step"]._wrapped_by_lr_sched = True


def mark_stepped(optimizer: Any) -> None:
    optimizer._opt_called = True
