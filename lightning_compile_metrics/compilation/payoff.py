"""`compile="auto"` and `only_if_faster`: whether a job is long enough to amortize compiling."""

import math
import statistics
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from .._compat import inductor, lightning
from ..options import Options
from .stage import StageDecision, State

_FIRST_DECISION, _LEAST_GAP = 4, 6
_LEAST_SAMPLES = 3
_MARGIN = 10
"""A stage is compiled if it takes this many times its compile time, so that a wrong guess costs a tenth at most."""
_DETERMINISTIC_STEPS = 100_000
"""From how many steps on a stage is compiled where no clock may decide."""
# The seconds that compiling a graph takes from an empty cache: at the least, and for each parameter tensor.
_INDUCTOR, _OTHER_BACKEND = (15.0, 0.4), (0.5, 0.02)


@dataclass
class Countdown:
    """Counts the steps that all ranks reach, up to the next decision. Decisions get rarer while nothing changes."""

    steps_left: int = _FIRST_DECISION
    gap: int = _FIRST_DECISION

    def is_over_after_step(self) -> bool:
        self.steps_left -= 1
        if self.steps_left > 0:
            return False
        self.gap = self.gap * 3 // 2
        self.steps_left = self.gap
        return True

    def hurry(self) -> None:
        self.steps_left = self.gap = _LEAST_GAP


class Payoff:
    """Weighs the time that a Trainer call will still spend in each stage against the time to compile it."""

    def __init__(
        self, trainer: lightning.Trainer, options: Options, stages: Mapping[str, StageDecision], main: str
    ) -> None:
        """`main` names the stage that the plan is about. Within `fit`, validation is in proportion to it."""
        self._trainer, self._options, self._stages, self._main = trainer, options, stages, main
        self._since, self._steps_since = 0.0, -2  # the first two steps are slow

    def end_step(self) -> None:
        """Of the main stage."""
        self._steps_since += 1
        if self._steps_since == 0:
            self._since = time.perf_counter()

    def is_long_job(self) -> bool:
        """Whether any graph could pay. The wait for data counts here, since leaving it out takes host-device syncs."""
        seconds = (time.perf_counter() - self._since) / self._steps_since if self._steps_since > 0 else 0.0
        return self._can_pay(self._steps_ahead(), seconds, [0])

    def changes(self, sizes: Collection[int]) -> dict[str, State]:
        """The stages whose state should change now. `sizes` holds the parameter tensors of each graph."""
        found: dict[str, State] = {}
        for name, stage in self._stages.items():
            if stage.state == "trial" and (outcome := stage.outcome_of_trial()) != "trial":
                found[name] = outcome
            elif stage.state == "eager" and len(stage.eager) >= _LEAST_SAMPLES and sizes:
                steps = self._steps_ahead() * stage.steps / self._stages[self._main].steps
                if self._can_pay(steps, statistics.median(stage.eager), sizes):
                    found[name] = "compiled" if torch.are_deterministic_algorithms_enabled() else "trial"
        return found

    def _can_pay(self, steps: float, seconds_per_step: float, sizes: Collection[int]) -> bool:
        if torch.are_deterministic_algorithms_enabled():
            return steps >= _DETERMINISTIC_STEPS
        least, each = _INDUCTOR if inductor.is_inductor(self._options.compile_kwargs) else _OTHER_BACKEND
        return steps * seconds_per_step >= _MARGIN * (least * len(sizes) + each * sum(sizes))

    def _steps_ahead(self) -> float:
        """Of the main stage: by the plan, if the job will keep to it. Otherwise as many as there have been."""
        trainer, done = self._trainer, self._stages[self._main].steps
        if self._main == "train":
            epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs - trainer.current_epoch
            planned = epochs * trainer.num_training_batches - trainer.fit_loop.batch_idx - 1
            # `max_steps` is only a limit for a stream, which may end first. `max_time` adds a Timer.
            may_end_early = math.isinf(planned) and math.isfinite(epochs)
            may_end_early |= bool(trainer.early_stopping_callbacks) or any(map(_is_time_limit, trainer.callbacks))
            if trainer.max_steps != -1:
                batches_per_step = (trainer.fit_loop.total_batch_idx + 1) / max(1, trainer.global_step)
                planned = min(planned, (trainer.max_steps - trainer.global_step) * batches_per_step)
        else:
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            planned = sum(trainer.num_predict_batches if trainer.predicting else batches) - done
            may_end_early = False
        return min(planned, done) if may_end_early or math.isinf(planned) else planned


def _is_time_limit(callback: object) -> bool:
    return getattr(callback, "time_remaining", lambda: None)() is not None
