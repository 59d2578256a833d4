"""When each monitored name last got a value, and the warnings for a stale value or NaN."""

from collections.abc import Iterable, Mapping

from ..._compat import lightning
from ..._messages import Messages
from .monitor import Monitor


class Freshness:
    """Knows the step of each monitored name's latest value, and warns when a monitor reads a stale one or NaN."""

    def __init__(self, trainer: lightning.Trainer, messages: Messages) -> None:
        self._trainer, self._messages = trainer, messages
        self.fresh_at: dict[str, int] = {}
        """The global step of each name's latest value."""
        self.from_training: set[str] = set()
        self.has_validated = False
        self._read_at: dict[int, int] = {}

    def note(self, name: str) -> None:
        self.fresh_at[name] = self._trainer.global_step
        if self._trainer.training:
            self.from_training.add(name)

    def restore(self, fresh_at: Mapping[str, int], from_training: Iterable[str]) -> None:
        self.fresh_at |= fresh_at
        self.from_training.update(from_training)

    def is_from_validation(self, name: str) -> bool:
        return self._trainer.enable_validation and name not in self.from_training and name not in ("step", "epoch")

    def check(self, monitor: Monitor, keeps_weights: bool) -> None:
        """When it is about to act."""
        value, step = self._trainer.callback_metrics.get(monitor.name), self._trainer.global_step
        if value is None or monitor.name not in self.fresh_at or not (monitor.authority or keeps_weights):
            return
        if value.isnan().any():
            self._messages.warn(
                f"{monitor} reads NaN at step {step}, which cannot be compared. Check the loss for divergence, and "
                "that the metric gets samples.",
                topic=(monitor.name, "nan"),
            )
        fresh_at, read_before = self.fresh_at[monitor.name], self._read_at.get(id(monitor.owner))
        self._read_at[id(monitor.owner)] = fresh_at
        # A monitor that keeps no weights only needs a value that it has not seen.
        is_seen = fresh_at == read_before and lightning.finished_the_epoch(self._trainer)
        if fresh_at != step and (keeps_weights or is_seen):
            text = f"{monitor} reads a stale value at step {step}: it was logged for the weights of step {fresh_at}."
            self._messages.warn(f"{text} {self._fix_for(monitor)}", topic=(str(monitor), "stale"))

    def _fix_for(self, monitor: Monitor) -> str:
        if not self.is_from_validation(monitor.name):
            return "Log it whenever it is read: with on_step=True for `every_n_train_steps`, and in every epoch."
        if monitor.is_plateau:
            return "Let a validation fall on the last step of each epoch: change `val_check_interval`."
        if not monitor.is_checkpoint:
            return "Let it act only after validation: set `check_on_train_epoch_end=False`."
        return (
            "Let it act right after validation: make `every_n_train_steps` a multiple of `val_check_interval`, "
            "or leave it out and set `save_on_train_epoch_end=False`."
        )
