"""Lightning's private names, for `lightning.pytorch` and `pytorch_lightning` alike."""

import importlib
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._patch import Patches
from .packages import PACKAGES, CallbackOfBothPackages

Trainer = Any  # of either package
LightningModule = Any

_NEEDED = (
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_logger_connector.on_batch_start",
    "_logger_connector.on_batch_end",
    "_logger_connector.log_metrics",
    "_logger_connector.should_reset_tensors",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._results.update_metrics",
    "fit_loop.epoch_loop._results._extract_batch_size",
    "fit_loop.epoch_loop._should_check_val_fx",
    "fit_loop.epoch_loop._update_learning_rates",
    "fit_loop._should_accumulate",
    "validate_loop._logged_outputs",
    "validate_loop._max_batches",
    "validate_loop._combined_loader",
    "lightning_module._current_fx_name",
)


def classes(path: str) -> tuple[type, ...]:
    """A class, such as "callbacks.EarlyStopping", from each Lightning package that is loaded."""
    return tuple(attrgetter(path)(sys.modules[package]) for package in PACKAGES if package in sys.modules)


def check_private_names(trainer: Trainer) -> None:
    for path in _NEEDED:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            raise RuntimeError(
                f"CompileMetricsCallback needs `trainer.{path}`, which this version of Lightning lacks. "
                "Upgrade lightning-compile-metrics, or install a Lightning version that its README lists."
            ) from None


# Which hook is running, and where its values go. Lightning has no public view of either.


def trainer_of(module: LightningModule) -> Trainer:
    return module._trainer


def logs_through_fabric(module: LightningModule) -> bool:
    return module._fabric is not None


def current_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def active_results(trainer: Trainer) -> Any:
    return trainer._results


def training_results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results


def evaluation_loop(trainer: Trainer) -> Any:
    """The one evaluation loop of this Trainer call."""
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(trainer.state.fn.value, trainer.fit_loop.epoch_loop.val_loop)


def evaluation_results(trainer: Trainer) -> Any:
    return evaluation_loop(trainer)._results


def logger_connector(trainer: Trainer) -> Any:
    """Its `on_batch_start`, `on_batch_end` and `log_metrics` enclose every hook of a batch, under the Tuner too."""
    return trainer._logger_connector


def is_in_batch(trainer: Trainer) -> bool:
    return trainer._logger_connector._first_loop_iter is not None


def publish(trainer: Trainer, views: dict[str, dict[str, Any]]) -> None:
    """Store values where `callback_metrics`, `logged_metrics` and `progress_bar_metrics` keep them."""
    connector = trainer._logger_connector
    connector._callback_metrics.update(views.get("callback", {}))
    connector._logged_metrics.update(views.get("log", {}))
    connector._progress_bar_metrics.update(views.get("pbar", {}))


def stored_callback_metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    """`callback_metrics` without the refresh, which could start a collective."""
    return trainer._logger_connector._callback_metrics


def dataloader_outputs(trainer: Trainer) -> list[dict[str, torch.Tensor]]:
    """What `validate()` and `test()` return: one dict per dataloader that ran, filled before any epoch-end hook."""
    return evaluation_loop(trainer)._logged_outputs


def logger_step(trainer: Trainer) -> int:
    """The step that scalars are logged at. `global_step` is off by one at validation."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def records_this_training_step(trainer: Trainer) -> bool:
    if trainer.fit_loop._should_accumulate() and trainer.lightning_module.automatic_optimization:
        return False
    return bool(trainer._logger_connector.should_update_logs or trainer.fast_dev_run)


# The loaders as Lightning runs them, with its samplers injected.


def evaluation_loaders(trainer: Trainer) -> list[Any]:
    combined = evaluation_loop(trainer)._combined_loader
    return [] if combined is None else [_torch_loader(loader) for loader in combined.flattened]


def evaluates_one_batch_per_step(trainer: Trainer) -> bool:
    """False where a step sees batches of several loaders, or pulls them from `dataloader_iter` itself."""
    step = trainer.lightning_module.test_step if trainer.testing else trainer.lightning_module.validation_step
    loop = evaluation_loop(trainer)
    pulls_batches = _module(trainer, "utilities.signature_utils").is_param_in_hook_signature(
        step, "dataloader_iter", explicit=True
    )
    return (loop._is_sequential or loop.num_dataloaders == 1) and not pulls_batches


def training_loader(trainer: Trainer) -> Any:
    combined = trainer.fit_loop._combined_loader
    return _torch_loader(combined.flattened[0]) if combined and len(combined.flattened) == 1 else None


def _torch_loader(loader: Any) -> Any:
    return loader._loader if type(loader).__name__ == "MpDeviceLoader" else loader  # XLA's wrapper


def replace_batch_sampler(loader: DataLoader, batch_sampler: Any) -> None:
    """DataLoader forbids the assignment, and persistent workers hold a reference of their own."""
    vars(loader)["batch_sampler"] = batch_sampler
    if (iterator := loader._iterator) is not None:
        iterator._index_sampler = batch_sampler


def keep_empty_rank_in_the_loop(trainer: Trainer) -> None:
    """A rank without batches skips the evaluation loop and all its hooks, and so leaves the others waiting."""
    loop, sources = evaluation_loop(trainer), (trainer.lightning_module, trainer.datamodule)
    if not any(getattr(source, "allow_zero_length_dataloader_with_multiple_devices", False) for source in sources):
        return
    has_batches = sum(loop._max_batches) > 0
    if trainer.strategy.reduce_boolean_decision(has_batches, all=False) and not has_batches:
        loop._max_batches = [1] * len(loop._max_batches)


# Monitors: when they read a value, and whether validation comes first.


def validates_after_this_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)


def finished_the_epoch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def has_processed_epoch(trainer: Trainer) -> bool:
    """Whether the epoch-end hooks have begun. `current_epoch` is already the next one's in the checkpoint then."""
    progress = trainer.fit_loop.epoch_progress.total
    return progress.processed == progress.started


def is_due_this_step(checkpoint: Any, trainer: Trainer) -> bool:
    every = checkpoint._every_n_train_steps
    return every > 0 and trainer.global_step % every == 0


def before_monitor_is_read(callback: Any, patches: Patches, listener: Callable[[], None]) -> bool:
    """Call `listener` whenever an EarlyStopping or ModelCheckpoint acts. False if this version gives no way to."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        listener()
        return original(*args, **kwargs)

    name = next((n for n in ("_run_early_stopping_check", "_save_topk_checkpoint") if hasattr(callback, n)), None)
    if name:
        patches.wrap(callback, name, wrapper)
    return name is not None


def wrap_scheduler_updates(trainer: Trainer, patches: Patches, wrapper: Callable[..., None]) -> None:
    """`wrapper(original, interval=, update_plateau_schedulers=)` runs whenever Lightning may step schedulers."""
    patches.wrap(trainer.fit_loop.epoch_loop, "_update_learning_rates", wrapper)


# Others.


def undo_whole_module_compile(trainer: Trainer) -> bool:
    """Given `torch.compile(module)`, Lightning compiles each step method. Returns whether it had."""
    module = trainer.lightning_module
    if getattr(module, "_compiler_ctx", None) is None:
        return False
    _module(trainer, "utilities.compile").to_uncompiled(module)
    return True


def is_trial_run(trainer: Trainer) -> bool:
    """`fast_dev_run` and the Tuner write no logs. The Tuner runs the loops with the user's callbacks taken away."""
    return bool(trainer.fast_dev_run) or not any(isinstance(c, CallbackOfBothPackages) for c in trainer.callbacks)


def logger_prefix(logger: Any) -> str:
    """What the logger puts in front of each scalar's name."""
    prefix = getattr(logger, "_prefix", "")
    return f"{prefix}{getattr(logger, 'LOGGER_JOIN_CHAR', '-')}" if prefix and isinstance(prefix, str) else ""


def all_results(trainer: Trainer) -> Iterator[Any]:
    if trainer.state.fn == "fit":
        yield training_results(trainer)
    yield evaluation_results(trainer)


def _module(trainer: Trainer, name: str) -> Any:
    package = next(p for p in PACKAGES if p in sys.modules and isinstance(trainer, sys.modules[p].Trainer))
    return importlib.import_module(f"{package}.{name}")
