"""Steps a plateau scheduler on a validation metric once per validation.

Lightning steps it after every epoch, with an old value or an error where that epoch had no validation. It also drops
the step of the epoch that a checkpoint was saved in, and of the one that a run is resumed in.
"""

from collections.abc import Callable, Mapping

from .._compat import lightning
from .._patch import Patches
from .monitor import Monitor


class Plateaus:
    def __init__(
        self, trainer: lightning.Trainer, is_from_validation: Callable[[str], bool], fresh_at: Mapping[str, int]
    ) -> None:
        self._trainer, self._is_from_validation, self._fresh_at = trainer, is_from_validation, fresh_at
        self._monitors: list[Monitor] = []
        self._stepped_for: dict[int, int | None] = {}
        """By place in the list of monitors: the step of the value that the scheduler saw last."""
        self._check_value: Callable[[Monitor], None] = lambda monitor: None
        self.has_validated = False

    def start(self, monitors: list[Monitor], patches: Patches, check_value: Callable[[Monitor], None]) -> None:
        self._check_value = check_value
        if self._trainer.lightning_module.automatic_optimization:
            self._monitors = [monitor for monitor in monitors if hasattr(monitor.owner, "reduce_on_plateau")]
        if self._monitors:
            lightning.wrap_scheduler_updates(self._trainer, patches, self._update)
            patches.wrap(lightning.logger_connector(self._trainer), "update_train_epoch_metrics", self._end_epoch)

    def due(self) -> dict[str, int]:
        """The schedulers that are owed a step when this epoch ends, with the epoch."""
        epoch = self._trainer.current_epoch
        epoch -= lightning.has_processed_epoch(self._trainer)
        owed = [m for index, m in enumerate(self._monitors) if m.owner.interval == "epoch" and self._has_news(index)]
        return {monitor.name: epoch for monitor in owed}

    def restore(self, due: Mapping[str, int]) -> None:
        for index, monitor in enumerate(self._monitors):
            if monitor.name not in due:
                self._stepped_for[index] = self._fresh_at.get(monitor.name)
            elif due[monitor.name] < self._trainer.current_epoch:
                self._step(index, due[monitor.name])

    def _has_news(self, index: int) -> bool:
        return self._fresh_at.get(self._monitors[index].name) != self._stepped_for.get(index)

    def _update(self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        trainer, resting = self._trainer, []
        for index, monitor in enumerate(self._monitors if update_plateau_schedulers else ()):
            config = monitor.owner
            count = trainer.fit_loop.epoch_loop.batch_idx if interval == "step" else trainer.current_epoch
            if config.interval != interval or (count + 1) % config.frequency:
                continue
            is_missing = monitor.name not in trainer.callback_metrics
            # A name that is still missing after a validation is a mistake, and Lightning has the error for it.
            # One that was put into `callback_metrics` by hand has no known age.
            is_awaited = not self.has_validated if is_missing else monitor.name in self._fresh_at
            if is_awaited and self._is_from_validation(monitor.name) and not self._has_news(index):
                resting.append(config)
            else:
                self._check_value(monitor)
                self._stepped_for[index] = self._fresh_at.get(monitor.name)
        configs = trainer.strategy.lr_scheduler_configs
        if resting:
            trainer.strategy.lr_scheduler_configs = [c for c in configs if not any(c is other for other in resting)]
        try:
            update(interval=interval, update_plateau_schedulers=update_plateau_schedulers)
        finally:
            trainer.strategy.lr_scheduler_configs = configs

    def _end_epoch(self, log_epoch: Callable[[], None]) -> None:
        if self._trainer.fit_loop.restarting and lightning.finished_the_epoch(self._trainer):
            for index, monitor in enumerate(self._monitors):
                if monitor.owner.interval == "epoch" and self._has_news(index):
                    self._step(index, self._trainer.current_epoch - 1)
        log_epoch()

    def _step(self, index: int, epoch: int) -> None:
        monitor = self._monitors[index]
        value = lightning.stored_callback_metrics(self._trainer).get(monitor.name)
        if value is not None and (epoch + 1) % monitor.owner.frequency == 0:
            self._trainer.lightning_module.lr_scheduler_step(monitor.owner.scheduler, value)
        self._stepped_for[index] = self._fresh_at.get(monitor.name)
