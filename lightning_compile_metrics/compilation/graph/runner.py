"""Runs one call of a compiled function, or the eager function in its place where that fails or differs."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from ..._compat import autograd, dynamo
from ..._messages import summary
from ...options import Options
from ..session import Session
from . import interruptions
from .backend import Compiled
from .python_check import Schedule, difference_from_python
from .record import CURRENT_CALL, CallRecord
from .undo import ModuleSnapshot


def why_compiling_failed(error: BaseException) -> str:
    return f"compiling it failed with {summary(dynamo.root_cause(error))}"


class Runner:
    """Runs the calls of one target under the compiler's settings, and compares some with the user's Python."""

    def __init__(self, session: Session, options: Options) -> None:
        self._session, self._options = session, options
        self.log = dynamo.FallbackLog()
        self._schedules: dict[tuple[bool | None, bool], Schedule] = {}
        """By mode: whether the module is training, and whether gradients are on."""

    def run(
        self,
        compiled: Compiled,
        function: Callable[..., object],
        owner: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> tuple[object, str | None]:
        """The call's result. If that is the eager function's, also the reason."""
        snapshot = None
        if (mode := (getattr(owner, "training", None), torch.is_grad_enabled())) not in self._schedules:
            self._schedules[mode] = Schedule()
            if isinstance(owner, nn.Module):
                snapshot = ModuleSnapshot(owner)
        schedule, is_recomputing = self._schedules[mode], autograd.backward_pass() >= 0
        number = step.number if (step := self._session.step) else 0
        is_due = not is_recomputing and schedule.enter(step)
        call = CallRecord(number if is_due else None, self._session.loss_scale)
        python = partial(function, owner, *args, **kwargs)
        with ExitStack() as after_compiling:
            run = partial(self._run_compiled, compiled, (function, owner, *args), kwargs, after_compiling)
            try:
                result = run(call)
            except Exception as error:
                if self._options.strict_compile or is_recomputing:
                    raise
                # Dynamo makes a frame's side effects after its graph, so there are none yet if no graph has run.
                is_harmless = error is call.harmless_error or (dynamo.is_compile_error(error) and not call.graphs_run)
                if not (is_harmless or (snapshot and snapshot.is_complete)):
                    raise
                failure = why_compiling_failed(error)
                traceback.clear_frames(error.__traceback__)  # they hold activations
            else:
                if is_due or call.is_comparable:
                    self._session.is_clean = False
                if not (call.is_comparable and (difference := difference_from_python(call, result, run, python))):
                    return result, None
                failure = f"its compiled graph differs from its Python code in step {number}: {difference}"
                if autograd.packs_saved_tensors():  # the checkpoint has counted the compiled graph's tensors
                    compiled.backend.needs.go_eager(f"{failure}, including this step")
                    return result, None
                del result
            call.undo()
            if snapshot:
                snapshot.restore()
        return python(), failure  # raises if the error is the user's own

    def _run_compiled(
        self,
        compiled: Compiled,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        after_compiling: ExitStack,
        call: CallRecord,
    ) -> object:
        settings = dynamo.SETTINGS.apply(
            not self._options.strict_compile, may_break=not compiled.recipe.kwargs.get("fullgraph")
        )
        token = CURRENT_CALL.set(call)
        self.log.listen(lambda: after_compiling.enter_context(interruptions.held_back()))
        if is_checkpointed := autograd.packs_saved_tensors():  # it must be recomputed by the same graph
            dynamo.try_oldest_graph_first(True)
        try:
            return compiled.run(*args, **kwargs)
        finally:
            if is_checkpointed:
                dynamo.try_oldest_graph_first(False)
            self.log.stop()
            CURRENT_CALL.reset(token)
            dynamo.SETTINGS.restore(settings)
