"""One compiled function: counted, timed, explained, and replaced by the eager function where it must be."""

import dataclasses
import time
from collections.abc import Callable

from torch import nn

from .._compat import autograd, dynamo, inductor
from .._devices import abilities
from .._messages import Messages, summary
from ..options import Options
from .graph.backend import Compiled
from .graph.graph import Graph
from .graph.runner import Runner, StaysEager
from .inputs import CompileSignature, users_line
from .report.history import CompileHistory
from .report.report import TOO_SHORT, TargetReport, how_to_insist
from .session import Session, Step
from .timing import Workload, Workloads, seconds_per_step

Arguments = tuple[object, ...]
_COMPILING = "Compiling, which takes tens of seconds unless torch's cache has the code."


class CompiledCall:
    """A module's method or an optimizer's arithmetic, for the length of one Trainer call.

    A caller asks `is_due`, and then calls either `run` or `eagerly`. `fall_back` ends compiling for good.
    """

    def __init__(self, name: str, compiled: Compiled, session: Session, options: Options, messages: Messages) -> None:
        self.name, self.compiled = name, compiled
        self._session, self._options, self._messages = session, options, messages
        self._report = TargetReport(name)
        self._history = CompileHistory(self._report, options.max_recompiles, compiled.sharers)
        self._runner = Runner(session, options)
        self._earlier_runs = {graph: graph.runs for graph in compiled.backend.graphs}
        self.workloads = Workloads(start_eagerly=options.only_if_faster)
        self.workload = Workload(False, [])
        """That of the call for which `is_due` was last asked."""
        self._ran_compiled_in: Step | None = None
        self._line = ""
        self.has_fallen_back = False

    @property
    def graphs_run(self) -> dict[Graph, int]:
        """How often each graph has run in this Trainer call."""
        runs = {graph: graph.runs - self._earlier_runs.get(graph, 0) for graph in self.compiled.backend.graphs}
        return {graph: count for graph, count in runs.items() if count}

    @property
    def report(self) -> TargetReport:
        report, runs, workloads = dataclasses.replace(self._report), self.graphs_run, self.workloads.values()
        verdicts = [graph.verdict for graph in runs if graph.verdict and not graph.verdict.rejection]
        report.unchecked = [verdict.unchecked for verdict in verdicts if verdict.unchecked]
        report.checked = len(verdicts) - len(report.unchecked)
        tried = [workload for workload in workloads if workload.compiled]
        if verdicts:  # a rejected graph runs eagerly
            report.compiled_seconds = seconds_per_step((workload.compiled, workload.steps) for workload in tried)
        report.eager_seconds = seconds_per_step((workload.eager, workload.steps) for workload in tried or workloads)
        # If no step has run eagerly, verification has still run each graph so.
        if report.eager_seconds is None and (seconds := sum(g.eager_seconds * count for g, count in runs.items())):
            report.eager_seconds = seconds / report.steps
        if not report.fallback and workloads and not any(workload.is_compiled for workload in workloads):
            report.fallback = f"{'it was slower compiled' if tried else TOO_SHORT}. {how_to_insist(self._options)}"
        return report

    def is_due(self, *inputs: object) -> bool:
        """Whether a call with these inputs is compiled now."""
        step = self._session.step
        # A checkpointed block must be recomputed as it was run, so a step ends the way it began.
        if step is None or (self.has_fallen_back and self._ran_compiled_in is not step):
            return False
        self.workload = self.workloads.of_call(step.stage, inputs)
        if autograd.is_transformed():
            self.fall_back(f"the program takes forward-mode derivatives, or uses torch.func (at {users_line()})")
            return False
        if not self.workload.is_compiled or dynamo.is_switched_off():
            return False
        return autograd.backward_pass() < 0 or self._ran_compiled_in is step

    def eagerly(self, function: Callable[..., object], args: Arguments, kwargs: dict[str, object]) -> object:
        """The compiled calls within it stay eager too, unless they have to take over."""
        if self.has_fallen_back or self.workload.is_compiled or not self._session.is_open:
            return function(*args, **kwargs)
        with self._session.suspended():
            return self._session.stopwatch.call(self.workload, function, *args, **kwargs)

    def run(
        self, function: Callable[..., object], owner: object, args: Arguments, kwargs: dict[str, object], kind: str = ""
    ) -> object:
        """`function(owner, *args, **kwargs)`, compiled. `kind` names it if several kinds need a graph each."""
        session, report, log, graphs = self._session, self._report, self._runner.log, self.compiled.backend.graphs
        if not report.calls:
            self._line = users_line()
            if not graphs:
                why = f" The job is long enough to amortize that. {how_to_insist(self._options)}"
                self._messages.info(_COMPILING + why * self._options.only_if_faster)
        report.calls += 1
        report.steps += self._ran_compiled_in is not session.step
        self._ran_compiled_in = session.step
        known, breaks, skips = len(graphs), dynamo.graph_break_count(), inductor.cuda_graph_skips()
        started = time.perf_counter()
        with session.suspended():
            result, failure = session.stopwatch.call(
                self.workload, self._runner.run, self.compiled, function, owner, args, kwargs
            )
        if failure is not None:
            self._ran_compiled_in = None  # the rest of this step is eager too
        failure = failure or log.error
        if failure is not None or log.hit_limit or len(graphs) > known or dynamo.graph_break_count() > breaks:
            self.workload.discard_step()
            report.seconds += time.perf_counter() - started
            report.graphs += len(graphs) - known
            self._history.add_breaks(dynamo.graph_breaks_since(breaks))
            if failure is None:
                signature = CompileSignature.of(owner if isinstance(owner, nn.Module) else None, args, kwargs, kind)
                self._account(graphs[known:], signature, inductor.cuda_graph_skips() > skips)
            elif isinstance(failure, StaysEager):
                self.fail(f"{failure} (at {users_line()})")
            else:
                self.fail(f"compiling it failed with {summary(dynamo.root_cause(failure))} (at {users_line()})")
        return result

    def end_step(self) -> list[Graph] | None:
        """Act on what the step's backward passes have shown. After a first step in a mode, returns its new graphs."""
        known = self._runner.end_step()
        new = None if known is None else self.compiled.backend.graphs[known:]
        self.workloads.end_step()
        if not self._report.calls and any(workload.is_differentiated_twice for workload in self.workloads.values()):
            self.fall_back("the program takes second derivatives through it, with `create_graph`")
        needs, recipe = self.compiled.backend.needs, self.compiled.recipe
        if needs.eager:
            lost = ". That step drew different random numbers for its gradients, since `fallback_random` is off"
            self.fall_back(f"{needs.eager} (at {needs.line or self._line}){lost * needs.has_lost_random_numbers}")
        elif needs.retains_graph and not self.has_fallen_back:
            self.compiled = Compiled(dataclasses.replace(recipe, keeps_saved_tensors=True), self.compiled.sharers)
            self._history.start_over("the program uses `retain_graph=True`")
        return new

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

    def _account(self, new: list[Graph], signature: CompileSignature, has_skipped_cuda_graphs: bool) -> None:
        for graph in new:
            if graph.verdict and graph.verdict.rejection:
                self.fail(f"{graph.verdict.rejection} (at {users_line()})", is_final=graph.has_lost_an_except)
        if new and inductor.wants_cuda_graphs(self.compiled.recipe.kwargs):
            if not any(abilities(device).has_cuda_graphs for graph in new for device in graph.devices):
                self._report.without_cuda_graphs = "it does not run on a CUDA device"
            elif has_skipped_cuda_graphs:
                self._report.without_cuda_graphs = "torch skipped them for a graph; TORCH_LOGS=cudagraphs says why"
        guard, step = self._session.guard_failures.newest(), self._session.step
        if self._runner.log.hit_limit:
            last = self._history.cause(signature, guard).text
            self.fail(f"for new inputs it has reached torch's recompile limit, last because {last}", is_final=False)
        elif new and (cause := self._history.add_graphs(signature, guard, bool(step and step.is_warm_up))):
            self.fail(f"every call needs a new graph, up to torch's recompile limit, because {cause}")
