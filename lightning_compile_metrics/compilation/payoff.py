"""`compile="auto"` and `only_if_faster`: when compiling can pay, and when to go back to eager mode."""

import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Mapping
from typing import TypeVar

import torch

from .._compat import lightning
from ..options import Options
from .call import CompiledCall
from .timing import Workload

Changes = TypeVar("Changes")
_FIRST_DECISION, _STEPS_BETWEEN_DECISIONS = 4, 6
_LEAST_SAMPLES = 4
_MARGIN = 10
"""Work is compiled if it takes this many times its compile time, so that a wrong guess costs a tenth at most."""
_DETERMINISTIC_STEPS = 100_000
"""From how many steps on work is compiled where no clock may decide."""
# The seconds that compiling a graph takes from an empty cache: at the least, and for each parameter tensor.
_INDUCTOR, _OTHER_BACKEND, _FROM_CACHE_FILE = (15.0, 0.4), (0.5, 0.02), (1.5, 0.03)


class Payoff:
    """Decides between steps what is compiled. Rank 0's timings count for all ranks.

    Until `is_long_job`, it only counts steps. From then on the calls are timed, and `choose` switches them.
    """

    def __init__(self, trainer: lightning.Trainer, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._is_fit = trainer.state.fn == "fit"
        self._step_ends: deque[float] = deque(maxlen=10)
        self._all_steps = self._steps = self._optimizer_steps = 0
        """`_steps` leaves out the validation within `fit`."""
        self._global_step = 0
        self._has_met_other_ranks = False
        self._shared_steps, self._next_decision = 0, _FIRST_DECISION
        """Steps that every rank is known to reach."""

    def begin_step(self) -> None:
        self._global_step, self._has_met_other_ranks = self._trainer.global_step, False

    def begin_backward(self) -> None:
        """Ranks may differ in their batches and optimizer steps, but they reduce their gradients together."""
        self._has_met_other_ranks |= getattr(self._trainer.strategy.model, "require_backward_grad_sync", True)

    def end_step(self) -> bool:
        """Whether a decision is due. Decisions get rarer as the job goes on."""
        trainer = self._trainer
        self._step_ends.append(time.perf_counter())
        self._all_steps += 1
        if self._is_fit and not trainer.training:
            return False
        self._steps += 1
        self._optimizer_steps += trainer.global_step - self._global_step
        self._shared_steps += trainer.world_size == 1 or self._has_met_other_ranks
        if self._shared_steps < self._next_decision:
            return False
        self._next_decision += max(_STEPS_BETWEEN_DECISIONS, self._next_decision // 2)
        return True

    def is_long_job(self) -> bool:
        """Whether whole steps take long enough to amortize the smallest graph."""
        seconds = statistics.median(end - start for start, end in itertools.pairwise(self._step_ends))
        cost = self._compile_seconds(0, has_cached_code=bool(self._options.compile_cache))
        return self._agreed(_can_pay(self._steps_ahead(), seconds, cost))

    def choose(self, sizes: Mapping[CompiledCall, int], has_cached_code: bool) -> None:
        """Switch workloads between eager and compiled. `sizes` holds each call's number of parameter tensors."""
        workloads, switches = {}, {}
        for call, size in sizes.items():
            for key, workload in call.workloads.items():
                workloads[call.name, key] = workload
                if call.has_fallen_back or min(len(workload.eager), len(workload.samples)) < _LEAST_SAMPLES:
                    continue
                steps = self._steps_ahead() * workload.steps / call.workloads.steps
                if _should_switch(workload, steps, self._compile_seconds(size, has_cached_code)):
                    switches[call.name, key] = not workload.is_compiled
        for name, is_compiled in self._agreed(switches).items():
            if name in workloads:
                workloads[name].is_compiled = is_compiled

    def _agreed(self, changes: Changes) -> Changes:
        """Rank 0's changes. The next decision follows soon after any."""
        changes = self._trainer.strategy.broadcast(changes)
        if changes:
            self._next_decision = self._shared_steps + _STEPS_BETWEEN_DECISIONS
        return changes

    def _compile_seconds(self, tensors: int, has_cached_code: bool) -> float:
        is_inductor = (self._options.compile_kwargs or {}).get("backend") in (None, "inductor")
        least, each = _FROM_CACHE_FILE if has_cached_code else _INDUCTOR
        if not is_inductor:
            least, each = _OTHER_BACKEND
        return least + each * tensors

    def _steps_ahead(self) -> float:
        """By the plan, if the job will keep to it. Otherwise as many as there have been."""
        trainer = self._trainer
        if self._is_fit:
            epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs - trainer.current_epoch
            planned = epochs * trainer.num_training_batches - trainer.fit_loop.batch_idx - 1
            # `max_steps` is only a limit for a stream, which may end first. `max_time` adds a Timer.
            may_end_early = math.isinf(planned) and math.isfinite(epochs)
            may_end_early |= bool(trainer.early_stopping_callbacks) or any(map(_is_time_limit, trainer.callbacks))
            if trainer.max_steps != -1:
                batches_per_step = self._steps / max(1, self._optimizer_steps)
                planned = min(planned, (trainer.max_steps - trainer.global_step) * batches_per_step)
        else:
            batches = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            planned = sum(trainer.num_predict_batches if trainer.predicting else batches) - self._steps
            may_end_early = False
        if may_end_early or math.isinf(planned):
            planned = min(planned, self._steps)
        return planned * self._all_steps / self._steps


def _is_time_limit(callback: object) -> bool:
    return getattr(callback, "time_remaining", lambda: None)() is not None


def _should_switch(workload: Workload, steps_ahead: float, compile_seconds: float) -> bool:
    eager = statistics.median(workload.eager)
    if workload.is_compiled:
        return not torch.are_deterministic_algorithms_enabled() and statistics.median(workload.compiled) > eager
    graphs = 2 if workload.has_varying_shapes else 1
    return not workload.compiled and _can_pay(steps_ahead, eager, graphs * compile_seconds)


def _can_pay(steps: float, seconds_per_step: float, compile_seconds: float) -> bool:
    if torch.are_deterministic_algorithms_enabled():
        return steps >= _DETERMINISTIC_STEPS
    return steps * seconds_per_step >= _MARGIN * compile_seconds
