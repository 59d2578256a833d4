"""Everything that exists only while a Trainer call runs. Neither the callback nor the module refers to it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from torchmetrics import Metric

from ._compat import lightning
from ._compat.result_table import print_names_verbatim
from ._messages import Messages
from ._patch import Patches
from .artifacts.delivery import Delivery
from .compilation.compiler import Compiler
from .compilation.report.report import TargetReport
from .compilation.state_dict import load_either_form
from .epoch.context import Context
from .epoch.extras import Extras
from .epoch.resume import stored
from .epoch.resume import unfinished as resume
from .epoch.stage import Stage
from .epoch.sync.own_compute import compute_between_rounds
from .epoch.sync.transport import Transport
from .loop.events import LoopEvents, Reading
from .loop.log_calls import take_over_log_calls
from .metrics.tracking.collection import SharedWork
from .metrics.tracking.precision import Constants
from .metrics.tracking.registry import Registry
from .metrics.tracking.results import Origins
from .metrics.tracking.tracked import Surroundings, TrackedMetric
from .monitors.monitor import find_monitors, watched_names
from .monitors.results import FitResults
from .monitors.watch import Watch
from .options import Options
from .padding.gathering_steps import GatheringSteps
from .routing import unmanaged
from .routing.class_names import ClassNames
from .routing.outbox import Outbox
from .routing.router import Router
from .routing.values import Splitter

RUNS: dict[lightning.Trainer | None, "Run"] = {}


def router_of(module: lightning.LightningModule) -> Router | None:
    if (run := RUNS.get(lightning.trainer_of(module))) is None:
        for other in list(RUNS.values()):
            if other.module is module:
                other.loop.take_module_back()
        run = RUNS.get(lightning.trainer_of(module))
    return run.router if run is not None and run.module is module else None


@torch.compiler.disable
def log_rows(
    self: lightning.LightningModule, name: str, columns: object, *, top_k: int | None = None, by: str | None = None
) -> None:
    """See `CompileMetricsMixin.log_rows`."""
    if (router := router_of(self)) is None:
        raise unmanaged.missing_callback(f"self.log_rows({name!r}, ...)", "a table")
    router.log_rows(name, columns, top_k, by)


class Run:
    """Builds the parts, passes the loops' events on to them, and closes them."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        results: FitResults,
        reports: dict[str, TargetReport],
    ) -> None:
        """`results` and `reports` are the callback's, and are updated in place."""
        if (abandoned := RUNS.get(trainer)) is not None and not lightning.is_within_its_own_call(trainer):
            abandoned.close()
        self._trainer, self.module, self._options = trainer, trainer.lightning_module, options
        self._reports = reports
        self._patches, self._stages, self._advised = Patches(), dict[str, Stage](), set[str]()
        self._saved: stored.Entry | None = None
        self._results = results
        with ExitStack() as unless_built:
            unless_built.push(self._patches)
            self._build(trainer, options, self._patches)
            unless_built.pop_all()

    def _build(self, trainer: lightning.Trainer, options: Options, patches: Patches) -> None:
        messages, transport, origins = Messages(trainer.is_global_zero), Transport(trainer), Origins()
        for outer in list(RUNS.values()):
            if outer.module is self.module or outer is RUNS.get(trainer):  # one of its hooks has started this call
                outer.stand_aside(trainer, patches)
        self.compiler = Compiler(trainer, options, messages)
        self._delivery, self._class_names = (
            Delivery(trainer, messages),
            ClassNames(options.class_names, trainer, messages),
        )
        self._watch = Watch(trainer, options, self._results, transport, self._delivery, messages, patches)
        self._make_outbox = partial(Outbox, trainer, options, self._delivery, messages)
        self.loop = loop = LoopEvents(trainer, options, messages, self, patches)
        GatheringSteps(trainer, loop.padding, messages, patches)
        around = Surroundings(loop, self._pooled_compute, origins, SharedWork(), Constants(), options.fast_metrics)
        self._registry = Registry(self._metric_holders, around, patches)
        splitter = Splitter(options, self._class_names, origins.of, self._watched_entries)
        self._context = Context(trainer, loop, self._registry, origins, splitter, transport, messages, self._monitored)
        self._extras = Extras(self._context, self._make_outbox)
        self.router = Router(trainer, loop, splitter, self._stages.__getitem__, self._extras, options.tracks_metrics)

        RUNS[trainer] = self
        patches.callback(RUNS.pop, trainer)
        take_over_log_calls(trainer, router_of, log_rows, patches)
        patches.wrap(self.module, "load_state_dict", partial(load_either_form, self.module))
        print_names_verbatim(trainer, patches)
        self._delivery.protect_scalar_keys(lambda name: splitter.has_made(name) or name.startswith("best/"), patches)
        for close in (self._delivery.close, partial(self._extras.send, False), loop.abandon, self.compiler.close):
            patches.callback(close)
        patches.callback(self._update_reports)

    # The callback's hooks.

    def begin_training(self) -> None:
        saved, self._saved, stage = self._saved, None, self._stages[self.loop.enter_stage()]
        if saved and (unfinished := saved["unfinished_epoch"]) and unfinished["epoch"] == self._trainer.current_epoch:
            resume.restore(unfinished, stage, self._context, self._options.max_rows)
        self._watch.start(saved["monitors"] if saved else None)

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
            unfinished = resume.save(stage, self._context)
        checkpoint[stored.KEY] = stored.written({"unfinished_epoch": unfinished, "monitors": self._watch.state()})

    def load_from(self, checkpoint: Mapping[str, object]) -> None:
        try:
            self._saved = stored.read(checkpoint[stored.KEY]) if stored.KEY in checkpoint else None
        except stored.Unreadable as problem:
            self._context.messages.warn(
                f"The checkpoint's entry {stored.KEY!r} {problem}. The run resumes without it: an unfinished epoch's "
                "values cover only the remaining batches, and `best` starts anew."
            )

    def conclude(self) -> None:
        """Say what there is to say. The module's own `teardown` is still to come."""
        self.loop.take_module_back()
        self.compiler.conclude()
        self._watch.conclude()
        self._class_names.conclude()
        self._update_reports()

    def stand_aside(self, trainer: lightning.Trainer, patches: Patches) -> None:
        """For a call of `trainer`, until `patches` closes."""
        if trainer is self._trainer:
            patches.callback(RUNS.__setitem__, trainer, self)
            patches.lift(self._patches)
        self.compiler.stand_aside(patches)
        self._registry.stand_aside(patches)

    # The loops' events.

    def model_is_built(self) -> None:
        self._registry.note_constants()

    def begin_stage(self, stage: str) -> None:
        if stage != "predict":
            self._discover()
            if self._trainer.sanity_checking:
                self._registry.begin_sanity_check()
            self._stages[stage] = Stage(stage, self._context, self._make_outbox(), self._advised)

    def begin_batch(self, stage: str, is_first: bool) -> None:
        self._context.origins.forget()
        if is_first and stage != "predict":
            self._discover()  # the module's start hooks may have made metrics

    def end_batch(self, stage: str) -> None:
        self._stages[stage].outbox.tidy_up()

    def read(self, stage: str, reading: Reading) -> Mapping[str, object]:
        shown = self._stages[stage].read(reading)
        values = {name: own.value for name, own in shown.items()}
        if reading.consumer == "pbar":
            return self._stages[stage].progress(values, reading.may_lag)
        return values | self._watch.amend(shown) if reading.consumer == "callback" else values

    def loggers_wrote(self, stage: str, on_step: bool, step: int, batch: int) -> None:
        self._stages[stage].send_artifacts(on_step, step, batch)

    def before_epoch_end_hooks(self, stage: str) -> None:
        self._discover()
        self._stages[stage].before_hooks()

    def after_epoch_end_hooks(self, stage: str) -> None:
        self._stages[stage].after_hooks()
        self._watch.end_stage(self._stages[stage])

    def plateaus_step(self, interval: str) -> AbstractContextManager[Sequence[object]]:
        return self._watch.plateaus_step(interval)

    def before_training_epoch_is_logged(self) -> None:
        self._watch.end_training_epoch()

    def close_stage(self, stage: str) -> None:
        if (closed := self._stages.pop(stage, None)) is not None:
            self._registry.close_stage(stage, closed.metrics())
            closed.end.close()
            closed.outbox.tidy_up()
            if self._context.transport.size == 1:
                self._extras.send(False)

    def after_teardown(self) -> None:
        try:
            self._extras.send(self._context.transport.is_connected)
        finally:
            self.close()

    def close(self) -> None:
        self._patches.close()

    # What the parts ask.

    def _update_reports(self) -> None:
        self._reports.clear()
        self._reports.update(self.compiler.reports)

    def _discover(self) -> None:
        self._registry.discover(metric for stage in self._stages.values() for metric in stage.metrics())

    def _metric_holders(self) -> dict[str, object]:
        if not self._options.tracks_metrics:
            return {}
        holders = {f"<{type(c).__name__} {index}>": c for index, c in enumerate(self._trainer.callbacks)}
        datamodule = self._trainer.datamodule
        return {"": self.module, **holders, **({} if datamodule is None else {"<datamodule>": datamodule})}

    def _pooled_compute(self, metric: Metric, tracker: TrackedMetric) -> tuple[object] | None:
        if self.loop.position.is_epoch_end and (stage := self._stages.get(self.loop.enter_stage())) is not None:
            return stage.end.compute_for_user(metric, tracker)
        return compute_between_rounds(metric, tracker, self._context)

    def _monitored(self) -> list[str]:
        return [monitor.name for monitor in find_monitors(self._trainer)] if self._trainer.state.fn == "fit" else []

    def _watched_entries(self) -> list[str]:
        """The names that may refer to an entry of a vector, also without the name of a dataloader at their end."""
        names = watched_names(self._trainer)
        return [*names, *(name.rpartition("/")[0] for name in names if self._options.name_dataloaders)]
