"""What the graphs of one compiled call and the runner that made the call tell each other."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..autograd.traced import Traced
from ..tensors import ForwardSettings
from .undo import Undo

StandIn = Callable[[Traced, Sequence[object]], Sequence[object]]


class GraphRun(NamedTuple):
    """One run of a graph that can be taken back."""

    undo: Undo
    settings: ForwardSettings
    written: dict[str, Tensor]
    """The tensors that it changes in place, by name."""
    dtype: torch.dtype | None
    """The type that decides on the tolerance, if the call is to be compared with the user's Python."""


@dataclass
class CallRecord:
    """The graphs that one compiled call has run. Dynamo calls them, so they find it through `CURRENT_CALL`."""

    due_in: int | None = None
    """The step's number, if the schedule asks for a comparison with the user's Python."""
    loss_scale: Callable[[], float] = lambda: 1.0
    stand_in: StandIn | None = None
    """What runs in place of each graph, where a comparison repeats the call."""
    graphs_run: int = 0
    runs: list[GraphRun] = field(default_factory=list)
    harmless_error: Exception | None = None
    """An error of a graph after which `undo` leaves no trace of the call."""

    @property
    def is_comparable(self) -> bool:
        return 0 < self.graphs_run == sum(run.dtype is not None for run in self.runs)

    def undo(self) -> None:
        for run in reversed(self.runs):
            run.undo.restore()


CURRENT_CALL: ContextVar[CallRecord] = ContextVar("compiled call")
