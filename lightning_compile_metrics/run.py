"""Everything that exists only while a Trainer call runs. Neither the callback nor the module refers to it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from torchmetrics import Metric

from . import gates
from ._compat import lightning
from ._compat.result_table import print_names_verbatim
from ._messages import Messages
from ._patch import Patches
from .artifacts.delivery import Delivery
from .artifacts.outbox import Outbox
from .artifacts.types import Artifact
from .best.results import FitResults
from .compilation.compiler import Compiler
from .compilation.report.report import TargetReport
from .compilation.state_dict import load_either_form
from .options import Options
from .values.extras import ExtraArtifacts
from .values.kernels import self_test
from .values.loop.events import LoopEvents, Reading
from .values.metrics.checks import RejectedInput
from .values.monitors.monitor import find_monitors, watched_names
from .values.monitors.watch import MonitorWatcher
from .values.resume import stored
from .values.resume.unfinished import EpochCheckpoints
from .values.routing.class_names import ClassNames
from .values.routing.log_calls import take_over_log_calls
from .values.routing.router import Router
from .values.routing.values import Splitter
from .values.stage import Parts, Stage
from .values.sync.rounds import result_between_rounds
from .values.sync.transport import Transport
from .values.tracking.registry import Registry
from .values.tracking.tracked import TrackedMetric

RUNS: dict[lightning.Trainer, "Run"] = {}


class Run:
    """One call of `fit`, `validate`, `test` or `predict`. It builds the parts, passes events on, and closes them."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        results: FitResults,
        reports: dict[str, TargetReport],
        artifacts: dict[str, Artifact],
    ) -> None:
        """`results`, `reports` and `artifacts` are the callback's, and are updated in place."""
        if trainer in RUNS and not lightning.is_within_its_own_call(trainer):
            RUNS[trainer].close()  # an exception has left it behind
        self._trainer, self._options, self._reports = trainer, options, reports
        self.module, self._messages, self._patches = (
            trainer.lightning_module,
            Messages(trainer.is_global_zero),
            Patches(),
        )
        self._stages: dict[str, Stage] = {}
        self._unfinished: stored.UnfinishedEpoch | None = None
        with ExitStack() as unless_built:
            unless_built.push(self._patches)
            self._build(results, artifacts)
            unless_built.pop_all()

    def _build(self, results: FitResults, artifacts: dict[str, Artifact]) -> None:
        trainer, options, messages, patches = self._trainer, self._options, self._messages, self._patches
        for outer in list(RUNS.values()):
            if outer.module is self.module or outer is RUNS.get(trainer):  # one of its hooks has started this call
                outer.stand_aside(trainer, patches)
        self._transport = transport = Transport(trainer)
        self.compiler = Compiler(trainer, options, messages)
        self._delivery = delivery = Delivery(trainer, messages, artifacts)
        self._watch = MonitorWatcher(trainer, options, results, transport, delivery, messages, patches)
        self.loop = loop = LoopEvents(trainer, options, messages, self, patches)
        self._registry = registry = Registry(trainer, loop, options, self, patches)
        self._splitter = splitter = Splitter(
            options, ClassNames(options.class_names, trainer, messages), registry.origins
        )
        self._extras = ExtraArtifacts(trainer, options, loop, delivery, messages)
        self._parts = Parts(trainer, options, loop, registry, splitter, transport, messages)
        self._checkpoints = EpochCheckpoints(trainer, registry, transport, messages)

        RUNS[trainer] = self
        patches.callback(RUNS.pop, trainer)
        take_over_log_calls(
            Router(trainer, loop, splitter, self._stages, self._extras, options.tracks_metrics), patches
        )
        patches.wrap(self.module, "load_state_dict", partial(load_either_form, self.module))
        print_names_verbatim(trainer, patches)
        delivery.protect_scalar_keys(lambda name: splitter.has_made(name) or name.startswith("best/"), patches)
        for close in (delivery.close, self._extras.send, loop.abandon, self.compiler.close, self._update_reports):
            patches.callback(close)

    # The callback's hooks.

    def begin_training(self) -> None:
        unfinished, self._unfinished, stage = self._unfinished, None, self._stages[self.loop.enter_stage()]
        if unfinished and unfinished["epoch"] == self._trainer.current_epoch:
            self._checkpoints.restore(unfinished, stage)
        self._watch.start()

    def begin_step(self) -> None:
        if self._trainer.training:
            self._watch.begin_training_step(self._stages["train"])
        self.compiler.begin_step()

    def end_epoch(self) -> None:
        self.compiler.end_pass()
        self.loop.begin_epoch_end()
        self._update_reports()

    def save_to(self, checkpoint: dict[str, object]) -> None:
        stage, unfinished = self._stages.get("train"), None
        if stage is not None and not stage.end.has_begun:
            self._discover()
            try:
                stage.raise_if_rejected()
                unfinished = self._checkpoints.save(stage)
            except RejectedInput:
                if not self._trainer.interrupted:
                    raise
                self._messages.warn(
                    "The checkpoint does not store this epoch's metrics, because one of them was given invalid input. "
                    "After a resume, the epoch's values cover only the remaining batches.",
                    any_rank=True,
                )
        checkpoint[stored.KEY] = stored.written({"unfinished_epoch": unfinished, "monitors": self._watch.state()})

    def load_from(self, checkpoint: Mapping[str, object]) -> None:
        try:
            saved = stored.read(checkpoint[stored.KEY]) if stored.KEY in checkpoint else None
        except stored.Unreadable as problem:
            self._messages.warn(
                f"The checkpoint's entry {stored.KEY!r} {problem}. The run resumes without it: an unfinished epoch's "
                "values cover only the remaining batches, and `best` starts again."
            )
            return
        if saved is not None:
            self._unfinished = saved["unfinished_epoch"]
            self._watch.load(saved["monitors"])

    def conclude(self) -> None:
        """Give the final warnings and reports. The module's own `teardown` is still to come."""
        self.loop.take_module_back()
        self.compiler.conclude()
        self._watch.conclude()
        self._splitter.class_names.conclude()
        self._update_reports()

    def stand_aside(self, trainer: lightning.Trainer, patches: Patches) -> None:
        """Leave the module to a call of `trainer`, until `patches` closes."""
        if trainer is self._trainer:
            patches.callback(RUNS.__setitem__, trainer, self)
            patches.lift(self._patches)
        self.compiler.stand_aside(patches)
        self._registry.stand_aside(patches)

    # The loops' events.

    def model_is_built(self) -> None:
        self._registry.note_constants()

    def begin_stage(self, stage: str) -> None:
        if stage == "predict":
            return
        trainer, options, messages = self._trainer, self._options, self._messages
        self._discover()
        if trainer.sanity_checking:
            self._registry.begin_sanity_check()
        # The entries of a vector are named before the name of a dataloader is appended.
        names = watched_names(trainer)
        self._splitter.monitored = [*names, *(name.rpartition("/")[0] for name in names if options.name_dataloaders)]
        monitored = [monitor.name for monitor in find_monitors(trainer)] if trainer.state.fn == "fit" else []
        outbox = Outbox(trainer, options, self._delivery, messages)
        self._stages[stage] = Stage(stage, self._parts, outbox, monitored)

    def begin_batch(self, stage: str, may_have_new_metrics: bool) -> None:
        self._registry.origins.forget()
        if may_have_new_metrics and stage != "predict":
            self._discover()

    def end_batch(self, stage: str) -> bool:
        log = self._stages[stage]
        log.outbox.tidy_up()
        return bool(log.scalars.latest or log.step_metrics)

    def read(self, stage: str, reading: Reading) -> Mapping[str, object]:
        shown = self._stages[stage].read(reading)
        values = {name: shown[name].value for name in shown}
        if reading.consumer == "callback":
            return values | self._watch.amend(shown)
        if reading.may_lag:
            return self._stages[stage].progress.numbers(values)
        return values if reading.consumer == "log" else {name: value.item() for name, value in values.items()}

    def loggers_wrote(self, stage: str, on_step: bool, step: int, batch: int) -> None:
        self._stages[stage].send_artifacts(on_step, step, batch)

    def before_epoch_end_hooks(self, stage: str) -> None:
        self._discover()
        self._stages[stage].before_hooks()

    def after_epoch_end_hooks(self, stage: str) -> None:
        self._stages[stage].after_hooks()
        self._watch.end_stage(self._stages[stage])
        if self._options.fast_metrics and (problem := self_test.problem()):
            gates.report_closed(gates.FAST_METRICS, problem, self._trainer, self._options, self._messages)

    def plateaus_step(self, interval: str) -> AbstractContextManager[Sequence[object]]:
        return self._watch.plateaus_step(interval)

    def before_training_epoch_is_logged(self) -> None:
        self._watch.end_training_epoch()

    def close_stage(self, stage: str) -> None:
        if (closed := self._stages.pop(stage, None)) is not None:
            self._registry.close_stage(stage, closed.metrics())
            closed.end.evaluator.warn_of_doubts(None)  # callbacks' hooks may have computed more
            closed.outbox.tidy_up()
            if self._transport.size == 1:
                self._extras.send()

    def after_teardown(self) -> None:
        try:
            self._extras.send(self._transport if self._transport.can_communicate else None)
        finally:
            self.close()

    def close(self) -> None:
        self._patches.close()

    # The tracked metrics' event.

    def result_for_user(self, metric: Metric, tracker: TrackedMetric) -> tuple[object] | None:
        """The user calls `compute()`: its result over all ranks, or None to leave that to the metric."""
        stage = self._stages.get(self.loop.position.stage or "")
        result = stage.result_for_user(metric, tracker) if stage else None
        if result is None and self._transport.size > 1:
            return result_between_rounds(metric, tracker, self._registry, self._transport, self._messages)
        return result

    def _update_reports(self) -> None:
        self._reports.clear()
        self._reports.update(self.compiler.reports)

    def _discover(self) -> None:
        self._registry.discover([metric for stage in self._stages.values() for metric in stage.metrics()])
