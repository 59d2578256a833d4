"""The account of a compiled call's graph breaks and recompiles."""

from ..._compat.dynamo import GraphBreak
from ..inputs import Cause, CompileSignature, cause_of_recompile, users_line
from .report import TargetReport

_MOST_RECOMPILES_IN_A_ROW = 2


class CompileHistory:
    """Writes a report's `graph_breaks` and `recompiles`, and enforces `max_recompiles`."""

    def __init__(self, report: TargetReport, max_recompiles: int | None, sharers: int) -> None:
        self._report, self._max_recompiles, self._sharers = report, max_recompiles, sharers
        self._signatures: list[CompileSignature] = []
        self._breaks: dict[str, str] = {}
        self._unexpected_recompiles = 0
        self._last_regular_compile = 0
        """The last call that compiled for another reason than a changed Python value, or after a reused graph."""
        self._last_compile = 0

    def add_breaks(self, breaks: list[GraphBreak]) -> None:
        """Dynamo meets a break again in each frame on the way to it, and the last of those are not the user's."""
        placed = [entry for entry in breaks if entry.place]
        if not placed and not self._breaks:
            placed = breaks[:1]
        for place, reason in placed:
            self._breaks.setdefault(place or users_line(), reason)
        self._report.graph_breaks = [f"{place}: {reason}" for place, reason in self._breaks.items()]

    def start_over(self, cause: str) -> None:
        self._signatures.clear()
        self._report.recompiles.append(cause)

    def cause(self, signature: CompileSignature, failed_guard: str) -> Cause:
        cause = cause_of_recompile(signature, self._signatures, failed_guard)
        return cause._replace(text=f"{cause.text} (called at {users_line()})")

    def add_graphs(self, signature: CompileSignature, failed_guard: str, is_warm_up: bool) -> str | None:
        """Record a call that has compiled. Returns the cause if a Python value seems to change with every call."""
        report, cause = self._report, self.cause(signature, failed_guard)
        if self._signatures:
            report.recompiles.append(cause.text)
        self._signatures.append(signature)
        self._unexpected_recompiles += not (cause.kind == "mode" or (cause.kind == "shape" and is_warm_up))
        if self._max_recompiles is not None and self._unexpected_recompiles > self._max_recompiles:
            raise RuntimeError(
                f"{report.name!r} was recompiled after warm-up more often than max_recompiles={self._max_recompiles} "
                f"allows: {cause.text}. Keep that the same from step to step, pass it as a tensor, or raise "
                "`max_recompiles`."
            )
        if cause.kind != "state" or report.calls > self._last_compile + 1:
            self._last_regular_compile = report.calls
        self._last_compile = report.calls
        in_a_row = report.calls - self._last_regular_compile
        return cause.text if in_a_row > _MOST_RECOMPILES_IN_A_ROW * self._sharers else None
