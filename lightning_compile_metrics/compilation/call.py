"""One compiled function: counted, explained, and replaced by the eager one where it must be."""

import dataclasses
import time
import types
from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import nn

from .._compat import autograd, dynamo, inductor
from .._messages import summary
from .graph.backend import Compiled
from .graph.graph import Graph
from .graph.runner import Runner, StaysEager
from .inputs import Situation, users_line
from .report.history import History
from .report.report import TargetReport
from .session import Session, Step
from .targets.tree import drops_padding
from .timing import Timing

Arguments = tuple[object, ...]


class Way(Enum):
    """How a target runs. It changes between steps, since a checkpointed block must be recomputed as it was run."""

    TRIAL = auto()
    """Eagerly and timed, for `only_if_faster`."""
    COMPILED = auto()
    EAGER = auto()
    """Its parts may be targets of their own."""
    UNPROFITABLE = auto()
    """Eagerly, parts included."""


class CompiledCall:
    def __init__(self, name: str, compiled: Compiled, session: Session, is_named: bool = True) -> None:
        self.compiled, self._session, self._is_named = compiled, session, is_named
        self.way = Way.TRIAL if session.options.only_if_faster else Way.COMPILED
        self._next_way: Way | None = None
        self._report = TargetReport(name)
        self._history = History(self._report, session)
        self.timing = Timing(compiled.backend.graphs)
        self._compiled_in: Step | None = None
        self._runner = Runner(session)
        self._line = ""
        self.was_called = False

    @property
    def name(self) -> str:
        return self._report.name

    @property
    def report(self) -> TargetReport:
        verdicts = [graph.verdict for graph in self.timing.graphs_run if graph.verdict and not graph.verdict.rejection]
        eager, compiled = self.timing.per_step(has_breaks=bool(self._report.graph_breaks))
        return dataclasses.replace(
            self._report,
            checked=sum(verdict.unchecked is None for verdict in verdicts),
            unchecked=[verdict.unchecked for verdict in verdicts if verdict.unchecked],
            steps=self.timing.steps,
            eager_seconds=eager,
            compiled_seconds=compiled,
        )

    @property
    def weights_seen(self) -> set[int]:
        """The ids of the weights that its compiled graphs have run with."""
        return {weight for graph in self.timing.graphs_run for weight in graph.weights}

    def method(self, owner: nn.Module, original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Stands in for a module's method."""
        session = self._session
        if torch.compiler.is_compiling() or not session.is_open:
            return original(*args, **kwargs)
        self.was_called = True
        if not self.is_due() or self._meets_global_hooks() or drops_padding(owner, args, kwargs):
            with session.unwatched():
                return self.eagerly(original, args, kwargs)
        if self.compiled.recipe.kwargs.get("dynamic") is None:
            self.compiled.sizes.mark(args, kwargs)
        swapped = session.enter(owner)
        try:
            if isinstance(original, types.MethodType):  # unbound: some versions guard on a bound method's identity
                return self.run(original.__func__, original.__self__, args, kwargs)
            return self.run(_invoke, original, args, kwargs)
        finally:
            session.leave(*swapped)

    def is_due(self) -> bool:
        """Whether a call at this point is compiled."""
        if self.way is not Way.COMPILED or dynamo.is_switched_off():
            return False
        if autograd.is_transformed():
            self._note(f"the program takes forward-mode derivatives, or uses torch.func (at {users_line()})")
            self._next_way = Way.EAGER
            return False
        return autograd.backward_pass() < 0 or self._compiled_in is self._session.step

    def eagerly(self, function: Callable[..., object], args: Arguments, kwargs: dict[str, object]) -> object:
        if self.way in (Way.COMPILED, Way.EAGER):
            return function(*args, **kwargs)
        with self._session.suspended():
            if self.way is Way.TRIAL and self._session.step and not self._session.step.is_sanity_check:
                return self.timing.try_out(lambda: function(*args, **kwargs), self._session.devices)
            return function(*args, **kwargs)

    def run(
        self, function: Callable[..., object], owner: object, args: Arguments, kwargs: dict[str, object], kind: str = ""
    ) -> object:
        """`kind` names the call where calls of several kinds are expected to need a graph each."""
        session, log, graphs = self._session, self._session.log, self.compiled.backend.graphs
        if not self._report.calls and not graphs:
            session.messages.info(
                "Compiling. The first steps can take tens of seconds; later runs reuse torch's compile cache."
            )
        self._report.calls += 1
        self._line = self._line or users_line()
        self._compiled_in = session.step
        known, breaks = len(graphs), dynamo.graph_break_count()
        skips, started = inductor.cuda_graph_skips(), self.timing.start()
        was_suspended, session.is_suspended = session.is_suspended, True
        try:
            result, failure = self._runner.run(self.compiled, function, owner, args, kwargs)
        finally:
            session.is_suspended = was_suspended
        if failure is not None:
            self.way = Way.EAGER
        failure = failure or log.error
        if failure is not None or log.hit_limit or len(graphs) > known or dynamo.graph_break_count() > breaks:
            self._report.seconds += time.perf_counter() - started
            self._history.add_breaks(dynamo.graph_breaks_since(breaks))
            situation = Situation.of(owner if isinstance(owner, nn.Module) else None, args, kwargs, kind)
            self._account(graphs[known:], failure, situation, inductor.cuda_graph_skips() > skips)
        else:
            self.timing.stop(started)
        return result

    def repeat(self, graph: Graph, inputs: list[object]) -> None:
        """A call that is known to need this graph, and nothing else."""
        self._report.calls += 1
        self._compiled_in = self._session.step
        graph(*inputs)

    def end_step(self) -> list[Graph] | None:
        """Act on what the step's backward passes have shown. After a first step in a mode, returns its new graphs."""
        known = self._runner.end_step()
        new = None if known is None else self.compiled.backend.graphs[known:]
        self.timing.end_step(was_compiled=self._compiled_in is self._session.step)
        needs, recipe = self.compiled.backend.needs, self.compiled.recipe
        if self.way is Way.COMPILED and needs.eager:
            lost = ". That step drew other random numbers for its gradients, since `fallback_random` is off"
            self._note(f"{needs.eager} (at {needs.line or self._line}){lost * needs.has_lost_random_numbers}")
            self._next_way = Way.EAGER
        elif self.way is Way.COMPILED and needs.retains_graph:
            self.compiled = Compiled(dataclasses.replace(recipe, keeps_saved_tensors=True), self.compiled.sharers)
            self.timing = Timing(self.compiled.backend.graphs)
            self._history.start_over("the program uses `retain_graph=True`")
        self.way, self._next_way = self._next_way or self.way, None
        return new

    def settle(self, way: Way, reason: str | None = None) -> None:
        """Between steps."""
        self.way, self._report.fallback = way, reason or self._report.fallback

    def _meets_global_hooks(self) -> bool:
        if has_hooks := dynamo.has_global_module_hooks():
            self._note(f"a hook is registered for all modules (at {users_line()})")
        return has_hooks

    def _account(self, new: list[Graph], failure: BaseException | None, now: Situation, has_skipped: bool) -> None:
        report, backend = self._report, self.compiled.backend
        report.graphs += len(new)
        if failure is not None:
            self._next_way = Way.EAGER
            if isinstance(failure, StaysEager):
                return self._fail(f"{failure} (at {users_line()})")
            return self._fail(f"compiling it failed with {summary(dynamo.root_cause(failure))} (at {users_line()})")
        for graph in new:
            if graph.verdict and graph.verdict.rejection:
                self._fail(f"{graph.verdict.rejection} (at {users_line()})")
        if new and inductor.wants_cuda_graphs(self.compiled.recipe.kwargs):
            if not any(device.type == "cuda" for graph in new for device in graph.devices):
                report.without_cuda_graphs = "it does not run on a CUDA device"
            elif has_skipped:
                report.without_cuda_graphs = "torch skipped them for a graph; TORCH_LOGS=cudagraphs says why"
        if backend.has_read_trainer and not self._is_named:
            self._next_way, report.fallback = Way.EAGER, "it reads the Trainer's state, which changes"
        elif (limit := self._history.add_compilation(now, bool(new))) is not None:
            self._fail(limit)

    def _fail(self, reason: str) -> None:
        if self._session.options.strict_compile:
            self._report.fallback = reason
            raise RuntimeError(
                f"{self.name!r} cannot be compiled: {reason}. Remove `strict_compile` to run it eagerly."
            )
        self._note(reason)

    def _note(self, reason: str) -> None:
        self._report.fallback = self._report.fallback or reason
        self._session.messages.warn(f"{self.name!r} runs eagerly: {reason}", topic=("eager", self.name))


def _invoke(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)
