"""All compiling of one Trainer call."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .._compat import dynamo, lightning
from .._messages import Messages, quoted, summary
from .._patch import Patches, replacement_for
from ..options import Options
from .call import CompiledCall, Graphs, Session
from .optimizer import CompiledOptimizer
from .report import TargetReport, as_table
from .targets import METRIC_TYPES, Target, autograd_beyond_backward, select

# So that `test()` after `fit()`, or a second `fit()`, finds the graphs of the first call.
_GRAPHS: WeakKeyDictionary[nn.Module, dict[str, Graphs]] = WeakKeyDictionary()


@torch.compiler.disable
def _outside_the_graph(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


class Compiler:
    def __init__(self, trainer: lightning.Trainer, options: Options, messages: Messages) -> None:
        self._trainer, self._options, self._messages = trainer, options, messages
        self._kwargs = dict(options.compile_kwargs or {})
        self._passes = {"train": 0, "eval": 0}
        self._session = Session(options, messages, lambda: not self._passes[self._stage])
        self._patches = Patches()
        self._methods: list[tuple[nn.Module, str, Callable[..., Any]]] = []
        self._methods_in_place: Patches | None = None  # only while batches run, so that epoch-end hooks can export
        self._models: dict[CompiledCall, Target] | None = None
        self._optimizers: dict[torch.optim.Optimizer, CompiledCall] = {}
        self._is_on = bool(options.compile or options.compile_optimizer) and not self._kwargs.get("disable")
        if lightning.undo_whole_module_compile(trainer):
            messages.warn(
                "The Trainer was given `torch.compile(module)`, which would compile logging and metrics too, so it "
                "was undone. Remove that call: CompileMetricsCallback compiles the model part, with `compile_kwargs`."
            )

    @property
    def reports(self) -> dict[str, TargetReport]:
        calls = [*(self._models or ()), *self._optimizers.values()]
        return {call.report.name: call.report for call in calls if call.report.calls or call.report.fallback}

    def begin_step(self) -> None:
        """Targets are chosen as late as this, when every hook that may build or wrap the model has run."""
        if self._models is None:
            self._install()
        if self._methods_in_place is None:
            self._methods_in_place = Patches()
            for method in self._methods:
                self._methods_in_place.set(*method)
        if self._is_on and self._options.compile_optimizer and self._trainer.training:
            for index, optimizer in enumerate(self._trainer.optimizers):
                if optimizer not in self._optimizers:
                    self._compile_optimizer(optimizer, index)
        self._session.is_in_step = True

    def end_step(self) -> None:
        self._session.is_in_step = False

    def stand_aside(self, patches: Patches) -> None:
        patches.set(self._session, "is_suspended", True)

    def end_pass(self) -> None:
        self.end_step()
        self._take_methods_out()
        self._passes[self._stage] += not self._trainer.sanity_checking

    def conclude(self) -> None:
        """Say what did not work, and after `fit` show the table."""
        models = self._models or {}
        called = [call for call in (*models, *self._optimizers.values()) if call.report.calls]
        for call in called:
            if not call.graphs.count and not call.has_failed:
                cause = f" First graph break: {call.report.graph_breaks[0]}" if call.report.graph_breaks else ""
                self._messages.warn(f"{call.report.name!r} yielded no graph, so it ran eagerly.{cause}")
        idle = [target.name for call, target in models.items() if not call.report.calls]
        was_named = not isinstance(self._options.compile, bool) and self._trainer.state.fn == "fit"
        if idle and (len(idle) == len(models) or (was_named and not self._are_all_nested(idle))):
            self._messages.warn(
                f"No step called {quoted(idle)}, which therefore yielded no graph. Name the modules or methods that "
                'the steps call, as in `compile="net.encode"`.'
            )
        if self.reports and self._trainer.state.fn == "fit":
            self._messages.info(as_table(self.reports.values()))

    def close(self) -> None:
        self._take_methods_out()
        self._patches.close()
        for call, target in (self._models or {}).items():
            if call.report.fallback:  # torch would silently skip it next time
                _GRAPHS.get(target.owners[0], {}).pop(target.method, None)

    def _take_methods_out(self) -> None:
        if self._methods_in_place is not None:
            self._methods_in_place.close()
            self._methods_in_place = None

    @property
    def _stage(self) -> str:
        return "train" if self._trainer.training else "eval"

    def _install(self) -> None:
        self._models = {}
        root, options = self._trainer.lightning_module, self._options
        if self._is_on and self._trainer.strategy.root_device.type == "xla" and "backend" not in self._kwargs:
            self._is_on = False
            self._messages.warn('Nothing is compiled: on XLA that takes `compile_kwargs={"backend": "openxla"}`.')
        already_compiled = [module for module in root.modules() if dynamo.is_compiled(module)]
        for module in already_compiled:
            self._keep_metrics_out(module)
        if not self._is_on:
            return
        dynamo.apply_settings(self._patches)
        self._session.log.install(self._patches)
        targets = select(root, options.compile, options.regional)
        if options.compile is True and not targets and not already_compiled:
            self._messages.warn(f"{type(root).__name__} has no module with weights to compile. Pass `compile=False`.")
        if options.compile is True and targets and (use := autograd_beyond_backward(root)):
            targets = []
            self._messages.warn(
                f"The model is not compiled: its steps use `{use}`, which compiled graphs do not support. Name the "
                'parts that this does not reach, as in `compile="generator"`, or pass `compile=False`.'
            )
        for target in targets:
            self._compile(target)
        named = {(id(owner), target.method) for target in targets for owner in target.owners}
        for module in root.modules() if targets else ():
            if callable(getattr(type(module), "generate", None)) and (id(module), "generate") not in named:
                self._patches.wrap(module, "generate", self._without_compiling)

    def _compile(self, target: Target) -> None:
        kwargs = self._kwargs
        holds_metrics = [self._keep_metrics_out(owner) for owner in target.owners]
        if any(holds_metrics) and kwargs.get("fullgraph") and target.owners[0] is not self._trainer.lightning_module:
            kwargs = {**kwargs, "fullgraph": False}
            self._messages.warn(
                f"{target.name!r} holds a metric, which stays outside the graph, so `fullgraph` is off for it."
            )
        known = _GRAPHS.setdefault(target.owners[0], {})
        if target.method not in known or known[target.method].kwargs != kwargs:
            known[target.method] = self._graphs(kwargs, len(target.owners))
        call = CompiledCall(target.name, known[target.method], self._session)
        assert self._models is not None
        self._models[call] = target
        for owner in target.owners:
            self._methods.append((owner, target.method, replacement_for(owner, target.method, call.method)))

    def _compile_optimizer(self, optimizer: torch.optim.Optimizer, index: int) -> None:
        name = f"optimizer {type(optimizer).__name__}" + (f" {index}" if len(self._trainer.optimizers) > 1 else "")
        call = self._optimizers[optimizer] = CompiledCall(name, self._graphs(self._kwargs), self._session)
        CompiledOptimizer(optimizer, call, self._session, self._patches)

    def _graphs(self, kwargs: dict[str, Any], sharers: int = 1) -> Graphs:
        try:
            return Graphs(kwargs, sharers)
        except Exception as error:
            raise ValueError(f"torch.compile refuses `compile_kwargs`: {summary(error)}") from error

    def _keep_metrics_out(self, module: nn.Module) -> bool:
        metrics = [inner for inner in module.modules() if isinstance(inner, METRIC_TYPES)]
        for metric in metrics:
            for method in ("forward", "update", "compute", "reset"):
                self._patches.wrap(metric, method, _outside_the_graph)
        return bool(metrics)

    def _without_compiling(self, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Generation meets a new shape with every token, and runs too rarely to repay a graph."""
        if torch.compiler.is_compiling():
            return generate(*args, **kwargs)
        session = self._session
        was_suspended, session.is_suspended = session.is_suspended, True
        try:
            return generate(*args, **kwargs)
        finally:
            session.is_suspended = was_suspended

    def _are_all_nested(self, names: list[str]) -> bool:
        """A target that only runs inside another is part of that one's graph."""
        outer = [call.report.name.removesuffix("forward") for call in self._models or () if call.report.calls]
        return all(any(name.startswith(prefix) for prefix in outer) for name in names)
