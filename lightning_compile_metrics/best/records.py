"""Records of `epoch`, `step` and all scalar values, and the list of them that is the callback's `history`."""

from typing import Protocol

from torch import Tensor

from .._compat import lightning
from ..monitor import Record, numbers_of
from .results import FitResults


class Training(Protocol):
    """What `callback_metrics` cannot tell about training."""

    is_wanted: bool
    is_recorded: bool
    """Set once a record holds the steps so far."""
    of_epoch: Record
    """The values of a training epoch that has just ended."""

    @property
    def ranks_are_apart(self) -> bool:
        """Whether this rank has ended an epoch at a step at which the others have not."""

    def of_steps(self) -> Record:
        """The values that are logged per step, over all steps since the last record."""


class Records:
    """Reads `callback_metrics`, and keeps a record for each validation and for each epoch that has none."""

    def __init__(self, trainer: lightning.Trainer, results: FitResults, training: Training, keeps: bool) -> None:
        self._trainer, self._results, self._training, self._keeps = trainer, results, training, keeps
        self.from_training: set[str] = set()
        self.latest: Record = {}
        """From a checkpoint too, since Lightning does not restore `callback_metrics`."""
        self._recorded_epoch = -1
        self._epoch = 0
        self._left_over: dict[str, object] = {}

    def begin_epoch(self) -> None:
        """What is in `callback_metrics` now stays out of the records, until it is logged again."""
        self._epoch, self._left_over = self._trainer.current_epoch, dict(lightning.stored(self._trainer, "callback"))

    def add(self) -> None:
        if self._keeps:
            self._results.history.append({"epoch": self._epoch, "step": self._trainer.global_step})
        self._recorded_epoch, self._training.is_recorded = self._epoch, True
        self.update()

    def end_steps(self) -> None:
        last = self._results.history[-1]["epoch"] if self._results.history else self._recorded_epoch
        if last != self._epoch:
            self.add()

    def update(self) -> None:
        """The present moment's record. Those of its epoch get the training values that came after them."""
        history, training = self._results.history, self._training
        position: Record = {"epoch": self._epoch, "step": self._trainer.global_step}
        shown = lightning.stored(self._trainer, "callback").items()
        fresh = {name: v for name, v in shown if not (isinstance(v, Tensor) and v is self._left_over.get(name))}
        trained = training.of_steps() | training.of_epoch
        self.from_training.update(trained)
        earlier = self.latest if self.latest.get("epoch") == self._epoch else {}
        self.latest = position | earlier | numbers_of(fresh) | trained | position
        if history and position.items() <= history[-1].items():
            self._results.amend(len(history) - 1, self.latest)
        if training.of_epoch:
            for index in reversed(range(len(history))):
                if history[index]["epoch"] != self._epoch:
                    break
                self._results.amend(index, training.of_epoch)
            for name, moment in self._results.moments.items():
                if moment.record["epoch"] == self._epoch:
                    moment.record |= training.of_epoch | {name: moment.record[name]}
