"""One evaluation step that may need the repeated sample, which is then dropped from its metrics' input and its rows."""

from collections.abc import Callable, Container
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from .._compat import lightning
from .._patch import Patches
from ..loop.padding import PaddedBatch
from ..metrics.tracking.discovery import find_metrics

Method = Callable[..., Any]
_COLUMNS = (Tensor, np.ndarray, list)


class _StartAgain(BaseException):
    """The step's first gather came with a shortened batch. No `except Exception` of the user's may catch this."""


class PaddedStep:
    """Stands between the step and its calls of metrics, `log`, `log_dict` and `log_rows`.

    If the step gathers for the first time only now, all ranks stop before that gather and run the step again with
    whole batches. What it had recorded until then is exact, so those calls are skipped the second time.
    """

    def __init__(
        self,
        trainer: lightning.Trainer,
        batch: PaddedBatch,
        is_whole: bool,
        gathering_metrics: Container[int],
        patches: Patches,
    ) -> None:
        self._trainer, self.batch, self._is_whole = trainer, batch, is_whole
        self._gathering_metrics, self._patches = gathering_metrics, patches
        self._may_start_again = self._is_recording = False
        self._returned: list[object] = []
        self._to_skip: list[object] = []
        self._gathered: list[Any] = []
        self._logged: dict[str, object] = {}
        self._inexact: dict[int, str] = {}
        patches.wrap(trainer.lightning_module, "test_step" if trainer.testing else "validation_step", self._run)

    def before_gather(self, output: object) -> None:
        if self._may_start_again:
            raise _StartAgain
        self._gathered.append(output)

    def inexact_keys(self) -> list[str]:
        """The logged keys that count a repeated sample. A metric that is logged later goes by its attribute."""
        keys, not_logged = [], dict(self._inexact)
        for key, value in self._logged.items():
            if not_logged.pop(id(value), None) or isinstance(value, Tensor | Number):
                keys.append(key)
        return [*keys, *not_logged.values()]

    def _run(self, step: Method, batch: object, *args: object) -> object:
        module = self._trainer.lightning_module
        for name in ("log", "log_dict", "log_rows"):
            self._patches.wrap(module, name, partial(self._record, name, None))
        holders = {type(callback).__name__: callback for callback in self._trainer.callbacks}
        for path, metric in list(find_metrics({"": module, **holders})):
            for name in ("update", "forward"):
                self._patches.wrap(metric, name, partial(self._record, path, metric))

        lengths = [(outputs, len(outputs)) for outputs in vars(module).values() if type(outputs) is list]
        self._may_start_again = not self._is_whole and bool(self.batch.rows_of_ranks)
        try:
            return step(batch, *args)
        except _StartAgain:
            self._is_whole, self._to_skip = True, list(self._returned)
        finally:
            self._may_start_again = False
        for outputs, length in lengths:
            del outputs[length:]
        if self.batch.row is not None:
            batch = lightning.transfer_batch(self._trainer, self.batch.load_whole(), self.batch.loader_index)
        return step(batch, *args)

    def _record(self, name: str, metric: nn.Module | None, method: Method, /, *args: Any, **kwargs: Any) -> object:
        if self._is_recording:
            return method(*args, **kwargs)
        if self._to_skip:
            return self._to_skip.pop(0)
        given = [*args, *kwargs.values()]
        if self._is_whole and metric is None and name != "log_rows":
            if kwargs.get("on_epoch") is not False:
                self._logged.update({given[0]: given[1]} if name == "log" else given[0].items())
        elif self._is_whole:
            gathers = metric is not None and any(id(inner) in self._gathering_metrics for inner in metric.modules())
            if not gathers and (kept := self._without_repeats((args, kwargs))):
                args, kwargs = kept
            else:
                self._inexact[id(given[0] if metric is None else metric)] = given[0] if metric is None else name
        self._is_recording = True
        try:
            self._returned.append(method(*args, **kwargs))
        finally:
            self._is_recording = False
        return self._returned[-1]

    def _without_repeats(self, arguments: tuple[object, dict[str, object]]) -> Any:
        """None unless all columns have one row per sample: of this rank's batch, or of the gathered batches."""
        found: list[Any] = []
        apply_to_collection(arguments, _COLUMNS, lambda column: found.append(column) or column, allow_frozen=True)  # type: ignore[func-returns-value]
        columns = [column for column in found if getattr(column, "ndim", 1)]
        lengths, size = {len(column) for column in columns}, self.batch.size
        if lengths == {size}:
            repeated = {self.batch.row}
        elif len(lengths) == 1 and size > 1 and any(map(self._was_gathered, columns)):
            repeated = {rank * size + row for rank, row in enumerate(self.batch.rows_of_ranks) if row is not None}
        else:
            return None
        rows = [row for row in range(lengths.pop()) if row not in repeated]
        return apply_to_collection(arguments, _COLUMNS, _select, rows, allow_frozen=True)

    def _was_gathered(self, column: object) -> bool:
        """Whether it is a gather's result, in the ranks' order. By its length it could be two views of a batch."""
        if not isinstance(column, Tensor) or len(column) != self.batch.size * len(self.batch.rows_of_ranks):
            return False
        for output in self._gathered:
            parts: list[Tensor] = []
            apply_to_collection(output, Tensor, parts.append)
            if parts and torch.equal(torch.cat([part.flatten() for part in parts]).to(column), column.flatten()):
                return True
        return False


def _select(column: Any, rows: list[int]) -> object:
    if isinstance(column, list):
        return [column[row] for row in rows]
    return column[rows] if column.ndim else column
