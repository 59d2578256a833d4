"""Watches the monitors of one `fit`: all ranks read one value, which belongs to the current weights."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from .._compat import lightning
from .._messages import Messages
from .._patch import Patches
from ..artifacts.delivery import Delivery
from ..epoch.resume.monitors import Monitors
from ..epoch.stage import Shown, Stage
from ..epoch.sync.transport import Transport
from ..loop.events import Reading
from ..options import Options
from .advice import Advice
from .agreement import Agreement
from .best import Best, Records, numbers_of
from .catalog import Catalog
from .freshness import Freshness
from .monitor import Monitor, checkpoints, filename_fields, find_monitors, watched_names
from .plateau import Plateaus
from .results import FitResults


class Watch:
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
        self._options, self._results, self._delivery = options, results, delivery
        self._trainer, self._patches = trainer, patches
        self._catalog, self._freshness = Catalog(), Freshness(trainer, messages)
        self._advice, self._agreement = Advice(trainer, messages, self._catalog), Agreement(trainer, transport)
        self._monitors: list[Monitor] = []
        self._plateaus, self._best = Plateaus(trainer, [], self._freshness), Best(trainer, [], {})
        self._postponed: dict[int, Callable[[], None]] = {}
        self._saved_values: dict[str, float] = {}
        self._steps_seen = 0
        self._stages_checked: set[str] = set()

    @property
    def best(self) -> Records:
        return self._best.records

    def start(self, saved: Monitors | None) -> None:
        """At the start of training, when schedulers exist and a checkpoint is restored."""
        trainer, patches = self._trainer, self._patches
        self._monitors = list(find_monitors(trainer))
        self._plateaus = Plateaus(trainer, self._monitors, self._freshness)
        self._best = Best(trainer, self._monitors, saved["best"] if saved else self._results.best)
        self._results.best = self._best.records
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
            self._restore(saved)

    def begin_training_step(self, stage: Stage) -> None:
        self._steps_seen += 1
        if self._steps_seen == 2 and self._monitors:
            self._catalog.take_in(stage, watched_names(self._trainer))
            self._check_names()

    def amend(self, shown: Mapping[str, Shown]) -> dict[str, Tensor]:
        """`callback_metrics` is being refreshed. Returns what replaces this rank's values while a monitor reads."""
        if self._monitors and not self._trainer.sanity_checking:
            self._best.note(shown)
            for name in (monitor.name for monitor in self._monitors if monitor.name in shown):
                self._freshness.note(name)
                self._agreement.note(name, shown[name])
        return self._agreement.agreed

    def end_stage(self, stage: Stage) -> None:
        """After the module's epoch-end hook, and before any monitor reads."""
        trainer = self._trainer
        if trainer.state.fn != "fit" or not (watched := watched_names(trainer)):
            return
        self._catalog.take_in(stage, watched)
        if stage.stage == "eval":
            self._advice.end_validation()
        if trainer.sanity_checking:
            return
        if stage.stage == "eval":
            self._freshness.end_validation()
        else:
            self._best.end_training_epoch({n: s.value for n, s in stage.read(Reading("callback", False, None)).items()})
        if stage.stage not in self._stages_checked:
            self._stages_checked.add(stage.stage)
            self._check_names()

    @contextmanager
    def plateaus_step(self, interval: str) -> Iterator[list[object]]:
        """Gives the configs of those that must sit this turn out."""
        due = self._plateaus.due_now(interval)
        if not due:
            yield []
            return
        with self._agreement.reading(dict.fromkeys(monitor.name for monitor in due)):
            resting = [monitor for monitor in due if self._rests(monitor)]
            yield [monitor.owner for monitor in resting]
            for monitor in due:
                self._best.observe(monitor)

    def end_training_epoch(self) -> None:
        for monitor in self._plateaus.skipped_by_the_resume():
            with self._agreement.reading([monitor.name]):
                self._step_late(monitor, self._trainer.current_epoch)

    def conclude(self) -> None:
        if self._options.log_best and self.best and self._trainer.is_global_zero:
            step = lightning.logger_step(self._trainer)
            values = {f"best/{monitor}/{name}": v for monitor, own in self.best.items() for name, v in own.items()}
            for logger in self._trainer.loggers:
                logger.log_metrics(values, step)
            self._delivery.summarize(values)
        if self._steps_seen and not self._trainer.fast_dev_run:
            for monitor in self._monitors:
                self._advice.check_was_logged(monitor)

    def state(self) -> Monitors:
        """With every value, since the resumed run may monitor other names."""
        self._best.observe()
        return {
            "values": numbers_of(lightning.stored(self._trainer, "callback")),
            "fresh_at": dict(self._freshness.fresh_at),
            "from_training": sorted(self._freshness.from_training),
            "plateaus_due": self._plateaus.owed(),
            "best": {name: dict(record) for name, record in self.best.items()},
        }

    def _restore(self, saved: Monitors) -> None:
        trainer, names = self._trainer, [name for name in watched_names(self._trainer) if name in saved["values"]]
        self._agreement.give({n: torch.tensor(saved["values"][n], device=trainer.strategy.root_device) for n in names})
        self._freshness.restore(
            {n: saved["fresh_at"].get(n, trainer.global_step) for n in names}, saved["from_training"]
        )
        self._saved_values = saved["values"]
        for monitor in self._plateaus.restore(saved["plateaus_due"]):
            self._step_late(monitor, trainer.current_epoch - 1)

    def _step_late(self, monitor: Monitor, epoch: int) -> None:
        trainer = self._trainer
        self._plateaus.step(monitor, epoch)
        values = self._saved_values | numbers_of(lightning.stored(trainer, "callback"))
        self._best.observe(monitor, values | {"epoch": epoch, "step": trainer.global_step})

    def _rests(self, monitor: Monitor) -> bool:
        if not (rests := self._agreement.on_all_ranks(self._plateaus.rests(monitor))):
            self._freshness.check(monitor)
        return rests

    def _check_names(self) -> None:
        for monitor in self._monitors:
            self._advice.check_name(monitor)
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
                self._freshness.check(monitor)
            returned = read(*args, **kwargs)
            if acts:
                self._best.observe(monitor)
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
