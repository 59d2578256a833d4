"""All compiling of one Trainer call."""

from collections import Counter
from contextlib import ExitStack
from weakref import WeakSet

import torch

from .. import gates
from .._compat import compiling, dynamo, inductor, lightning
from .._devices import abilities
from .._messages import Messages, quoted
from .._patch import Patches
from ..options import Options
from . import gate
from .cache import CacheFile
from .call import CompiledCall
from .optimizer.optimizer import CompiledOptimizer
from .patches import PatchGroup
from .payoff import Payoff
from .report.report import TOO_SHORT, TargetReport, as_table, how_to_insist
from .session import Session, Step
from .targets import shallow_copies, shields, tree
from .targets.model import CompiledModel
from .targets.selection import Selection

_WATCHED_STEPS = 2
"""Of each pass. Two, because a GAN may alternate."""
_LEAVE_IT_OUT = 'To compile the rest, leave that layer out by its full name, as in `compile=["net", "!net.lstm"]`.'
_TOLD: WeakSet[lightning.Trainer] = WeakSet()
"""The Trainers whose user has heard that "auto" compiled nothing."""


class Compiler:
    """Follows the steps of a Trainer call, and compiles its model and optimizers once that is allowed.

    Until then it patches nothing and does not touch torch's compiler. With `compile=True`, it is allowed from the
    start if the gate is open. With "auto", the job must first prove to be long.
    """

    def __init__(self, trainer: lightning.Trainer, options: Options, messages: Messages) -> None:
        self._trainer, self._options, self._messages = trainer, options, messages
        self._kwargs = options.compile_kwargs or {}
        self._cleanup = Patches()
        self._finished_stages: set[str] = set()
        self._steps_in_pass: Counter[str] = Counter()
        self._selection: Selection | None = None
        self._users_shields = PatchGroup()
        self._session = Session(trainer.strategy.root_device)
        self._is_allowed = False
        self._why_not_allowed: str | None = None
        self._marks_steps = False
        self._payoff: Payoff | None = None
        self._model: CompiledModel | None = None
        self._optimizers: dict[torch.optim.Optimizer, CompiledOptimizer] = {}
        self._cache = CacheFile(options.compile_cache, trainer.node_rank == 0, messages, trainer.num_devices)
        if lightning.undo_whole_module_compile(trainer):
            messages.warn(
                "The Trainer was given `torch.compile(module)`, which would compile logging and metrics too, so it "
                "was undone. Remove that call: CompileMetricsCallback compiles the model, with `compile_kwargs`."
            )
        if not (options.compile or options.compile_optimizer) or self._kwargs.get("disable"):
            return
        if obstacle := self._obstacle():
            self._why_not_allowed = obstacle
            if not options.only_if_faster:
                messages.warn(f"Nothing is compiled: {obstacle}.")
        elif options.only_if_faster:
            self._payoff, self._why_not_allowed = Payoff(trainer, options), f"{TOO_SHORT}. {how_to_insist(options)}"
        else:
            self._allow()  # here, because a rank without batches never begins a step

    @property
    def reports(self) -> dict[str, TargetReport]:
        if self._model is None:
            names = [target.name for target in self._selection.targets] if self._selection else []
            if self._options.compile_optimizer and self._trainer.state.fn == "fit":
                names += self._named_optimizers()
            return {name: TargetReport(name, fallback=self._why_not_allowed) for name in names if self._why_not_allowed}
        found = {}
        for call, weights in self._weights().items():
            if (report := call.report).calls or report.fallback:
                if report.checked or report.unchecked:
                    report.weights = tree.share(weights, self._trainer.lightning_module)
                found[call.name] = report
        return found

    def begin_step(self) -> None:
        trainer, options, session = self._trainer, self._options, self._session
        if self._selection is None:  # as late as this, when every hook that may build or wrap the model has run
            self._selection = Selection(trainer.lightning_module, options.compile, options.regional)
            self._users_shields += shields.for_metrics(self._selection.compiled_by_user)
        self._users_shields.install()
        if self._payoff is not None:
            self._payoff.begin_step()
        if not self._is_allowed:
            return
        self._model = self._model or self._start(self._selection)
        if (stage := self._stage) not in options.compile_stages:
            return
        steps, is_warm_up = self._steps_in_pass[stage], options.only_if_faster or stage not in self._finished_stages
        is_on_host = not abilities(trainer.strategy.root_device).has_generator
        may_sync = is_on_host or not trainer.training or lightning.records_this_training_step(trainer)
        session.step = Step(stage, trainer.global_step, steps == 0, is_warm_up, may_sync)
        self._model.begin_step(is_watched=steps < _WATCHED_STEPS)
        if options.compile_optimizer and trainer.training:
            for name, optimizer in self._named_optimizers().items():
                if optimizer not in self._optimizers:
                    self._optimizers[optimizer] = CompiledOptimizer(
                        optimizer, name, session, options, self._messages, self._cleanup
                    )
        # A mark frees the CUDA graphs' activations, which the backward pass of an earlier batch may still need.
        if self._marks_steps and not any(call.compiled.backend.awaits_backward for call in self._model.calls):
            torch.compiler.cudagraph_mark_step_begin()

    def begin_backward(self) -> None:
        if self._payoff is not None:
            self._payoff.begin_backward()

    def end_step(self) -> None:
        self._users_shields.remove_all()
        if self._model is not None:
            self._model.end_step()
            for optimizer in self._optimizers.values():
                optimizer.call.end_step()
            self._session.step = None
            self._steps_in_pass[self._stage] += 1
            if self._options.compile_cache:
                calls = [*self._model.calls, *(optimizer.call for optimizer in self._optimizers.values())]
                self._cache.save(graphs=sum(len(call.compiled.backend.graphs) for call in calls))
        if self._payoff is None or not self._payoff.end_step():
            return
        if self._is_allowed:
            sizes = {call: len(weights) // call.compiled.sharers for call, weights in self._weights().items()}
            self._payoff.choose(sizes, self._cache.has_code)
        elif self._payoff.is_long_job():
            self._allow()

    def saved(self) -> dict[str, object]:
        """What a checkpoint keeps, as plain values. It takes no collective."""
        return {}

    def load(self, saved: object) -> None:
        """Go on as `saved` had decided. Anything that it cannot read is decided again."""

    def stand_aside(self, stack: ExitStack) -> None:
        """Run eagerly until `stack` closes, for a Trainer call that a hook makes."""
        stack.enter_context(self._session.suspended())

    def end_pass(self) -> None:
        self._let_go()
        if not self._trainer.sanity_checking:
            self._finished_stages.add(self._stage)
        self._steps_in_pass[self._stage] = 0

    def conclude(self) -> None:
        """Say what did not work, and after `fit` show the table."""
        reports, is_fit = self.reports, self._trainer.state.fn == "fit"
        if self._options.only_if_faster and not any(report.calls for report in reports.values()):
            if reports and self._trainer not in _TOLD:
                _TOLD.add(self._trainer)
                self._messages.info(f"{quoted(reports)} ran eagerly: {next(iter(reports.values())).fallback}")
            return
        if self._model is None:
            return
        for call in self._weights():
            report = call.report
            if report.calls and not report.graphs and not call.compiled.backend.graphs and not report.fallback:
                reason = "dynamo captured no graph."
                if report.graph_breaks:
                    reason += f" First graph break: {report.graph_breaks[0]}. {_LEAVE_IT_OUT}"
                call.fall_back(reason, warns=False)
                self._messages.warn(f"{call.name!r} ran eagerly, because {reason}")
        has_run = not self._steps_in_pass.keys().isdisjoint(self._options.compile_stages)
        if has_run and (idle := self._model.idle_targets(is_fit)):
            self._messages.warn(
                f"No step called {quoted(idle)}, so there is no graph for it. Name the modules or methods that the "
                'steps call, as in `compile="net.encode"`.'
            )
        if reports and is_fit:
            self._messages.info(as_table(self.reports.values(), self._model.eager_parts()))

    def close(self) -> None:
        self._let_go()
        self._cleanup.close()

    @property
    def _stage(self) -> str:
        return "validate" if self._trainer.sanity_checking else getattr(self._trainer.state.stage, "value", "")

    def _obstacle(self) -> str | None:
        trainer, options = self._trainer, self._options
        if abilities(trainer.strategy.root_device).is_lazy and "backend" not in self._kwargs:
            return 'on XLA, compiling takes `compile_kwargs={"backend": "openxla"}`'
        if getattr(trainer.strategy, "zero_stage_3", False):
            return "DeepSpeed ZeRO 3 gathers each layer's parameters in hooks, which cannot be compiled"
        if options.only_if_faster and trainer.world_size > 1 and trainer.state.fn != "fit":
            return f"outside `fit`, ranks may have uneven batches and cannot decide together. {how_to_insist(options)}"
        return None

    def _allow(self) -> None:
        """All ranks must call it at the same point."""
        if gates.is_open(gates.COMPILING, gate.problem(), self._trainer, self._options, self._messages):
            self._is_allowed = True
            dynamo.break_at_known_faults(self._cleanup)
            self._marks_steps = inductor.wants_cuda_graphs(self._kwargs)
            if self._marks_steps:
                compiling.restore_step_marks_later(self._cleanup)
        else:
            self._payoff, self._why_not_allowed = None, f"torch {torch.__version__} is not supported"

    def _start(self, selection: Selection) -> CompiledModel:
        root, options = self._trainer.lightning_module, self._options
        if options.compile is True and not (options.is_auto or selection.compiled_by_user or tree.has_weights(root)):
            self._messages.warn(f"{type(root).__name__} has no parameters to compile. Pass `compile=False`.")
        self._cache.load()
        shallow_copies.release_when_assigned_to(root, self._cleanup)
        model = CompiledModel(root, selection, self._session, options, self._messages)
        self._cleanup.callback(model.keep_graphs)
        return model

    def _let_go(self) -> None:
        """A hook or an exception may have ended a step early."""
        self._users_shields.remove_all()
        if self._model is not None:
            self._session.step = None
            self._model.let_go()

    def _named_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizers = self._trainer.optimizers
        return {
            f"optimizer {type(optimizer).__name__}" + f" {index}" * (len(optimizers) > 1): optimizer
            for index, optimizer in enumerate(optimizers)
        }

    def _weights(self) -> dict[CompiledCall, set[torch.nn.Parameter]]:
        found = self._model.weights() if self._model else {}
        for optimizer, compiled in self._optimizers.items():
            found[compiled.call] = {weight for group in optimizer.param_groups for weight in group["params"]}
        return found
