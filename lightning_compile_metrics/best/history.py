"""The scalar values of the present moment, and the list of such records that is the callback's `history`."""

import numbers
from collections.abc import Iterable, Mapping

from torch import Tensor

from .._compat import lightning
from ..values.resume.monitors import Record


class CurrentValues:
    """Reads `callback_metrics`, without the values that earlier epochs have left there."""

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer = trainer
        self._epoch_of: dict[str, int] = {}
        self.before_resume: Record = {}
        """The checkpoint's record. Lightning does not restore `callback_metrics`."""

    def note(self, names: Iterable[str], epoch: int) -> None:
        self._epoch_of |= dict.fromkeys(names, epoch)

    def record(self) -> Record:
        epoch = self._trainer.current_epoch
        now: Record = {"epoch": epoch, "step": self._trainer.global_step}
        earlier = self.before_resume if self.before_resume.get("epoch") == epoch else {}
        values = numbers_of(lightning.stored(self._trainer, "callback"))
        return now | earlier | {name: values[name] for name in values if self._epoch_of.get(name, epoch) == epoch} | now


class History:
    """Appends a record for each validation, and for each epoch that has none."""

    def __init__(self, records: list[Record], values: CurrentValues) -> None:
        self._records, self._values = records, values
        self._is_open = False
        """Whether no step has run since the last record began. Hooks may still add to its values."""

    def begin_record(self) -> None:
        self._records.append(self._values.record())
        self._is_open = True

    def update(self, close: bool = False) -> None:
        if self._is_open:
            self._records[-1] |= self._values.record()
        self._is_open &= not close

    def end_training_epoch(self, epoch: int, training: Record) -> None:
        if not self._records or self._records[-1]["epoch"] != epoch:
            self.begin_record()
        self.update(close=True)
        for record in reversed(self._records):
            if record["epoch"] != epoch:
                break
            record |= training


def numbers_of(values: Mapping[str, object]) -> Record:
    """The real numbers, under plain names: a checkpoint can hold neither `np.str_` nor an enum."""
    found: Record = {}
    for name, value in values.items():
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if isinstance(name, str) and isinstance(number, numbers.Real):
            found[str.__str__(name)] = float(number)
    return found
