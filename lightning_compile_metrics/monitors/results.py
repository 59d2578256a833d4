"""What a `fit` leaves on the callback."""

from dataclasses import dataclass, field

from ..epoch.resume.monitors import BestMoment, Monitors, Record

MAX_SAVED_VALUES = 2**20
"""A larger artifact of a best moment is left out of checkpoints."""


@dataclass
class FitResults:
    """The callback's `best` and `history`. They hold no tensor, so they can leave a spawned process."""

    best: dict[str, Record] = field(default_factory=dict)
    moments: dict[str, BestMoment] = field(default_factory=dict)
    history: list[Record] = field(default_factory=list)

    def saved(self) -> Monitors:
        """A copy for a checkpoint. During `fit`, the caller adds the monitors' running state."""
        moments = {}
        for name, moment in self.moments.items():
            artifacts = {
                key: (size, packed if size <= MAX_SAVED_VALUES else None)
                for key, (size, packed) in moment["artifacts"].items()
            }
            moments[name] = moment | {"artifacts": artifacts}
        return Monitors(
            values={},
            latest={},
            fresh_at={},
            from_training=[],
            plateaus_due={},
            best={name: dict(record) for name, record in self.best.items()},
            moments=moments,
            history=list(map(dict, self.history)),
        )
