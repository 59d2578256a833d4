"""Watches the monitors of one `fit`: all ranks read one value, which belongs to the current weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat import lightning
from ..._messages import Messages
from ..._patch import Patches
from ...monitor import Monitor, find_monitors, numbers_of
from ..stage import ReadValue, Stage
from ..sync.transport import Transport
from .advice import Advice
from .agreement import Agreement
from .freshness import Freshness
from .names import watched_names
from .plateau import Plateaus


class MonitorWatcher:
    """Wraps the monitors' reads for one `fit`, and passes the loop's events on to the other parts of this folder."""

    def __init__(self, trainer: lightning.Trainer, transport: Transport, messages: Messages, patches: Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._freshness = Freshness(trainer, messages)
        self._advice, self._agreement = Advice(trainer, messages), Agreement(trainer, transport)
        self._plateaus = Plateaus(trainer, [], self._freshness)
        self._monitors: list[Monitor] = []
        self._watched: list[str] = []
        """What monitors and checkpoint file names refer to."""
        self._postponed: dict[int, Callable[[], None]] = {}
        self._steps_seen = 0

    def start(self) -> None:
        """At the start of training, when schedulers exist and a checkpoint is restored."""
        trainer, patches = self._trainer, self._patches
        self._monitors, self._watched = list(find_monitors(trainer)), watched_names(trainer)
        self._plateaus = Plateaus(trainer, self._monitors, self._freshness)
        for monitor in self._monitors:
            for method, fetches, acts in lightning.methods_that_read(monitor.owner):
                patches.wrap(monitor.owner, method, partial(self._let_read, monitor, fetches, acts))
            if monitor.is_checkpoint:
                patches.wrap(monitor.owner, "on_train_batch_end", partial(self._save_or_postpone, monitor))
                patches.wrap(monitor.owner, "on_validation_end", partial(self._save_if_postponed, monitor))

    def begin_training_step(self, stage: Stage) -> None:
        self._steps_seen += 1
        if self._steps_seen == 2 and self._watched:
            self._advice.take_in(stage)
            self._check_names()

    def amend(self, shown: Mapping[str, ReadValue]) -> dict[str, Tensor]:
        """`callback_metrics` is being refreshed. Returns what replaces this rank's values while a monitor reads."""
        for monitor in self._monitors:
            if monitor.name in shown:
                self._freshness.note(monitor.name)
                self._agreement.note(monitor.name, shown[monitor.name])
        return self._agreement.agreed

    def end_stage(self, stage: Stage) -> None:
        """After the module's epoch-end hook, and before any monitor reads."""
        trainer = self._trainer
        if trainer.sanity_checking:
            self._advice.take_in(stage)
            if self._advice.scalars:  # some modules log nothing in it
                self._advice.ended.add("sanity")
        elif self._watched and (trainer.fast_dev_run or not lightning.is_trial_run(trainer)):
            self._advice.take_in(stage)
            self._freshness.has_validated |= stage.stage == "eval"
            if stage.stage not in self._advice.ended:
                self._advice.ended.add(stage.stage)
                self._check_names()

    @contextmanager
    def plateaus_step(self, interval: str) -> Iterator[list[object]]:
        """Gives the configs of the schedulers that must skip this step."""
        if not (due := self._plateaus.due_now(interval)):
            yield []
            return
        with self._agreement.reading(dict.fromkeys(monitor.name for monitor in due)):
            yield [monitor.owner for monitor in due if self._agreement.on_all_ranks(self._plateaus.rests(monitor))]

    def end_training_epoch(self) -> None:
        """After every monitoring callback has acted, and before the epoch's training values are logged."""
        for monitor in self._plateaus.skipped_by_the_resume():
            with self._agreement.reading([monitor.name]):
                self._plateaus.step(monitor, self._trainer.current_epoch)

    def conclude(self) -> None:
        trainer = self._trainer
        # A run that has stopped before its first validation says nothing about a name.
        has_shown_all_names = self._freshness.has_validated or not trainer.enable_validation
        if self._steps_seen and has_shown_all_names and not trainer.fast_dev_run:
            for monitor in self._monitors:
                self._advice.check_was_logged(monitor)

    def saved(self) -> dict[str, object]:
        """With every value, since the resumed run may monitor different names."""
        return {
            "values": numbers_of(lightning.stored(self._trainer, "callback")),
            "fresh_at": self._freshness.fresh_at,
            "from_training": sorted(self._freshness.from_training),
            "plateaus_due": self._plateaus.owed(),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        trainer, freshness, values = self._trainer, self._freshness, saved["values"]
        for name in values.keys() & self._watched:
            self._agreement.give({name: torch.tensor(float(values[name]), device=trainer.strategy.root_device)})
            freshness.fresh_at[name] = saved["fresh_at"].get(name, trainer.global_step)
        freshness.from_training.update(saved["from_training"])
        self._plateaus.restore(saved["plateaus_due"])

    def _check_names(self) -> None:
        for monitor in self._monitors:
            self._advice.check_name(monitor)
            self._advice.check_mode(monitor)

    def _let_read(
        self,
        monitor: Monitor,
        fetches: bool,
        acts: bool,
        read: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        with self._agreement.reading([monitor.name], fetches):
            if acts:
                self._freshness.check(monitor)
            return read(*args, **kwargs)

    def _save_or_postpone(
        self, monitor: Monitor, on_train_batch_end: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        """A checkpoint that is due just before validation would be given the previous validation's score."""
        trainer = self._trainer
        if lightning.is_due_this_step(monitor.owner, trainer):
            trainer.callback_metrics  # noqa: B018  (a read shows whether training logs the name)
            # All ranks are due at the same step, but one whose epoch ends here may be alone in validating.
            is_early = self._freshness.is_from_validation(monitor.name) and lightning.validates_after_this_batch(
                trainer
            )
            if self._agreement.on_all_ranks(is_early):
                self._postponed[id(monitor.owner)] = partial(on_train_batch_end, *args, **kwargs)
                return
        on_train_batch_end(*args, **kwargs)

    def _save_if_postponed(
        self, monitor: Monitor, on_validation_end: Callable[..., None], *args: object, **kwargs: object
    ) -> None:
        if (save := self._postponed.pop(id(monitor.owner), None)) is not None:
            save()
        on_validation_end(*args, **kwargs)
