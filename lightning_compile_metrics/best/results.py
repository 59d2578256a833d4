"""What a `fit` leaves on the callback."""

import io
from dataclasses import dataclass, field

import torch

from ..artifacts.tables.plain import decoded, encoded
from ..artifacts.types import Artifact
from ..values.resume.monitors import BestMoment, Monitors, Record

MAX_SAVED_BYTES = 10_000_000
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
                key: packed if packed and len(packed) <= MAX_SAVED_BYTES else None
                for key, packed in moment["artifacts"].items()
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


def pack(artifact: Artifact) -> bytes:
    torch.save(encoded(artifact), stream := io.BytesIO())
    return stream.getvalue()


def unpack(packed: bytes) -> Artifact:
    return decoded(torch.load(io.BytesIO(packed), weights_only=True))
