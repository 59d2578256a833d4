"""All compiling of one Trainer call."""

from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .. import gates
from .._compat import compiling, dynamo, inductor, lightning
from .._devices import abilities
from .._messages import Messages, quoted
from .._patch import Patches
from ..options import Options
from . import gate
from .cache import CacheFile
from .call import CompiledCall
from .decision import Decision
from .optimizer.optimizer import FasterOptimizer
from .patches import PatchGroup
from .report.report import TargetReport, as_table, how_to_insist
from .session import Session, Step
from .stage import typical
from .targets import shallow_copies, shields, tree
from .targets.model import CompiledModel, SavedTargets
from .targets.selection import Selection

_WATCHED_STEPS = 2
"""Of each pass. Two, because a GAN may alternate."""
_LONG_EPOCH = 10
"""From this many batches on, "auto" runs the last one eagerly: if it is smaller, its graph would hardly pay."""


class Compiler:
    """Follows the steps of a Trainer call through public hooks, and compiles its model and optimizers.

    It leaves the model and torch's compiler alone until compiling is allowed. With `compile=True`, that is from the
    start if the gate is open. With "auto", the job must first prove to be long.
    """

    def __init__(self, trainer: lightning.Trainer, options: Options, messages: Messages) -> None:
        self._trainer, self._options, self._messages = trainer, options, messages
        self._cleanup, self._session, self._decision = Patches(), Session(trainer), Decision(trainer, options)
        self._stage = ""
        self._finished_stages: set[str] = set()
        self._steps_in_pass: Counter[str] = Counter()
        self._selection: Selection | None = None
        self._users_shields = PatchGroup()
        self._is_on = bool(options.compile or options.compile_optimizer) and not options.compile_kwargs.get("disable")
        self._is_allowed = self._marks_steps = False
        self._obstacle: str | None = None
        self._model: CompiledModel | None = None
        self._saved_targets: SavedTargets = {}
        self._optimizers: dict[torch.optim.Optimizer, FasterOptimizer] = {}
        self._cache = CacheFile(options.compile_cache, trainer.node_rank == 0, messages, trainer.num_devices)
        if lightning.undo_whole_module_compile(trainer):
            messages.warn(
                "The Trainer was given `torch.compile(module)`, which would compile logging and metrics too, so it "
                "was undone. Remove that call: CompileMetricsCallback compiles the model, with `compile_kwargs`."
            )
        if self._is_on and (obstacle := _obstacle(trainer, options)):
            self._is_on, self._obstacle = False, obstacle
            if not options.only_if_faster:
                messages.warn(f"Nothing is compiled: {obstacle}.")
        if self._is_on and not options.only_if_faster:
            self._allow()  # here, because a rank without batches never begins a step

    @property
    def reports(self) -> dict[str, TargetReport]:
        why_eager = self._obstacle
        if self._is_on and self._options.only_if_faster and (reason := self._decision.why_eager):
            why_eager = why_eager or f"{reason}. {how_to_insist(self._options)}"
        found = [TargetReport(t.name) for t in self._selection.targets] if self._selection and not self._model else []
        stages = self._decision.stages.values()
        timed = next((stage for stage in stages if stage.compiled), None) or max(stages, key=lambda stage: stage.steps)
        for call, weights in self._weights().items():
            found.append(report := call.report)
            report.eager_seconds = typical(timed.eager)
            if report.checked or report.unchecked:
                report.weights = tree.share(weights, self._trainer.lightning_module)
                report.compiled_seconds = typical(timed.compiled)
        found += [TargetReport(o.name, fallback=o.why_not_compiled) for o in self._optimizers.values() if not o.call]
        for report in found:
            report.fallback = report.fallback or why_eager
        return {report.name: report for report in found if report.calls or report.fallback}

    def begin_step(self) -> None:
        trainer, options = self._trainer, self._options
        selection = self._selection or self._select()
        self._users_shields.install()
        if options.compile_optimizer and trainer.training:  # the fused step does not depend on compiling
            self._adopt_optimizers()
        if not self._is_on:
            return
        self._stage = name = _stage_name(trainer.state.stage)
        if name not in options.compile_stages:
            return
        if self._is_allowed and self._model is None and options.only_if_faster and _has_static_graph(trainer):
            self._is_allowed = False
            self._obstacle = f"DDP's `static_graph` allows no switch to compiled code. {how_to_insist(options)}"
        if not self._is_allowed:
            return
        model, stage = self._model or self._start(selection), self._decision.stages[name]
        model.let_go()  # a hook may have skipped the end of the last step
        self._session.step, self._session.is_clean = None, True
        is_last = name == "train" and trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 >= _LONG_EPOCH
        is_left_alone = is_last and options.only_if_faster
        self._decision.start_clock(stage.is_timed and not is_left_alone)
        if not is_left_alone and (stage.is_compiled or (stage.state == "eager" and stage.is_timed)):
            self._open_step(model, stage.is_compiled)

    def begin_backward(self) -> None:
        self._decision.begin_backward()

    def end_step(self) -> None:
        self._users_shields.remove_all()
        if not self._stage:
            return
        decision, session, name = self._decision, self._session, self._stage
        if self._model is not None and name in self._options.compile_stages:
            decision.stop_clock(decision.stages[name], session.is_clean)
            self._steps_in_pass[name] += 1
            if session.step is not None:
                self._model.end_step()
                session.step = None
            if not session.is_clean:
                self._cache.save(graphs=sum(len(call.compiled.backend.graphs) for call in self._weights()))
        if not (decision.count_step(name) and self._options.only_if_faster) or self._obstacle:
            return
        if self._is_allowed:
            sizes = [size for call, weights in self._weights().items() for size in call.graph_sizes(len(weights))]
            decision.choose(sizes)
        elif decision.is_long_job():
            self._allow()

    def saved(self) -> dict[str, object]:
        """What a checkpoint keeps, as plain values. It takes no collective."""
        if not self._is_on:
            return {}
        targets = self._model.saved() if self._model else self._saved_targets
        return {
            "for": self._request,
            "is_allowed": self._is_allowed,
            "targets": targets,
            "when": self._decision.saved(),
        }

    def load(self, saved: Any) -> None:
        """Go on as `saved` had decided, if it was for the same arguments. All ranks must call it."""
        with suppress(KeyError, TypeError):  # what cannot be read is decided again
            if self._is_on and saved["for"] == self._request:
                self._saved_targets = saved["targets"]
                if self._options.only_if_faster:
                    self._decision.load(**saved["when"])
                    if saved["is_allowed"]:
                        self._allow()

    def stand_aside(self, stack: ExitStack) -> None:
        """Run eagerly until `stack` closes, for a Trainer call that a hook makes."""
        stack.enter_context(self._session.suspended())

    def end_pass(self) -> None:
        self._let_go()
        stage = _stage_name(self._trainer.state.stage)
        if not self._trainer.sanity_checking:
            self._finished_stages.add(stage)
        self._steps_in_pass[stage] = 0

    def conclude(self) -> None:
        """Say what did not work, and after `fit` show the table."""
        reports, is_fit = self.reports, self._trainer.state.fn == "fit"
        if self._options.only_if_faster and not any(report.calls for report in reports.values()):
            if reports and is_fit:
                reason = next(iter(reports.values())).fallback
                names = [name for name, report in reports.items() if report.fallback == reason]
                self._messages.info(f"{quoted(names)} ran eagerly: {reason}")
        elif self._model is not None:
            self._model.conclude(is_fit)
            if reports and is_fit:
                self._messages.info(as_table(self.reports.values()))

    def close(self) -> None:
        self._let_go()
        self._cleanup.close()

    @property
    def _request(self) -> str:
        options = self._options
        return repr((options.compile, options.only_if_faster, options.regional, options.compile_stages))

    def _select(self) -> Selection:
        """As late as the first step, when every hook that may build or wrap the model has run."""
        options = self._options
        self._selection = Selection(self._trainer.lightning_module, options.compile, options.regional)
        self._users_shields += shields.for_metrics(self._selection.compiled_by_user)
        return self._selection

    def _allow(self) -> None:
        """All ranks must call it at the same point."""
        self._is_allowed = gates.is_open(gates.COMPILING, gate.problem(), self._trainer, self._options, self._messages)
        if not self._is_allowed:
            self._obstacle = f"torch {torch.__version__} is not supported"

    def _start(self, selection: Selection) -> CompiledModel:
        root, options = self._trainer.lightning_module, self._options
        self._cache.load()
        dynamo.break_at_known_faults(self._cleanup)
        self._marks_steps = inductor.wants_cuda_graphs(options.compile_kwargs)
        if self._marks_steps:
            compiling.restore_step_marks_later(self._cleanup)
        shallow_copies.release_when_assigned_to(root, self._cleanup)
        self._model = CompiledModel(root, selection, self._session, options, self._messages)
        self._model.load(self._saved_targets)
        self._cleanup.callback(self._model.keep_graphs)
        return self._model

    def _open_step(self, model: CompiledModel, is_compiled: bool) -> None:
        trainer, name = self._trainer, self._stage
        steps, is_warm_up = self._steps_in_pass[name], self._options.only_if_faster or name not in self._finished_stages
        is_on_host = not abilities(trainer.strategy.root_device).has_generator
        may_sync = is_on_host or name != "train" or compiling.may_be_logged(trainer)
        # An inconclusive graph is verified again once this has changed. In training, that must take new weights.
        number = trainer.global_step if name == "train" else self._decision.stages[name].steps
        self._session.step = Step(name, number, is_compiled, steps == 0, is_warm_up, may_sync)
        model.begin_step(is_watched=steps < _WATCHED_STEPS)
        # A mark frees the CUDA graphs' activations, which the backward pass of an earlier batch may still need.
        if self._marks_steps and not any(call.compiled.backend.needs.pending for call in model.calls):
            torch.compiler.cudagraph_mark_step_begin()

    def _adopt_optimizers(self) -> None:
        optimizers = self._trainer.optimizers
        for index, optimizer in enumerate(optimizers):
            if optimizer not in self._optimizers:
                name = f"optimizer {type(optimizer).__name__}"
                if len(optimizers) > 1:
                    name += f" {index}"
                self._optimizers[optimizer] = FasterOptimizer(
                    optimizer, name, self._session, self._options, self._messages, self._cleanup
                )

    def _let_go(self) -> None:
        """A hook or an exception may have ended a step early."""
        self._users_shields.remove_all()
        self._session.step = None
        if self._model is not None:
            self._model.let_go()

    def _weights(self) -> dict[CompiledCall, set[torch.nn.Parameter]]:
        found = self._model.weights() if self._model else {}
        for optimizer, faster in self._optimizers.items():
            if faster.call:
                found[faster.call] = {weight for group in optimizer.param_groups for weight in group["params"]}
        return found


def _stage_name(stage: str | None) -> str:
    """Lightning's stages are strings too, which is much quicker than to compare them as its enums."""
    return (stage or "").replace("sanity_check", "validate")


def _has_static_graph(trainer: lightning.Trainer) -> bool:
    return isinstance(model := trainer.strategy.model, DistributedDataParallel) and model.static_graph


def _obstacle(trainer: lightning.Trainer, options: Options) -> str | None:
    if abilities(trainer.strategy.root_device).is_lazy and "backend" not in options.compile_kwargs:
        return 'on XLA, compiling takes `compile_kwargs={"backend": "openxla"}`'
    if getattr(trainer.strategy, "zero_stage_3", False):
        return "DeepSpeed ZeRO 3 gathers each layer's parameters in hooks, which cannot be compiled"
    if options.only_if_faster and trainer.world_size > 1 and trainer.state.fn != "fit":
        return f"outside `fit`, ranks may have uneven batches and cannot decide together. {how_to_insist(options)}"
    return None
