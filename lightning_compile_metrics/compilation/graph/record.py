"""What the graphs of one compiled call tell the runner that made the call."""

from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor

from ..tensors import ForwardSettings
from .undo import Undo
from .verifier import GraphVerifier


class GraphRun(NamedTuple):
    """One run of a graph that can be taken back."""

    undo: Undo
    settings: ForwardSettings
    written: dict[str, Tensor]
    """The tensors that it changes in place, by name."""
    verifier: GraphVerifier | None
    """For its inputs, if the call is to be compared with the user's Python."""


class CallRecord:
    """The graphs that one compiled call has run. Dynamo calls them, so they find it through `CURRENT_CALL`."""

    def __init__(self, is_due: bool) -> None:
        self.is_due = is_due
        """Whether the schedule asks for a comparison with the user's Python."""
        self.graphs_run = 0
        self.runs: list[GraphRun] = []
        self.harmless_error: Exception | None = None
        """An error of a graph after which `undo` leaves no trace of the call."""

    @property
    def is_comparable(self) -> bool:
        return 0 < self.graphs_run == sum(run.verifier is not None for run in self.runs)

    def undo(self) -> None:
        for run in reversed(self.runs):
            run.undo.restore()


CURRENT_CALL: ContextVar[CallRecord] = ContextVar("compiled call")
