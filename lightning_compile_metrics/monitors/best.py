"""All values of the moment at which each monitor was best, as that monitor itself has judged."""

import math
import numbers
from collections.abc import Iterable, Mapping

from torch import Tensor

from .._compat import lightning
from .monitor import Monitor

Records = dict[str, dict[str, float]]


class Best:
    def __init__(self, trainer: lightning.Trainer, monitors: Iterable[Monitor], earlier: Records) -> None:
        self._trainer = trainer
        # Of several monitors of one name, the one that keeps the weights is asked.
        self._judges = {own.name: own for own in sorted(monitors, key=lambda own: own.authority)}
        self._scores = {name: judge.best_score() for name, judge in self._judges.items()}
        self._epoch_of: dict[str, int] = {}
        self.records: Records = {
            name: dict(earlier[name])
            for name, judge in self._judges.items()
            if name in earlier and (self._scores[name] is not None if judge.authority else trainer.global_step)
        }

    def note(self, names: Iterable[str]) -> None:
        """These have a value from the running epoch."""
        self._epoch_of |= dict.fromkeys(names, self._trainer.current_epoch)

    def _current(self) -> dict[str, float]:
        """`callback_metrics`, without what earlier epochs have left there."""
        epoch, values = self._trainer.current_epoch, numbers_of(lightning.stored(self._trainer, "callback"))
        return {name: value for name, value in values.items() if self._epoch_of.get(name, epoch) == epoch}

    def observe(self, reader: Monitor | None = None, moment: dict[str, float] | None = None) -> None:
        """Note what has improved. `reader` has just acted: now, or on the values of an earlier `moment`."""
        trainer = self._trainer
        for name, judge in self._judges.items():
            value, score = _number(lightning.stored(trainer, "callback").get(name)), judge.best_score()
            best = score if score != self._scores[name] else None
            if best is None and judge is reader and value is not None and judge.leaves_unjudged(value):
                known = self.records.get(name, {}).get(name)
                best = value if known is None or judge.prefers(value, known) else None
            self._scores[name] = score
            if best is not None and _is_a_value(best, value):
                now = {"epoch": trainer.current_epoch, "step": trainer.global_step}
                self.records[name] = (moment or now | self._current() | now) | {name: best}

    def end_training_epoch(self, values: Mapping[str, Tensor]) -> None:
        """A monitor that acts after validation comes before its epoch's training values."""
        for name, record in self.records.items():
            if record["epoch"] == self._trainer.current_epoch:
                record |= {own: v for own, v in numbers_of(values).items() if own not in (name, "epoch", "step")}


def numbers_of(values: Mapping[str, object]) -> dict[str, float]:
    """Under plain names: a checkpoint can hold neither `np.str_` nor an enum."""
    found = {name: _number(value) for name, value in values.items() if isinstance(name, str)}
    return {str.__str__(name): number for name, number in found.items() if number is not None}


def _number(value: object) -> float | None:
    is_number = (
        value.numel() == 1 and not value.is_complex() if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    )
    return float(value.item() if isinstance(value, Tensor) else value) if is_number else None  # type: ignore[arg-type]


def _is_a_value(score: float, value: float | None) -> bool:
    """ModelCheckpoint keeps a NaN as the worst score there is."""
    return not math.isnan(score) and not (math.isinf(score) and score != value)
