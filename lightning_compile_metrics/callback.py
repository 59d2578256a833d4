"""The callback. It holds its arguments and the latest report, and passes each hook on to the current run."""

import pickle
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from . import gates
from ._compat import lightning
from ._compat.lightning import LightningModule, Trainer
from ._compat.packages import CallbackOfBothPackages
from ._messages import Messages
from .artifacts.types import Artifact
from .checkpoint import write
from .compilation.report.report import TargetReport
from .labels import GivenNames
from .options import STAGES, Options
from .run import RUNS, Outcome, Run

_SET_UP: "WeakSet[Trainer]" = WeakSet()
"""The Trainers that have had a run, or the warning that the callback came too late for one."""


class CompileMetricsCallback(CallbackOfBothPackages):
    """Apply `torch.compile` to the model, aggregate logged metrics across batches and ranks, and log tables and images.

    It works with any LightningModule, of `lightning.pytorch` or `pytorch_lightning`. The environment variable
    `LIGHTNING_COMPILE_METRICS` adds it to every Trainer that has none: set it to 1, or to these arguments as JSON.

    Args:
        compile: "auto", the default, starts in eager mode and compiles the submodules that hold parameters if the job
            is long enough to break even. True compiles them from the first step, and False compiles nothing. A name or
            a list of names selects modules or methods: "net", "net.blocks.*", "net.encode". A name that starts with
            "!" is left out; with only such names, the rest is found and decided as for "auto". No other argument
            changes when the model is compiled.
        compile_kwargs: Passed to `torch.compile`, for the model and the optimizer. Default: None.
        compile_optimizer: Speed up the optimizer's step: torch's fused step where there is one, otherwise, or with
            `fused=False`, a compiled step. Default: False.
        fast_metrics: Use optimized implementations of common metrics. The values are the same. Default: True.
        regional: Compile repeated blocks once for all of them, instead of the whole module. Default: False.
        strict_compile: Raise where the callback would fall back to eager mode with a warning. Default: False.
        max_recompiles: Raise if a module is recompiled more often than this after warm-up. Default: no limit.
        drop_padding: Leave the samples that a distributed sampler repeats out of the metrics and tables of validation
            and test. "shorten" takes them out of the batches, which makes plain scalars exact too. Default: True.
        class_names: Labels for per-class values, matrices and curves: a list, an array or an `id2label` dict. For names
            that are known only after `setup`, pass a function, or the name of an attribute of the module or datamodule.
            They label all classification metrics with that many classes. A dict from logged keys, or globs, to any of
            these labels any value. Default: the classes' indices.
        max_vector_length: A longer vector becomes a table instead of one scalar per entry. Default: 100.
        max_rows: The most rows that the callback collects into one table: from an epoch's `log` and `log_rows` calls,
            or from the entries of a tensor. A larger value also raises the other size limits. Default: 100,000.
        artifacts_every_n_epochs: During `fit`, send artifacts only in every n-th epoch. Default: 1.
        verify: Verify compiled code against eager mode, and fall back to eager mode if they differ. Default: True.
        only_if_faster: Decide as "auto" does, for named modules too. Default: False.
        compile_stages: The stages that run compiled, of "train", "validate", "test" and "predict". Default: all.
        compile_cache: A file, local or fsspec, that carries compiled code to other machines. It must be trusted.
            Default: None.
        name_dataloaders: Name dataloaders that are given as a dict by their keys, and log the value over all of them
            under the key without a suffix. Default: False.
        log_best: However `fit` ends, send `best` and that moment's artifacts to the loggers. Default: False.
        restore_best: A monitored name. When `fit` returns, the module holds the parameters and buffers of the moment
            at which that name was best, as after `ckpt_path="best"`. True means the only name that a ModelCheckpoint or
            EarlyStopping monitors. Default: False.
        log_history: Keep `history`, and send it as a table and learning curves however `fit` ends. Default: False.

    Raises:
        TypeError: If an argument has a wrong type.
        ValueError: If an argument has a wrong value. The message names the argument and what it accepts.

    Examples:
        >>> import lightning as L
        >>> callback = CompileMetricsCallback(compile="net", class_names={0: "cat", 1: "dog"})
        >>> trainer = L.Trainer(callbacks=[callback])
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
        drop_padding: bool | str = True,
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
        self._outcome = Outcome()

    @property
    def compile_report(self) -> dict[str, TargetReport]:
        """By module or method: what was compiled in the latest call of `fit`, `validate`, `test` or `predict`."""
        return self._outcome.compile_report

    @property
    def artifacts(self) -> dict[str, Artifact]:
        """By key: the latest artifact that rank 0 has sent, until a new `fit` begins."""
        return self._outcome.artifacts

    @property
    def best(self) -> dict[str, dict[str, float]]:
        """By monitored name: `epoch`, `step` (the Trainer's `global_step`) and all scalar values of its best moment."""
        return {name: moment.record for name, moment in self._outcome.results.moments.items()}

    @property
    def best_logger_step(self) -> dict[str, int]:
        """By monitored name: the step at which the loggers have the values and artifacts of its best moment."""
        return {name: moment.logger_step for name, moment in self._outcome.results.moments.items()}

    @property
    def history(self) -> list[dict[str, float]]:
        """With `log_history=True`: a record as in `best` for each validation in `fit`, and each epoch without one."""
        return self._outcome.results.history

    def _move_to_front(self, trainer: Trainer) -> bool:
        """Become the Trainer's first callback, and its only one of this class. False if another has precedence."""
        others = [callback for callback in trainer.callbacks if not isinstance(callback, CompileMetricsCallback)]
        ours = [callback for callback in trainer.callbacks if isinstance(callback, CompileMetricsCallback)]
        users = [callback for callback in ours if not callback._options.is_from_environment]  # noqa: SLF001
        # Equal ones that come later are from a `setup` that appends one in every Trainer call.
        if any(trainer not in _SET_UP or later._options != users[0]._options for later in users[1:]):  # noqa: SLF001
            raise ValueError("The Trainer has more than one CompileMetricsCallback. Keep one.")
        if self is not (users[0] if users else ours[-1]):
            return False
        # First, so that every other callback reads finished values. A new list, since Lightning is iterating the old.
        trainer.callbacks = [self, *others]
        return True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._move_to_front(trainer):
            return
        _SET_UP.add(trainer)
        self._outcome.compile_report = {}
        if stage == "fit":
            self._outcome.artifacts = {}
        usable = gates.usable_options(trainer, self._options)
        Run(trainer, usable or self._options, self._outcome, usable is not None)
        lightning.send_to_the_launcher(trainer, _take_outcome, partial(_store_outcome, self._outcome))

    def _run(self, trainer: Trainer) -> Run | None:
        """The run that this callback has started. None if it was added too late for that."""
        run = RUNS.get(trainer)
        return run if run and run.outcome is self._outcome else None

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if run := self._run(trainer):
            run.conclude()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if run := self._run(trainer):
            run.fail()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._run(trainer):
            run.begin_training()

    def _begin_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._run(trainer):
            run.begin_stage()
        elif trainer not in _SET_UP:
            _SET_UP.add(trainer)
            Messages(trainer.is_global_zero).warn(
                "CompileMetricsCallback was added after the Trainer's `setup` had begun, so it has no effect until the "
                "Trainer's next call. Pass it to the Trainer, or return it from `configure_callbacks`."
            )

    def _end_epoch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := self._run(trainer):
            run.end_epoch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run(trainer)) and run.best:
            run.best.end_validation()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run(trainer)) and run.best:
            run.best.send()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        if run := self._run(trainer):
            if run.values:
                run.values.begin_training_step(batch)
            run.compiler.begin_step()

    def _begin_step(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        if run := self._run(trainer):
            run.compiler.begin_step()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: object) -> None:
        if run := self._run(trainer):
            run.compiler.begin_backward()

    def _end_step(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        if run := self._run(trainer):
            run.compiler.end_step()

    on_train_epoch_start = on_validation_start = on_test_start = on_predict_start = _begin_stage
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = _end_epoch
    on_validation_batch_start = on_test_batch_start = _begin_step
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_step

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: object,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        if run := self._run(trainer):
            if run.values:
                run.values.loop.begin_batch(dataloader_idx)
            run.compiler.begin_step()

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (run := self._run(trainer)) and run.values:
            run.values.loop.begin_epoch_end()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if (run := self._run(trainer)) and trainer.state.fn == "fit":
            run.save_to(checkpoint)
        elif trainer.global_step:
            write(checkpoint, self._outcome.parts | {"best": self._outcome.results.saved()})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, object]) -> None:
        if (run := self._run(trainer)) and trainer.state.fn == "fit":
            run.load_from(checkpoint)


def _store_outcome(outcome: Outcome) -> str:
    """In a file, since the launcher reads its queue only after this process has ended, and a full pipe would block."""
    with tempfile.NamedTemporaryFile(delete=False) as file:
        pickle.dump(outcome, file)
    return file.name


def _take_outcome(trainer: Trainer, path: str) -> None:
    outcome = pickle.loads(Path(path).read_bytes())
    Path(path).unlink()
    for callback in trainer.callbacks:
        if isinstance(callback, CompileMetricsCallback):
            callback._outcome = outcome  # noqa: SLF001
