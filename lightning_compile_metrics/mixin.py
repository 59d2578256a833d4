"""The mixin. It has no state, and passes each call on as it was made."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, cast

import torch
from torchmetrics import MetricCollection

from ._compat import lightning
from .compilation.state_dict import load_either_form
from .values.routing import unmanaged
from .values.routing.log_calls import log_rows, router_of


class CompileMetricsMixin:
    """Declares `log`, `log_dict` and `log_rows` for editors and type checkers. It must be the module's first base.

    The callback does all the work without it. The mixin also loads checkpoints of a model that was wrapped by
    `torch.compile` outside a Trainer, and names the callback when that is missing.

    Examples:
        >>> import lightning as L
        >>> class Classifier(CompileMetricsMixin, L.LightningModule):
        ...     def validation_step(self, batch, batch_idx):
        ...         self.log_rows("labels", {"true": batch[1]})
    """

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if set(lightning.classes("LightningModule")).intersection(
            cls.__mro__[: cls.__mro__.index(CompileMetricsMixin)]
        ):
            raise TypeError(
                f"CompileMetricsMixin must come first in the bases: "
                f"`class {cls.__name__}(CompileMetricsMixin, LightningModule)`."
            )

    if TYPE_CHECKING:

        def log(
            self,
            name: str,
            value: object,
            prog_bar: bool = False,
            logger: bool | None = None,
            on_step: bool | None = None,
            on_epoch: bool | None = None,
            reduce_fx: str | Callable[..., object] = "mean",
            enable_graph: bool = False,
            sync_dist: bool = False,
            sync_dist_group: object = None,
            add_dataloader_idx: bool = True,
            batch_size: int | None = None,
            metric_attribute: str | None = None,
            rank_zero_only: bool = False,
        ) -> None:
            """`LightningModule.log`, for any metric, dict, vector, table or image."""

        def log_dict(
            self,
            dictionary: Mapping[str, object] | MetricCollection,
            prog_bar: bool = False,
            logger: bool | None = None,
            on_step: bool | None = None,
            on_epoch: bool | None = None,
            reduce_fx: str | Callable[..., object] = "mean",
            enable_graph: bool = False,
            sync_dist: bool = False,
            sync_dist_group: object = None,
            add_dataloader_idx: bool = True,
            batch_size: int | None = None,
            rank_zero_only: bool = False,
        ) -> None:
            """`log` for each entry, under its own key."""

    else:  # with the defaults above, a base class's own `log` would not see the call as it was made

        @torch.compiler.disable
        def log(self, *args, **kwargs):
            """`LightningModule.log`, for any metric, dict, vector, table or image."""
            if router_of(self) is None:
                return unmanaged.log(self, super().log, args, kwargs)
            return super().log(*args, **kwargs)

        def log_dict(self, *args, **kwargs):
            """`log` for each entry, under its own key."""
            return super().log_dict(*args, **kwargs)

    def log_rows(
        self, name: str, columns: Mapping[str, object], *, top_k: int | None = None, by: str | None = None
    ) -> None:
        """Add one row per sample to a table that holds the epoch's rows from all ranks.

        During a Trainer call with the callback, every LightningModule has this method.

        Args:
            name: The table's key.
            columns: For each column, one value per sample: a tensor, an array, a list, or an `Image` of a batch.
            top_k: Keep only this many rows: those with the largest `by`. Default: all, up to `max_rows`.
            by: The column to sort by, largest first. Default: the rows keep the dataset's order.

        Raises:
            ValueError: If the columns differ in length, `by` is not a column of numbers, `top_k` is given without
                `by`, or no Trainer with the callback is running the module.
        """
        log_rows(cast(lightning.LightningModule, self), name, columns, top_k=top_k, by=by)

    def load_state_dict(self, state_dict: Mapping[str, object], *args: object, **kwargs: object) -> object:
        """Also takes the `_orig_mod` keys of a model that was wrapped by `torch.compile`."""
        return load_either_form(self, super().load_state_dict, state_dict, *args, **kwargs)  # type: ignore[misc, arg-type]
