"""Holds one stage's artifacts until the scalars that they were logged with go out."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from .._compat import lightning
from .._messages import Messages, summary
from ..options import Options
from .delivery import Delivery
from .foreign import is_instance
from .limits import Limits
from .media import figures
from .tables.columns import Columns
from .tables.growing import GrowingTable, RepeatedRow
from .tables.plain import decoded, encoded
from .tables.rows import Rows
from .tables.sources import Source
from .types import Artifact, copied

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Route(Protocol):
    """What the outbox reads of a `self.log` call: its name and options."""

    @property
    def hook(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def on_step(self) -> bool: ...
    @property
    def on_epoch(self) -> bool: ...
    @property
    def logger(self) -> bool: ...
    @property
    def rank_zero_only(self) -> bool: ...
    @property
    def in_batch(self) -> bool: ...
    def names(self, name: str, on_step: bool) -> tuple[str, str]: ...


@dataclass
class Deferred:
    """An artifact that is only looked at if a logger is going to record it."""

    view: Callable[[], Artifact | Source | Path]
    """Gives it without copying: the result shares the user's data."""
    figures: Sequence["Figure"] = ()
    """To be closed, whether it is recorded or not."""

    def is_table(self) -> bool:
        return isinstance(self.view(), Source)


class LastArtifact(NamedTuple):
    """The last artifact that a rank's batches have logged under a key, if it is not a table."""

    position: int
    """In the dataset, of that batch's last sample."""
    encoded: object


Share = Rows | LastArtifact
"""What one rank has under one key."""


class Outbox:
    """One stage's artifacts, from `log` or `log_rows` until `send`.

    Tables from batch hooks are joined over batches and ranks. Of any other artifact, the last one counts.
    """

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

        With `gathers`, artifacts other than tables count on every rank too, and not only on rank 0.
        """
        self._trainer, self._delivery, self._messages = trainer, delivery, messages
        is_due = (trainer.current_epoch + 1) % options.artifacts_every_n_epochs == 0
        is_due = is_due or once_per_run or trainer.state.fn != "fit"
        self.is_open = is_due and not trainer.sanity_checking and not lightning.is_trial_run(trainer)
        """Whether this stage sends artifacts at all. The same on every rank."""
        self._sends = self.is_open and trainer.is_global_zero
        self._gathers = gathers
        self._max_rows = options.max_rows
        self._for_step: dict[str, Artifact] = {}
        self._for_epoch: dict[str, Artifact] = {}
        self._rows: dict[str, Rows] = {}
        self._growing: dict[str, GrowingTable] = {}
        self._last: dict[str, LastArtifact] = {}
        self._offered: dict[str, Rows] = {}
        self._was_recorded: dict[str, bool] = {}
        self._has_recorded_a_step = False
        self._figures: list[Figure] = []

    def records_this_step(self) -> bool:
        return self._sends and (not self._trainer.training or lightning.records_this_training_step(self._trainer))

    def add(
        self,
        route: Route,
        deferred: Deferred,
        is_padding: bool,
        samples: Tensor | None = None,
        *,
        repeated_row: RepeatedRow = None,
    ) -> None:
        """Take a snapshot of a logged artifact, if it is going to be recorded. `samples` are the batch's indices.

        The epoch's table leaves out the `repeated_row`. The step's own table stays whole.
        """
        self._figures += deferred.figures
        if is_padding or not (route.logger and self.is_open):
            return
        on_step = route.on_step and self.records_this_step()
        if on_step:
            self._keep(route.names(route.name, True)[1], deferred, self._for_step)
        if not route.on_epoch:
            self._was_recorded[route.name] = on_step or self._was_recorded.get(route.name, False)
            return
        key = route.names(route.name, False)[1]
        # What a hook logs where Lightning takes no scalars is sent at once, except in `predict`.
        is_collected = route.in_batch and (self._gathers or lightning.may_log_scalars(self._trainer, route.hook))
        if is_collected and (self._sends or not route.rank_zero_only):
            with self._delivery.converting(key):
                self._add_from_batch(key, deferred.view(), samples, repeated_row)
        elif self._sends:
            self._keep(key, deferred, self._for_epoch)

    def add_results(self, route: Route, results: Mapping[str, Deferred], on_step: bool) -> None:
        """Take the artifacts in a metric's result."""
        for name, result in results.items():
            self._figures += result.figures
            if route.logger and self._sends:
                self._keep(route.names(name, on_step)[1], result, self._for_step if on_step else self._for_epoch)

    def add_rows(
        self,
        key: str,
        columns: Mapping[str, object],
        top_k: int | None,
        by: str | None,
        samples: Tensor | None,
        *,
        repeated_row: RepeatedRow = None,
    ) -> None:
        """Take the checked columns of a `log_rows` call."""
        source = Columns(columns)
        repeated = repeated_row(len(source)) if repeated_row else None
        try:
            self._rows_of(key, top_k, by).add(source, samples, 0, repeated)
        except AttributeError as error:  # from a private name of wandb
            self._messages.warn(f"{key!r} is not sent: {summary(error)}", topic=(key, "conversion"), any_rank=True)

    def end_batches(self) -> None:
        """Read the edits to tables that have grown, before an epoch-end hook can empty them."""
        self._read_edits()
        self._growing.clear()

    def offer(self) -> dict[str, Share]:
        """Take out what this rank has for `take_in`. It can be pickled."""
        self.end_batches()
        shares = self._rows | self._last
        self._offered = self._rows | self._offered
        self._rows, self._last = {}, {}
        return shares

    def take_in(self, by_rank: list[dict[str, Share]]) -> None:
        """Join the offers of all ranks, for the next `send` of the epoch."""
        if not self._sends:
            return
        for key in dict.fromkeys(key for offer in by_rank for key in offer):
            shares = [offer[key] for offer in by_rank if key in offer]
            if tables := [share for share in shares if isinstance(share, Rows)]:
                self._join(key, tables)
            else:
                last: Any = max(shares, key=attrgetter("position"))
                self._for_epoch.setdefault(key, decoded(last.encoded))

    def saved(self) -> dict[str, dict[str, object]]:
        """This rank's rows so far, for a checkpoint."""
        self._read_edits()
        return {key: rows.as_plain() for key, rows in self._rows.items()}

    def restore(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Add the rows that one rank has `saved`."""
        for key, plain in saved.items():
            rows = Rows.from_plain(plain, self._max_rows)
            if self._rows.setdefault(key, rows) is not rows:
                self._rows[key].merge(rows)

    def send(self, on_step: bool, step: int) -> None:
        """Hand the step's or the epoch's artifacts to the sinks."""
        waiting = self._for_step if on_step else self._for_epoch
        self._has_recorded_a_step |= on_step
        for key, was_recorded in self._was_recorded.items():
            if self._has_recorded_a_step and not (on_step or was_recorded):
                self._messages.warn(
                    f"{key!r} was not sent, because it was logged only on steps that loggers do not record. Log it "
                    "with `on_step=False, on_epoch=True`, or on the steps of `log_every_n_steps`."
                )
        for key in list(waiting):
            self._delivery.send(key, waiting.pop(key), step)
        self._delivery.attend()

    def tidy_up(self) -> None:
        """Close the logged figures, which pyplot would keep. The user's code is done with them by now."""
        while self._figures:
            figures.close(self._figures.pop())

    def _add_from_batch(self, key: str, view: Any, samples: Tensor | None, repeated_row: RepeatedRow) -> None:
        if isinstance(view, Source) and not is_instance(view.native, "wandb", "plot.CustomChart"):
            # A shuffled training epoch keeps the order of its steps.
            self._add_table(key, view, None if self._trainer.training else samples, repeated_row)
        elif self._gathers and self._trainer.world_size > 1:
            position = 0 if samples is None else max(samples.tolist(), default=0)
            self._last[key] = LastArtifact(position, encoded(self._snapshot(key, view)))
        elif self._sends:
            self._for_epoch[key] = self._snapshot(key, view)

    def _add_table(self, key: str, source: Source, samples: Tensor | None, repeated_row: RepeatedRow) -> None:
        table = self._growing.get(key)
        if table is None:
            table = GrowingTable(self._rows_of(key), source)
            table.adopt_restored_rows()
        elif not table.is_continued_by(source):
            table.read_edits()
            table = GrowingTable(table.rows, source)
        self._growing[key] = table
        table.update(source, samples, repeated_row)

    def _rows_of(self, key: str, top_k: int | None = None, by: str | None = None) -> Rows:
        if (rows := self._rows.get(key)) is None:
            rows = self._rows[key] = Rows(self._max_rows, top_k, by)
        if (rows.top_k, rows.by) != (top_k, by):
            raise ValueError(
                f"this epoch's earlier rows have top_k={rows.top_k} and by={rows.by!r}, but these have "
                f"top_k={top_k} and by={by!r}. Keep both arguments the same, or use another key."
            )
        return rows

    def _read_edits(self) -> None:
        for key, table in self._growing.items():
            with self._delivery.converting(key):
                table.read_edits()

    def _join(self, key: str, by_rank: list[Rows]) -> None:
        rows = self._offered.pop(key, by_rank[0])  # unlike its pickled copy, it has the wandb objects of its cells
        for other in by_rank[1:]:
            rows.merge(other)
        if key in self._for_epoch:
            self._messages.warn(
                f"{key!r} was logged both as rows of a table and as a whole artifact. Only the whole artifact is "
                "sent. Use two keys."
            )
        elif rows.names:
            with self._delivery.converting(key):
                self._for_epoch[key] = self._table(key, rows)

    def _keep(self, key: str, deferred: Deferred, waiting: dict[str, Artifact]) -> None:
        with self._delivery.converting(key):
            waiting[key] = self._snapshot(key, deferred.view())

    def _snapshot(self, key: str, view: Any) -> Artifact:
        """A copy of what is logged whole."""
        limits = Limits(self._max_rows)
        if isinstance(view, Path):
            return limits.read(view)
        if isinstance(view, Artifact):
            limits.check(view)
            return copied(view)
        rows = Rows(self._max_rows)
        rows.size = sys.maxsize  # a table that the user has built is meant whole
        rows.add(view, None)
        return self._table(key, rows)

    def _table(self, key: str, rows: Rows) -> Artifact:
        if notice := rows.notice:
            self._messages.warn(f"{key!r} {notice}", topic=(key, "cut"))
        return rows.table()
