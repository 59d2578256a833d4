"""Holds one stage's artifacts until the scalars that they were logged with go out."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from .._compat import lightning
from .._messages import Messages, quoted
from ..artifacts.delivery import Delivery
from ..artifacts.limits import Limits
from ..artifacts.media import figures
from ..artifacts.snapshots import Deferred, Snapshot, Snapshots
from ..artifacts.tables.gathering import Placed, merged, places_of
from ..artifacts.tables.rows import Rows
from ..artifacts.types import Artifact, Table
from ..options import Options
from .route import Route

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Waiting = dict[str, Callable[[], Artifact]]


class Outbox:
    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        delivery: Delivery,
        messages: Messages,
        *,
        once_per_run: bool = False,
        gathers: bool = False,
    ) -> None:
        """`artifacts_every_n_epochs` does not apply to a hook that comes `once_per_run`.

        With `gathers`, what batch hooks log counts on every rank. It reaches rank 0 through `take_logged`.
        """
        self._trainer, self._delivery, self._messages = trainer, delivery, messages
        is_due = once_per_run or trainer.state.fn != "fit" or _is_due(trainer, options.artifacts_every_n_epochs)
        self.is_open = is_due and not trainer.sanity_checking and not lightning.is_trial_run(trainer)
        """Whether this stage sends artifacts at all. The same on every rank."""
        self._sends = self.is_open and trainer.is_global_zero
        self._gathers = gathers and self.is_open and trainer.world_size > 1
        self._limits = Limits(options.max_rows)
        self._snapshots = Snapshots(self._limits, messages)
        self._places: dict[str, list[int]] = {}
        self._for_step: _Waiting = {}
        self._for_epoch: _Waiting = {}
        self._was_recorded: dict[str, bool] = {}
        self._has_recorded_a_step = False
        self._figures: list[Figure] = []
        self.rows: dict[str, Rows] = {}

    def records_this_step(self) -> bool:
        return self._sends and (not self._trainer.training or lightning.records_this_training_step(self._trainer))

    def add(self, route: Route, deferred: Deferred, is_padding: bool, positions: Tensor | None = None) -> None:
        """Take a snapshot of a logged artifact, if it is going to be recorded."""
        self._figures += deferred.figures
        on_step = route.on_step and self.records_this_step()
        if route.on_step and not route.on_epoch and route.logger:
            self._was_recorded[route.name] = on_step or self._was_recorded.get(route.name, False)
        gathers = self._gathers and route.in_batch
        if not (route.logger and (self._sends or gathers)) or is_padding:
            return
        if on_step:
            self._keep(self._for_step, route.names(route.name, True)[1], deferred, joins=False)
        if route.on_epoch:
            key = route.names(route.name, False)[1]
            if (snapshot := self._keep(self._for_epoch, key, deferred, joins=route.in_batch)) and gathers:
                self._note_places(key, snapshot.rows, positions)

    def add_results(self, route: Route, results: Mapping[str, Deferred], on_step: bool) -> None:
        """The artifacts in a metric's result."""
        for name, result in results.items():
            self._figures += result.figures
            if route.logger and self._sends:
                self._keep(self._for_step if on_step else self._for_epoch, route.names(name, on_step)[1], result, False)

    def add_rows(
        self, key: str, columns: Mapping[str, object], top_k: int | None, by: str | None, positions: Tensor | None
    ) -> None:
        if (rows := self.rows.get(key)) is None:
            rows = self.rows[key] = Rows(list(columns), top_k, by, self._limits.max_rows)
        if (set(rows.names), rows.top_k, rows.by) != (set(columns), top_k, by):
            raise ValueError(
                f"`log_rows({key!r}, ...)` was first called with the columns {quoted(rows.names)}, top_k={rows.top_k} "
                f"and by={rows.by!r}, and now with {quoted(columns)}, top_k={top_k} and by={by!r}. Keep them the same."
            )
        try:
            rows.add(columns, positions)
        except ValueError as error:  # from a cell that cannot be shown
            raise ValueError(f"`log_rows({key!r}, ...)`: {error}") from error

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
                is_wide = first.size < (first.top_k or first.limit)
                advice = "Wrap a column of pictures in `Image`, give" if is_wide else "Give"
                self._warn_of_cut(key, first.size, f"{advice} `top_k` and `by`, or raise `max_rows`.")
            if key in self._for_epoch:
                self._messages.warn(
                    f"{key!r} comes from both `log` and `log_rows`. Only the rows are sent. Use two keys."
                )
            self._for_epoch[key] = first.table

    def take_logged(self) -> dict[str, Placed]:
        """What this rank's batches have logged, for `add_logged_of_ranks`. Empty unless it `gathers`."""
        taken, self._places = self._places, {}
        return {key: Placed.of(self._for_epoch.pop(key)(), places) for key, places in taken.items()}

    def add_logged_of_ranks(self, by_rank: list[dict[str, Placed]]) -> None:
        for key in dict.fromkeys(key for own in by_rank for key in own) if self._sends else ():
            whole = merged([own[key] for own in by_rank if key in own])
            if isinstance(whole, Table) and len(whole.rows) > self._limits.max_rows:
                whole.rows = whole.rows[: self._limits.max_rows]
                self._warn_of_cut(key, len(whole.rows), "Raise `max_rows`, or log fewer.")
            self._for_epoch.setdefault(key, partial(copy.copy, whole))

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
        self._delivery.attend()

    def tidy_up(self) -> None:
        """pyplot keeps every figure until it is closed. The user's code is done with these by now."""
        while self._figures:
            figures.close(self._figures.pop())

    def _keep(self, waiting: _Waiting, key: str, deferred: Deferred, joins: bool) -> Snapshot | None:
        if snapshot := self._snapshots.take(key, deferred, joins):
            waiting[key] = snapshot.make
        return snapshot

    def _note_places(self, key: str, rows: int | None, positions: Tensor | None) -> None:
        if rows is None:
            self._places[key] = [max(places_of(1 if positions is None else len(positions), positions), default=0)]
        else:
            places = self._places.setdefault(key, [])
            places += places_of(rows - len(places), positions)

    def _warn_of_cut(self, key: str, kept: int, advice: str) -> None:
        self._messages.warn(f"{key!r} {self._limits.rows_notice(kept, advice)}", topic=(key, "cut"))


def _is_due(trainer: lightning.Trainer, every: int) -> bool:
    return (trainer.current_epoch + 1) % every == 0
