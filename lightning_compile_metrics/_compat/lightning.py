"""Lightning's private names, for `lightning.pytorch` and `pytorch_lightning` alike."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor

from .._patch import Patches
from .packages import PACKAGES, CallbackOfBothPackages
from .torchmetrics import Placeholder

if TYPE_CHECKING:
    import lightning.pytorch
    from lightning.pytorch import Callback, LightningDataModule, LightningModule
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loops import _EvaluationLoop as EvaluationLoop
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection as Results

    class Trainer(lightning.pytorch.Trainer):
        """With the attributes that its connectors give it."""

        callbacks: list[Callback]
        datamodule: LightningDataModule | None
        fast_dev_run: int | bool

else:
    LightningModule = Trainer = ModelCheckpoint = EvaluationLoop = Results = object  # of either package

__all__ = ["LightningModule", "ModelCheckpoint", "Results", "Trainer"]

_Sent = TypeVar("_Sent")
_STORES = {"callback": "_callback_metrics", "log": "_logged_metrics", "pbar": "_progress_bar_metrics"}
_UNSHARED = 2  # the references to such a dict: the connector's, and that of the call that counts them
_READERS = {
    "EarlyStopping": (("_run_early_stopping_check", True, True),),
    "ModelCheckpoint": (("_monitor_candidates", True, False), ("_save_topk_checkpoint", False, True)),
}


def classes(path: str) -> tuple[type, ...]:
    """A class, such as "callbacks.EarlyStopping", from each Lightning package that is loaded."""
    return tuple(attrgetter(path)(sys.modules[package]) for package in PACKAGES if package in sys.modules)


def version(trainer: Trainer) -> str:
    return submodule(trainer, "trainer.trainer").pl.__version__


# Which hook is running. Lightning has no public view of that.


def trainer_of(module: LightningModule) -> Trainer | None:
    return getattr(module, "_trainer", None)  # the mixin asks also where the gate is closed


def current_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def set_current_hook(module: LightningModule, hook: str | None) -> None:
    module._current_fx_name = hook


def may_log_scalars(trainer: Trainer, hook: str) -> bool:
    validator = submodule(trainer, "trainer.connectors.logger_connector.fx_validator")._FxValidator
    return trainer._results is not None and validator.functions.get(hook) is not None


def module_class(trainer: Trainer) -> type:
    return submodule(trainer, "core").LightningModule


# A loop's results: what `self.log` has recorded. All of Lightning's consumers read them through `metrics(on_step)`.


class Checked(NamedTuple):
    """What Lightning has made of a `log` call's options."""

    on_step: bool
    on_epoch: bool
    logger: bool
    reduction: str
    is_synced: bool


def results_of(trainer: Trainer, stage: str) -> Results:
    return (trainer.fit_loop.epoch_loop if stage == "train" else evaluation_loop(trainer))._results


def check_log_call(
    module: LightningModule, log: Callable[..., None], name: str, options: Mapping[str, object]
) -> Checked:
    """Let Lightning's `log` check a call and fill in its defaults. The entry that it makes stays silent."""
    log(module, name, Placeholder(), **{**options, "metric_attribute": name})
    item = _item(module, name, bool(options["add_dataloader_idx"]))
    item.has_reset, meta = True, item.meta
    is_synced = meta.sync.should and not meta.sync.rank_zero_only
    return Checked(meta.on_step, meta.on_epoch, meta.logger, meta.reduce_fx.__name__, is_synced)


def forget_log_calls(results: Results) -> None:
    for key in [key for key, item in results.items() if isinstance(getattr(item, "value", None), Placeholder)]:
        del results[key]


def metrics_that_it_holds(trainer: Trainer) -> list[str]:
    """The names of those that have reached Lightning's own `log`."""
    items = () if trainer._results is None else trainer._results.values()
    return [item.meta.name for item in items if not item.is_tensor and not isinstance(item.value, Placeholder | None)]


def check_results_with(
    module: LightningModule, name: str, add_dataloader_idx: bool, check: Callable[..., None]
) -> None:
    """Have `check` see each value of a metric that Lightning computes itself."""
    try:
        if (item := _item(module, name, add_dataloader_idx)) is None or item.is_tensor:
            return
        step_value = item._forward_cache if item.meta.on_step else None
    except AttributeError:  # no gate guards a run without the callback, and Lightning raises its own error later
        return
    if step_value is not None:
        check(step_value)
    if not hasattr(item.compute, "is_checked"):
        compute = item.compute

        def checked() -> object:
            check(value := compute())
            return value

        checked.is_checked = True  # type: ignore[attr-defined]
        item.compute = checked


def _item(module: LightningModule, name: str, add_dataloader_idx: bool) -> Any:
    if (results := module.trainer._results) is None:
        return None
    key, index = f"{module._current_fx_name}.{name}", results.dataloader_idx
    return results.get(f"{key}.{index}" if add_dataloader_idx and index is not None else key)


def inferred_batch_size(trainer: Trainer, batch: object) -> int:
    return submodule(trainer, "utilities.data").extract_batch_size(batch)


def advise_sync_dist(trainer: Trainer, name: str) -> None:
    """Lightning's own advice, in its words and category, which users filter by."""
    result = submodule(trainer, "trainer.connectors.logger_connector.result")
    result.warning_cache.warn(
        f"It is recommended to use `self.log({name!r}, ..., sync_dist=True)` when logging on epoch level in "
        "distributed setting to accumulate the metric across devices.",
        category=result.PossibleUserWarning,
    )


# The logger connector. Its `on_batch_start` and `on_batch_end` enclose every hook of a batch, under the Tuner too.


def logger_connector(trainer: Trainer) -> object:
    return trainer._logger_connector


def is_in_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector._first_loop_iter is not None


def stored(trainer: Trainer, consumer: str) -> dict[str, Any]:
    """`callback_metrics`, `logged_metrics` or `progress_bar_metrics`, without the refresh."""
    return getattr(trainer._logger_connector, _STORES[consumer])


def has_lent_its_values(trainer: Trainer) -> bool:
    """Whether somebody keeps one of those dicts, and so may look into it without asking for a refresh."""
    counts = [sys.getrefcount(vars(trainer._logger_connector)[name]) for name in _STORES.values()]
    return max(counts) > _UNSHARED


def logger_step(trainer: Trainer) -> int:
    """The step that scalars are logged at. `global_step` is off by one at validation."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def records_this_training_step(trainer: Trainer) -> bool:
    if trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


# The loops, and the loaders as they run them, with Lightning's samplers injected.


def evaluation_loop(trainer: Trainer) -> EvaluationLoop:
    """The one evaluation loop of this Trainer call."""
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(getattr(trainer.state.fn, "value", ""), trainer.fit_loop.epoch_loop.val_loop)


def dataloader_outputs(trainer: Trainer) -> list[dict[str, Tensor]]:
    """What `validate()` and `test()` return: one dict per dataloader that ran, filled before any epoch-end hook."""
    return evaluation_loop(trainer)._logged_outputs


def loaders_of(trainer: Trainer, stage: str) -> list[object]:
    loop = {"train": trainer.fit_loop, "predict": trainer.predict_loop}.get(stage) or evaluation_loop(trainer)
    loaders = [] if loop._combined_loader is None else loop._combined_loader.flattened  # type: ignore[attr-defined]
    return [each._loader if type(each).__name__ == "MpDeviceLoader" else each for each in loaders]  # XLA's wrapper


def given_loaders(trainer: Trainer, stage: str) -> object:
    """The loaders in the user's own structure. None where a step sees batches of several."""
    combined = (trainer.predict_loop if stage == "predict" else evaluation_loop(trainer))._combined_loader
    return combined.iterables if combined is not None and combined._mode == "sequential" else None


def evaluates_one_batch_per_step(trainer: Trainer) -> bool:
    """False where a step sees batches of several loaders, or pulls them from `dataloader_iter` itself."""
    step = trainer.lightning_module.test_step if trainer.testing else trainer.lightning_module.validation_step
    has_parameter = submodule(trainer, "utilities.signature_utils").is_param_in_hook_signature
    loop = evaluation_loop(trainer)
    return (loop._is_sequential or loop.num_dataloaders == 1) and not has_parameter(step, "dataloader_iter", True)


def keep_empty_rank_in_the_loop(trainer: Trainer) -> None:
    """A rank without batches skips the evaluation loop and all its hooks, and so leaves the others waiting."""
    loop, sources = evaluation_loop(trainer), (trainer.lightning_module, trainer.datamodule)
    if not any(getattr(source, "allow_zero_length_dataloader_with_multiple_devices", False) for source in sources):
        return
    has_batches = sum(loop._max_batches) > 0
    if trainer.strategy.reduce_boolean_decision(has_batches, all=False) and not has_batches:
        loop._max_batches = [1] * len(loop._max_batches)


def wrap_scheduler_updates(trainer: Trainer, patches: Patches, wrapper: Callable[..., None]) -> None:
    """`wrapper(original, interval=, update_plateau_schedulers=)` runs whenever Lightning may step schedulers."""
    patches.wrap(trainer.fit_loop.epoch_loop, "_update_learning_rates", wrapper)


# Monitors: when they read a value, and whether validation comes first.


def validates_after_this_batch(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def finished_the_epoch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def has_processed_epoch(trainer: Trainer) -> bool:
    """Whether the epoch-end hooks have begun. `current_epoch` is already the next one's in the checkpoint then."""
    progress = trainer.fit_loop.epoch_progress.total
    return progress.processed == progress.started  # type: ignore[attr-defined]


def is_due_this_step(checkpoint: ModelCheckpoint, trainer: Trainer) -> bool:
    every = checkpoint._every_n_train_steps
    return every > 0 and trainer.global_step % every == 0


def methods_that_read(callback: object) -> Iterator[tuple[str, bool, bool]]:
    """Those of an EarlyStopping or ModelCheckpoint, with whether each fetches its value, and whether it acts on it."""
    return (method for methods in _READERS.values() for method in methods if hasattr(callback, method[0]))


# Trainer calls within Trainer calls, and in other processes.


def is_within_its_own_call(trainer: Trainer) -> bool:
    """Whether a hook has started the running call on the very Trainer that runs the hook."""
    return sum(names["self"] is trainer for names in _callers(submodule(trainer, "trainer").Trainer._run)) > 1


def send_to_the_launcher(
    trainer: Trainer, receive: Callable[[Trainer, _Sent], None], what: Callable[[], _Sent]
) -> None:
    """Under `ddp_spawn` and `ddp_fork`, call `receive` at the end in the process that called `fit`, on its Trainer."""
    launcher = trainer.strategy.launcher
    if launcher is None or (collect := getattr(launcher, "get_extra_results", None)) is None:
        return
    # The Trainer call is over when Lightning collects these, and so is this process.
    vars(launcher)["get_extra_results"] = lambda worker: {
        **collect(worker),
        __name__: _LauncherMessage(type(launcher), receive, what()),
    }


class _LauncherMessage:
    """No hook runs in the launching process, so this is delivered by being unpickled there."""

    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Callable[..., None], tuple[object, ...]]:
        return _deliver, self._contents


def _deliver(launcher: Any, receive: Callable[[Trainer, _Sent], None], sent: _Sent) -> None:
    for names in _callers(launcher.launch):
        receive(names["trainer"], sent)


def _callers(function: Callable[..., object]) -> Iterator[Mapping[str, Any]]:
    """The local names of each running call of `function`."""
    code = inspect.unwrap(function).__code__
    return (frame.f_locals for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is code)


# Others.


def undo_whole_module_compile(trainer: Trainer) -> bool:
    """Given `torch.compile(module)`, Lightning compiles each step method. Returns whether it had."""
    module = trainer.lightning_module
    if getattr(module, "_compiler_ctx", None) is None:
        return False
    submodule(trainer, "utilities.compile").to_uncompiled(module)
    return True


def is_trial_run(trainer: Trainer) -> bool:
    """`fast_dev_run` and the Tuner write no logs. The Tuner runs the loops with the user's callbacks taken away."""
    return bool(trainer.fast_dev_run) or not any(isinstance(c, CallbackOfBothPackages) for c in trainer.callbacks)


def logger_prefix(logger: object) -> str:
    """What the logger puts in front of each scalar's name."""
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}{getattr(logger, 'LOGGER_JOIN_CHAR', '-')}" if prefix and isinstance(prefix, str) else ""


def submodule(trainer: Trainer, name: str) -> ModuleType:
    """A module, such as "callbacks", of the Lightning package that this Trainer is from."""
    package = next(p for p in PACKAGES if p in sys.modules and isinstance(trainer, sys.modules[p].Trainer))
    return sys.modules.get(f"{package}.{name}") or importlib.import_module(f"{package}.{name}")
