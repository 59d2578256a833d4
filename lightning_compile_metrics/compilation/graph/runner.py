"""Runs one call of a compiled function, or the eager function in its place where that fails."""

from collections.abc import Callable

import torch
from torch import nn

from ..._compat import autograd, dynamo
from ...options import Options
from ..session import Session
from . import memory
from .backend import Compiled
from .graph import TracedGraphError
from .undo import Snapshot


class StaysEager(Exception):
    """A target must not run compiled. The text says why."""


class Runner:
    """Runs the calls of one target under the compiler's settings."""

    def __init__(self, session: Session, options: Options | None = None) -> None:
        self._session, self._options = session, options or vars(session)["options"]
        self.log: dynamo.FallbackLog = dynamo.FallbackLog() if options else vars(session)["log"]
        self._modes: set[tuple[bool, bool]] = set()
        self._known_before_mode: int | None = None

    def end_step(self) -> int | None:
        """If the step was the first in its mode, how many graphs there were before it."""
        known, self._known_before_mode = self._known_before_mode, None
        return known

    def run(
        self,
        compiled: Compiled,
        function: Callable[..., object],
        owner: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> tuple[object, BaseException | None]:
        """The call's result, and the error with which its compiled form failed, if it did."""
        graphs = compiled.backend.graphs
        is_strict, runs, snapshot = self._options.strict_compile, sum(graph.runs for graph in graphs), None
        if isinstance(owner, nn.Module) and (mode := (owner.training, torch.is_grad_enabled())) not in self._modes:
            self._modes.add(mode)
            self._known_before_mode = len(graphs)
            snapshot = Snapshot(owner)
        settings = dynamo.SETTINGS.apply(not is_strict, may_break=not compiled.recipe.kwargs.get("fullgraph"))
        self.log.listen()
        if is_checkpointed := autograd.packs_saved_tensors():  # it must be recomputed by the same graph
            dynamo.try_oldest_graph_first(True)
        try:
            return compiled.run(function, owner, *args, **kwargs), None
        except Exception as error:
            failure = error
        finally:
            self.log.stop()
            if is_checkpointed:
                dynamo.try_oldest_graph_first(False)
            dynamo.SETTINGS.restore(settings)
        # Dynamo makes a frame's side effects after its graph, so there are none yet if no graph has run.
        is_early = dynamo.is_compile_error(failure) or isinstance(failure, TracedGraphError)
        is_untouched = is_early and sum(graph.runs for graph in graphs) == runs
        cause = failure.__cause__ if isinstance(failure, TracedGraphError) and failure.__cause__ else failure
        if is_strict or memory.ran_out(cause) or autograd.backward_pass() >= 0:
            raise cause
        if snapshot is not None and snapshot.is_whole:
            snapshot.restore()
        elif not is_untouched:
            raise cause
        result = function(owner, *args, **kwargs)  # raises if the error is the user's own
        return result, cause
