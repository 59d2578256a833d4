"""The callback. It holds its arguments and the latest report, and passes each hook on to the current run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ._compat import lightning
from ._compat.lightning import LightningModule, Trainer
from ._compat.packages import CallbackOfBothPackages
from .compilation.report.report import TargetReport
from .epoch.resume import stored
from .labels import GivenNames
from .monitors.results import FitResults
from .options import STAGES, Options
from .run import RUNS, Run


class CompileMetricsCallback(CallbackOfBothPackages):
    """Compiles the model part, keeps logged metrics exact, and sends tables and pictures to the loggers.

    It serves any LightningModule, of `lightning.pytorch` or `pytorch_lightning`. The environment variable
    `LIGHTNING_COMPILE_METRICS` adds it to every Trainer that has none: set it to 1, or to these arguments as JSON.

    Args:
        compile: True finds the model part, False compiles nothing. A name or a list of names selects modules or
            methods: "net", "net.blocks.*", "net.encode". A name that starts with "!" is left out.
        compile_kwargs: Passed to `torch.compile`, for the model and the optimizer.
        compile_optimizer: Also compile the optimizer's arithmetic.
        fast_metrics: False leaves all metric arithmetic to torchmetrics. The values are the same either way.
        regional: Compile a target's repeated blocks, once for all of them, instead of the whole target.
        strict_compile: Raise where compiling fails, instead of going on eagerly with a warning.
        max_recompiles: Raise when a target is recompiled more often than this after warm-up.
        drop_padding: Leave the samples that a distributed sampler repeats out of validation and test.
        class_names: Labels for per-class values, matrices and curves: a list, an array or an `id2label` dict. Names
            that are known only after `setup` come from a function, or from the attribute of the module or datamodule
            that a string names. They serve all classification metrics with that many classes. A dict from logged
            keys, or globs, to any of these serves any value.
        max_vector_length: A longer vector becomes a table instead of one scalar per entry.
        max_rows: The most rows that a table collects over an epoch.
        artifacts_every_n_epochs: During `fit`, send artifacts only in every n-th epoch.
        verify: Check each new graph against eager execution, and do not use one that differs.
        only_if_faster: Compile a target only where the planned steps can repay it, and go back to eager where that
            is faster. This depends on timing, so two runs with one seed may differ.
        compile_stages: The stages that run compiled, of "train", "validate", "test" and "predict".
        compile_cache: A file, local or fsspec, that carries compiled code to other machines. It must be trusted.
        name_dataloaders: Name dataloaders that are given as a dict by their keys, and log the value over all of them
            under the bare name.
        log_best: At the end of `fit`, send `best` to the loggers and their run summaries.

    Examples:
        >>> import lightning as L
        >>> plugin = CompileMetricsCallback(compile="net", class_names={0: "cat", 1: "dog"})
        >>> trainer = L.Trainer(callbacks=[plugin])
    """

    def __init__(
        self,
        *,
        compile: bool | str | list[str] = "auto",
        compile_kwargs: dict[str, Any] | None = None,
        compile_optimizer: bool = False,
        fast_metrics: bool = True,
        regional: bool = False,
        strict_compile: bool = False,
        max_recompiles: int | float | None = None,
        drop_padding: bool = True,
        class_names: GivenNames = None,
        max_vector_length: int | float = 100,
        max_rows: int | float = 100_000,
        artifacts_every_n_epochs: int | float = 1,
        verify: bool = True,
        only_if_faster: bool = False,
        compile_stages: str | Sequence[str] = STAGES,
        compile_cache: str | Path | None = None,
        name_dataloaders: bool = False,
        log_best: bool = False,
        restore_best: bool | str = False,
        log_history: bool = False,
    ) -> None:
        self._options = Options.checked(
            compile=compile,
            compile_kwargs=compile_kwargs,
            compile_optimizer=compile_optimizer,
            fast_metrics=fast_metrics,
            regional=regional,
            strict_compile=strict_compile,
            max_recompiles=max_recompiles,
            drop_padding=drop_padding,
            class_names=class_names,
            max_vector_length=max_vector_length,
            max_rows=max_rows,
            artifacts_every_n_epochs=artifacts_every_n_epochs,
            verify=verify,
            only_if_faster=only_if_faster,
            compile_stages=compile_stages,
            compile_cache=compile_cache,
            name_dataloaders=name_dataloaders,
            log_best=log_best,
            restore_best=restore_best,
            log_history=log_history,
        )
        self.compile_report: dict[str, TargetReport] = {}
        """By target: what was compiled in the latest Trainer call."""
        self._results = FitResults()

    @property
    def best(self) -> dict[str, dict[str, float]]:
        """By monitored name: `epoch`, `step` and all scalar values of the moment at which that monitor was best."""
        return self._results.best

    @best.setter
    def best(self, records: dict[str, dict[str, float]]) -> None:
        self._results.best = records

    @property
    def history(self) -> list[dict[str, float]]:
        """With `log_history=True`: such a record for each validation in `fit`, and for each epoch without one."""
        return self._results.history

    def _take_the_lead(self, trainer: Trainer) -> bool:
        """Become the Trainer's first callback, and its only one of this class. False if another has precedence."""
        ours = [callback for callback in trainer.callbacks if isinstance(callback, CompileMetricsCallback)]
        users = [callback for callback in ours if not callback._options.is_from_environment]  # noqa: SLF001
        if len(users) > 1:
            raise ValueError("The Trainer has more than one CompileMetricsCallback. Keep one.")
        # Lightning adds to the very list that it is given, so one that is reused holds earlier Trainers' callbacks.
        if self is not (users or ours)[-1]:
            return False
        # First, so that every other callback reads finished values. A new list, since Lightning is iterating the old.
        trainer.callbacks = [
            self,
            *(other for other in trainer.callbacks if not isinstance(other, CompileMetricsCallback)),
        ]
        return True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._take_the_lead(trainer):
            Run(trainer, self._options, self._results, self._keep_results)
            lightning.send_to_the_launcher(trainer, _take_results, lambda: (self.compile_report, self._results))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (run := RUNS.get(trainer)) is not None:
            run.conclude()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if (run := RUNS.get(trainer)) is not None:
            run.loop.guard_exception_hooks()

    def _keep_results(self, run: Run) -> None:
        self.compile_report = run.compiler.reports

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        RUNS[trainer].begin_training()

    def _begin_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        RUNS[trainer].loop.enter_stage()

    def _end_epoch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = RUNS[trainer]
        run.compiler.end_pass()
        run.loop.begin_epoch_end()
        self._keep_results(run)

    def _begin_step(self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object) -> None:
        RUNS[trainer].begin_step()

    def _end_step(self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object) -> None:
        RUNS[trainer].compiler.end_step()

    on_train_epoch_start = on_validation_start = on_test_start = on_predict_start = _begin_stage
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = _end_epoch
    on_train_batch_start = on_validation_batch_start = on_test_batch_start = _begin_step
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_step

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        RUNS[trainer].loop.begin_batch(dataloader_idx)
        RUNS[trainer].begin_step()

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        RUNS[trainer].loop.begin_epoch_end()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if (run := RUNS.get(trainer)) is not None and trainer.state.fn == "fit":
            run.save_to(checkpoint)
        elif (self.best or self.history) and trainer.global_step:
            checkpoint[stored.KEY] = stored.written({"unfinished_epoch": None, "monitors": self._results.saved()})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if (run := RUNS.get(trainer)) is not None and trainer.state.fn == "fit":
            run.load_from(checkpoint)


def _take_results(trainer: Trainer, results: tuple[dict[str, TargetReport], FitResults]) -> None:
    for callback in trainer.callbacks:
        if isinstance(callback, CompileMetricsCallback):
            callback.compile_report, callback._results = results  # noqa: SLF001
