"""All values of the moment at which each monitor was best, as that monitor itself has judged."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping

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
        self._from_training_epochs: set[str] = set()
        self._last_training_epoch: int | None = None
        self.records: Records = {
            name: dict(record)
            for name, record in earlier.items()
            if name in self._judges and (self._judges[name].authority == 0 or self._scores[name] is not None)
        }

    def observe(self, reader: Monitor | None = None) -> None:
        """Note what has improved. `reader` has just acted, and if it keeps no score, its mode is the judge."""
        values = lightning.stored(self._trainer, "callback")
        for name, judge in self._judges.items():
            value, score = _number(values.get(name)), judge.best_score()
            if judge.authority == 0 and judge is reader and value is not None:
                known = self.records.get(name, {}).get(name)
                is_better = known is None or (value > known if judge.mode == "max" else value < known)
            else:
                is_better = score != self._scores[name] and score is not None
            self._scores[name] = score
            if is_better and (best := value if score is None else score) is not None and _is_a_value(best, value):
                self.records[name] = self._record(values) | {name: best}

    def end_training_epoch(self, values: Mapping[str, Tensor]) -> None:
        """A monitor that acts after validation comes before its epoch's training values."""
        self._from_training_epochs |= values.keys()
        self._last_training_epoch = self._trainer.current_epoch
        for name, record in self.records.items():
            if record["epoch"] == self._last_training_epoch:
                record |= _numbers(values, leaving_out=(name, "epoch", "step"))

    def _record(self, values: Mapping[str, object]) -> dict[str, float]:
        trainer = self._trainer
        is_early = self._last_training_epoch != trainer.current_epoch
        own = _numbers(values, leaving_out=self._from_training_epochs if is_early else ())
        return {"epoch": 0, "step": 0, **own} | {"epoch": trainer.current_epoch, "step": trainer.global_step}


def numbers_of(values: Mapping[str, object]) -> dict[str, float]:
    """Under plain names: a checkpoint can hold neither `np.str_` nor an enum."""
    return _numbers(values, ())


def _numbers(values: Mapping[str, object], leaving_out: Collection[str]) -> dict[str, float]:
    found = {
        name: _number(value) for name, value in values.items() if isinstance(name, str) and name not in leaving_out
    }
    return {str.__str__(name): number for name, number in found.items() if number is not None}


def _number(value: object) -> float | None:
    is_number = (
        value.numel() == 1 and not value.is_complex() if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    )
    return float(value.item() if isinstance(value, Tensor) else value) if is_number else None  # type: ignore[arg-type]


def _is_a_value(score: float, value: float | None) -> bool:
    """ModelCheckpoint keeps a NaN as the worst score there is."""
    return not math.isnan(score) and not (math.isinf(score) and score != value)
