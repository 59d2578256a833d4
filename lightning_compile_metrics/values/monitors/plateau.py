"""Steps a plateau scheduler on a validation metric once per validation.

Lightning steps it after every epoch, with an old value or an error where that epoch had no validation. It also drops
the step of the epoch that a checkpoint was saved in, and of the one that a run is resumed in.
"""

from collections.abc import Mapping

from ..._compat import lightning
from ...monitor import Monitor
from .freshness import Freshness


class Plateaus:
    """Decides when each plateau scheduler has a new value to step on, and makes up the steps that a resume drops."""

    def __init__(self, trainer: lightning.Trainer, monitors: list[Monitor], freshness: Freshness) -> None:
        self._trainer, self._freshness = trainer, freshness
        is_lightnings_job = trainer.lightning_module.automatic_optimization
        self._monitors = [monitor for monitor in monitors if monitor.is_plateau and is_lightnings_job]
        self._stepped_for: dict[int, int | None] = {}
        """By the id of a monitor's config: the step of the value that its scheduler saw last."""

    def due_now(self, interval: str) -> list[Monitor]:
        """Those that Lightning is about to step."""
        trainer = self._trainer
        count = 1 + (trainer.fit_loop.epoch_loop.batch_idx if interval == "step" else trainer.current_epoch)
        return [m for m in self._monitors if m.owner.interval == interval and count % m.owner.frequency == 0]

    def rests(self, monitor: Monitor) -> bool:
        """Whether no validation has run since its last step. Otherwise it counts as stepped now."""
        freshness = self._freshness
        # A name that is still missing after a validation is a mistake, and Lightning has the error for it.
        # One that was put into `callback_metrics` by hand has no known age.
        is_missing = monitor.name not in self._trainer.callback_metrics
        is_awaited = not freshness.has_validated if is_missing else monitor.name in freshness.fresh_at
        if is_awaited and freshness.is_from_validation(monitor.name) and not self._has_news(monitor):
            return True
        self._stepped_for[id(monitor.owner)] = freshness.fresh_at.get(monitor.name)
        return False

    def owed(self) -> dict[str, int]:
        """The schedulers that are owed a step when this epoch ends, with the epoch."""
        epoch = self._trainer.current_epoch - lightning.has_processed_epoch(self._trainer)
        return {m.name: epoch for m in self._monitors if m.owner.interval == "epoch" and self._has_news(m)}

    def restore(self, owed: Mapping[str, int]) -> None:
        """Makes the steps that are owed for an epoch that is over."""
        for monitor in self._monitors:
            if monitor.name not in owed:
                self._stepped_for[id(monitor.owner)] = self._freshness.fresh_at.get(monitor.name)
            elif owed[monitor.name] < self._trainer.current_epoch:
                self.step(monitor, self._trainer.current_epoch - 1)

    def skipped_by_the_resume(self) -> list[Monitor]:
        if not (self._monitors and self._trainer.fit_loop.restarting and lightning.finished_the_epoch(self._trainer)):
            return []
        return [monitor for monitor in self._monitors if monitor.owner.interval == "epoch"]

    def step(self, monitor: Monitor, epoch: int) -> None:
        value = lightning.stored(self._trainer, "callback").get(monitor.name)
        if value is not None and self._has_news(monitor) and (epoch + 1) % monitor.owner.frequency == 0:
            self._trainer.lightning_module.lr_scheduler_step(monitor.owner.scheduler, value)
        self._stepped_for[id(monitor.owner)] = self._freshness.fresh_at.get(monitor.name)

    def _has_news(self, monitor: Monitor) -> bool:
        return self._freshness.fresh_at.get(monitor.name) != self._stepped_for.get(id(monitor.owner))
