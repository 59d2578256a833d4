"""What a `fit` leaves on the callback."""

from dataclasses import dataclass, field

from ..epoch.resume.monitors import Monitors

Record = dict[str, float]
"""`epoch`, `step` and all scalar values of one moment."""


@dataclass
class FitResults:
    """The callback's `best` and `history`."""

    best: dict[str, Record] = field(default_factory=dict)
    history: list[Record] = field(default_factory=list)

    def saved(self) -> Monitors:
        """For a checkpoint that is saved after `fit`."""
        records = {name: dict(record) for name, record in self.best.items()}
        return Monitors(values={}, fresh_at={}, from_training=[], plateaus_due={}, best=records)
