"""One compiled function: counted, explained, and replaced by the eager function where it must be."""

import dataclasses
import time
from collections.abc import Callable

from .._compat import autograd, dynamo
from .._devices import abilities
from .._messages import Messages
from ..options import Options
from .graph.backend import Compiled
from .graph.graph import Graph
from .graph.runner import Runner, why_compiling_failed
from .inputs import users_line
from .report.history import Cause, CompileHistory
from .report.report import TargetReport
from .session import Session, Step

Arguments = tuple[object, ...]
_COMPILING = "Compiling, which takes tens of seconds unless torch's cache has the code."
_COMPILING_A_LONG_JOB = f"{_COMPILING} The job is long enough to amortize that."


class CompiledCall:
    """A module's method or an optimizer's arithmetic, for the length of one Trainer call.

    In an open step, a caller offers each call to `accept`, and then calls `run` or the eager function.
    """

    def __init__(self, name: str, compiled: Compiled, session: Session, options: Options, messages: Messages) -> None:
        self.name, self.compiled = name, compiled
        self._session, self._options, self._messages = session, options, messages
        self._report = TargetReport(name)
        self._history = CompileHistory(self._report, options, compiled.sharers)
        self._runner = Runner(session, options)
        for graph in compiled.backend.graphs:  # of an earlier Trainer call
            graph.runs = 0
        self._ran_compiled_in: Step | None = None
        self._line = ""
        self.was_called = False
        self.why_eager: str | None = None
        """Set once it has fallen back for good."""

    @property
    def graphs_run(self) -> list[Graph]:
        """Those that have run in this Trainer call."""
        return [graph for graph in self.compiled.backend.graphs if graph.runs]

    @property
    def weights_run(self) -> set[int]:
        """The ids of the parameters in those graphs."""
        return {weight for graph in self.graphs_run for weight in graph.weights}

    @property
    def report(self) -> TargetReport:
        verdicts = [graph.verdict for graph in self.graphs_run if graph.verdict]
        unchecked = [verdict.unchecked for verdict in verdicts if verdict.unchecked]
        checked = sum(not (verdict.unchecked or verdict.rejection) for verdict in verdicts)
        return dataclasses.replace(self._report, checked=checked, unchecked=unchecked)

    def graph_sizes(self, tensors: int) -> list[int]:
        """The parameter tensors of each graph that it would compile. One for varying shapes counts twice."""
        if self.why_eager or not self.was_called:
            return []
        return [tensors // self.compiled.sharers] * (2 if self.compiled.sizes.varying else 1)

    def accept(self) -> bool:
        """Note that the function is being called, and say whether this call is compiled."""
        self.was_called, step = True, self._session.step
        # A checkpointed block must be recomputed as it was run, so a step ends the way it began.
        if self.why_eager and self._ran_compiled_in is not step:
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
            if not graphs:
                self._messages.info(_COMPILING_A_LONG_JOB if self._options.only_if_faster else _COMPILING)
        report.calls += 1
        report.steps += self._ran_compiled_in is not session.step
        self._ran_compiled_in = session.step
        known, breaks, started = len(graphs), dynamo.graph_break_count(), time.perf_counter()
        with session.suspended():  # the calls within it are part of its graph
            result, failure = runner.run(self.compiled, function, owner, args, kwargs)
        if failure:
            self._ran_compiled_in = None  # the rest of this step is eager too
        elif runner.log.error:
            failure = why_compiling_failed(runner.log.error)
        new = graphs[known:]
        if failure or runner.log.hit_limit or new or dynamo.graph_break_count() > breaks:
            session.is_clean = False
            report.seconds += time.perf_counter() - started
            report.graphs += len(new)
            self._history.add_breaks(dynamo.graph_breaks_since(breaks))
            if failure:
                self._fail(f"{failure} (at {users_line()})", self.fall_back)
            else:
                self._judge(new)
                self._explain(new, self._history.cause(owner, (args, kwargs)))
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

    def fall_back(self, reason: str, *, warns: bool = True) -> None:
        """Run eagerly from the next step on."""
        if not self.why_eager:
            self.why_eager = self._report.fallback = reason
            if warns:
                self.note_eager_calls(reason)

    def note_eager_calls(self, reason: str) -> None:
        """Report why some of the calls run eagerly."""
        self._report.fallback = self._report.fallback or reason
        # Under "auto", the user misses nothing about a module that was never going to be compiled.
        if self._report.calls or not self._options.only_if_faster:
            self._messages.warn(f"{self.name!r} runs eagerly: {reason}", topic=("eager", self.name))

    def _fail(self, reason: str, unless_strict: Callable[[str], None]) -> None:
        if self._options.strict_compile:
            self.fall_back(reason, warns=False)
            raise RuntimeError(
                f"{self.name!r} cannot be compiled: {reason}. Remove `strict_compile` to run it eagerly."
            )
        unless_strict(reason)

    def _judge(self, new: list[Graph]) -> None:
        for graph in new:
            if graph.verdict and graph.verdict.rejection:
                reason = f"{graph.verdict.rejection} (at {users_line()})"
                self._fail(reason, self.fall_back if graph.has_lost_an_except else self.note_eager_calls)
            if self.compiled.recipe.has_cuda_graphs and not any(abilities(d).has_cuda_graphs for d in graph.devices):
                self._report.without_cuda_graphs = "it does not run on a CUDA device"

    def _explain(self, new: list[Graph], cause: Cause) -> None:
        step = self._session.step
        if self._runner.log.hit_limit:
            reason = f"for new inputs it has reached torch's recompile limit, last because {cause.text}"
            self._fail(reason, self.note_eager_calls)
        elif new and self._history.add_graphs(cause, bool(step and step.is_warm_up)):
            reason = f"every call needs a new graph, up to torch's recompile limit, because {cause.text}"
            self._fail(reason, self.fall_back)
