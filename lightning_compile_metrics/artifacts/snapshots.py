"""A logged artifact before and at the moment at which it is copied."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .limits import Limits
from .tables.rows import Rows
from .tables.sources import Source
from .types import Artifact

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class Deferred:
    """An artifact that is only looked at if a logger is going to record it."""

    view: Callable[[], Artifact | Source | Path]
    """Gives it without copying: the result shares the user's data."""
    figures: Sequence["Figure"] = ()
    """To be closed, whether it is recorded or not."""

    def is_table(self) -> bool:
        return isinstance(self.view(), Source)


def snapshot(view: Artifact | Source | Path, limits: Limits) -> tuple[Artifact, str | None]:
    """A copy of what is logged whole, and what to tell the user if a table was cut to the limits."""
    if isinstance(view, Path):
        return limits.read(view), None
    if isinstance(view, Artifact):
        limits.check(view)
        return view.snapshot(), None
    rows = Rows(limits.max_rows)
    rows.size = sys.maxsize  # a table that the user has built is meant whole
    rows.add(view, None)
    return rows.table(), rows.notice
