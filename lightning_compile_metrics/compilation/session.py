"""Which step is running, and whether a call may be compiled at this moment."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .._compat import dynamo
from .timing import Stopwatch


class Step(NamedTuple):
    """The batch that is running, in a stage that may be compiled."""

    stage: str
    number: int
    """The Trainer's `global_step`."""
    is_first_of_epoch: bool
    """Whether it is the first batch of a pass over the stage's data."""
    is_warm_up: bool
    """Whether compiled code may still meet batch shapes for the first time."""
    may_sync: bool
    """Whether a host-device sync costs nothing extra: on the CPU, or in a step that loggers record."""


class Session:
    """The present moment of a Trainer call, which its compiled calls share."""

    def __init__(self, device: torch.device) -> None:
        self.step: Step | None = None
        """None outside the batches of the stages that are compiled."""
        self.is_suspended = False
        self.stopwatch = Stopwatch(device)

    @functools.cached_property
    def guard_failures(self) -> dynamo.GuardFailures:
        return dynamo.GuardFailures()

    @property
    def is_open(self) -> bool:
        return self.step is not None and not self.is_suspended

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this block, all compiled calls run eagerly and are not timed."""
        was_suspended, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = was_suspended
