"""One metric's samples, a row per stage and dataloader. docs/architecture.md lists the rules.

The metric's own attributes are the `LIVE` row. Scopes with the same samples share a
row, so as a rule there is only that one. A scope gets a row of its own when its samples come to differ.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...loop.position import LIVE, TRAIN, Scope
from .known import MAX_BATCHES, MAX_VALUES, values_in
from .unit import Repeatable, State, Unit, Unrepeatable, Update, update_count

_PARKED: Scope = ("parked", None)  # the live samples of a training epoch that validation has interrupted
_BOTH: Scope = ("both", None)  # those and the validation's, for a metric that turns out to be a running total
_MAX_REPEATABLE = 1 << 24
_CALL = 1 << 10  # what keeping a call costs beside its tensors


class Row:
    def __init__(self, state: State | None, has_samples: bool, is_lost: bool = False) -> None:
        self.state = state
        """None for the live row."""
        self.has_samples = has_samples
        self.is_lost = is_lost
        """Whether it could not be kept apart from the others."""
        self.waiting: list[Update] = []
        self.size = 0


class Samples(NamedTuple):
    scope: Scope
    row: Row
    inherited: list[State]


class StateTable:
    def __init__(self, unit: Unit, holds_old_samples: bool) -> None:
        self._unit = unit
        self._rows: dict[Scope, Row] = {LIVE: Row(None, holds_old_samples)}
        self._cleared: dict[Scope, Row] = {}
        """What a reset in an epoch-end hook took. Another rank may yet ask for it."""
        self._read_in_eval: set[str] = set()
        self.was_reset_in_a_dataloader = False
        """If so, the stage's row lacks the samples of the dataloaders before that one."""
        self._entered: tuple[Scope, ...] | None = None
        self._set_aside: list[Row] = []
        self._inherited: list[State] = []
        """Training states of ranks that a resumed run no longer has, where they cannot be added to this rank's."""

    def enter(self, scopes: tuple[Scope, ...]) -> list[Row]:
        """Prepare for an update that belongs to `scopes`. Returns the rows other than the live one that it reaches."""
        if scopes != self._entered:
            self._set_apart(scopes)
            if scopes and TRAIN not in scopes and self._holds_training() and not self._can_park():
                self._unit.note_mixed()
            live = self._rows[LIVE]
            if new := [scope for scope in scopes if scope not in self._rows]:
                self._rows.update(dict.fromkeys(new, self._new_row(self._unit.blank()) if live.has_samples else live))
            reached = {self._rows[scope]: None for scope in (LIVE, *scopes, _BOTH) if scope in self._rows}
            for row in reached if scopes else ():  # what a `setup` hook feeds it counts towards the first stage
                row.has_samples = True
            self._entered, self._set_aside = scopes, [row for row in reached if row is not live]
        return self._set_aside

    def reaches_only_live(self, scopes: tuple[Scope, ...]) -> bool:
        """Whether `enter` would have nothing to do, and nothing to return."""
        return scopes == self._entered and not self._set_aside

    def add(self, update: Update, is_logged: bool) -> None:
        """Bring the rows that `enter` returned along. That work waits, since a row may never be asked for."""
        for row in self._set_aside:
            if row.is_lost:
                continue
            row.waiting.append(update)
            if not isinstance(update, Repeatable):
                row.size += values_in(update)
                if row.size >= MAX_VALUES or len(row.waiting) >= MAX_BATCHES:
                    self._settle(row)
            elif (size := row.size + update.size + _CALL) < _MAX_REPEATABLE:
                row.size = size
            elif is_logged or self._unit.is_stock or row is self._rows.get(_BOTH):
                self._settle(row)
            else:
                row.waiting, row.is_lost = [], True

    def adopt(self, scopes: tuple[Scope, ...]) -> None:
        """Count what the metric holds already towards `scopes`."""
        self._rows[LIVE].has_samples, self._entered = False, None
        self.enter(scopes)

    def before_reset(self, scopes: tuple[Scope, ...], remembers: bool) -> None:
        """A reset clears the running stage and dataloader, and spares the others."""
        self._set_apart(scopes)
        live = self._rows[LIVE]
        if remembers and live.has_samples:
            copy = self._copy_of(live)
            self._cleared |= {
                s: copy if self._rows[s] is live else self._rows[s] for s in (LIVE, *scopes) if s in self._rows
            }
        self._forget(*scopes, _BOTH)
        self.was_reset_in_a_dataloader |= len(scopes) > 1
        self._rows[LIVE], self._entered = Row(None, False), None

    def note_read(self, scopes: tuple[Scope, ...]) -> None:
        if scopes and TRAIN not in scopes:
            self._read_in_eval.add("train" if self._holds_training() else "eval")

    def close(self, stage: str, was_updated: bool, training_logs_it: bool) -> None:
        """End a stage. After validation, an interrupted training epoch gets its samples back, as a rule."""
        if stage == "eval" and _PARKED in self._rows:
            is_unread = self._rows[LIVE].has_samples and "eval" not in self._read_in_eval
            if _BOTH in self._rows and self._settle(self._rows[_BOTH]):  # nobody has logged or reset it
                self._bring_in(self._rows[_BOTH])
            elif training_logs_it or (was_updated and not is_unread and "train" not in self._read_in_eval):
                self._bring_in(self._rows[_PARKED])
                self._forget(_BOTH)
            else:  # the user is done with the training samples, or has yet to read those of the validation
                self._forget(TRAIN, _BOTH)
            self._forget(_PARKED)
        self._forget(*[scope for scope in self._rows if scope[0] == stage])
        self._cleared, self._read_in_eval, self._entered = {}, set(), None
        self.was_reset_in_a_dataloader = False

    def samples(self, scopes: Sequence[Scope], or_cleared: bool = False) -> Samples | None:
        """Those of the first of `scopes` that has any."""
        for scope in scopes:
            row = self._rows.get(scope)
            if scope == LIVE and row and not row.has_samples and not self._unit.has_samples(self._unit.take()):
                row = None
            if row := row or (self._cleared.get(scope) if or_cleared else None):
                is_training = scope == TRAIN or (scope == LIVE and self._holds_training())
                return Samples(scope, row, self._inherited if is_training else [])
        return None

    def state_of(self, row: Row) -> State | None:
        """None if the row could not be kept apart. The live row's state is still the metric's."""
        if row.state is None:
            return self._unit.take()
        return row.state if self._settle(row) else None

    def unfinished_training(self) -> tuple[list[State], State | None]:
        """The states of this training epoch, and the live one if that also holds earlier samples."""
        row, live = self._rows.get(TRAIN), self._rows.get(_PARKED, self._rows[LIVE])
        if row is None or (state := self.state_of(row)) is None:
            return [], None
        whole = None if row is live else self.state_of(live)
        return [state, *self._inherited], whole if whole and update_count(whole) != update_count(state) else None

    def resume_training(self, parts: list[State], whole: State | None) -> None:
        """Go on with a training epoch from the states that one or more ranks had reached."""
        self._forget(TRAIN)
        self._unit.put(parts[0])
        self.adopt((TRAIN,))
        self._inherited = parts[1:]
        if whole is not None:
            self._set_apart(())
            self._unit.put(whole)
            self._entered = None

    def savepoint(self) -> Callable[[], None]:
        restore_unit, had_samples = self._unit.savepoint(), self._rows[LIVE].has_samples

        def restore() -> None:
            restore_unit()
            self._rows[LIVE].has_samples &= had_samples

        return restore

    def _holds_training(self) -> bool:
        return TRAIN in self._rows and _PARKED not in self._rows

    def _set_apart(self, scopes: tuple[Scope, ...]) -> None:
        """Save the other scopes' samples from a change to those of `scopes`."""
        rows = self._rows
        if scopes and TRAIN not in scopes and self._holds_training() and _BOTH not in rows and self._can_park():
            rows[_PARKED] = rows[_BOTH] = rows[LIVE]
            self._bring_in(Row(self._unit.blank(), False))
        changing = {scope for scope in (LIVE, _BOTH, *scopes) if scope in rows}
        for row in {rows[scope]: None for scope in changing}:
            if spared := [scope for scope in rows if rows[scope] is row and scope not in changing]:
                # The real objects stay with the metric, or with the samples that it will get back.
                moved = spared if row is rows[LIVE] else [scope for scope in changing if rows[scope] is row]
                rows.update(dict.fromkeys(moved, self._copy_of(row)))

    def _can_park(self) -> bool:
        unit = self._unit
        return unit.can_repeat() or (unit.can_be_copied() and unit.adds_up() and "sum" in unit.reductions[0].values())

    def _bring_in(self, row: Row) -> None:
        """Make `row` the live one."""
        assert row.state is not None
        self._rows[LIVE].state = self._unit.take()
        self._unit.put(row.state)
        self._rows[LIVE], row.state = row, None

    def _new_row(self, state: State) -> Row:
        return Row(state, False, not self._unit.can_be_copied())

    def _copy_of(self, row: Row) -> Row:
        copy = self._new_row(self._unit.copied(self._unit.take() if row.state is None else row.state))
        copy.has_samples, copy.waiting, copy.size = row.has_samples, list(row.waiting), row.size
        copy.is_lost |= row.is_lost
        return copy

    def _settle(self, row: Row) -> bool:
        if row.waiting and row.state is not None:
            waiting, row.waiting, row.size = row.waiting, [], 0
            try:
                row.state = self._unit.advanced(row.state, waiting)
            except Unrepeatable:
                row.is_lost = True
        return not row.is_lost

    def _forget(self, *scopes: Scope) -> None:
        for scope in scopes:
            self._rows.pop(scope, None)
        if TRAIN in scopes:
            self._inherited = []
