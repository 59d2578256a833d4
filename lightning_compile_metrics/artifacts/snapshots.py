"""Copies logged artifacts at the moment of the call, within the limits."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .._messages import Messages, summary
from .limits import Limits, TooLarge
from .tables.joining import Joined
from .tables.sources import KeyedEntries, Source, TensorEntries, WandbChart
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


class Snapshot(NamedTuple):
    make: Callable[[], Artifact]
    rows: int | None = None
    """How many a joined table has so far."""


class Snapshots:
    """Those of one stage. It remembers each key's table, so that one that grows is not converted again."""

    def __init__(self, limits: Limits, messages: Messages) -> None:
        self._limits, self._messages = limits, messages
        self._tables: dict[tuple[str, bool, bool], Joined] = {}

    def take(self, key: str, deferred: Deferred, joins: bool) -> Snapshot | None:
        """None after a warning. With `joins`, a table goes below the key's earlier ones."""
        try:
            view = deferred.view()
            snapshot, notice = self._of_table(key, view, joins) if isinstance(view, Source) else self._of_other(view)
        except Exception as error:
            reason = error if isinstance(error, TooLarge) else summary(error)
            self._messages.warn(f"{key!r} is not sent: {reason}", topic=(key, "conversion"), any_rank=True)
            return None
        if notice:
            self._messages.warn(f"{key!r} {notice}", topic=(key, "cut"))
        return snapshot

    def _of_other(self, view: Artifact | Path) -> tuple[Snapshot, str | None]:
        kept, notice = (self._limits.read(view), None) if isinstance(view, Path) else self._limits.cut(view)
        copy = kept.snapshot()
        return Snapshot(lambda: copy), notice

    def _of_table(self, key: str, source: Source, joins: bool) -> tuple[Snapshot, str | None]:
        joins = joins and not isinstance(source, WandbChart)
        # A table that the user has built and logs in one piece is meant whole. A tensor's may be an accident.
        is_capped = joins or isinstance(source, TensorEntries | KeyedEntries)
        if (joined := self._tables.get((key, joins, is_capped))) is None:
            max_rows = self._limits.max_rows if is_capped else sys.maxsize
            joined = self._tables[key, joins, is_capped] = Joined(max_rows, self._limits.values, joins)
        joined.add(source)
        notice = self._limits.rows_notice(joined.length, source.advice) if joined.was_cut else None
        if joins:
            return Snapshot(joined.table, joined.length), notice
        table = joined.table()
        return Snapshot(lambda: table), notice
