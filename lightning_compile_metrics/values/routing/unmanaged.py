"""`self.log` without the callback: plain Lightning, with errors that name the missing piece."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torchmetrics import Metric

from ..._compat import lightning
from .values import is_plain_scalar


def missing_callback(call: str, what: str) -> ValueError:
    return ValueError(
        f"`{call}` logs {what}, which needs the callback: `Trainer(callbacks=[CompileMetricsCallback()])`."
    )


def log(
    module: lightning.LightningModule, plain: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """`plain` may be a base class's own `log`, which may take anything, and do anything with it."""
    given = dict(zip(("name", "value"), args, strict=False)) | kwargs
    name, value = given.get("name"), given.get("value", 0.0)
    try:
        returned = plain(*args, **kwargs)
    except ValueError as error:
        if is_plain_scalar(value) or isinstance(value, Metric) or not str(error).startswith("`self.log("):
            raise
        what = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise missing_callback(f"self.log({name!r}, ...)", what) from None
    if isinstance(value, Metric) and (trainer := lightning.trainer_of(module)) is not None:
        is_read = given.get("prog_bar") or (given.get("logger") is not False and trainer.loggers)
        check = partial(_check_result, name, bool(is_read) or trainer.state.fn != "fit")
        lightning.check_results_with(module, f"{name}", bool(given.get("add_dataloader_idx", True)), check)
    return returned


def _check_result(name: object, needs_a_number: bool, result: object) -> None:
    if result is not None and (not isinstance(result, Tensor) or (needs_a_number and result.numel() != 1)):
        raise missing_callback(f"self.log({name!r}, ...)", "a metric whose result is not one number")
