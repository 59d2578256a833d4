"""Whether the steps of one stage run compiled, and what they take either way."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

State = Literal["eager", "trial", "compiled", "slower", "full"]
"""A stage begins as "eager" under "auto". It ends as "compiled", as "slower" compiled, or with too "full" a device."""

_TIMED_STEPS, _TRIAL_STEPS = 8, 64
"""Only the first steps in a state are timed, because timing causes host-device syncs."""
_UNSETTLED_STEPS = 2
_CLEAR, _LIKELY = 2.2, 1.6
"""In standard deviations of the rank-sum test. Four steps that are all slower than four others are clear."""


@dataclass
class StageDecision:
    """The decision for training, validation, test or prediction, with the times of its whole clean steps."""

    state: State
    steps: int = 0
    age: int = 0
    """The steps since compiling was allowed, or since the trial began."""
    eager: list[float] = field(default_factory=list)
    compiled: list[float] = field(default_factory=list)

    @property
    def is_timed(self) -> bool:
        return self.age < (_TRIAL_STEPS if self.state == "trial" else _TIMED_STEPS)

    @property
    def is_compiled(self) -> bool:
        """Of the next step. A trial alternates, so that sorted batches or a busy machine favour neither side."""
        if self.state != "trial":
            return self.state == "compiled"
        # The Thue-Morse sequence, since strict turns would fall into step with gradient accumulation. It depends
        # on the age alone, since ranks that shard a model must make their collectives in the same mode.
        return self.age <= _UNSETTLED_STEPS or not self.is_timed or self.age.bit_count() % 2 == 1

    def add_time(self, seconds: float) -> None:
        if self.age >= _UNSETTLED_STEPS:
            (self.compiled if self.is_compiled else self.eager).append(seconds)

    def outcome_of_trial(self) -> State:
        """Steps of varying length differ by more than compiling gains, so only a significant loss counts."""
        slower = 0.0
        if pairs := [(one > other) - (one < other) for one in self.compiled for other in self.eager]:
            slower = sum(pairs) / math.sqrt(len(pairs) * (len(self.compiled) + len(self.eager) + 1) / 3)
        if self.is_timed and abs(slower) < _CLEAR:
            return "trial"
        return "slower" if slower > _LIKELY else "compiled"


def typical(seconds: list[float]) -> float | None:
    return statistics.median(seconds) if seconds else None
