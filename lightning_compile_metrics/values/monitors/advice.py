"""Warnings about a monitor's name and mode, drawn only from the names that have been logged."""

import difflib
from collections.abc import Container

from torchmetrics import ClasswiseWrapper

from ..._compat import lightning
from ..._messages import Messages, quoted
from ...monitor import Monitor, bare
from ..metrics.grouped import Grouped
from .catalog import Catalog
from .names import implied_mode, is_misspelling, is_variant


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
        awaits_hook = ("train" not in ended and self._is_unseen("on_train_epoch_end")) or (
            "eval" not in ended and self._is_unseen("on_validation_epoch_end")
        )
        if any(
            is_misspelling(name, known) or (is_variant(name, known) and not awaits_hook) for known in catalog.scalars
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

    def _what_to_choose(self, name: str, when: str) -> str:
        near = difflib.get_close_matches(name, self._catalog.scalars, 4, 0.3)
        hint = f" The nearest names are {quoted(near)}." if near else ""
        return f"no scalar has been logged as {name!r} {when}.{hint}"

    def _has_value(self, name: str) -> bool:
        return name in ("epoch", "step") or name in lightning.stored(self._trainer, "callback")

    def _is_unseen(self, hook: str) -> bool:
        """Whether the user's code has this hook, and nothing has been logged from it."""
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        packages = {str(getattr(getattr(owner, hook), "__module__", "")).partition(".")[0] for owner in owners}
        is_defined = bool(packages - {"lightning", "pytorch_lightning", __name__.partition(".")[0]})
        return is_defined and all(route.hook != hook for route in self._catalog.scalars.values())
