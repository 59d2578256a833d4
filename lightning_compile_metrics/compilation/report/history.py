"""The account of a target's graph breaks and recompiles."""

from ..._compat.dynamo import GraphBreak
from ..inputs import Situation, cause_of_recompile, users_line
from ..session import Session
from .report import TargetReport


class History:
    """It writes the report's `graph_breaks` and `recompiles`."""

    def __init__(self, report: TargetReport, session: Session) -> None:
        self._report, self._session = report, session
        self._situations: list[Situation] = []
        self._breaks: dict[str, str] = {}
        self._unexpected_recompiles = 0

    def add_breaks(self, breaks: list[GraphBreak]) -> None:
        """Dynamo meets a break again in each frame on the way to it, and the last of those are not the user's."""
        placed = [entry for entry in breaks if entry.place]
        for place, reason in placed or ([] if self._breaks else breaks[:1]):
            self._breaks.setdefault(place or users_line(), reason)
        self._report.graph_breaks = [f"{place}: {reason}" for place, reason in self._breaks.items()]

    def start_over(self, cause: str) -> None:
        self._situations.clear()
        self._report.recompiles.append(cause)

    def add_compilation(self, now: Situation, has_new_graphs: bool) -> str | None:
        """Returns why the target runs eagerly for new inputs, if it now does."""
        session, earlier = self._session, list(self._situations)
        failed_guard = session.guard_failures.newest()
        self._situations += [now] * has_new_graphs
        if not earlier or not (has_new_graphs or session.log.hit_limit):
            return None
        cause = cause_of_recompile(now, earlier, failed_guard)
        text = f"{cause.text} (called at {users_line()})"
        if session.log.hit_limit:
            return f"for new inputs it has reached torch's recompile limit, last because {text}"
        self._report.recompiles.append(text)
        is_first_pass, limit = bool(session.step and session.step.is_first_pass), session.options.max_recompiles
        self._unexpected_recompiles += not (cause.is_new_mode or (cause.is_new_shape and is_first_pass))
        if limit is not None and self._unexpected_recompiles > limit:
            raise RuntimeError(
                f"{self._report.name!r} was recompiled after warm-up more often than max_recompiles={limit} allows: "
                f"{text}. Keep that the same from step to step, pass it as a tensor, or raise `max_recompiles`."
            )
        return None
