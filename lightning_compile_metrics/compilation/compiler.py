"""All compiling of one Trainer call."""

import dataclasses
from collections import Counter

import torch

from .._compat import inductor, lightning
from .._messages import Messages, quoted
from .._patch import Patches
from ..options import Options
from . import payoff
from .cache import CacheFile
from .call import CompiledCall, Way
from .optimizer.optimizer import CompiledOptimizer
from .report.report import TargetReport, as_table, what_did_not_pay
from .session import Session, Step
from .targets import tree
from .targets.model import CompiledModel

_WATCHED_STEPS = 2
"""Of each pass. Two, because a GAN may alternate."""


class Compiler:
    def __init__(self, trainer: lightning.Trainer, options: Options, messages: Messages) -> None:
        self._trainer, self._options, self._messages = trainer, options, messages
        self._session = Session(options, messages, trainer.strategy.root_device)
        self._patches = Patches()
        self._passes: Counter[str] = Counter()
        self._steps: Counter[str] = Counter()
        self._steps_in_pass: Counter[str] = Counter()
        self._model: CompiledModel | None = None
        self._optimizers: dict[torch.optim.Optimizer, CompiledOptimizer] = {}
        kwargs = options.compile_kwargs or {}
        self._is_on = bool(options.compile or options.compile_optimizer) and not kwargs.get("disable")
        if self._is_on and trainer.strategy.root_device.type == "xla" and "backend" not in kwargs:
            self._is_on = False
            messages.warn('Nothing is compiled: on XLA that takes `compile_kwargs={"backend": "openxla"}`.')
        self._marks_steps = self._is_on and inductor.wants_cuda_graphs(kwargs)
        self._cache = CacheFile(options.compile_cache if self._is_on else None, trainer.is_global_zero, messages)
        if lightning.undo_whole_module_compile(trainer):
            messages.warn(
                "The Trainer was given `torch.compile(module)`, which would compile logging and metrics too, so it "
                "was undone. Remove that call: CompileMetricsCallback compiles the model part, with `compile_kwargs`."
            )

    @property
    def reports(self) -> dict[str, TargetReport]:
        root, found = self._trainer.lightning_module, {}
        for call, weights in self._weights().items():
            if (report := call.report).calls or report.fallback:
                found[call.name] = dataclasses.replace(report, weights=tree.share(weights, root))
        return found

    def begin_step(self) -> None:
        """Targets are chosen as late as this, when every hook that may build or wrap the model has run."""
        trainer, session, stage = self._trainer, self._session, self._stage
        if self._model is None:
            self._model = CompiledModel(trainer.lightning_module, self._is_on and self._options.compile, session)
            if self._is_on:
                session.log.install(self._patches)
                self._cache.load()
        is_compiled = self._is_on and stage in self._options.compile_stages
        step = Step(
            trainer.global_step, not self._steps_in_pass[stage], not self._passes[stage], trainer.sanity_checking
        )
        session.step = step if is_compiled else None
        self._model.begin_step(is_watched=self._steps_in_pass[stage] < _WATCHED_STEPS)
        if is_compiled and self._options.compile_optimizer and trainer.training:
            for index, optimizer in enumerate(trainer.optimizers):
                if optimizer not in self._optimizers:
                    name = f"optimizer {type(optimizer).__name__}" + f" {index}" * (len(trainer.optimizers) > 1)
                    self._optimizers[optimizer] = CompiledOptimizer(optimizer, name, session, self._patches)
        if is_compiled and self._marks_steps:
            torch.compiler.cudagraph_mark_step_begin()

    def end_step(self) -> None:
        session, stage = self._session, self._stage
        if self._model is not None:
            self._model.end_step()
        if session.step is None:
            return
        for optimizer in self._optimizers.values():
            optimizer.call.end_step()
        session.step = None
        self._steps[stage] += 1
        self._steps_in_pass[stage] += 1
        if self._options.only_if_faster and payoff.is_decision_due(self._trainer, self._steps[stage]):
            sizes = {call: len(weights) // call.compiled.sharers for call, weights in self._weights().items()}
            payoff.decide(self._trainer, sizes, self._steps[stage], self._cache.has_code)
        if self._steps[stage] == _WATCHED_STEPS + 1:  # a job that is stopped in its first epoch leaves its code too
            self._save_cache()

    def stand_aside(self, patches: Patches) -> None:
        patches.enter_context(self._session.suspended())

    def end_pass(self) -> None:
        self._session.step = None
        if self._model is not None:
            self._model.let_go()
        self._passes[self._stage] += not self._trainer.sanity_checking
        self._steps_in_pass[self._stage] = 0
        self._save_cache()

    def conclude(self) -> None:
        """Say what did not work, and after `fit` show the table."""
        self._save_cache()
        reports, is_fit = self.reports, self._trainer.state.fn == "fit"
        for call in self._weights():
            report = call.report
            if report.calls and not report.graphs and not call.compiled.backend.graphs and not report.fallback:
                cause = f" First graph break: {report.graph_breaks[0]}" if report.graph_breaks else ""
                self._messages.warn(f"{call.name!r} yielded no graph, so it ran eagerly.{cause}")
        if self._model is not None and self._steps and (idle := self._model.idle_targets(is_fit)):
            self._messages.warn(
                f"No step called {quoted(idle)}, which therefore yielded no graph. Name the modules or methods that "
                'the steps call, as in `compile="net.encode"`.'
            )
        if reports and is_fit and self._model is not None:
            self._messages.info(as_table(reports.values(), self._model.eager_parts()))
        if line := what_did_not_pay(reports.values(), self._options.only_if_faster):
            self._messages.info(line)
        if waiting := [call.name for call in self._weights() if call.way is Way.TRIAL and call.timing.trials]:
            self._messages.info(f"{quoted(waiting)} ran eagerly: `only_if_faster` found no point at which to decide.")

    def close(self) -> None:
        self._session.step = None
        try:
            if self._model is not None:
                self._model.close()
        finally:
            self._patches.close()

    @property
    def _stage(self) -> str:
        trainer = self._trainer
        return (
            "train"
            if trainer.training
            else "test"
            if trainer.testing
            else "predict"
            if trainer.predicting
            else "validate"
        )

    def _weights(self) -> dict[CompiledCall, set[torch.nn.Parameter]]:
        optimizers = {
            own.call: {weight for group in optimizer.param_groups for weight in group["params"]}
            for optimizer, own in self._optimizers.items()
        }
        return {**(self._model.weights() if self._model else {}), **optimizers}

    def _save_cache(self) -> None:
        calls = [*(self._model.calls if self._model else ()), *(own.call for own in self._optimizers.values())]
        self._cache.save(graphs=sum(len(call.compiled.backend.graphs) for call in calls))
