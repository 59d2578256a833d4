"""What the compiled calls of one Trainer call share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from .._compat import dynamo
from .._messages import Messages
from ..options import Options
from .targets.stand_ins import StandIn, StandIns


class Step(NamedTuple):
    """The batch that is running, in a stage that may be compiled."""

    number: int
    """The Trainer's `global_step`."""
    is_first_of_epoch: bool
    """Whether it is the first batch of a pass over the stage's data."""
    is_first_pass: bool
    """Whether its stage may still meet batch shapes for the first time."""
    is_sanity_check: bool


class Session:
    def __init__(self, options: Options, messages: Messages, device: torch.device) -> None:
        self.options, self.messages = options, messages
        self.devices = () if device.type in ("cpu", "xla") else (device,)
        self.log, self.guard_failures = dynamo.FallbackLog(), dynamo.GuardFailures()
        self.targets, self.watchers, self.shields = StandIns(), StandIns(), StandIns()
        """Shields keep what must stay eager out of a graph."""
        self.step: Step | None = None
        """None outside the batches of the stages that are compiled."""
        self.is_suspended = False
        self.target_calls = 0
        self.is_in_target = False

    @property
    def is_open(self) -> bool:
        return self.step is not None and not self.is_suspended

    @contextmanager
    def suspended(self) -> Iterator[None]:
        was_suspended, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = was_suspended

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """For a target's eager call, in which no new targets are looked for."""
        self.target_calls += 1
        was_in_target, self.is_in_target = self.is_in_target, True
        try:
            yield
        finally:
            self.is_in_target = was_in_target

    def enter(self, module: nn.Module) -> tuple[list[StandIn], list[StandIn]]:
        """A target inside another belongs to that one, so dynamo is shown the plain module and its shields."""
        self.target_calls += 1
        removed = self.targets.within(module)
        if self.watchers.are_in_place:
            removed = removed + self.watchers.within(module)
        for stand_in in reversed(removed):
            stand_in.take()
        for stand_in in (added := self.shields.within(module)):
            stand_in.put()
        return removed, added

    def leave(self, removed: list[StandIn], added: list[StandIn]) -> None:
        for stand_in in reversed(added):
            stand_in.take()
        for stand_in in removed:
            stand_in.put()
