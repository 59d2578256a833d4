"""The values of one Trainer call: it builds their parts, and passes the loops' events on to them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

from torchmetrics import Metric

from .. import gates
from .._compat import lightning, torchmetrics_functions
from .._compat.result_table import print_names_verbatim
from .._messages import Messages
from .._patch import Patches
from ..artifacts.delivery import Delivery
from ..artifacts.outbox import Outbox
from ..checkpoint import Entry
from ..monitor import find_monitors
from ..options import Options
from .extras import ExtraArtifacts
from .log.stage_log import Parts
from .loop.events import LoopEvents, Reading
from .monitors.names import watched_names
from .monitors.watch import MonitorWatcher
from .resume.best_so_far import BestSoFar
from .resume.unfinished import EpochCheckpoints
from .routing.class_names import ClassNames
from .routing.log_calls import take_over_log_calls
from .routing.router import Router
from .routing.values import Splitter
from .stage import Stage
from .sync.rounds import result_between_rounds
from .sync.transport import Transport
from .tracking.registry import Registry
from .tracking.tracked import TrackedMetric
from .training import TrainingValues


class Values:
    """Everything that happens to logged values during one Trainer call. It listens to `LoopEvents`.

    It closes `patches` after the last hook of the call, however that ends.
    """

    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        class_names: ClassNames,
        delivery: Delivery,
        messages: Messages,
        patches: Patches,
    ) -> None:
        self._trainer, self._options = trainer, options
        self._messages, self._patches = messages, patches
        self._stages: dict[str, Stage] = {}
        self._transport = transport = Transport(trainer)
        self._watch = MonitorWatcher(trainer, transport, messages, patches)
        self.training = TrainingValues(trainer, transport)
        self.loop = loop = LoopEvents(trainer, options, messages, self, patches)
        self._registry = registry = Registry(trainer, loop, options, self, patches)
        self._splitter = splitter = Splitter(options, class_names, registry.origins)
        self._new_outbox = partial(Outbox, trainer, options, delivery, messages)
        self._extras = ExtraArtifacts(trainer, loop, self._new_outbox)
        self._parts = Parts(trainer, loop, registry, splitter, transport, messages)
        self._checkpoints = EpochCheckpoints(trainer, registry, transport, messages)
        self._best_so_far = BestSoFar(trainer, registry, transport)
        take_over_log_calls(
            Router(trainer, loop, splitter, self._stages, self._extras, options.tracks_metrics), patches
        )
        print_names_verbatim(trainer, patches)
        delivery.protect_scalar_keys(lambda name: splitter.has_made(name) or name.startswith("best/"), patches)
        for close in (delivery.close, self._extras.send, loop.abandon):
            patches.callback(close)

    # What the callback's hooks report.

    def begin_training(self, entry: Entry) -> None:
        self._transport.lockstep.follow(self._patches)
        stage = self._stages[self.loop.enter_stage()]
        self._watch.start()
        entry.restore("monitors", self._watch.restore, "Monitors lack their values until those are logged again")

        def after_start_hooks(on_train_start: Callable[[], None]) -> None:
            """Those often reset metrics, to be rid of the sanity check's samples."""
            on_train_start()
            loss = "This epoch's values may cover only the remaining batches"
            entry.restore("unfinished_epoch", partial(self._checkpoints.restore, stage), loss)
            entry.restore("steps", self.training.restore, loss)
            entry.restore("best_so_far", self._best_so_far.restore, "A MaxMetric or MinMetric may start again")

        self._patches.wrap(self._trainer.strategy, "on_train_start", after_start_hooks)

    def begin_training_step(self, batch: object) -> None:
        self._watch.begin_training_step(self._stages["train"])
        self.training.begin_step(self._stages["train"], batch)

    def saved(self) -> dict[str, object]:
        """The parts for a checkpoint of `fit`. Every rank must call this, except after an exception."""
        self._discover()
        return {
            "unfinished_epoch": self._checkpoints.saved(self._stages.get("train")),
            "steps": self.training.saved(),
            "best_so_far": self.best_so_far(),
            "monitors": self._watch.saved(),
        }

    def best_so_far(self) -> object:
        """The part of `saved` that still holds after `fit`."""
        return self._best_so_far.saved(self._logged_metrics())

    def conclude(self) -> None:
        """Give the final warnings. The module's own `teardown` is still to come."""
        self.loop.take_module_back()
        self._watch.conclude()
        self._splitter.class_names.conclude()

    def stand_aside(self, patches: Patches) -> None:
        """Leave the metrics to a Trainer call that a hook makes, until `patches` closes."""
        self._registry.stand_aside(patches)

    # The loops' events.

    def model_is_built(self) -> None:
        self._registry.note_constants()

    def begin_stage(self, stage: str) -> None:
        self._discover()
        if stage == "predict":
            return
        trainer, options = self._trainer, self._options
        if trainer.sanity_checking:
            self._registry.begin_sanity_check()
        # The entries of a vector are named before the name of a dataloader is appended.
        names = watched_names(trainer)
        self._splitter.monitored = [*names, *(name.rpartition("/")[0] for name in names if options.name_dataloaders)]
        monitored = [monitor.name for monitor in find_monitors(trainer)] if trainer.state.fn == "fit" else []
        self._stages[stage] = Stage(stage, self._parts, self._new_outbox(), monitored)

    def begin_batch(self, may_have_new_metrics: bool) -> None:
        self._registry.origins.forget()
        if may_have_new_metrics:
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
        if stage == "train":
            self.training.end_epoch(self._stages[stage])
        if self._options.fast_metrics and (problem := torchmetrics_functions.problem()):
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
            return result_between_rounds(metric, tracker, self._parts)
        return result

    def _discover(self) -> None:
        self._registry.discover(self._logged_metrics())

    def _logged_metrics(self) -> list[Metric]:
        return [metric for stage in self._stages.values() for metric in stage.metrics()]
