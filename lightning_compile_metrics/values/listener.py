"""The values of one Trainer call: it builds their parts, and passes the loops' events on to them."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from torchmetrics import Metric

from .. import gates
from .._compat import lightning
from .._compat.result_table import print_names_verbatim
from .._messages import Messages
from .._patch import Patches
from ..artifacts.delivery import Delivery
from ..artifacts.outbox import Outbox
from ..best.results import FitResults
from ..options import Options
from .extras import ExtraArtifacts
from .kernels import self_test
from .loop.events import LoopEvents, Reading
from .monitors.monitor import find_monitors, watched_names
from .monitors.watch import MonitorWatcher
from .resume.unfinished import EpochCheckpoints
from .routing.class_names import ClassNames
from .routing.log_calls import take_over_log_calls
from .routing.router import Router
from .routing.values import Splitter
from .stage import Parts, Stage
from .sync.rounds import result_between_rounds
from .sync.transport import Transport
from .tracking.registry import Registry
from .tracking.tracked import TrackedMetric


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
        results: FitResults,
    ) -> None:
        self._trainer, self._options, self._delivery = trainer, options, delivery
        self._messages, self._patches = messages, patches
        self._stages: dict[str, Stage] = {}
        self._transport = transport = Transport(trainer)
        self.watch = MonitorWatcher(trainer, options, results, transport, delivery, messages, patches)
        self.loop = loop = LoopEvents(trainer, options, messages, self, patches)
        self._registry = registry = Registry(trainer, loop, options, self, patches)
        self._splitter = splitter = Splitter(options, class_names, registry.origins)
        self._extras = ExtraArtifacts(trainer, options, loop, delivery, messages)
        self._parts = Parts(trainer, options, loop, registry, splitter, transport, messages)
        self._checkpoints = EpochCheckpoints(trainer, registry, transport, messages)
        take_over_log_calls(
            Router(trainer, loop, splitter, self._stages, self._extras, options.tracks_metrics), patches
        )
        print_names_verbatim(trainer, patches)
        delivery.protect_scalar_keys(lambda name: splitter.has_made(name) or name.startswith("best/"), patches)
        for close in (delivery.close, self._extras.send, loop.abandon):
            patches.callback(close)

    # What the callback's hooks report.

    def begin_training(self) -> None:
        self._transport.lockstep.follow(self._patches)
        self._checkpoints.restore(self._stages[self.loop.enter_stage()])
        self.watch.start()

    def begin_training_step(self) -> None:
        self.watch.begin_training_step(self._stages["train"])

    def saved(self) -> dict[str, object]:
        """For a checkpoint of `fit`. Every rank must call this, except after an exception."""
        self._discover()
        return {"unfinished_epoch": self._checkpoints.save(self._stages.get("train")), "monitors": self.watch.state()}

    def load(self, saved: Mapping[str, object]) -> None:
        """Take what `saved` has given, for when training begins."""
        self._checkpoints.load(saved["unfinished_epoch"])
        self.watch.load(saved["monitors"])

    def conclude(self) -> None:
        """Give the final warnings. The module's own `teardown` is still to come."""
        self.loop.take_module_back()
        self.watch.conclude()
        self._splitter.class_names.conclude()

    def stand_aside(self, patches: Patches) -> None:
        """Leave the metrics to a Trainer call that a hook makes, until `patches` closes."""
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
            return values | self.watch.amend(shown)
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
        self.watch.end_stage(self._stages[stage])
        if self._options.fast_metrics and (problem := self_test.problem()):
            gates.report_closed(gates.FAST_METRICS, problem, self._trainer, self._options, self._messages)

    def plateaus_step(self, interval: str) -> AbstractContextManager[Sequence[object]]:
        return self.watch.plateaus_step(interval)

    def before_training_epoch_is_logged(self) -> None:
        self.watch.end_training_epoch()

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

    def _discover(self) -> None:
        self._registry.discover([metric for stage in self._stages.values() for metric in stage.metrics()])
