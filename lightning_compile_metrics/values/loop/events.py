"""Turns Lightning's loops into a short list of events.

Public hooks are not enough. Lightning puts away each dataloader's values before any epoch-end hook, runs no callback
after the module's own hook, and removes all callbacks under the Tuner.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import lightning
from ..._messages import Messages
from ..._patch import Patches
from ...options import Options
from .padding import Padding
from .places import places_by_batch, set_names
from .position import Position, Scope

if TYPE_CHECKING:
    from ..listener import Values

_CONSUMERS = ("callback", "log", "pbar")
_STAGES = {"TRAINING": "train", "PREDICTING": "predict"}
_DATALOADER_STRIDE = 1 << 40  # keeps the samples of different dataloaders apart


class Reading(NamedTuple):
    """Somebody asks for a stage's values."""

    consumer: str
    """"callback", "log" or "pbar"."""
    on_step: bool
    dataloader: int | None
    may_lag: bool = False
    """Whether values that are a few steps old will do."""


class _Views(dict[str, Mapping[str, object]]):
    """The values for each of Lightning's consumers, made only for the consumer that asks."""

    def __init__(self, listener: "Values", scope: Scope, on_step: bool, plain: Mapping[str, Any]) -> None:
        self._listener, self._scope, self._on_step, self._plain = listener, scope, on_step, plain

    def __missing__(self, consumer: str) -> Mapping[str, object]:
        stage, dataloader = self._scope
        reading = Reading(consumer, self._on_step, dataloader, self._on_step and consumer == "pbar")
        self[consumer] = {**self._listener.read(stage, reading), **self._plain[consumer]}
        return self[consumer]


class LoopEvents:
    """Patches Lightning's loops for one Trainer call, knows where they stand, and tells a listener what happens."""

    def __init__(
        self, trainer: lightning.Trainer, options: Options, messages: Messages, listener: "Values", patches: Patches
    ) -> None:
        self._trainer, self._module, self._options = trainer, trainer.lightning_module, options
        self._listener, self._messages, self._patches = listener, messages, patches
        self._padding = Padding(trainer, messages, options.drop_padding)
        self.position, self.at_batch_end = Position(), ExitStack()
        """The latter is closed when a batch of nothing but padding ends."""
        self.set_name: str | None = None
        """Under `name_dataloaders`, the name of the latest batch's dataloader."""
        self._open: dict[str, dict[int | None, int]] = {}
        """The running stages, with how many batches each of their dataloaders has had."""
        self._batches = 0
        self._unstored: Scope | None = None
        """Whose step values Lightning's dicts lack. They get those only once the steps are over, or when read."""
        self._is_ending_batch = False
        self._may_have_step_values = True
        """False from the end of a batch that has left none, until the next batch or stage."""
        self._places: dict[int, Sequence[Tensor | list[int]]] = {}

        connector, module = lightning.logger_connector(trainer), self._module
        patches.wrap(trainer.strategy, "setup", self._set_up_strategy)
        patches.wrap(trainer.strategy, "on_exception", self._close_after_exception)
        patches.wrap(module, "teardown", self._tear_down)
        if trainer.state.fn == "predict":
            return
        patches.wrap(connector, "on_batch_start", self._start_batch)
        patches.wrap(connector, "on_batch_end", self._end_batch)
        patches.wrap(connector, "epoch_end_reached", self._end_steps)
        patches.wrap(connector, "log_metrics", self._log_metrics)
        patches.wrap(connector, "update_train_epoch_metrics", self._log_training_epoch)
        patches.wrap(lightning.evaluation_loop(trainer), "setup_data", self._set_up_evaluation)
        lightning.wrap_scheduler_updates(trainer, patches, self._step_schedulers)
        stages = ("train", "eval") if trainer.state.fn == "fit" else ("eval",)
        for stage in stages:
            results = lightning.results_of(trainer, stage)
            patches.callback(lightning.forget_log_calls, results)
            patches.wrap(results, "metrics", partial(self._read, stage, results))
            patches.wrap(results, "reset", partial(self._reset, stage))
        for hook in ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end"):
            patches.wrap(module, hook, partial(self._around_epoch_end, hook))

    # What the callback's hooks report.

    def enter_stage(self) -> str:
        """The stage that is running, which begins now if it has not yet."""
        # By the enum's plain name, since comparing one of Lightning's enums takes microseconds.
        stage = _STAGES.get(getattr(self._trainer.state.stage, "_name_", ""), "eval")
        if stage not in self._open:
            self.take_module_back()
            self._store_step_values()
            self._open[stage], self._places = {}, {}
            self._listener.begin_stage(stage)
            self.position = Position(((stage, None),))
        return stage

    def begin_batch(self, dataloader: int | None) -> None:
        stage = self.enter_stage()
        scopes: tuple[Scope, ...] = ((stage, None),) if dataloader is None else ((stage, None), (stage, dataloader))
        earlier = self._open[stage].get(dataloader, 0)
        self._open[stage][dataloader] = earlier + 1
        self._batches += 1
        self._may_have_step_values = True
        self.take_module_back()
        # The start hooks may have made metrics, and so may the first dataloader's steps.
        self._listener.begin_batch(not earlier and len(self._open[stage]) <= 2)
        if not earlier and self._options.name_dataloaders:
            self.set_name = self._name_of(stage, dataloader or 0)
        layout = self._padding.of_batch(dataloader, earlier) if stage == "eval" else (None, None)
        self.position, self._unstored = Position(scopes, self._batches, *layout, layout == (1, 0)), scopes[-1]

    def begin_epoch_end(self) -> str:
        stage = self.enter_stage()
        if not self.position.is_epoch_end:
            layout = self._padding.of_epoch(self._open[stage]) if stage == "eval" else (None, None)
            self.position = Position(((stage, None),), None, *layout, is_epoch_end=True)
            if stage != "predict":
                self._warn_of_bypassed_metrics()
                self._listener.before_epoch_end_hooks(stage)
                self._store_epoch_values(stage)
        return stage

    def guard_exception_hooks(self) -> None:
        """If one of those raises too, Lightning skips the strategy's, which is where the run ends."""
        for owner in (*self._trainer.callbacks, self._trainer.datamodule):
            if owner is not None:
                self._patches.wrap(owner, "on_exception", self._close_if_it_fails)

    # What the other parts ask.

    def scope(self) -> Scope:
        """The running stage, and in a batch its dataloader."""
        return (self.enter_stage(), None) if self.position.batch is None else self.position.scopes[-1]

    def take_module_back(self) -> bool:
        """A Trainer that a hook has run on the module keeps it attached to itself. False while that one runs."""
        other = lightning.trainer_of(self._module)
        if other is not self._trainer:
            if other is not None and other.state.status == "running":
                return False
            self._module.trainer = self._trainer
        return True

    def lost_hook(self) -> str | None:
        """The end of that other Trainer also wipes the name of the running hook. This is one that acts alike."""
        trainer, position = self._trainer, self.position
        stage = "train" if trainer.training else "test" if trainer.testing else "validation"
        if position.batch is not None:
            return "predict_step" if trainer.predicting else "training_step" if trainer.training else f"{stage}_step"
        return f"on_{stage}_epoch_{'end' if position.is_epoch_end else 'start'}" if position.scopes else None

    def batch_index(self) -> int:
        """Of the running batch, within its dataloader."""
        stage, dataloader = self.position.scopes[-1]
        return self._trainer.fit_loop.epoch_loop.batch_idx if stage == "train" else self._open[stage][dataloader] - 1

    def has_had_batches(self, stage: str) -> bool:
        return bool(self._open.get(stage))

    def sample_places(self) -> Tensor | None:
        """Where the running batch's samples stand in the dataset, if the sampler makes that known."""
        if self.position.batch is None:
            return None
        stage, dataloader = self.position.scopes[-1]
        if (index := dataloader or 0) not in self._places:
            loaders = lightning.loaders_of(self._trainer, stage)
            is_clear = dataloader is not None or len(loaders) == 1
            self._places[index] = places_by_batch(loaders[index]) if is_clear else ()
        known, batch = self._places[index], self.batch_index()
        return torch.as_tensor(known[batch]) + index * _DATALOADER_STRIDE if batch < len(known) else None

    def abandon(self) -> None:
        """After an exception, stages are still open."""
        with suppress(Exception):  # the batch that failed may have no value
            self._store_step_values()
        for stage in reversed(list(self._open)):
            self._close_stage(stage)
        self._padding.release()

    def _name_of(self, stage: str, dataloader: int) -> str | None:
        names = [] if stage == "train" else set_names(lightning.given_loaders(self._trainer, stage))
        return names[dataloader] if len(names) == len(lightning.loaders_of(self._trainer, stage)) else None

    def _warn_of_bypassed_metrics(self) -> None:
        if not self._options.tracks_metrics:
            return
        for name in lightning.metrics_that_it_holds(self._trainer):
            self._messages.warn(
                f"Metric {name!r} was logged through a reference to `self.log` from before the Trainer call, so "
                "Lightning alone computes it, and it may mix stages or dataloaders. Call `self.log` itself, or "
                "inherit CompileMetricsMixin."
            )

    # The patches.

    def _set_up_strategy(self, setup: Callable[..., None], trainer: lightning.Trainer) -> None:
        self._listener.model_is_built()
        setup(trainer)

    def _set_up_evaluation(self, setup_data: Callable[[], None]) -> None:
        setup_data()
        trainer, loop = self._trainer, lightning.evaluation_loop(self._trainer)
        if trainer.world_size > 1:
            lightning.keep_empty_rank_in_the_loop(trainer)
            self._padding.prepare()
        if not (loop.restarted_mid_evaluation and trainer.state.fn == "fit"):
            return
        if any(hasattr(loader, "load_state_dict") for loader in lightning.loaders_of(trainer, "eval")):
            self._messages.warn(
                "The checkpoint is from the middle of a validation, whose values cover only the remaining batches."
            )
        else:  # Lightning would start from the first batch too, but stop early by as many as were done
            loop.batch_progress.reset_on_run()

    def _start_batch(self, original: Callable[..., None], batch: object, dataloader_idx: int | None = None) -> None:
        original(batch, dataloader_idx)
        self.begin_batch(dataloader_idx)

    def _end_batch(self, original: Callable[[], None]) -> None:
        has_step_values = self._may_have_step_values = self._listener.end_batch(self.position.scopes[0][0])
        self._is_ending_batch = not (has_step_values and lightning.has_lent_its_values(self._trainer))
        try:
            original()
        finally:
            self._is_ending_batch = False
        if self.position.is_padding:
            self.at_batch_end.close()
        self.position = Position(self.position.scopes)
        if not has_step_values:
            self._unstored = None

    def _end_steps(self, original: Callable[[], None]) -> None:
        self._store_step_values()
        original()

    def _read(
        self, stage: str, results: lightning.Results, original: Callable[[bool], _Views], on_step: bool
    ) -> Mapping[str, Mapping[str, object]]:
        plain = original(on_step)  # what has reached Lightning by a way other than `self.log`
        if self._is_ending_batch or stage not in self._open or (on_step and not self._may_have_step_values):
            return plain
        # Lightning puts a single dataloader's values away just before the epoch's end, and asks again afterwards.
        if (
            self._open[stage]
            and not (on_step or self.position.is_epoch_end)
            and stage == "eval"
            and results.dataloader_idx is None
        ):
            return plain
        return _Views(self._listener, (stage, results.dataloader_idx), on_step, plain)

    def _store_step_values(self) -> None:
        scope, self._unstored = self._unstored, None
        if scope is None or scope[0] == "predict":
            return
        for consumer in _CONSUMERS:
            if values := self._listener.read(scope[0], Reading(consumer, True, scope[1])):
                lightning.stored(self._trainer, consumer).update(values)

    def _store_epoch_values(self, stage: str) -> None:
        """Lightning has already put away each dataloader's values by now, and will not ask for them again."""
        trainer = self._trainer
        loaders = len(lightning.loaders_of(trainer, stage)) if stage == "eval" else 0
        is_refreshed = bool(lightning.results_of(trainer, stage))  # not before a `log` call, as after a resume
        if loaders < 2 and is_refreshed and not lightning.has_lent_its_values(trainer):
            return
        indices = [None, *range(loaders)] if loaders > 1 else [None]
        outputs = lightning.dataloader_outputs(trainer) if stage == "eval" and not trainer.sanity_checking else []
        by_index = dict(zip(dict.fromkeys([0, *(index or 0 for index in self._open[stage])]), outputs, strict=False))
        for index in indices:
            views = {consumer: self._listener.read(stage, Reading(consumer, False, index)) for consumer in _CONSUMERS}
            for consumer, values in views.items():
                lightning.stored(trainer, consumer).update(values)
            if outputs and index is not None and views["log"]:
                by_index.setdefault(index, {}).update(views["log"])  # type: ignore[arg-type]
        outputs[:] = [by_index[index] for index in sorted(by_index)]

    def _around_epoch_end(self, name: str, hook: Callable[..., object], *args: object, **kwargs: object) -> object:
        # Users call one of these hooks from another, or from elsewhere. Only Lightning's own call ends the epoch.
        self.take_module_back()
        if lightning.current_hook(self._module) != name or lightning.trainer_of(self._module) is not self._trainer:
            return hook(*args, **kwargs)
        stage = self.begin_epoch_end()
        returned = hook(*args, **kwargs)
        self.take_module_back()
        self._listener.after_epoch_end_hooks(stage)
        return returned

    def _log_metrics(
        self, original: Callable[..., None], metrics: Mapping[str, Tensor], step: int | None = None
    ) -> None:
        original(metrics, step)
        if stage := self.position.stage:
            if step is None:
                step = int(metrics["step"]) if "step" in metrics else lightning.logger_step(self._trainer)
            self._listener.loggers_wrote(stage, lightning.is_in_batch(self._trainer), step, self._batches)

    def _step_schedulers(self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        strategy = self._trainer.strategy
        if not (update_plateau_schedulers and (configs := strategy.lr_scheduler_configs)):
            return update(interval=interval, update_plateau_schedulers=update_plateau_schedulers)
        with self._listener.plateaus_step(interval) as resting:
            strategy.lr_scheduler_configs = [c for c in configs if not any(c is other for other in resting)]
            try:
                update(interval=interval, update_plateau_schedulers=True)
            finally:
                strategy.lr_scheduler_configs = configs

    def _log_training_epoch(self, original: Callable[[], None]) -> None:
        self._listener.before_training_epoch_is_logged()
        original()

    def _reset(self, stage: str, original: Callable[..., None], metrics: bool | None = None, fx: object = None) -> None:
        original(metrics=metrics, fx=fx)
        if metrics is None and fx is None and stage in self._open:
            self._close_stage(stage)

    def _close_stage(self, stage: str) -> None:
        del self._open[stage]
        self._may_have_step_values = True
        self.at_batch_end.close()
        self.position, self._unstored, self._places = Position(((stage, None),)), None, {}
        try:
            self._listener.close_stage(stage)
        finally:
            self.position = Position(tuple((other, None) for other in self._open))
        if stage == "eval":
            self._padding.release()

    def _tear_down(self, teardown: Callable[..., None], *args: object, **kwargs: object) -> None:
        teardown(*args, **kwargs)
        if lightning.trainer_of(self._module) is self._trainer and lightning.current_hook(self._module) == "teardown":
            self._listener.after_teardown()

    def _close_if_it_fails(self, on_exception: Callable[..., None], *args: object) -> None:
        try:
            on_exception(*args)
        except BaseException:
            self._listener.close()
            raise

    def _close_after_exception(self, on_exception: Callable[[BaseException], None], exception: BaseException) -> None:
        """This comes after every callback's `on_exception`, one of which may save a checkpoint."""
        try:
            self._listener.close()
        finally:
            on_exception(exception)
