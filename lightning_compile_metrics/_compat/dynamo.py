"""torch's private names around compile. Nothing public counts graphs, explains a recompile or reports a fallback."""

import inspect
import logging
import re
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._patch import Patches

NEEDED = (
    # First, because reading `_dynamo` imports the modules that the other paths go through.
    "_dynamo.config._config",
    "_dynamo.callback_handler.start_callbacks",
    "_dynamo.config.disable",
    "_dynamo.config.fail_on_recompile_limit_hit",
    "_dynamo.config.recompile_limit",
    "_dynamo.config.rewrite_assert_with_torch_assert",
    "_dynamo.config.skip_nnmodule_hook_guards",
    "_dynamo.config.suppress_errors",
    "_dynamo.config.use_numpy_random_stream",
    "_dynamo.eval_frame._stance",
    "_dynamo.eval_frame.TorchPatcher.patch.cache_clear",
    "_dynamo.exc.Unsupported",
    "_dynamo.side_effects.SideEffects._get_modified_vars",
    "_dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "_dynamo.variables.RandomVariable",
    "_dynamo.variables.TensorVariable._method_register_hook",
    "_dynamo.variables.UserDefinedObjectVariable",
    "_dynamo.variables.functions.WrapperUserFunctionVariable.call_function",
    "_dynamo.variables.misc.AutogradFunctionVariable.call_apply",
    "_dynamo.exc.FailOnRecompileLimitHit",
    "_dynamo.exc.TorchDynamoException",
    "_dynamo.maybe_mark_dynamic",
    "_dynamo.utils.graph_break_reasons",
    "_C._dynamo.eval_frame",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "_guards.TracingContext.try_get",
    "_subclasses.FakeTensor",
    "distributions.Distribution._validate_args",
    "fx.experimental._config.use_duck_shape",
    "nn.Module._compiled_call_impl",
    "nn.modules.module._global_backward_hooks",
    "nn.modules.module._global_backward_pre_hooks",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.module._global_forward_pre_hooks",
)
"""The private names that this module uses, as dotted paths from `torch`. Nothing reads them at import time."""


Settings = list[tuple[object, str, object]]


def is_compile_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException | torch._dynamo.exc.FailOnRecompileLimitHit)


def maybe_mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


class _Settings:
    """What differs from torch's defaults while a compiled call runs. Older versions share them between threads."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._before: Settings = []
        self._depth: ContextVar[int] = ContextVar("compiled calls", default=0)

    @property
    def is_applied(self) -> bool:
        """Whether this thread is within a compiled call."""
        return self._depth.get() > 0

    @cached_property
    def _is_per_thread(self) -> bool:
        config: Any = torch._dynamo.config
        return isinstance(config._config["suppress_errors"].user_override, ContextVar)

    def apply(self, falls_back: bool, may_break: bool) -> Settings:
        """Returns what `restore` needs."""
        config: Any = torch._dynamo.config
        changes: Settings = [
            # A hook added to an inner module after the first call would never fire.
            (config, "skip_nnmodule_hook_guards", False),
            # Two sizes that happen to be equal in one batch would be assumed equal in all.
            (torch.fx.experimental._config, "use_duck_shape", False),
            # A frame that fails to compile runs eagerly in place, so that nothing runs twice.
            (config, "suppress_errors", falls_back and not config.fail_on_recompile_limit_hit),
            # Within a graph, an `assert` on a tensor raises another error, and on CUDA one that ends the process.
            (config, "rewrite_assert_with_torch_assert", config.rewrite_assert_with_torch_assert and not may_break),
            # Traced `np.random` would draw from torch's generator.
            (config, "use_numpy_random_stream", True),
        ]
        if not may_break:  # each check of a distribution's arguments breaks the graph
            changes.append((torch.distributions.Distribution, "_validate_args", False))
        self._depth.set(self._depth.get() + 1)
        with self._lock:
            if self._is_per_thread or not self._users:
                self._before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]
            self._users += 1
            for change in changes:
                setattr(*change)
            return self._before

    def restore(self, before: Settings) -> None:
        self._depth.set(self._depth.get() - 1)
        with self._lock:
            self._users -= 1
            if self._is_per_thread or not self._users:
                for change in before:
                    setattr(*change)


SETTINGS = _Settings()


def compile_without_trace(function: Callable[..., object], options: Mapping[str, Any]) -> Callable[..., object]:
    """`torch.compile`, whose first call would switch off the argument checks of all distributions for good."""
    distribution = torch.distributions.Distribution
    validates = distribution._validate_args
    try:
        return torch.compile(function, **options)
    finally:
        if distribution._validate_args != validates:
            distribution.set_default_validate_args(validates)
            torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()  # the user's own first compile is still to come


class TracedFrame(NamedTuple):
    """What dynamo has seen of the Python code around a graph."""

    is_whole: bool
    """Whether the graph covers the entire compiled call."""
    has_side_effects: bool
    handles_errors: bool
    """Whether it may hold an `except`, which tracing drops."""
    inputs: list[object]
    """Fake tensors. DDP cuts one frame's graph into pieces, which have further inputs."""


def traced_frame(entry: str) -> TracedFrame:
    """Within a backend. `entry` starts the name of the function that was given to `torch.compile`."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    output, effects = tracer.output, tracer.output.side_effects
    changes_objects = any(_is_changed(entry, effects) for entry in effects._get_modified_vars())
    return TracedFrame(
        tracer.f_code.co_name.startswith(entry) and not output.compile_subgraph_reason.graph_break,
        bool(changes_objects or effects.tensor_hooks or output.random_calls),
        any(map(_may_handle_errors, set(output.tracing_context.traced_code))),
        [node.meta.get("example_value") for node in output.graph.find_nodes(op="placeholder")],
    )


def _is_changed(variable: Any, effects: Any) -> bool:
    """Not a new object, nor one whose attributes end as they began, such as transformers' context variable."""
    if "New" in type(variable.mutation_type).__name__:
        return False
    if type(variable) is not torch._dynamo.variables.UserDefinedObjectVariable:
        return True
    return not all(
        new.is_python_constant() and new.as_python_constant() is getattr(variable.value, name, variable)
        for name, new in effects.store_attr_mutations[variable].items()
    )


def _may_handle_errors(code: CodeType) -> bool:
    if not code.co_exceptiontable or is_library_file(code.co_filename):
        return False
    try:
        return bool(re.search(r"\bexcept\b|suppress", inspect.getsource(code)))
    except OSError:
        return True


def break_at_known_faults(patches: Patches) -> None:
    """Have dynamo break the graph where it would trace Python wrongly, until `patches` is closed."""
    variables = torch._dynamo.variables
    for cls, name, wrapper in (
        (variables.RandomVariable, "__init__", _at_random_objects),
        (variables.RandomVariable, "call_method", _at_random_objects),
        (variables.functions.WrapperUserFunctionVariable, "call_function", _at_cached_tensors),
        (variables.TensorVariable, "_method_register_hook", _at_inner_hooks),
        (variables.misc.AutogradFunctionVariable, "call_apply", _at_custom_functions),
    ):
        patches.share(cls, name, partial(_before, wrapper))


def _before(wrapper: Callable[..., object], original: Callable[..., object]) -> Callable[..., object]:
    """The user's own `torch.compile` calls are traced as ever."""

    def method(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs) if SETTINGS.is_applied else original(*args, **kwargs)

    return method


def _at_random_objects(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    if not kwargs.get("source"):  # merely reading an attribute that holds one is harmless
        raise torch._dynamo.exc.Unsupported("a traced `random.Random` object would repeat one number")
    return original(*args, **kwargs)


def _at_cached_tensors(original: Callable[..., object], function: Any, tracer: Any, *args: object) -> object:
    """Dynamo looks through `lru_cache`, which is harmless for a function of Python values."""
    output = tracer.output
    before = len(output.graph.nodes), len(output.random_calls)
    result = original(function, tracer, *args)
    if hasattr(function.wrapper_obj, "cache_info") and before != (len(output.graph.nodes), len(output.random_calls)):
        raise torch._dynamo.exc.Unsupported("a traced `lru_cache` function would compute its result again")
    return result


def _at_inner_hooks(original: Callable[..., object], tensor: Any, *args: object, **kwargs: object) -> object:
    if not tensor.source:
        raise torch._dynamo.exc.Unsupported("a traced gradient hook would read Python values during the forward")
    return original(tensor, *args, **kwargs)


def _at_custom_functions(original: Callable[..., object], function: Any, *args: object) -> object:
    """A traced `backward` reads Python values during the forward, and silently loses its own derivative."""
    if torch.is_grad_enabled() and not function.fn_cls.__module__.startswith("torch."):
        raise torch._dynamo.exc.Unsupported("a custom `autograd.Function` keeps its Python `backward`")
    return original(function, *args)


def isolation_options(sharers: int) -> dict[str, object]:
    """`torch.compile` arguments that give one call its own recompile limit, where this torch has them."""
    known = inspect.signature(torch.compile).parameters
    options = {"isolate_recompiles": True, "recompile_limit": torch._dynamo.config.recompile_limit * sharers}
    return {name: value for name, value in options.items() if name in known and (sharers > 1 or value is True)}


def is_compiled(module: nn.Module) -> bool:
    """Whether the user has compiled or scripted this module. Asking does not import torch's compiler."""
    forward = module.forward
    return (
        isinstance(module, getattr(torch.jit, "ScriptModule", ()))  # torch is removing TorchScript
        or hasattr(module, "_orig_mod")
        or getattr(module, "_compiled_call_impl", None) is not None
        or (hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False))
    )


def without_wrappers(module: nn.Module) -> nn.Module:
    """What FSDP or activation checkpointing has wrapped."""
    children = dict(module.named_children())
    inner = children.get("_fsdp_wrapped_module", children.get("_checkpoint_wrapped_module"))
    return module if inner is None else without_wrappers(inner)


def is_switched_off() -> bool:
    """Whether the user has asked torch itself for eager calls, or is looking at each operation."""
    return (
        torch._dynamo.eval_frame._stance.stance == "force_eager"
        or torch._dynamo.config.disable
        or torch.is_anomaly_enabled()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def has_global_module_hooks() -> bool:
    """Dynamo does not notice one that is added after it has traced."""
    hooks = torch.nn.modules.module
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def try_oldest_graph_first(is_on: bool) -> None:
    """Otherwise the graph that was used last comes first. torch 2.9 has no such choice."""
    if (set_lru_cache := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None)) is not None:
        set_lru_cache(not is_on)


def is_fake(value: object) -> bool:
    """DDP's graph splitter calls each compiled piece with such tensors, to learn the next one's inputs."""
    is_tracing = torch._guards.TracingContext.try_get() is not None
    return isinstance(value, Tensor if is_tracing else torch._subclasses.FakeTensor)


def has_read_trainer() -> bool:
    """Within a backend: whether the traced code depends on the state of a Lightning Trainer."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and any("._trainer." in guard.name for guard in context.guards_context.dynamo_guards)


class GraphBreak(NamedTuple):
    place: str | None
    """The user's file and line, if the traced frame held any."""
    reason: str


def graph_break_count() -> int:
    return len(torch._dynamo.utils.graph_break_reasons)


def graph_breaks_since(count: int) -> list[GraphBreak]:
    found = []
    for entry in torch._dynamo.utils.graph_break_reasons[count:]:
        frames = [frame for frame in entry.user_stack if not is_library_file(frame.filename)]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None
        if not entry.reason.startswith("DDPOptimizer"):
            found.append(GraphBreak(place, str(entry.reason).strip().splitlines()[0]))
    return found


def is_library_file(path: str) -> bool:
    packages = ("torch", "lightning", "pytorch_lightning", "torchmetrics", __name__.partition(".")[0])
    folders = tuple(f"{sys.modules[name].__path__[0]}/" for name in packages if name in sys.modules)
    return path.replace("\\", "/").startswith(tuple(folder.replace("\\", "/") for folder in folders))


class FallbackLog(logging.Filter):
    """Takes in the long log records with which dynamo gives up on a frame, between `listen` and `stop`."""

    _before_compiling: Callable[[], object]

    def __init__(self) -> None:
        super().__init__()
        self._logger = logging.getLogger("torch._dynamo.convert_frame")
        self._thread: int | None = None
        self.error: BaseException | None = None
        self.hit_limit = False

    def listen(self, before_compiling: Callable[[], object]) -> None:
        """`before_compiling` is called whenever this thread begins to trace a frame."""
        self._thread, self.error, self.hit_limit = threading.get_ident(), None, False
        self._before_compiling = before_compiling
        self._logger.addFilter(self)
        torch._dynamo.callback_handler.start_callbacks.append(self._on_compile)

    def stop(self) -> None:
        self._logger.removeFilter(self)
        with suppress(ValueError):  # `torch.compiler.reset` clears them
            torch._dynamo.callback_handler.start_callbacks.remove(self._on_compile)

    def _on_compile(self, _: object) -> None:
        if self._thread == threading.get_ident():
            self._before_compiling()

    def filter(self, record: logging.LogRecord) -> bool:
        if self._thread != threading.get_ident() or record.levelno < logging.WARNING:
            return True
        if "hit config." in str(record.msg):
            self.hit_limit = True
        elif record.exc_info:
            self.error = self.error or record.exc_info[1]
        else:
            return True
        return False


def root_cause(error: BaseException) -> BaseException:
    return getattr(error, "inner_exception", None) or error


def copy_state_dict_metadata(
    source: Mapping[str, object], target: Mapping[str, object], rename: Callable[[str], str]
) -> None:
    """Carry over the per-module versions that torch hangs on a state dict."""
    if (metadata := getattr(source, "_metadata", None)) is not None:
        vars(target)["_metadata"] = {rename(key): value for key, value in metadata.items()}
