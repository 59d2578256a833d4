"""Warnings about a monitor's name and mode."""

from collections.abc import Container
from functools import cached_property
from types import CodeType

from torchmetrics import ClasswiseWrapper, Metric, MetricCollection

from .._compat import lightning
from .._compat import torchmetrics as compat
from .._messages import Messages, quoted
from ..metrics.grouped import Grouped
from .catalog import Catalog, bare, looks_like, nearest
from .monitor import Monitor, checkpoints, filename_fields
from .source import fragments_in, reachable_code, strings_in

_VALIDATION_HOOKS = (
    "validation_step",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_epoch_start",
)
_TRAINING_HOOKS = (
    "training_step",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_optimizer_step",
    "on_after_backward",
)


class Advice:
    def __init__(self, trainer: lightning.Trainer, messages: Messages, catalog: Catalog) -> None:
        self._trainer, self._messages, self._catalog = trainer, messages, catalog
        self._has_validated = not trainer.enable_validation

    def end_validation(self) -> None:
        """The sanity check counts, since it shows the names."""
        self._has_validated = True

    def check_name(self, monitor: Monitor) -> None:
        """Early in the run, when a name that is missing may still be logged later."""
        name = monitor.name
        if name in (
            *self._catalog.scalars,
            *lightning.stored(self._trainer, "callback"),
            "epoch",
            "step",
        ) or self._catalog.may_yet_appear(name):
            return
        if name in strings_in(self._code["epoch end"]) or self._fits_an_unused_pattern(name):
            return
        if self._catalog.choices_within(name) is None:
            unseen = self._not_yet_validated()
            expected = self._in_training | unseen
            logged_keys = {bare(known) for known in self._catalog.scalars}
            if bare(name) not in logged_keys and name in self._in_validation | expected:
                return  # perhaps only under some condition
            if bare(name) not in logged_keys and any(
                bare(name) == key or name.startswith(f"{key}/") for key in expected
            ):
                return
            if not any(looks_like(name, other, self._has_validated) for other in (*self._catalog.scalars, *unseen)):
                return
        self._messages.warn(f"{monitor}: {self._what_to_choose(name, 'so far')}", topic=(str(monitor), "name"))

    def check_was_logged(self, monitor: Monitor) -> None:
        if monitor.name not in {*lightning.stored(self._trainer, "callback"), "epoch", "step"}:
            text = self._what_to_choose(monitor.name, "in this run")
            self._messages.warn(f"{monitor} never had a value to act on: {text}")

    def check_mode(self, monitor: Monitor) -> None:
        key = bare(monitor.name)
        route = self._catalog.scalars.get(monitor.name)
        whole = route.name if route else key
        metric = self._catalog.metrics.get(whole)
        if metric is None and (route is None or route.name == key):
            metric = self._members.get(key)  # not logged yet, or logged by hand as `metric.compute()`
        # The entries of a dict may be anything, such as a spread. Those of a vector are the metric itself.
        is_per_class = isinstance(metric, ClasswiseWrapper | Grouped) or getattr(metric, "average", "") in (
            None,
            "none",
        )
        if metric is None or metric.higher_is_better is None or (whole != key and not is_per_class):
            return
        right = "max" if metric.higher_is_better else "min"
        if monitor.mode in ("min", "max") and monitor.mode != right:
            self._messages.warn(
                f"{monitor} has mode={monitor.mode!r}, but for {type(metric).__name__} "
                f"{'higher' if metric.higher_is_better else 'lower'} is better. Set mode={right!r}."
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
        others = {*self._catalog.scalars, *self._not_yet_validated()} - {name}
        near = nearest(name, others) or nearest(name, self._catalog.scalars, 0)
        return f"nothing has been logged as {name!r} {when}." + (
            f" The nearest names are {quoted(near)}." if near else ""
        )

    def _not_yet_validated(self) -> set[str]:
        """The names that the first validation may bring, until it has run."""
        return set() if self._has_validated else self._in_validation | self._members.keys()

    def _fits_an_unused_pattern(self, name: str) -> bool:
        """Whether an f-string that has not been seen at work could give this name."""
        starts_or_ends = [text for texts in self._fragments.values() for text in texts if len(text) > 1]
        late = self._fragments["epoch end"]
        return any(
            _has_affix(name, text)
            and (text in late or not any(_has_affix(known, text) for known in self._catalog.scalars))
            for text in starts_or_ends
        )

    @cached_property
    def _code(self) -> dict[str, list[CodeType]]:
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        hooks = {"epoch end": ["on_train_epoch_end"], "validation": _VALIDATION_HOOKS, "training": _TRAINING_HOOKS}
        return {
            when: [code for owner in owners for code in reachable_code(owner, names)] for when, names in hooks.items()
        }

    @cached_property
    def _fragments(self) -> dict[str, set[str]]:
        return {when: fragments_in(code) for when, code in self._code.items()}

    @cached_property
    def _in_validation(self) -> set[str]:
        return strings_in(self._code["validation"]) - self._fragments["validation"]

    @cached_property
    def _in_training(self) -> set[str]:
        return strings_in(self._code["training"])

    @cached_property
    def _members(self) -> dict[str, Metric]:
        """Metrics by the key that they are likely to be logged under."""
        module = self._trainer.lightning_module
        found = {name: child for name, child in module.named_children() if isinstance(child, Metric)}
        for collection in module.modules():
            if isinstance(collection, MetricCollection):
                found.update(compat.members(collection))
        return found


def _has_affix(name: str, text: str) -> bool:
    return name.startswith(text) or bare(name).endswith(text) or name.endswith(text)
