"""When each stage of a Trainer call runs compiled. All ranks decide alike, and a checkpoint keeps the decision."""

import time
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import torch

from .._compat import inductor, lightning
from .._devices import abilities
from ..options import STAGES, Options
from .payoff import Countdown, Payoff
from .room import Room
from .stage import StageDecision

_WHY_EAGER = {
    "eager": "the job spends too little time in it to amortize compiling",
    "slower": "it was slower compiled",
    "full": "its eager steps leave too little memory to verify compiled code, or to fall back from it",
}


class Decision:
    """Counts and times whole steps, from one batch hook to the other, which leaves out the wait for data.

    Under "auto", `count_step` says when to ask `is_long_job`, and after a yes to that, when to call `choose`. Both are
    collectives. They are due only after a step in which the ranks have reduced their gradients together, so all ranks
    reach them, whatever the lengths of their epochs.
    """

    def __init__(self, trainer: lightning.Trainer, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self.stages = {name: StageDecision("eager" if options.only_if_faster else "compiled") for name in STAGES}
        function = getattr(trainer.state.fn, "value", "")
        self._main = "train" if function == "fit" else function
        self._payoff, self._countdown = Payoff(trainer, options, self.stages, self._main), Countdown()
        self._room = Room(trainer)
        self._is_asynchronous = abilities(trainer.strategy.root_device).has_generator
        self._started: float | None = None
        self._is_alone = self._has_met_all_ranks = trainer.world_size == 1

    @property
    def why_eager(self) -> str | None:
        """None if any stage is compiled."""
        states = [self.stages[name].state for name in self._options.compile_stages]
        if "trial" in states or "compiled" in states:
            return None
        return _WHY_EAGER[next((state for state in states if state != "eager"), "eager")]

    def start_clock(self, is_timed: bool) -> None:
        """On an accelerator, timing causes host-device syncs, which only a decision is worth."""
        may_time = self._options.only_if_faster or not self._is_asynchronous
        self._started = self._now() if is_timed and may_time else None

    def begin_backward(self) -> None:
        if self._started is not None:
            self._room.look()
        if not self._has_met_all_ranks:
            self._has_met_all_ranks = getattr(self._trainer.strategy.model, "require_backward_grad_sync", True)

    def stop_clock(self, stage: StageDecision, is_clean: bool) -> None:
        if self._started is not None and is_clean:
            stage.add_time(self._now() - self._started)
            self._room.look()
        self._started = None
        stage.age += 1

    def count_step(self, stage: str) -> bool:
        """Count a step that has ended, and say whether a decision follows it."""
        self.stages[stage].steps += 1
        if stage != self._main:
            return False
        self._payoff.end_step()
        is_shared, self._has_met_all_ranks = self._has_met_all_ranks, self._is_alone
        return is_shared and self._countdown.is_over_after_step()

    def is_long_job(self) -> bool:
        if is_long := self._trainer.strategy.broadcast(self._payoff.is_long_job()):
            self._countdown.hurry()
        return is_long

    def choose(self, sizes: Collection[int]) -> None:
        """Rank 0's times count, and every rank's memory. `sizes` holds the parameter tensors of each graph."""
        strategy = self._trainer.strategy
        for name, state in strategy.broadcast(self._payoff.changes(sizes)).items():
            stage = self.stages[name]
            has_cuda_graphs = inductor.wants_cuda_graphs(self._options.compile_kwargs)
            if stage.state == "eager" and not strategy.reduce_boolean_decision(self._room.is_enough(has_cuda_graphs)):
                stage.state = "full"
            elif state == "trial":
                self.stages[name] = StageDecision(state, stage.steps)
            else:
                stage.state = state
            self._countdown.hurry()
        if self.stages[self._main].state == "trial":
            self._countdown.hurry()

    def saved(self) -> dict[str, Any]:
        return {"stages": {name: asdict(stage) for name, stage in self.stages.items()}, **asdict(self._countdown)}

    def load(self, stages: dict[str, Any], **countdown: int) -> None:
        self._countdown = Countdown(**countdown)
        self.stages.update({name: StageDecision(**stages[name]) for name in STAGES})

    def _now(self) -> float:
        if self._is_asynchronous:
            torch.accelerator.synchronize(self._trainer.strategy.root_device)
        return time.perf_counter()
