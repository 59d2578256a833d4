"""One compiled function: counted, explained, and replaced by the eager function where it must be."""

import dataclasses
import time
from collections.abc import Callable

from .._compat import autograd, dynamo, inductor
from .._devices import abilities
from .._messages import Messages, summary
from ..options import Options
from .graph.backend import Compiled
from .graph.graph import Graph
from .graph.runner import Runner, StaysEager
from .inputs import users_line
from .report.history import CompileHistory
from .report.report import TargetReport
from .session import Session, Step

Arguments = tuple[object, ...]
_COMPILING = "Compiling, which takes tens of seconds unless torch's cache has the code."


class CompiledCall:
    """A module's method or an optimizer's arithmetic, for the length of one Trainer call.

    In an open step, a caller asks `is_due`, and then calls `run` or the eager function. `fall_back` ends compiling.
    """

    def __init__(self, name: str, compiled: Compiled, session: Session, options: Options, messages: Messages) -> None:
        self.name, self.compiled = name, compiled
        self._session, self._options, self._messages = session, options, messages
        self._report = TargetReport(name)
        self._history = CompileHistory(self._report, options, compiled.sharers)
        self._runner = Runner(session, options)
        self._earlier_runs = {graph: graph.runs for graph in compiled.backend.graphs}
        self._ran_compiled_in: Step | None = None
        self._line = ""
        self.was_called = self.has_fallen_back = False

    @property
    def graphs_run(self) -> list[Graph]:
        """Those that have run in this Trainer call."""
        return [graph for graph in self.compiled.backend.graphs if graph.runs > self._earlier_runs.get(graph, 0)]

    @property
    def report(self) -> TargetReport:
        verdicts = [graph.verdict for graph in self.graphs_run if graph.verdict]
        unchecked = [verdict.unchecked for verdict in verdicts if verdict.unchecked]
        checked = sum(not (verdict.unchecked or verdict.rejection) for verdict in verdicts)
        return dataclasses.replace(self._report, checked=checked, unchecked=unchecked)

    def graph_sizes(self, tensors: int) -> list[int]:
        """The parameter tensors of each graph that it would compile. One for varying shapes counts twice."""
        if self.has_fallen_back or not self.was_called:
            return []
        return [tensors // self.compiled.sharers] * (2 if self.compiled.sizes.varying else 1)

    def is_due(self) -> bool:
        """Whether a call is compiled now."""
        self.was_called, step = True, self._session.step
        # A checkpointed block must be recomputed as it was run, so a step ends the way it began.
        if self.has_fallen_back and self._ran_compiled_in is not step:
            return False
        if autograd.is_transformed():
            self.fall_back(f"the program takes forward-mode derivatives, or uses torch.func (at {users_line()})")
            return False
        if step is None or not step.is_compiled or dynamo.is_switched_off():
            return False
        return autograd.backward_pass() < 0 or self._ran_compiled_in is step

    def run(self, function: Callable[..., object], owner: object, args: Arguments, kwargs: dict[str, object]) -> object:
        """`function(owner, *args, **kwargs)`, compiled."""
        session, report, runner, graphs = self._session, self._report, self._runner, self.compiled.backend.graphs
        if not report.calls:
            self._line = users_line()
            if not graphs and self._options.only_if_faster:
                self._messages.info(f"{_COMPILING} The job is long enough to amortize that.")
            elif not graphs:
                self._messages.info(_COMPILING)
        report.calls += 1
        report.steps += self._ran_compiled_in is not session.step
        self._ran_compiled_in = session.step
        known, breaks = len(graphs), dynamo.graph_break_count()
        started, comparisons = time.perf_counter(), runner.comparisons
        session.is_suspended = True  # the calls within it are part of its graph
        try:
            result, failure = runner.run(self.compiled, function, owner, args, kwargs)
        finally:
            session.is_suspended = False
        session.is_clean &= runner.comparisons == comparisons
        if failure is not None:
            self._ran_compiled_in = None  # the rest of this step is eager too
        failure = failure or runner.log.error
        if failure is not None or runner.log.hit_limit or len(graphs) > known or dynamo.graph_break_count() > breaks:
            session.is_clean = False
            report.seconds += time.perf_counter() - started
            report.graphs += len(graphs) - known
            self._history.add_breaks(dynamo.graph_breaks_since(breaks))
            if failure is None:
                self._judge(graphs[known:])
                self._explain(bool(graphs[known:]), owner, (args, kwargs))
            elif isinstance(failure, StaysEager):
                self.fail(f"{failure} (at {users_line()})")
            else:
                self.fail(f"compiling it failed with {summary(dynamo.root_cause(failure))} (at {users_line()})")
        return result

    def end_step(self) -> bool:
        """Act on what the step's backward passes have shown. True if it has graph breaks and may be new."""
        needs = self.compiled.backend.needs
        if needs.eager:
            reason = f"{needs.eager} (at {needs.line or self._line})"
            if needs.has_lost_random_numbers:
                reason += ". That step drew different random numbers for its gradients, since `fallback_random` is off"
            self.fall_back(reason)
        return bool(self._report.graph_breaks) and not self._session.is_clean and not self._report.fallback

    def fall_back(self, reason: str, *, warns: bool = True, is_final: bool = True) -> None:
        """Run eagerly from the next step on. If not `is_final`, only record why some of the calls do."""
        if self.has_fallen_back:
            return
        self.has_fallen_back = is_final
        if is_final or not self._report.fallback:
            self._report.fallback = reason
        # Under "auto", the user misses nothing about a module that was never going to be compiled.
        if warns and (self._report.calls or not self._options.only_if_faster):
            self._messages.warn(f"{self.name!r} runs eagerly: {reason}", topic=("eager", self.name))

    def fail(self, reason: str, *, is_final: bool = True) -> None:
        """Fall back, or raise under `strict_compile`."""
        self.fall_back(reason, warns=not self._options.strict_compile, is_final=is_final)
        if self._options.strict_compile:
            raise RuntimeError(
                f"{self.name!r} cannot be compiled: {reason}. Remove `strict_compile` to run it eagerly."
            )

    def _judge(self, new: list[Graph]) -> None:
        for graph in new:
            if graph.verdict and graph.verdict.rejection:
                self.fail(f"{graph.verdict.rejection} (at {users_line()})", is_final=graph.has_lost_an_except)
            if inductor.wants_cuda_graphs(self.compiled.recipe.kwargs) and not any(
                abilities(device).has_cuda_graphs for device in graph.devices
            ):
                self._report.without_cuda_graphs = "it does not run on a CUDA device"

    def _explain(self, has_compiled: bool, owner: object, inputs: Arguments) -> None:
        cause, step = self._history.cause(owner, inputs), self._session.step
        if self._runner.log.hit_limit:
            reason = f"for new inputs it has reached torch's recompile limit, last because {cause.text}"
            self.fail(reason, is_final=False)
        elif has_compiled and self._history.add_graphs(cause, bool(step and step.is_warm_up)):
            self.fail(f"every call needs a new graph, up to torch's recompile limit, because {cause.text}")
