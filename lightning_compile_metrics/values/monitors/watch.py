"""Watches the monitors of one `fit`: all ranks read one value, which belongs to the current weights."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ..._compat import lightning
from ..._messages import Messages
from ..._patch import Patches
from ...artifacts.delivery import Delivery
from ...best import report
from ...best.best import Best
from ...best.history import CurrentValues, History, numbers_of
from ...best.results import FitResults
from ...best.weights import BestWeights
from ...options import Options
from ..loop.events import Reading
from ..resume.monitors import Monitors, Record
from ..stage import ReadValue, Stage
from ..sync.transport import Transport
from .advice import Advice
from .agreement import Agreement
from .catalog import Catalog
from .freshness import Freshness
from .monitor import Monitor, checkpoints, filename_fields, find_monitors, watched_names
from .plateau import Plateaus


class MonitorWatcher:
    """Wraps the monitors' reads for one `fit`, and passes the loop's events on to the other parts of this folder."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        results: FitResults,
        transport: Transport,
        delivery: Delivery,
        messages: Messages,
        patches: Patches,
    ) -> None:
        self._trainer, self._options, self._results = trainer, options, results
        self._delivery, self._messages, self._patches = delivery, messages, patches
        self._catalog, self._freshness, self._values = Catalog(), Freshness(trainer, messages), CurrentValues(trainer)
        self._advice, self._agreement = Advice(trainer, messages, self._catalog), Agreement(trainer, transport)
        self._best = Best(trainer, results, self._values, delivery)
        self._plateaus = Plateaus(trainer, [], self._freshness)
        self._history: History | None = None
        self._weights: BestWeights | None = None
        self._monitors: list[Monitor] = []
        self._watched: list[str] | None = None
        """What monitors and checkpoint file names refer to. None until training starts."""
        self._saved: Monitors | None = None
        self._postponed: dict[int, Callable[[], None]] = {}
        self._ended_stages: set[str] = set()
        self._steps_seen = 0
        self._restored: str | None = None
        patches.wrap(trainer.fit_loop, "run", self._run_fit_loop)

    def load(self, saved: Monitors) -> None:
        """Take the state of the checkpoint that this `fit` resumes from."""
        self._saved = saved

    def start(self) -> None:
        """At the start of training, when schedulers exist and a checkpoint is restored."""
        trainer, patches, options, results = self._trainer, self._patches, self._options, self._results
        saved, self._saved = self._saved, None
        self._monitors, self._watched = list(find_monitors(trainer)), watched_names(trainer)
        self._plateaus = Plateaus(trainer, self._monitors, self._freshness)
        if saved is not None:
            results.best, results.moments, results.history = saved["best"], saved["moments"], saved["history"]
        self._best.start(self._monitors, is_resumed=saved is not None and trainer.global_step > 0)
        goes_on = options.log_history and trainer.global_step
        results.history = [
            dict(record) for record in results.history if goes_on and record["step"] <= trainer.global_step
        ]
        if options.log_history:
            self._history = History(results.history, self._values)
        if options.restore_best:
            self._weights = BestWeights(
                trainer, options.restore_best, self._best.judges, results, self._agreement, self._messages
            )
        if options.log_best and self._monitors:
            self._delivery.recent = {}
            patches.wrap(trainer.fit_loop, "on_advance_end", self._end_epoch_keeping_artifacts)
        self._advice.check_filename_folders()
        for checkpoint in checkpoints(trainer):
            if filename_fields(checkpoint):
                patches.wrap(checkpoint, "format_checkpoint_name", partial(self._name_file, checkpoint))
        for monitor in self._monitors:
            for method, fetches, acts in lightning.methods_that_read(monitor.owner):
                patches.wrap(monitor.owner, method, partial(self._let_read, monitor, fetches, acts))
            if monitor.is_checkpoint:
                patches.wrap(monitor.owner, "on_train_batch_end", partial(self._save_or_postpone, monitor))
                patches.wrap(monitor.owner, "on_validation_end", partial(self._save_if_postponed, monitor))
        if saved is not None:
            self._resume(saved, self._watched)

    def begin_training_step(self, stage: Stage) -> None:
        self._steps_seen += 1
        if self._history:
            self._history.update(close=True)
        if self._steps_seen == 2 and self._watched:
            self._catalog.take_in(stage, self._watched)
            self._check_names()

    def amend(self, shown: Mapping[str, ReadValue]) -> dict[str, Tensor]:
        """`callback_metrics` is being refreshed. Returns what replaces this rank's values while a monitor reads."""
        trainer = self._trainer
        if (self._monitors or self._history) and not trainer.sanity_checking:
            self._values.note(shown, trainer.current_epoch)
            for name in self._best.judges.keys() & shown.keys():
                self._freshness.note(name)
                self._agreement.note(name, shown[name])
                self._best.note(name)
        return self._agreement.agreed

    def end_stage(self, stage: Stage) -> None:
        """After the module's epoch-end hook, and before any monitor reads."""
        trainer = self._trainer
        if trainer.sanity_checking:
            self._catalog.take_in(stage, watched_names(trainer))
            if self._catalog.scalars:  # some modules log nothing in it
                self._ended_stages.add("sanity")
            return
        if not (self._watched or self._history):
            return
        if lightning.is_trial_run(trainer) and not trainer.fast_dev_run:  # the Tuner, in the middle of a `fit`
            return
        self._catalog.take_in(stage, self._watched or [])
        if self._history:
            trainer.callback_metrics  # noqa: B018  (a read brings in what the hooks have logged)
        if stage.stage == "train":
            shown = stage.read(Reading("callback", False, None))
            training = numbers_of({name: shown[name].value for name in shown if name not in ("epoch", "step")})
            self._best.add_training_values(trainer.current_epoch, training)
            if self._history:
                self._history.end_training_epoch(trainer.current_epoch, training)
        else:
            self._freshness.has_validated = True
            if self._history:
                self._history.begin_record()
        if stage.stage not in self._ended_stages:
            self._ended_stages.add(stage.stage)
            self._check_names()

    @contextmanager
    def plateaus_step(self, interval: str) -> Iterator[list[object]]:
        """Gives the configs of the schedulers that must skip this step."""
        due = self._plateaus.due_now(interval)
        if not due:
            yield []
            return
        with self._agreement.reading(dict.fromkeys(monitor.name for monitor in due)):
            resting = [monitor for monitor in due if self._rests(monitor)]
            yield [monitor.owner for monitor in resting]
            for monitor in due:
                self._observe(monitor)

    def end_training_epoch(self) -> None:
        """After every monitoring callback has acted, and before the epoch's training values are logged."""
        for monitor in self._plateaus.skipped_by_the_resume():
            with self._agreement.reading([monitor.name]):
                self._plateaus.step(monitor, self._trainer.current_epoch)
                self._observe(monitor)
        if self._delivery.recent:
            self._delivery.recent = {}

    def conclude(self) -> None:
        trainer, results, delivery = self._trainer, self._results, self._delivery
        if self._watched is None or trainer.fast_dev_run or not trainer.is_global_zero:
            return
        delivery.recent = None
        if self._options.log_best and results.best:
            report.send_best(trainer, results, delivery, self._messages)
        if results.history:
            report.send_history(results, self._catalog, delivery, lightning.logger_step(trainer))
        # A run that has stopped before its first validation says nothing about a name.
        if self._steps_seen and (self._freshness.has_validated or not trainer.enable_validation):
            for monitor in self._monitors:
                self._advice.check_was_logged(monitor)
        if results.best:
            self._messages.info(report.closing_line(results, self._restored, delivery.folders()))

    def state(self) -> Monitors:
        """With every value, since the resumed run may monitor different names."""
        self._best.before_checkpoint()
        if self._history:
            self._history.update()
        return self._results.saved() | {
            "values": numbers_of(lightning.stored(self._trainer, "callback")),
            "latest": self._values.record(),
            "fresh_at": dict(self._freshness.fresh_at),
            "from_training": sorted(self._freshness.from_training),
            "plateaus_due": self._plateaus.owed(),
        }

    def _run_fit_loop(self, run: Callable[[], None]) -> None:
        """The weights are restored after the last checkpoint is saved, and before the strategy is torn down."""
        run()
        if lightning.is_trial_run(self._trainer):
            return
        if self._watched is None:  # resumed with no epoch left to run
            self.start()
        if self._weights and self._weights.restore():
            self._restored = self._weights.judge.name

    def _end_epoch_keeping_artifacts(self, end_epoch: Callable[[], None]) -> None:
        epoch = self._trainer.current_epoch
        end_epoch()
        self._best.add_training_artifacts(epoch)
        self._delivery.recent = {}

    def _resume(self, saved: Monitors, watched: list[str]) -> None:
        trainer, values = self._trainer, saved["values"]
        names = [name for name in watched if name in values]
        self._agreement.give({name: torch.tensor(values[name], device=trainer.strategy.root_device) for name in names})
        fresh_at = {name: saved["fresh_at"].get(name, trainer.global_step) for name in names}
        self._freshness.restore(fresh_at, saved["from_training"])
        self._values.note(names, epoch=-1)
        self._values.before_resume = saved["latest"]
        for monitor in self._plateaus.restore(saved["plateaus_due"]):
            epoch = trainer.current_epoch - 1
            self._plateaus.step(monitor, epoch)
            self._observe(monitor, saved["latest"] | {"epoch": epoch, "step": trainer.global_step})

    def _observe(self, monitor: Monitor, record: Record | None = None) -> None:
        if self._best.observe(monitor, record=record) and self._weights and monitor is self._weights.judge:
            self._weights.keep()

    def _check_freshness(self, monitor: Monitor) -> None:
        self._freshness.check(monitor, monitor.saves or (self._weights is not None and monitor is self._weights.judge))

    def _rests(self, monitor: Monitor) -> bool:
        if not (rests := self._agreement.on_all_ranks(self._plateaus.rests(monitor))):
            self._check_freshness(monitor)
        return rests

    def _check_names(self) -> None:
        for monitor in self._monitors:
            self._advice.check_name(monitor, self._ended_stages)
            self._advice.check_mode(monitor)

    def _name_file(
        self,
        checkpoint: object,
        format_name: Callable[..., str],
        metrics: Container[str],
        *args: object,
        **kwargs: object,
    ) -> str:
        if not (args and args[0]) and not kwargs.get("filename"):  # not the name of the last checkpoint
            self._advice.check_filename_values(checkpoint, metrics)
        return format_name(metrics, *args, **kwargs)

    def _let_read(
        self,
        monitor: Monitor,
        fetches: bool,
        acts: bool,
        read: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        with self._agreement.reading([monitor.name], is_fetched=not fetches):
            if acts:
                self._check_freshness(monitor)
            returned = read(*args, **kwargs)
            if acts:
                self._observe(monitor)
        return returned

    def _save_or_postpone(
        self, monitor: Monitor, on_train_batch_end: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        """A checkpoint that is due just before validation would be given the previous validation's score."""
        trainer = self._trainer
        if lightning.is_due_this_step(monitor.owner, trainer) and lightning.validates_after_this_batch(trainer):
            trainer.callback_metrics  # noqa: B018  (a read shows whether training logs the name)
            if self._agreement.on_all_ranks(self._freshness.is_from_validation(monitor.name)):
                self._postponed[id(monitor.owner)] = partial(on_train_batch_end, *args, **kwargs)
                return
        on_train_batch_end(*args, **kwargs)

    def _save_if_postponed(
        self, monitor: Monitor, on_validation_end: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        if (save := self._postponed.pop(id(monitor.owner), None)) is not None:
            save()
        on_validation_end(*args, **kwargs)
