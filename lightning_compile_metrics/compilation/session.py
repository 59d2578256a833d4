"""Which step is running, and whether a call may be compiled at this moment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .._compat import lightning


class Step(NamedTuple):
    """A running batch that is compiled, or that "auto" watches in eager mode."""

    stage: str
    number: int
    """In training the Trainer's `global_step`. Otherwise the count of the stage's steps."""
    is_compiled: bool
    is_first_of_epoch: bool
    """Whether it is the first batch of a pass over the stage's data."""
    is_warm_up: bool
    """Whether compiled code may still meet batch shapes for the first time."""
    may_sync: bool
    """Whether a host-device sync costs nothing extra: on the CPU, or in a step that loggers record."""


class Session:
    """The present moment of a Trainer call, which its compiled calls share."""

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer = trainer
        self.step: Step | None = None
        """None between batches, and in a batch that is left alone."""
        self.is_suspended = False
        self.is_clean = True
        """False once the running step has compiled or verified something, so that its time says nothing."""

    @property
    def is_open(self) -> bool:
        return self.step is not None and not self.is_suspended

    def loss_scale(self) -> float:
        """The factor of mixed precision's loss scaling. Reading it causes a host-device sync."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler.get_scale() if scaler else 1.0

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this block, all compiled calls run eagerly."""
        was_suspended, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = was_suspended
