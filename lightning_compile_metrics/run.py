"""Everything that exists only while a Trainer call runs. Neither the callback nor the module refers to it."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from . import checkpoint
from ._compat import lightning
from ._messages import Messages
from ._patch import Patches
from .artifacts.delivery import Delivery
from .artifacts.types import Artifact
from .best.best import Best
from .best.results import FitResults
from .compilation.compiler import Compiler
from .compilation.report.report import TargetReport
from .compilation.state_dict import load_either_form
from .options import Options
from .values.listener import Values
from .values.routing.class_names import ClassNames

RUNS: dict[lightning.Trainer, "Run"] = {}


@dataclass
class Outcome:
    """What Trainer calls leave on the callback. A run updates it in place."""

    compile_report: dict[str, TargetReport] = field(default_factory=dict)
    artifacts: dict[str, Artifact] = field(default_factory=dict)
    results: FitResults = field(default_factory=FitResults)
    parts: dict[str, object] = field(default_factory=dict)
    """What a checkpoint that is saved after `fit` stores, besides the results."""


class Run:
    """One call of `fit`, `validate`, `test` or `predict`. It builds the parts, and passes the hooks on to them.

    Where the gate for Lightning's loops is closed, the compiler is its only part.
    """

    def __init__(self, trainer: lightning.Trainer, options: Options, outcome: Outcome, follows_loops: bool) -> None:
        if trainer in RUNS and not lightning.is_within_its_own_call(trainer):
            RUNS[trainer].close()  # an exception has left it behind
        self.outcome, self._trainer, self._module = outcome, trainer, trainer.lightning_module
        messages = Messages(trainer.is_global_zero)
        self._entry, self._is_training = checkpoint.Entry(messages), False
        self._patches = patches = Patches()
        self.values: Values | None = None
        self.best: Best | None = None
        with ExitStack() as unless_built:
            unless_built.push(patches)
            for outer in list(RUNS.values()):
                outer.stand_aside(trainer, patches)
            RUNS[trainer] = self
            patches.callback(RUNS.pop, trainer)
            patches.wrap(self._module, "load_state_dict", partial(load_either_form, self._module))
            self.compiler = Compiler(trainer, options, messages)
            if follows_loops:
                class_names = ClassNames(options.class_names, trainer, messages)
                delivery = Delivery(trainer, messages, outcome.artifacts, class_names.of_masks)
                self.values = Values(trainer, options, class_names, delivery, messages, patches)
                if trainer.state.fn == "fit":
                    self.best = Best(
                        trainer,
                        options,
                        outcome.results,
                        self.values.training,
                        outcome.artifacts,
                        delivery,
                        messages,
                        patches,
                    )
            patches.callback(self.compiler.close)
            patches.callback(self._update_report)
            unless_built.pop_all()

    def begin_training(self) -> None:
        self._is_training = True
        if self.values and self.best:
            self.values.begin_training(self._entry)
            self.best.begin_training()

    def begin_stage(self) -> None:
        if self.values:
            self.values.loop.enter_stage()

    def end_epoch(self) -> None:
        self.compiler.end_pass()
        if self.best and self._trainer.training:
            self.best.end_steps()
        if self.values:
            self.values.loop.begin_epoch_end()
        self._update_report()

    def save_to(self, saved: dict[str, Any]) -> None:
        parts: dict[str, object] = {"compilation": self.compiler.saved()}
        if self.values and self.best:
            parts |= self.values.saved() | {"best": self.best.saved()}
        checkpoint.write(saved, parts)

    def load_from(self, saved: Mapping[str, Any]) -> None:
        if self._is_training:  # the Tuner undoes its trial steps
            return
        self._entry.read(saved)
        self.compiler.load(self._entry.parts.get("compilation"))
        if self.best:
            self.best.load(self._entry)

    def conclude(self) -> None:
        """Give the final warnings and reports. `values` closes the run later, after the module's own `teardown`."""
        self.compiler.conclude()
        self._update_report()
        if self.values:
            self.values.conclude()
        self._end()

    def fail(self) -> None:
        """`values` closes the run later, because the other callbacks' `on_exception` may save a checkpoint."""
        if self.values:
            self.values.loop.guard_exception_hooks()
        self._end()

    def stand_aside(self, trainer: lightning.Trainer, patches: Patches) -> None:
        """If one of its hooks has started a call of `trainer`, leave the module to that until `patches` closes."""
        if trainer is self._trainer:
            patches.callback(RUNS.__setitem__, trainer, self)
            patches.lift(self._patches)
        elif trainer.lightning_module is not self._module:
            return
        self.compiler.stand_aside(patches)
        if self.values:
            self.values.stand_aside(patches)

    def close(self) -> None:
        self._patches.close()

    def _end(self) -> None:
        with ExitStack() as unless_left_to_values:
            unless_left_to_values.push(self._patches)
            if self._is_training:
                self.outcome.parts = {"compilation": self.compiler.saved()}
            if self.values and self.best:
                with suppress(Exception):  # a device that has failed must not hide the run's own exception
                    self.outcome.parts["best_so_far"] = self.values.best_so_far()
                self.best.conclude()
            if self.values:
                unless_left_to_values.pop_all()

    def _update_report(self) -> None:
        self.outcome.compile_report.clear()
        self.outcome.compile_report.update(self.compiler.reports)
