"""The mixin. It has no state, and passes each call on to the current run or to plain Lightning."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torchmetrics import MetricCollection

from ._compat import lightning
from ._compat import torchmetrics as compat
from .artifacts.foreign import plain_name
from .compilation.state_dict import load_either_form
from .routing import unmanaged
from .run import run_of


class CompileMetricsMixin:
    """Lets `log` and `log_dict` take any metric, dict, vector, table or picture. It must be the module's first base."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if set(lightning.classes("LightningModule")).intersection(
            cls.__mro__[: cls.__mro__.index(CompileMetricsMixin)]
        ):
            raise TypeError(
                f"CompileMetricsMixin must come first in the bases: "
                f"`class {cls.__name__}(CompileMetricsMixin, LightningModule)`."
            )

    @torch.compiler.disable
    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any | None = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`LightningModule.log`, for any kind of value. docs/logging.md says where each kind goes."""
        options = {
            "prog_bar": prog_bar,
            "logger": logger,
            "on_step": on_step,
            "on_epoch": on_epoch,
            "reduce_fx": reduce_fx,
            "enable_graph": enable_graph,
            "sync_dist": sync_dist,
            "sync_dist_group": sync_dist_group,
            "add_dataloader_idx": add_dataloader_idx,
            "metric_attribute": metric_attribute,
            "rank_zero_only": rank_zero_only,
        }
        plain_log = super().log  # type: ignore[misc]
        if (run := run_of(self)) is not None and run.router is not None:
            run.router.log(plain_log, name, value, batch_size, options)
        else:
            unmanaged.log(self, plain_log, name, value if run is None else 0.0, batch_size=batch_size, **options)

    @torch.compiler.disable
    def log_dict(
        self,
        dictionary: Mapping[str, Any] | MetricCollection,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: str | Callable[..., Any] = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any | None = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """`log` for each entry, under its own key."""
        options: dict[str, Any] = {
            "prog_bar": prog_bar,
            "logger": logger,
            "on_step": on_step,
            "on_epoch": on_epoch,
            "reduce_fx": reduce_fx,
            "enable_graph": enable_graph,
            "sync_dist": sync_dist,
            "sync_dist_group": sync_dist_group,
            "add_dataloader_idx": add_dataloader_idx,
            "batch_size": batch_size,
            "rank_zero_only": rank_zero_only,
        }
        if (run := run_of(self)) is None:
            return super().log_dict(dictionary, **options)  # type: ignore[misc]
        if isinstance(dictionary, MetricCollection):
            may_skip_log = type(self).log is CompileMetricsMixin.log
            if (
                may_skip_log
                and run.router
                and run.router.repeat_collection(dictionary, {**options, "metric_attribute": None})
            ):
                return
            dictionary = dict(compat.members(dictionary))
        with run.router.splitter.entries_of(dictionary) if run.router else nullcontext():
            for name, value in dictionary.items():
                self.log(name=plain_name(name), value=value, **options)

    @torch.compiler.disable
    def log_rows(
        self, name: str, columns: Mapping[str, Any], *, top_k: int | None = None, by: str | None = None
    ) -> None:
        """Add one row per sample to a table that holds the epoch's rows from all ranks.

        Args:
            name: The table's key.
            columns: For each column, one value per sample: a tensor, an array, a list, or an `Image` of a batch.
            top_k: Keep only this many rows: those with the largest `by`.
            by: The column to sort by, largest first.
        """
        if (run := run_of(self)) is None:
            raise unmanaged.missing_callback(f"self.log_rows({name!r}, ...)", "a table")
        if run.router is None:
            return self.log(name, 0.0)  # in `predict`, for Lightning's own error
        run.router.log_rows(super().log, name, columns, top_k, by)  # type: ignore[misc]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Also takes the `_orig_mod` keys of a model that was wrapped by `torch.compile`."""
        return load_either_form(self, super().load_state_dict, state_dict, *args, **kwargs)  # type: ignore[misc, arg-type]
