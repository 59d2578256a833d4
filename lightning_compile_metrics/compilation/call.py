"""One compiled function: counted, explained, and replaced by the eager one where it fails."""

import itertools
import time
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._compat import dynamo
from .._messages import Messages, summary
from ..options import Options
from .inputs import Situation, VaryingSizes, cause_of_recompile, users_line
from .report import TargetReport

_serial = itertools.count()


def _call(function: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
    return function(self, *args, **kwargs)


def _invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Graphs:
    """torch's compiled form of a target. It holds no reference to the target, and can outlive a Trainer call."""

    def __init__(self, kwargs: Mapping[str, Any], sharers: int = 1) -> None:
        self.kwargs, self.count, self.sizes = dict(kwargs), 0, VaryingSizes()
        # torch keeps graphs, their limit and its verdict to skip a function on the code object, and does not start
        # tracing in its own layers. A fresh copy of this small function gives each target a clean slate.
        code = _call.__code__.replace(co_name=f"compiled_call_{next(_serial)}")
        options = {**dynamo.isolation_options(sharers), **kwargs}
        if options.get("options"):
            options["options"] = dict(options["options"])  # torch.compile takes entries out of it
        self.run = torch.compile(types.FunctionType(code, globals()), **options)


@dataclass
class Session:
    """What the compiled calls of one Trainer call share."""

    options: Options
    messages: Messages
    is_first_pass: Callable[[], bool]
    """Whether the running stage may still meet batch shapes for the first time."""
    log: dynamo.FallbackLog = field(default_factory=dynamo.FallbackLog)
    guard_failures: dynamo.GuardFailures = field(default_factory=dynamo.GuardFailures)
    is_in_step: bool = False
    is_suspended: bool = False


class CompiledCall:
    def __init__(self, name: str, graphs: Graphs, session: Session) -> None:
        self.report, self.graphs, self._session = TargetReport(name), graphs, session
        self.has_failed = False
        self._situations: list[Situation] = []
        self._unexpected_recompiles = 0

    def method(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module's method."""
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        session = self._session
        if self.has_failed or session.is_suspended or not session.is_in_step or dynamo.is_switched_off():
            return original(*args, **kwargs)
        if self.graphs.kwargs.get("dynamic") is None:
            self.graphs.sizes.mark(args, kwargs)
        if isinstance(original, types.MethodType):  # unbound, because some versions guard on a bound method's identity
            return self.run(original.__func__, original.__self__, args, kwargs)
        return self.run(_invoke, original, args, kwargs)

    def run(self, function: Callable[..., Any], owner: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, log = self._session, self._session.log
        if not self.report.calls and not self.graphs.count:
            session.messages.info(
                "Compiling. The first steps can take tens of seconds; later runs reuse torch's compile cache."
            )
        self.report.calls += 1
        before, started = dynamo.progress(), time.perf_counter()
        was_suspended, session.is_suspended = session.is_suspended, True  # a target inside this one belongs to it
        try:
            try:
                with log.listen(fall_back=not session.options.strict_compile):
                    result = self.graphs.run(function, owner, *args, **kwargs)
                failure = log.error
            except dynamo.COMPILE_ERRORS as error:
                # A whole graph fails before any of it runs. Otherwise a second try would repeat side effects.
                if session.options.strict_compile or not self.graphs.kwargs.get("fullgraph"):
                    raise
                failure = error
                result = _NOT_RUN
            if result is _NOT_RUN:
                result = function(owner, *args, **kwargs)
        finally:
            session.is_suspended = was_suspended
        if failure is not None or log.hit_limit or dynamo.progress() != before:
            self.report.seconds += time.perf_counter() - started
            self._account(before, failure, Situation.of(owner if isinstance(owner, nn.Module) else None, args, kwargs))
        return result

    def fall_back(self, reason: str) -> None:
        self.has_failed, self.report.fallback = True, reason
        if self._session.options.strict_compile:
            raise RuntimeError(
                f"{self.report.name!r} cannot be compiled: {reason}. Remove `strict_compile` to run it eagerly."
            )
        self._session.messages.warn(f"{self.report.name!r} runs eagerly: {reason}")

    def _account(self, before: tuple[int, int], failure: BaseException | None, now: Situation) -> None:
        report, session = self.report, self._session
        new_graphs, failed_guard = dynamo.progress()[0] - before[0], session.guard_failures.newest()
        report.graphs += new_graphs
        self.graphs.count += new_graphs
        report.graph_breaks = list(dict.fromkeys([*report.graph_breaks, *dynamo.graph_breaks_since(before[1])]))
        if failure is not None:
            return self.fall_back(f"compiling it failed with {summary(dynamo.root_cause(failure))}")
        if self._situations and (new_graphs or session.log.hit_limit):
            self._explain(now, failed_guard)
        if new_graphs:
            self._situations.append(now)

    def _explain(self, now: Situation, failed_guard: str) -> None:
        report, session, limit = self.report, self._session, self._session.options.max_recompiles
        cause = cause_of_recompile(now, self._situations, failed_guard)
        text = f"{cause.text} (called at {users_line()})"
        if session.log.hit_limit:
            report.fallback = f"it reached torch's recompile limit, last because {text}"
            if session.options.strict_compile:
                self.fall_back(report.fallback)
            session.messages.warn(f"{report.name!r} runs eagerly for new inputs: {report.fallback}", topic=report.name)
            return
        report.recompiles.append(text)
        self._unexpected_recompiles += not (cause.is_new_mode or (cause.is_new_shape and session.is_first_pass()))
        if limit is not None and self._unexpected_recompiles > limit:
            raise RuntimeError(
                f"{report.name!r} was recompiled after warm-up more often than max_recompiles={limit} allows: {text}. "
                "Keep that the same from step to step, pass it as a tensor, or raise `max_recompiles`."
            )


_NOT_RUN = object()
