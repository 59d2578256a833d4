"""The gate for Lightning's loops: whether Lightning still has each private name that this package uses."""

from functools import cache
from types import ModuleType, SimpleNamespace

from . import lightning
from .names import missing_name
from .torchmetrics import Placeholder

_NEEDED = {
    "trainer": "_run _results strategy._optimizers",
    "trainer.lightning_module": "_current_fx_name _trainer",
    "trainer._logger_connector": """_callback_metrics _logged_metrics _progress_bar_metrics _first_loop_iter
        should_update_logs on_batch_start on_batch_end epoch_end_reached log_metrics update_train_epoch_metrics""",
    "trainer.fit_loop": "_should_accumulate _combined_loader _data_fetcher epoch_progress.total.processed",
    "trainer.fit_loop.epoch_loop": """_batches_that_stepped _should_check_val_fx _update_learning_rates val_loop advance
        _num_ready_batches_reached _results.metrics _results.reset _results.batch _results.dataloader_idx""",
    "trainer.validate_loop": """_logged_outputs _max_batches _combined_loader _results _print_results setup_data
        restarted_mid_evaluation batch_progress.reset_on_run""",
    "trainer.predict_loop": "_combined_loader",
    "package.callbacks": """EarlyStopping._run_early_stopping_check EarlyStopping._evaluate_stopping_criteria
        ModelCheckpoint._monitor_candidates ModelCheckpoint._save_topk_checkpoint""",
    "package.loops": "_EvaluationLoop._is_sequential evaluation_loop._RICH_AVAILABLE",
    "package.utilities": "data.extract_batch_size signature_utils.is_param_in_hook_signature compile.to_uncompiled",
    "package.trainer.connectors.logger_connector": """fx_validator._FxValidator.functions result.warning_cache
        result.PossibleUserWarning""",
    "samples": "checkpoint._every_n_train_steps loaders._mode loaders.flattened",
    "samples.logged": "has_reset is_tensor value _forward_cache meta.sync.should meta.sync.rank_zero_only meta.logger",
}


def loops_problem(trainer: lightning.Trainer) -> str | None:
    """Why the callback cannot follow this Lightning's loops, or None."""
    package = lightning.submodule(trainer, "core").module.pl
    try:
        roots = SimpleNamespace(trainer=trainer, package=package, samples=_samples(package))
    except Exception as error:
        return f"its `log` has changed ({error})"
    return missing_name(roots, [f"{owner}.{name}" for owner, names in _NEEDED.items() for name in names.split()])


@cache
def _samples(package: ModuleType) -> SimpleNamespace:
    """Objects of the kinds that a run makes only later."""
    results = package.trainer.connectors.logger_connector.result._ResultCollection(training=False)
    results.log("validation_step", "name", Placeholder(), metric_attribute="name")
    return SimpleNamespace(
        logged=results["validation_step.name"],
        checkpoint=package.callbacks.ModelCheckpoint(),
        loaders=package.utilities.CombinedLoader([[]]),
    )
