"""Warnings about a monitor's name and mode, drawn only from the names that have been logged."""

from collections.abc import Container

from torchmetrics import ClasswiseWrapper

from ..._compat import lightning
from ..._messages import Messages, quoted
from ..metrics.grouped import Grouped
from .catalog import Catalog
from .monitor import Monitor, checkpoints, filename_fields
from .names import bare, implied_mode, is_misspelling, is_variant, nearest


class Advice:
    """Warns of a monitor that looks wrong, and stays silent about a name that may still be logged."""

    def __init__(self, trainer: lightning.Trainer, messages: Messages, catalog: Catalog) -> None:
        self._trainer, self._messages, self._catalog = trainer, messages, catalog

    def check_name(self, monitor: Monitor, ended: Container[str]) -> None:
        """`ended` are the stages that have run to their end: "train", "eval" and "sanity"."""
        name, catalog = monitor.name, self._catalog
        if name in catalog.scalars or self._has_value(name) or catalog.may_yet_appear(name):
            return
        if self._trainer.enable_validation and "eval" not in ended and "sanity" not in ended:
            return
        # An epoch-end hook often logs a variant: "loss_epoch" from "loss", or "loss" from "loss/news".
        comparable = set(catalog.scalars)
        if "train" not in ended and self._is_unseen("on_train_epoch_end"):
            comparable -= catalog.from_training
        if "eval" not in ended and self._is_unseen("on_validation_epoch_end"):
            comparable.clear()
        if (
            catalog.wholes.keys() & {name, name.rpartition("/")[0]}
            or any(is_misspelling(name, known) for known in catalog.scalars)
            or any(is_variant(name, known) for known in comparable)
        ):
            self._messages.warn(f"{monitor}: {self._what_to_choose(name, 'so far')}", topic=(str(monitor), "name"))

    def check_was_logged(self, monitor: Monitor) -> None:
        if not self._has_value(monitor.name):
            text = self._what_to_choose(monitor.name, "in this run")
            self._messages.warn(f"{monitor} never had a value to act on: {text}")

    def check_mode(self, monitor: Monitor) -> None:
        key = bare(monitor.name)
        route = self._catalog.scalars.get(monitor.name)
        whole = route.name if route else key
        metric = self._catalog.metrics.get(whole)
        # The entries of a dict may be anything, such as a spread. Those of a vector are the metric itself.
        average = getattr(metric, "average", "")
        is_per_class = isinstance(metric, ClasswiseWrapper | Grouped) or average in (None, "none")
        if metric is not None and metric.higher_is_better is not None and (whole == key or is_per_class):
            right, subject = "max" if metric.higher_is_better else "min", type(metric).__name__
        else:
            right, subject = implied_mode(monitor.name) or "", "a value of that name"
        if {monitor.mode, right} == {"min", "max"}:
            self._messages.warn(
                f"{monitor} has mode={monitor.mode!r}, but for {subject} {'higher' if right == 'max' else 'lower'} is "
                f"better. Set mode={right!r}.",
                topic=(str(monitor), "mode"),
            )

    def check_filename_folders(self) -> None:
        for checkpoint in checkpoints(self._trainer):
            for name in filename_fields(checkpoint):
                if "/" in name and checkpoint.auto_insert_metric_name:
                    self._messages.warn(
                        f"ModelCheckpoint's filename has {name!r}, whose slash makes a folder. Set "
                        f"`auto_insert_metric_name=False`, and write the label yourself: 'score={{{name}:.3f}}'."
                    )

    def check_filename_values(self, checkpoint: object, values: Container[str]) -> None:
        for name in filename_fields(checkpoint):
            if name not in values:
                text = self._what_to_choose(name, "so far")
                self._messages.warn(
                    f"ModelCheckpoint's filename will show 0 for {name!r}: {text}", topic=(name, "filename")
                )

    def _what_to_choose(self, name: str, when: str) -> str:
        if (choices := self._catalog.choices_within(name)) is not None:
            advice = f"Choose one of its scalars: {quoted(choices)}." if choices else "Monitor a scalar instead."
            if not choices and (near := nearest(name, self._catalog.scalars, 0)):
                advice = f"Monitor a scalar instead, such as {quoted(near)}, or in a long vector '{name}/0'."
            return f"{name!r} is not one number. {advice}"
        near = nearest(name, self._catalog.scalars) or nearest(name, self._catalog.scalars, 0)
        hint = f" The nearest names are {quoted(near)}." if near else ""
        return f"nothing has been logged as {name!r} {when}.{hint}"

    def _has_value(self, name: str) -> bool:
        return name in ("epoch", "step") or name in lightning.stored(self._trainer, "callback")

    def _is_unseen(self, hook: str) -> bool:
        """Whether the user's code has this hook, and nothing has been logged from it."""
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        packages = {str(getattr(getattr(owner, hook), "__module__", "")).partition(".")[0] for owner in owners}
        is_defined = bool(packages - {"lightning", "pytorch_lightning", __name__.partition(".")[0]})
        return is_defined and all(route.hook != hook for route in self._catalog.scalars.values())
