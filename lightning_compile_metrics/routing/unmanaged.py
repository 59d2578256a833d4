"""`self.log` without the callback: plain Lightning, with errors that name the missing piece."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from .._compat import lightning, results
from .values import is_plain_scalar


def missing_callback(call: str, what: str) -> ValueError:
    return ValueError(
        f"`{call}` logs {what}, which needs the callback: `Trainer(callbacks=[CompileMetricsCallback()])`."
    )


def log(
    module: lightning.LightningModule, plain_log: Callable[..., None], name: str, value: Any, **options: Any
) -> None:
    if not (is_plain_scalar(value) or isinstance(value, Metric) or lightning.logs_through_fabric(module)):
        what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise missing_callback(f"self.log({name!r}, ...)", what)
    plain_log(name, value, **options)
    if isinstance(value, Metric) and (trainer := lightning.trainer_of(module)) is not None and not trainer.barebones:
        hook = lightning.current_hook(module)
        item = results.item_for(lightning.active_results(trainer), hook, name, options["add_dataloader_idx"])
        needs_a_number = options["prog_bar"] or (options["logger"] is not False and bool(trainer.loggers))
        results.check_results_with(item, partial(_check_result, name, needs_a_number or trainer.state.fn != "fit"))


def _check_result(name: str, needs_a_number: bool, result: Any) -> None:
    if result is not None and (not isinstance(result, Tensor) or (needs_a_number and result.numel() != 1)):
        raise missing_callback(f"self.log({name!r}, ...)", "a metric whose result is not one number")
