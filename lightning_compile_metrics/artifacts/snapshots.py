"""A logged artifact before and at the moment at which it is copied."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .limits import Limits
from .tables.growing import GrowingTable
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


class Snapshots:
    """Copies what is logged whole, within the limits. A table that has only grown is not converted again."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._tables: dict[str, GrowingTable] = {}

    def take(self, key: str, view: Artifact | Source | Path) -> tuple[Artifact, str | None]:
        """The copy, and what to tell the user if it was cut."""
        if isinstance(view, Path):
            return self._limits.read(view), None
        if isinstance(view, Artifact):
            kept, notice = self._limits.cut(view)
            return kept.snapshot(), notice
        table = self._tables.pop(key, None)
        if table is None or not table.has_more_in(view):
            table = GrowingTable(Rows(self._limits.max_rows), view)
            table.rows.size = sys.maxsize  # a table that the user has built is meant whole
        table.update(view, None)
        if view.native is None:  # W&B gets only the new rows of an incremental table
            table.read_edits()
        self._tables[key] = table
        return table.rows.table(), table.rows.notice
