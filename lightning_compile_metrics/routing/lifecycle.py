"""Opens and closes stages in step with Lightning's loops.

It listens to the loops themselves and not only to callback hooks: the Tuner runs them with all callbacks removed, and
no callback hook comes after the module's own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .._compat import lightning, results
from .._patch import Patches
from ..artifacts.delivery import Delivery
from ..metrics.padding import Padding
from ..options import Options
from .context import Context
from .entry import Views
from .outbox import Outbox
from .stage import Stage

_DATALOADER_STRIDE = 1 << 40  # keeps the sample positions of different dataloaders apart


class Lifecycle:
    def __init__(self, trainer: lightning.Trainer, options: Options, context: Context, patches: Patches) -> None:
        self._trainer, self._options, self._context = trainer, options, context
        self._moment = context.ledger.moment
        self._padding = Padding(trainer, context.messages, options.drop_padding, patches)
        self._delivery = Delivery(trainer, context.messages)
        self._stages: dict[int, Stage] = {}
        self._batch: tuple[Stage, int] | None = None
        self._roll_back_scalars: Callable[[], None] | None = None
        self._only_for_display = False
        self._has_progress_bar = trainer.progress_bar_callback is not None
        self.on_stage_finished: Callable[[Stage], None] = lambda stage: None

        connector, module = lightning.logger_connector(trainer), trainer.lightning_module
        patches.callback(self._delivery.close)
        patches.callback(self._abandon)
        patches.wrap(connector, "on_batch_start", self._start_batch)
        patches.wrap(connector, "on_batch_end", self._end_batch)
        patches.wrap(connector, "log_metrics", self._log_metrics)
        patches.wrap(lightning.evaluation_loop(trainer), "setup_data", self._set_up_evaluation)
        for loop_results in lightning.all_results(trainer):
            patches.wrap(loop_results, "metrics", partial(self._read, loop_results))
            patches.wrap(loop_results, "reset", partial(self._reset, loop_results))
            patches.callback(results.drop_placeholders, loop_results)
        for hook in ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end"):
            patches.wrap(module, hook, partial(self._around_epoch_end, hook))
        self._delivery.protect_scalar_keys(context.splitter.has_made, patches)
        self._moment.sample_positions = self._sample_positions

    @property
    def training_stage(self) -> Stage | None:
        return self._stages.get(id(lightning.training_results(self._trainer)))

    def stage(self, loop_results: Any = None) -> Stage:
        """The stage that is running, which begins now if it has not yet."""
        if loop_results is None:
            loop_results = lightning.active_results(self._trainer)
        return self._stages.get(id(loop_results)) or self._begin(loop_results)

    def _begin(self, loop_results: Any) -> Stage:
        trainer, ledger = self._trainer, self._context.ledger
        if (training := self.training_stage) is not None:
            training.settle_step_values()
        ledger.discover()
        if trainer.sanity_checking:
            ledger.begin_sanity_check()
        outbox = Outbox(trainer, self._options, self._delivery, self._context.messages)
        stage = self._stages[id(loop_results)] = Stage(trainer, self._context, outbox)
        self._moment.scopes = ((stage.name, None),)
        self._padding.forget_order()
        return stage

    def _close(self, stage: Stage) -> None:
        del self._stages[id(stage.results)]
        self._moment.scopes = ((stage.name, None),)
        self._context.ledger.close_stage(stage.name, [entry.metric for entry in stage.entries.values()])
        self._moment.scopes = tuple((other.name, None) for other in self._stages.values())
        stage.outbox.tidy_up()
        if stage.name == "eval":
            self._padding.release()

    def _abandon(self) -> None:
        """After an exception, stages are still open."""
        self._context.ledger.end_batch()
        for stage in reversed(list(self._stages.values())):
            self._close(stage)
        self._padding.release()

    def _set_up_evaluation(self, setup_data: Callable[[], None]) -> None:
        setup_data()
        if self._context.transport.size > 1:
            lightning.keep_empty_rank_in_the_loop(self._trainer)
            self._padding.prepare()

    def _start_batch(self, original: Callable[..., None], batch: Any, dataloader_idx: int | None = None) -> None:
        original(batch, dataloader_idx)
        stage, moment = self.stage(), self._moment
        if moment.in_batch:  # Lightning skips the end of a batch for which `on_train_batch_start` returned -1
            self._context.ledger.end_batch()
        batch_idx = stage.begin_batch(dataloader_idx)
        if batch_idx == 0:
            self._context.ledger.discover()  # the module's start hooks may have made metrics
        self._batch, moment.in_batch = (stage, batch_idx), True
        if dataloader_idx is not None and moment.scopes[-1] != (stage.name, dataloader_idx):
            moment.scopes = ((stage.name, None), (stage.name, dataloader_idx))
        if stage.name == "eval" and self._padding.is_padding_only(dataloader_idx or 0, batch_idx):
            moment.is_padding = stage.had_padding_batch = True
            self._roll_back_scalars = results.ignore_scalars_from_here(stage.results)

    def _end_batch(self, original: Callable[[], None]) -> None:
        if self._roll_back_scalars is not None:
            self._roll_back_scalars()
            self._roll_back_scalars = None
        self._context.ledger.end_batch()
        # Lightning copies every step value here, but whoever reads them asks again, except for the progress bar.
        self._only_for_display = True
        try:
            original()
        finally:
            self._only_for_display = False
        if self._batch is not None:
            self._batch[0].outbox.tidy_up()

    def _read(self, loop_results: Any, original: Callable[[bool], Views], on_step: bool) -> Views:
        stage = self._stages.get(id(loop_results))
        if stage is None:
            return original(on_step)
        if not on_step and not stage.epoch.is_synced:
            stage.settle_step_values()
            stage.take_over_scalars()
        views = original(on_step)
        if self._has_progress_bar or not self._only_for_display:
            stage.add_to(views, on_step, self._only_for_display)
        return views

    def _reset(self, loop_results: Any, original: Callable[..., None], metrics: Any = None, fx: Any = None) -> None:
        original(metrics=metrics, fx=fx)
        if metrics is None and fx is None and (stage := self._stages.get(id(loop_results))) is not None:
            self._close(stage)

    def sync(self) -> Stage:
        if self._moment.in_batch:
            self._context.ledger.end_batch()
        stage = self.stage()
        stage.sync()
        return stage

    def _around_epoch_end(self, name: str, hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Users call one of these hooks from another, or from elsewhere. Only Lightning's own call ends the epoch.
        module = self._trainer.lightning_module
        if lightning.current_hook(module) != name or lightning.trainer_of(module) is not self._trainer:
            return hook(*args, **kwargs)
        stage = self.sync()
        returned = hook(*args, **kwargs)
        stage.finish()
        self.on_stage_finished(stage)
        return returned

    def _log_metrics(self, original: Callable[..., None], metrics: dict[str, Any], step: int | None = None) -> None:
        original(metrics, step)
        if (stage := self._stages.get(id(lightning.active_results(self._trainer)))) is not None:
            if step is None:
                step = int(metrics["step"]) if "step" in metrics else lightning.logger_step(self._trainer)
            stage.send_artifacts(lightning.is_in_batch(self._trainer), step)

    def _sample_positions(self) -> Tensor | None:
        if self._batch is None or not self._moment.in_batch:
            return None
        stage, batch_idx = self._batch
        dataloader = stage.results.dataloader_idx or 0
        if stage.name == "train":
            loader, batch_idx = lightning.training_loader(self._trainer), self._trainer.fit_loop.epoch_loop.batch_idx
        else:
            loader = lightning.evaluation_loaders(self._trainer)[dataloader]
        positions = self._padding.positions_in(loader, batch_idx)
        return None if positions is None else positions + dataloader * _DATALOADER_STRIDE
