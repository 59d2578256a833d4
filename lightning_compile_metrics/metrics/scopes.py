"""Keeps one metric's samples apart per stage and dataloader.

The metric's own attributes, its *live* state, hold what the user's `compute()` should see. Usually those are exactly
the samples of the current scope, and nothing more is stored. Only a scope whose samples differ from the live ones
gets a *shadow* state, which is updated alongside.
"""

from .._patch import Patches
from .unit import State, Unit, copied, has_updates, update_count

Scope = tuple[str, int | None]
"""A stage, "train" or "eval", and one of its dataloaders, or None for the whole stage."""

TRAIN: Scope = ("train", None)
LIVE: Scope = ("live", None)
_MIXED: Scope = ("eval", -1)  # training and validation samples together, as plain Lightning would have them


class Scopes:
    def __init__(self, unit: Unit, holds_old_samples: bool) -> None:
        self._unit = unit
        self._holds_samples = holds_old_samples
        self._same_as_live: set[Scope] = set()
        self._shadows: dict[Scope, State] = {}
        self._parked: State | None = None  # the live state of a training epoch that validation interrupted
        self._was_reset_in_eval = False
        self._read_in_eval: set[str] = set()  # whose samples the user has computed during validation
        self._spans_stages = False
        self._entered: tuple[Scope, ...] | None = None
        self._targets: list[State] = []
        self.inherited: list[State] = []
        """Training states of ranks that a resumed run no longer has, where they cannot be added to this rank's."""

    def enter(self, scopes: tuple[Scope, ...]) -> list[State]:
        """Prepare for an update that belongs to `scopes`. Returns the shadows that must get it too."""
        if scopes is not self._entered:
            self._set_apart(scopes)
            for scope in scopes:
                if scope in self._same_as_live or scope in self._shadows:
                    continue
                if self._holds_samples:
                    self._shadows[scope] = self._unit.fresh()
                else:
                    self._same_as_live.add(scope)
            self._holds_samples |= bool(scopes)
            self._targets = [self._shadows[scope] for scope in (*scopes, _MIXED) if scope in self._shadows]
            self._entered = scopes
        return self._targets

    def adopt(self, scopes: tuple[Scope, ...]) -> None:
        """Count what the metric holds already towards `scopes`."""
        if has_updates(self._unit.take()):
            self._holds_samples = False
            self.enter(scopes)

    def before_reset(self, scopes: tuple[Scope, ...]) -> None:
        """A reset clears the running stage and dataloader, and spares the others."""
        self._set_apart(scopes)
        for scope in (*scopes, _MIXED):
            self._forget(scope)
        self._was_reset_in_eval = bool(scopes) and TRAIN not in scopes
        self._holds_samples, self._entered = False, None

    def note_read(self, scopes: tuple[Scope, ...]) -> None:
        if scopes and TRAIN not in scopes:
            self._read_in_eval.add("train" if self.holds_training() else "eval")

    def close(self, stage: str, was_updated: bool, training_logs_it: bool) -> None:
        """End a stage. After validation, an interrupted training epoch gets its state back, as a rule."""
        if stage == "eval" and self._parked is not None:
            is_unread = was_updated and "eval" not in self._read_in_eval and has_updates(self._unit.take())
            if not self._was_reset_in_eval:
                self._unit.put(self._shadows[_MIXED])
                self._spans_stages = True  # nobody logs or resets it, so it is meant as a running total
            elif training_logs_it or (was_updated and not is_unread and "train" not in self._read_in_eval):
                self._unit.put(self._parked)
                self._holds_samples = True
            else:  # the user is done with the training samples, or has yet to read those of the validation
                self._forget(TRAIN)
            self._parked = None
        for scope in [scope for scope in (*self._same_as_live, *self._shadows) if scope[0] == stage]:
            self._forget(scope)
        self._was_reset_in_eval, self._read_in_eval, self._entered = False, set(), None

    def states(self, stage: str) -> dict[Scope, list[State]]:
        """The state of each scope of `stage`, and the live one. Scopes with the same samples get the same object."""
        live = self._unit.take()
        found = {scope: [live] for scope in (LIVE, *self._same_as_live) if scope[0] in (stage, LIVE[0])}
        found |= {scope: [state] for scope, state in self._shadows.items() if scope[0] == stage and scope != _MIXED}
        if TRAIN in found:
            found[TRAIN] += self.inherited
            found[LIVE] += self.inherited
        if not self._unit.has_samples(live):
            del found[LIVE]
        return found

    def holds_training(self) -> bool:
        """Whether the live state is that of an unfinished training epoch."""
        return self._parked is None and (TRAIN in self._same_as_live or TRAIN in self._shadows)

    def unfinished_training(self) -> tuple[list[State], State | None]:
        """The states of this training epoch, and the live one if that also holds earlier samples."""
        parts = self.states(TRAIN[0]).get(TRAIN, [])
        live = self._unit.take() if self._parked is None else self._parked
        return parts, live if parts and update_count(live) != update_count(parts[0]) else None

    def resume_training(self, parts: list[State], live_parts: list[State]) -> None:
        """Go on with a training epoch from the states that one or more ranks had reached."""
        self._forget(TRAIN)
        self._unit.put(self._joined(parts))
        self.inherited = [] if self._unit.is_additive else parts[1:]
        self._holds_samples, self._entered = False, None
        self.adopt((TRAIN,))
        if live_parts:
            self._set_apart(())
            self._unit.put(self._joined(live_parts))
            self._holds_samples, self._entered = True, None

    def undo_from_here(self, patches: Patches) -> None:
        """A metric that ends up reset stays so: the older samples were meant to go too."""
        state, held_samples = copied(self._unit.take()), self._holds_samples

        def undo() -> None:
            if self._unit.has_samples(self._unit.take()):
                self._unit.put(state)
                self._holds_samples = held_samples

        patches.callback(undo)

    def _joined(self, parts: list[State]) -> State:
        state = self._unit.fresh()
        if parts:
            state = [{**initial, **saved} for initial, saved in zip(state, parts[0], strict=True)]
        for part in parts[1:] if self._unit.is_additive else ():
            self._unit.add(state[0], part[0])
        return state

    def _set_apart(self, scopes: tuple[Scope, ...]) -> None:
        """Save the other scopes' samples from a change to the live state."""
        for scope in self._same_as_live - set(scopes):
            self._shadows[scope] = copied(self._unit.take())
        self._same_as_live &= set(scopes)
        if scopes and TRAIN not in scopes and self.holds_training() and not self._spans_stages:
            self._parked = self._unit.take()
            self._shadows[_MIXED] = copied(self._parked)
            self._unit.put(self._unit.fresh())
            self._holds_samples = False

    def _forget(self, scope: Scope) -> None:
        self._same_as_live.discard(scope)
        self._shadows.pop(scope, None)
        if scope == TRAIN:
            self.inherited = []
