"""Watches the monitors of one `fit`, and makes them read a value that belongs to the current weights."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat import lightning, results
from .._messages import Messages
from .._patch import Patches
from .advice import Advice
from .catalog import Catalog
from .monitor import Monitor, checkpoints, filename_fields, find_monitors
from .plateau import Plateaus


class Watch:
    def __init__(self, trainer: lightning.Trainer, messages: Messages, patches: Patches) -> None:
        self._trainer, self._messages, self._patches = trainer, messages, patches
        self._monitors: list[Monitor] = []
        self._fresh_at: dict[str, int] = {}
        """The global step at which each monitored name last got a value."""
        self._from_training: set[str] = set()
        self._read_at: dict[int, int] = {}
        self._postponed: dict[int, Callable[[], None]] = {}
        self._steps_seen = 0
        self._stages_checked: set[bool] = set()
        self.catalog = Catalog()
        self.metrics_by_key: dict[str, Any] = {}
        self.refresh_catalog: Callable[[], None] = lambda: None
        """Adds what only the router knows: the names that routed values are split into."""
        self._advice = Advice(trainer, messages, self.metrics_by_key.get)
        self._plateaus = Plateaus(trainer, self._is_from_validation, self._fresh_at)

    def names(self) -> list[str]:
        """What monitors and checkpoint file names refer to."""
        fields = [field for checkpoint in checkpoints(self._trainer) for field in filename_fields(checkpoint)]
        return [monitor.name for monitor in find_monitors(self._trainer)] + fields

    def start(self, saved: dict[str, Any] | None) -> None:
        """At the start of training, when schedulers exist and a checkpoint is restored."""
        trainer, patches = self._trainer, self._patches
        self._monitors = list(find_monitors(trainer))
        self._advice.check_filename_folders()
        for checkpoint in checkpoints(trainer):
            if filename_fields(checkpoint):
                patches.wrap(checkpoint, "format_checkpoint_name", partial(self._name_file, checkpoint))
        if self._monitors:
            for loop_results in lightning.all_results(trainer):
                patches.wrap(loop_results, "metrics", self._note_values)
        for monitor in self._monitors:
            lightning.before_monitor_is_read(monitor.owner, patches, partial(self._check_value, monitor))
            if any(monitor.owner is checkpoint for checkpoint in checkpoints(trainer)):
                patches.wrap(monitor.owner, "on_train_batch_end", partial(self._save_or_postpone, monitor))
                patches.wrap(monitor.owner, "on_validation_end", partial(self._save_if_postponed, monitor))
        self._plateaus.start(self._monitors, patches, self._check_value)
        if saved is not None:
            self._restore(saved)

    def begin_training_step(self) -> None:
        self._steps_seen += 1
        if self._steps_seen == 2:
            self._check_names()

    def end_stage(self, routed_names: Container[str]) -> None:
        """After the module's epoch-end hook, and before any monitor reads."""
        trainer = self._trainer
        self._advice.has_validated |= not trainer.training
        if not trainer.sanity_checking:
            self._plateaus.has_validated |= not trainer.training
            self._note(routed_names)
            if trainer.training not in self._stages_checked:
                self._stages_checked.add(trainer.training)
                self._check_names()

    def conclude(self) -> None:
        if self._steps_seen and not self._trainer.fast_dev_run:
            self._update_catalog()
            for monitor in self._monitors:
                self._advice.check_was_logged(monitor, self.catalog)

    def _note(self, names: Container[str]) -> None:
        """These names have just been given a value."""
        for monitor in self._monitors:
            if monitor.name in names:
                self._fresh_at[monitor.name] = self._trainer.global_step
                if self._trainer.training:
                    self._from_training.add(monitor.name)

    def state(self) -> dict[str, Any]:
        """Every value, since the resumed run may monitor other names."""
        values = lightning.stored_callback_metrics(self._trainer)
        return {
            "values": {name: v.item() for name, v in values.items() if isinstance(v, Tensor) and v.numel() == 1},
            "fresh_at": dict(self._fresh_at),
            "from_training": sorted(self._from_training),
            "plateaus_due": self._plateaus.due(),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        values = {
            name: torch.tensor(saved["values"][name], device=device) for name in self.names() if name in saved["values"]
        }
        lightning.publish(self._trainer, {"callback": values})
        self._fresh_at.update({name: saved["fresh_at"].get(name, self._trainer.global_step) for name in values})
        self._from_training.update(saved["from_training"])
        self._plateaus.restore(saved["plateaus_due"])

    def _note_values(self, read: Callable[[bool], Any], on_step: bool) -> Any:
        views = read(on_step)
        if not self._trainer.sanity_checking:
            self._note(views["callback"])
        return views

    def _is_from_validation(self, name: str) -> bool:
        return self._trainer.enable_validation and name not in self._from_training and name not in ("step", "epoch")

    def _update_catalog(self) -> None:
        for loop_results in lightning.all_results(self._trainer):
            for route, is_lightnings in results.routes(loop_results):
                if is_lightnings:
                    self.catalog.add(route, loop_results.training, [route.name])
        self.refresh_catalog()

    def _check_names(self) -> None:
        if self._monitors:
            self._update_catalog()
        for monitor in self._monitors:
            self._advice.check_name(monitor, self.catalog)
            self._advice.check_mode(monitor, self.catalog)

    def _name_file(
        self, checkpoint: Any, format_name: Callable[..., str], metrics: Any, *args: Any, **kwargs: Any
    ) -> str:
        if not (args and args[0]) and not kwargs.get("filename"):  # not the name of the last checkpoint
            self._update_catalog()
            self._advice.check_filename_values(checkpoint, metrics, self.catalog)
        return format_name(metrics, *args, **kwargs)

    def _check_value(self, monitor: Monitor) -> None:
        value, step = self._trainer.callback_metrics.get(monitor.name), self._trainer.global_step
        if value is None or monitor.name not in self._fresh_at or getattr(monitor.owner, "save_top_k", 1) == 0:
            return
        if value.isnan().any():
            self._messages.warn(
                f"{monitor} reads NaN at step {step}, which cannot be compared. Check the loss for divergence, and "
                "that the metric gets samples.",
                topic=(monitor.name, "nan"),
            )
        fresh_at, read_before = self._fresh_at[monitor.name], self._read_at.get(id(monitor.owner))
        self._read_at[id(monitor.owner)] = fresh_at
        # A checkpoint pairs the value with the current weights. The others only need a value that they have not seen.
        is_checkpoint = hasattr(monitor.owner, "save_top_k")
        if fresh_at != step and (
            is_checkpoint or (fresh_at == read_before and lightning.finished_the_epoch(self._trainer))
        ):
            fix = (
                "Let it act right after validation: make `every_n_train_steps` a multiple of `val_check_interval`, "
                "or leave it out and set `save_on_train_epoch_end=False`."
                if is_checkpoint
                else "Let it act only after validation: set `check_on_train_epoch_end=False`."
            )
            if not self._is_from_validation(monitor.name):
                fix = "Log it whenever it is read: with on_step=True for `every_n_train_steps`, and in every epoch."
            text = f"{monitor} reads a stale value at step {step}: it was logged at step {fresh_at}, for other weights."
            self._messages.warn(f"{text} {fix}", topic=(str(monitor), "stale"))

    def _save_or_postpone(
        self, monitor: Monitor, on_train_batch_end: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        """A checkpoint that is due just before validation would be given the previous validation's score."""
        trainer = self._trainer
        if lightning.is_due_this_step(monitor.owner, trainer) and lightning.validates_after_this_batch(trainer):
            trainer.callback_metrics  # noqa: B018  (a read shows whether training logs the name)
            if self._is_from_validation(monitor.name):
                self._postponed[id(monitor.owner)] = partial(on_train_batch_end, *args, **kwargs)
                return
        on_train_batch_end(*args, **kwargs)

    def _save_if_postponed(
        self, monitor: Monitor, on_validation_end: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        if (save := self._postponed.pop(id(monitor.owner), None)) is not None:
            save()
        on_validation_end(*args, **kwargs)
