"""One metric's samples, in a row for each stage and dataloader. docs/architecture.md has the table of its rules.

The metric's attributes are the `LIVE` row. Scopes with the same samples share a row, so usually there is only that
one. A scope gets a row of its own when its samples come to differ.
"""

import copy
from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from typing import NamedTuple

from ..loop.position import LIVE, TRAIN, Scope
from .adapter import Content, MetricAdapter, Row, State, update_count

SET_ASIDE: Scope = ("set aside", None)
"""What the metric held when validation interrupted a training epoch."""
TOTAL: Scope = ("total", None)
"""Those samples and the validation's, in case the metric turns out to be a running total."""


class Phase(Enum):
    """How training and validation share one metric object."""

    DIRECT = "The metric holds all that it was given since its last reset"
    INTERRUPTED = "Validation has the metric, and the training samples are set aside"
    RUNNING_TOTAL = "Nobody logs or resets the metric, so training and validation both add to it"


class Computed(IntEnum):
    """Whose samples the user has computed during a validation. The higher value prevails."""

    NOTHING, VALIDATION, TRAINING = range(3)


class Samples(NamedTuple):
    """The row that holds a scope's samples, and the states of former ranks that belong with it."""

    scope: Scope
    row: Row
    inherited: Sequence[State]


class StateTable:
    """Decides which rows an update reaches, and what a reset and the end of a stage do to them."""

    def __init__(self, adapter: MetricAdapter, holds_old_samples: bool) -> None:
        self._adapter = adapter
        self._rows: dict[Scope, Row] = {LIVE: Row(None, Content.EXACT if holds_old_samples else Content.EMPTY)}
        self._phase, self._computed = Phase.DIRECT, Computed.NOTHING
        self._before_reset: dict[Scope, Row] = {}
        """What a reset in an epoch-end hook has cleared. Another rank may yet ask for it."""
        self.was_reset_in_a_dataloader = False
        """If so, the stage's row lacks the samples of the earlier dataloaders."""
        self._reached: dict[tuple[Scope, ...], list[Row]] = {}
        """The latest result of `enter`."""

    @property
    def live(self) -> Row:
        return self._rows[LIVE]

    def enter(self, scopes: tuple[Scope, ...], is_logged: bool = False) -> list[Row]:
        """Prepare for an update that belongs to `scopes`. Returns the rows other than the live one that it reaches."""
        if (others := self._reached.get(scopes)) is not None:
            return others
        self._interrupt_training(scopes, keeps_total=not is_logged)
        self._separate(scopes)
        rows, live = self._rows, self.live
        unseen = live if live.content is Content.EMPTY else self.copy_of(Row([]))
        reached = {rows.setdefault(scope, unseen): None for scope in (LIVE, *scopes)}
        if TOTAL in rows:
            reached[rows[TOTAL]] = None
        for row in reached:
            if scopes and row.content is Content.EMPTY:  # what a `setup` hook feeds it counts towards the first stage
                row.content = Content.EXACT
        self._reached = {scopes: [row for row in reached if row is not live]}
        return self._reached[scopes]

    def give_up(self, scopes: tuple[Scope, ...]) -> None:
        """Stop counting in the running dataloader's row, if that has begun to differ from all others."""
        if len(scopes) > 1 and (row := self._rows[scopes[1]]).state and row is not self._rows[scopes[0]]:
            row.content = Content.UNKNOWN

    def adopt(self, scopes: tuple[Scope, ...]) -> None:
        """Count what the metric holds already towards `scopes`."""
        self.live.content, self._reached = Content.EMPTY, {}
        self.enter(scopes)

    def before_reset(self, scopes: tuple[Scope, ...], remembers: bool) -> None:
        """A reset clears the running stage and dataloader, and spares the others."""
        self._interrupt_training(scopes, keeps_total=False)
        self._separate(scopes)
        rows = self._rows
        cleared = {scope: rows.pop(scope) for scope in (LIVE, *scopes) if scope in rows}
        if remembers and (live := cleared[LIVE]).content is not Content.EMPTY:
            saved = self.copy_of(live)
            self._before_reset |= {scope: saved if row is live else row for scope, row in cleared.items()}
        rows.pop(TOTAL, None)
        if self._phase is Phase.RUNNING_TOTAL:
            self._phase = Phase.DIRECT
        self.was_reset_in_a_dataloader |= len(scopes) > 1
        rows[LIVE], self._reached = Row(None), {}

    def note_compute(self, scopes: tuple[Scope, ...]) -> None:
        if scopes and TRAIN not in scopes:
            self._computed = max(self._computed, Computed.TRAINING if self._holds_training() else Computed.VALIDATION)

    def close(self, stage: str, was_updated: bool, training_logs_it: bool) -> None:
        """End a stage. After validation, an interrupted training epoch usually gets its samples back."""
        rows = self._rows
        if was_updated and rows[LIVE].content is not Content.EMPTY:
            rows.get(TOTAL, rows[LIVE]).closed_stages |= {stage}
        if stage == "eval" and self._phase is Phase.INTERRUPTED:
            set_aside, total, self._phase = rows.pop(SET_ASIDE), rows.pop(TOTAL, None), Phase.DIRECT
            is_unread = self.live.content is not Content.EMPTY and self._computed is Computed.NOTHING
            if total is not None and total.content is not Content.UNKNOWN:
                self._phase = Phase.RUNNING_TOTAL
                self._make_live(total)
            elif training_logs_it or (was_updated and not is_unread and self._computed is not Computed.TRAINING):
                self._make_live(set_aside)
            else:  # the user is done with the training samples, or has yet to read those of the validation
                rows.pop(TRAIN, None)
        self._rows = {scope: row for scope, row in rows.items() if scope[0] != stage}
        self._before_reset, self._computed, self._reached = {}, Computed.NOTHING, {}
        self.was_reset_in_a_dataloader = False

    def samples(self, scopes: Sequence[Scope], or_cleared: bool = False) -> Samples | None:
        """Those of the first of `scopes` that has any."""
        for scope in scopes:
            row = self._rows.get(scope)
            if (
                scope == LIVE
                and row
                and row.content is Content.EMPTY
                and not self._adapter.has_samples(self._adapter.take())
            ):
                row = None
            if row := row or (self._before_reset.get(scope) if or_cleared else None):
                is_training = TRAIN in self._rows and (scope == TRAIN or (scope == LIVE and self._holds_training()))
                return Samples(scope, row, self._rows[TRAIN].inherited if is_training else ())
        return None

    def state_of(self, row: Row) -> State | None:
        """None if the row is unknown. The live row's state shares its tensors with the metric."""
        if row.state is None:
            return self._adapter.take()
        return None if row.content is Content.UNKNOWN else self._adapter.state_of(row)

    def copy_of(self, row: Row) -> Row:
        twin, state = copy.copy(row), self._adapter.take() if row.state is None else row.state
        twin.state, twin.waiting = state and self._adapter.copied(state), list(row.waiting)
        if not self._adapter.can_be_copied():
            twin.content = Content.UNKNOWN
        return twin

    def unfinished_training(self) -> tuple[list[State], State | None]:
        """The states of this training epoch, and the live one if that also holds earlier samples."""
        row, live = self._rows.get(TRAIN), self._rows.get(SET_ASIDE, self.live)
        if row is None or (state := self.state_of(row)) is None:
            return [], None
        whole = None if row is live else self.state_of(live)
        return [state, *row.inherited], whole if whole and update_count(whole) != update_count(state) else None

    def resume_training(self, parts: list[State], whole: State | None) -> None:
        """Go on with a training epoch from the states that one or more ranks had reached."""
        self._rows.pop(TRAIN, None)
        self._adapter.put(parts[0])
        self.adopt((TRAIN,))
        self._rows[TRAIN].inherited = parts[1:]
        if whole is not None:
            self._separate(())
            self._adapter.put(whole)
            self._reached = {}

    def savepoint(self) -> Callable[[], None]:
        """Returns a function that takes back the samples that have come in since."""
        restore_adapter, earlier = self._adapter.savepoint(), self.live.content

        def restore() -> None:
            restore_adapter()
            self.live.closed_stages = frozenset()
            if earlier is Content.EMPTY:
                self.live.content = earlier

        return restore

    def _holds_training(self) -> bool:
        return TRAIN in self._rows and self._phase is not Phase.INTERRUPTED

    def _interrupt_training(self, scopes: tuple[Scope, ...], keeps_total: bool) -> None:
        """Give validation an empty metric, if it is about to change one that holds a training epoch."""
        rows, adapter = self._rows, self._adapter
        if not scopes or TRAIN in scopes or TRAIN not in rows or self._phase is not Phase.DIRECT:
            return
        if not adapter.can_be_copied() or (keeps_total and not adapter.can_count_twice()):
            adapter.note_mixed()
            return
        self._phase, rows[SET_ASIDE] = Phase.INTERRUPTED, self.live
        if keeps_total:
            rows[TOTAL] = self.copy_of(self.live)
        self._make_live(Row([]))

    def _separate(self, scopes: tuple[Scope, ...]) -> None:
        """Copy the rows that `scopes` are about to change, for the other scopes that share them."""
        rows, changing = self._rows, (LIVE, *scopes)
        for row in {rows[scope]: None for scope in changing if scope in rows}:
            if spared := [scope for scope in rows if rows[scope] is row and scope not in changing]:
                rows.update(dict.fromkeys(spared, self.copy_of(row)))

    def _make_live(self, row: Row) -> None:
        state, self.live.state = self._adapter.state_of(row), self._adapter.take()
        self._adapter.put(state)
        self._rows[LIVE], row.state = row, None
