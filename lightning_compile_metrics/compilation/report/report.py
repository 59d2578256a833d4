"""What compile did, as data and as a table."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from ...options import Options


@dataclass
class TargetReport:
    """What happened to one compiled module, method or optimizer in a Trainer call."""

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
    weights: float = 0.0
    """Its share of the module's weights, from 0 to 1."""
    checked: int = 0
    """How many of the graphs that ran were found to agree with eager execution."""
    unchecked: list[str] = field(default_factory=list)
    """For each that was not checked, why."""
    without_cuda_graphs: str | None = None
    """Why it could not use CUDA graphs, if they were asked for."""
    steps: int = 0
    """How many steps called it compiled."""
    eager_seconds: float | None = None
    """Of a whole eager step, without the wait for data. None where no step ran eagerly, as with `compile=True`."""
    compiled_seconds: float | None = None
    """Of a whole compiled step."""

    @property
    def steps_to_repay(self) -> float | None:
        """After how many steps compiling breaks even: infinity if never, None if it was not timed."""
        if self.eager_seconds is None or self.compiled_seconds is None:
            return None
        gain = self.eager_seconds - self.compiled_seconds
        return math.ceil(self.seconds / gain) if gain > 0 else math.inf


def as_table(reports: Collection[TargetReport]) -> str:
    head = [
        "Compiled",
        "weights",
        "graphs",
        "checked",
        "graph breaks",
        "seconds",
        "eager ms",
        "compiled ms",
        "breaks even after",
    ]
    rows = [head, *map(_row, reports)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    header, *texts = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    lines = [header]
    for report, text in zip(reports, texts, strict=True):
        lines += [text, *(f"  {note}" for note in _notes(report))]
    return "\n".join(lines)


def how_to_insist(options: Options) -> str:
    return f"Use `{'compile=True' if options.is_auto else 'only_if_faster=False'}` to always compile."


def _row(report: TargetReport) -> list[str]:
    times = ("-" if time is None else f"{1000 * time:.2f}" for time in (report.eager_seconds, report.compiled_seconds))
    steps = report.steps_to_repay
    repaid = "-" if steps is None else "never" if steps == math.inf else f"{steps:,} steps"
    counts = map(str, (report.graphs, report.checked, len(report.graph_breaks)))
    return [report.name, f"{report.weights:.0%}", *counts, f"{report.seconds:.1f}", *times, repaid]


def _notes(report: TargetReport) -> list[str]:
    notes = [f"eager: {report.fallback}"] if report.fallback else []
    notes += [f"not checked: {reason}" for reason in dict.fromkeys(report.unchecked)]
    notes += [f"no CUDA graphs: {report.without_cuda_graphs}"] if report.without_cuda_graphs else []
    notes += [f"graph break: {place}" for place in report.graph_breaks]
    return notes + [f"recompiled: {cause}" for cause in report.recompiles]
