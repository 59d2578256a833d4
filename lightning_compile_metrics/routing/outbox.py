"""Holds one stage's artifacts until the scalars that they were logged with go out."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._compat import lightning
from .._compat.results import Route
from .._messages import Messages, quoted
from ..artifacts.delivery import Delivery
from ..artifacts.recognition import is_instance
from ..artifacts.rows import Rows
from ..artifacts.types import Artifact, Image, Table
from ..options import Options
from .values import Deferred


@dataclass
class _Joined:
    """The tables that batch hooks have logged under one name."""

    columns: dict[tuple[str, int], None] = field(default_factory=dict)
    pieces: list[Table] = field(default_factory=list)
    length: int = 0
    last_source: object = None

    def add(self, table: Table, source: object, limit: int) -> bool:
        """False if rows had to be left out."""
        # A refilled DataFrame may happen to have the same rows again. A wandb Table can only be added to.
        may_have_grown = source is self.last_source and (
            hasattr(source, "add_data") or len(table.rows) > len(self.pieces[-1].rows)
        )
        if may_have_grown and _continues(table, self.pieces[-1]):
            self.length -= len(self.pieces.pop().rows)  # one table that the user keeps growing
        self.columns.update(dict.fromkeys(_numbered(table)))
        kept = table.rows[: limit - self.length]
        if kept or not self.pieces:
            self.pieces.append(Table(table.columns, kept))
            self.length, self.last_source = self.length + len(kept), source
        return len(kept) == len(table.rows)

    def table(self) -> Table:
        cells = (dict(zip(_numbered(piece), row, strict=True)) for piece in self.pieces for row in piece.rows)
        return Table([name for name, _ in self.columns], [[row.get(key) for key in self.columns] for row in cells])


class Outbox:
    def __init__(self, trainer: lightning.Trainer, options: Options, delivery: Delivery, messages: Messages) -> None:
        self._trainer, self._options, self._delivery, self._messages = trainer, options, delivery, messages
        is_due = trainer.state.fn != "fit" or _is_due(trainer, options.artifacts_every_n_epochs)
        self.is_open = is_due and not trainer.sanity_checking and not lightning.is_trial_run(trainer)
        """Whether this stage sends artifacts at all. The same on every rank."""
        self._sends = self.is_open and trainer.is_global_zero
        self._for_step: dict[str, Callable[[], Artifact]] = {}
        self._for_epoch: dict[str, Callable[[], Artifact]] = {}
        self._joined: dict[str, _Joined] = {}
        self._was_recorded: dict[str, bool] = {}
        self._has_recorded_a_step = False
        self._figures: list[Any] = []
        self.rows: dict[str, Rows] = {}

    def records_this_step(self) -> bool:
        return self._sends and (not self._trainer.training or lightning.records_this_training_step(self._trainer))

    def add(self, route: Route, deferred: Deferred, is_padding: bool) -> None:
        """Take a snapshot of a logged artifact, if it is going to be recorded."""
        sources = deferred.source if isinstance(deferred.source, list | tuple) else [deferred.source]
        sources = [source.data if isinstance(source, Image) else source for source in sources]
        self._figures += [source for source in sources if is_instance(source, "matplotlib.figure", "Figure")]
        on_step = route.on_step and self.records_this_step()
        if route.on_step and not route.on_epoch and route.logger:
            self._was_recorded[route.name] = on_step or self._was_recorded.get(route.name, False)
        if not (route.logger and self._sends and (on_step or route.on_epoch)) or is_padding:
            return
        artifact = deferred.make()
        if on_step:
            self._for_step[route.names(route.name, True)[1]] = lambda: artifact
        key = route.names(route.name, False)[1]
        if route.on_epoch and route.in_batch and isinstance(artifact, Table) and artifact.native is None:
            joined = self._joined.setdefault(key, _Joined())
            self._for_epoch[key] = joined.table
            if not joined.add(artifact, deferred.source, self._options.max_rows):
                self._warn_of_cut(key, "Raise `max_rows`, or log fewer.")
        elif route.on_epoch:
            self._for_epoch[key] = lambda: artifact

    def add_results(self, route: Route, results: Mapping[str, Deferred], on_step: bool) -> None:
        """A metric's results need no snapshot: nobody else holds them."""
        if route.logger and self._sends:
            waiting = self._for_step if on_step else self._for_epoch
            waiting.update({route.names(name, on_step)[1]: result.make for name, result in results.items()})

    def add_rows(self, key: str, columns: Mapping[str, Any], top_k: int | None, by: str | None, positions: Any) -> None:
        rows = self.rows.setdefault(key, Rows(list(columns), top_k, by, self._options.max_rows))
        if (set(rows.names), rows.top_k, rows.by) != (set(columns), top_k, by):
            raise ValueError(
                f"`log_rows({key!r}, ...)` was first called with the columns {quoted(rows.names)}, top_k={rows.top_k} "
                f"and by={rows.by!r}, and now with {quoted(columns)}, top_k={top_k} and by={by!r}. Keep them the same."
            )
        rows.add(columns, positions)

    def take_rows(self) -> dict[str, Rows]:
        taken, self.rows = self.rows, {}
        for rows in taken.values():
            rows.prune()
        return taken

    def add_rows_of_ranks(self, by_rank: list[dict[str, Rows]]) -> None:
        for key in dict.fromkeys(key for own in by_rank for key in own) if self._sends else ():
            first, *others = [own[key] for own in by_rank if key in own]
            for other in others:
                if set(other.names) == set(first.names):
                    first.extend(other.chunks, other.seen)
                else:
                    self._messages.warn(
                        f"`log_rows({key!r}, ...)`: ranks with other columns than the first's are left out."
                    )
            if first.was_cut:
                self._warn_of_cut(key, "Give `top_k` and `by`, or raise `max_rows`.")
            if key in self._for_epoch:
                self._messages.warn(
                    f"{key!r} comes from both `log` and `log_rows`. Only the rows are sent. Use two keys."
                )
            self._for_epoch[key] = partial(Rows.table, first)

    def send(self, on_step: bool, step: int) -> None:
        waiting = self._for_step if on_step else self._for_epoch
        self._has_recorded_a_step |= on_step
        for key, was_recorded in self._was_recorded.items() if self._sends and not on_step else ():
            if self._has_recorded_a_step and not was_recorded:
                self._messages.warn(
                    f"{key!r} was logged only on steps that loggers do not record, so it was not sent. Log it with "
                    "`on_step=False, on_epoch=True`, or on the steps of `log_every_n_steps`."
                )
        for key in list(waiting):
            self._delivery.send(key, waiting.pop(key), step)

    def tidy_up(self) -> None:
        """pyplot keeps every figure until it is closed. The user's code is done with these by now."""
        while self._figures:
            figure = self._figures.pop()
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(figure)

    def _warn_of_cut(self, key: str, advice: str) -> None:
        limit = self._options.max_rows
        self._messages.warn(f"{key!r} has more than max_rows={limit:,} rows in an epoch, and keeps {limit:,}. {advice}")


def _is_due(trainer: lightning.Trainer, every: int) -> bool:
    return (trainer.current_epoch + 1) % every == 0


def _numbered(table: Table) -> list[tuple[str, int]]:
    """Column names, made distinct by counting repeats."""
    names = list(table.columns)
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]


def _continues(table: Table, earlier: Table) -> bool:
    def comparable(rows: Any) -> list[list[str]]:
        return [[type(cell).__name__ if isinstance(cell, Artifact) else repr(cell) for cell in row] for row in rows]

    return comparable(table.rows[: len(earlier.rows)]) == comparable(earlier.rows)
