"""What a `fit` leaves on the callback, and its form in a checkpoint."""

import gzip
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..checkpoint import as_tensor
from ..monitor import Record

MAX_SAVED_BYTES = 10_000_000
"""A larger artifact of a best moment is left out of checkpoints."""


@dataclass
class Moment:
    """The moment at which a monitored name was best."""

    record: Record
    logger_step: int
    """The step at which the loggers have its values."""
    file: str = ""
    """The checkpoint that holds its weights, if there is one."""
    artifacts: dict[str, bytes] = field(default_factory=dict)
    """By key: the `encoded` artifact, packed."""


class FitResults:
    """The best moments and the history of one module's training, over all the `fit` calls that have continued it."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, module: object) -> None:
        self.module_id, self.epoch = id(module), 0
        """Whose results these are, and the epoch in which its latest `fit` ended."""
        self.moments: dict[str, Moment] = {}
        self.history: list[Record] = []
        self._lines: list[bytes] = []
        """The first records as compressed JSON, so that a checkpoint's cost does not grow with the history."""

    def amend(self, index: int, values: Record) -> None:
        self.history[index] |= values
        del self._lines[index:]

    def saved(self) -> dict[str, object]:
        moments = {}
        for name, moment in self.moments.items():
            artifacts = {key: packed for key, packed in moment.artifacts.items() if len(packed) <= MAX_SAVED_BYTES}
            moments[name] = vars(moment) | {"artifacts": artifacts}
        for record in self.history[len(self._lines) :]:
            self._lines.append(gzip.compress(f"{json.dumps(record)}\n".encode(), mtime=0))
        return {"moments": moments, "history": as_tensor(b"".join(self._lines))}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.history = list(map(json.loads, gzip.decompress(saved["history"].cpu().numpy()).splitlines()))
        for name, moment in saved["moments"].items():
            artifacts = {key: packed for key, packed in moment["artifacts"].items() if packed}  # format 3 has None
            self.moments[name] = Moment(dict(moment["record"]), moment["logger_step"], moment["file"], artifacts)
