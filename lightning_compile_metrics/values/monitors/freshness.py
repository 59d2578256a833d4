"""When each monitored name last got a value, and the warnings for a stale value or NaN."""

from torch import Tensor

from ..._compat import lightning
from ..._messages import Messages
from ...monitor import Monitor


class Freshness:
    """Knows the step of each monitored name's latest value, and warns when a monitor reads a stale one or NaN."""

    def __init__(self, trainer: lightning.Trainer, messages: Messages) -> None:
        self._trainer, self._messages = trainer, messages
        self.fresh_at: dict[str, int] = {}
        """The global step of each name's latest value."""
        self.from_training: set[str] = set()
        self.has_validated = False

    def note(self, name: str) -> None:
        self.fresh_at[name] = self._trainer.global_step
        if self._trainer.training:
            self.from_training.add(name)

    def is_from_validation(self, name: str) -> bool:
        return self._trainer.enable_validation and name not in self.from_training and name not in ("step", "epoch")

    def check(self, monitor: Monitor) -> None:
        """When it is about to act."""
        step = self._trainer.global_step
        value = lightning.stored(self._trainer, "callback").get(monitor.name)
        if isinstance(value, Tensor) and value.isnan().any():
            self._messages.warn(
                f"{monitor} reads NaN at step {step}, which cannot be compared. Check the loss for divergence, and "
                "that the metric gets samples.",
                topic=(monitor.name, "nan"),
            )
        # In an epoch that `max_steps` cuts short, an old value does no harm unless weights are saved with it.
        matters = monitor.saves or lightning.finished_the_epoch(self._trainer)
        if matters and (fresh_at := self.fresh_at.get(monitor.name, step)) != step:
            self._messages.warn(
                f"{monitor} reads a stale value at step {step}: it was logged for the weights of step {fresh_at}. Let "
                "it act where the value is logged. For validation, make `every_n_train_steps` a multiple of "
                "`val_check_interval`, or set `save_on_train_epoch_end` or `check_on_train_epoch_end` to False.",
                topic=(str(monitor), "stale"),
            )
