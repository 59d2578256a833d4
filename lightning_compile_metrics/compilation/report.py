"""What compile did, as data and as a table."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_LINES_PER_TARGET = 4


@dataclass
class TargetReport:
    name: str
    calls: int = 0
    graphs: int = 0
    graph_breaks: list[str] = field(default_factory=list)
    """The line and reason of each."""
    seconds: float = 0.0
    """Spent in the calls that compiled."""
    recompiles: list[str] = field(default_factory=list)
    """The cause of each, with the user's line."""
    fallback: str | None = None
    """Why it runs eagerly, if it does."""


def as_table(reports: Iterable[TargetReport]) -> str:
    reports = list(reports)
    width = max(len("Compiled"), *(len(report.name) for report in reports))
    lines = [f"{'Compiled':{width}}  graphs  graph breaks  seconds"]
    for report in reports:
        lines.append(f"{report.name:{width}}  {report.graphs:6}  {len(report.graph_breaks):12}  {report.seconds:7.1f}")
        notes = [f"eager: {report.fallback}"] if report.fallback else []
        notes += [f"recompiled: {cause}" for cause in report.recompiles]
        notes += [f"graph break: {place}" for place in report.graph_breaks]
        lines += [f"  {note}" for note in notes[:_LINES_PER_TARGET]]
        if len(notes) > _LINES_PER_TARGET:
            lines.append(f"  and {len(notes) - _LINES_PER_TARGET} more in the callback's `compile_report`")
    return "\n".join(lines)
