"""Warnings about a monitor's name and mode, drawn only from the names that have been logged."""

import difflib

from torchmetrics import ClasswiseWrapper, Metric

from ..._compat import lightning
from ..._messages import Messages, quoted
from ...monitor import Monitor, bare
from ..metrics.grouped import Grouped
from ..routing.meaning import class_count
from ..routing.route import Route
from ..stage import Stage
from .names import implied_mode, is_misspelling, is_variant


class Advice:
    """Warns of a monitor that looks wrong, and stays silent about a name that may still be logged."""

    def __init__(self, trainer: lightning.Trainer, messages: Messages) -> None:
        self._trainer, self._messages = trainer, messages
        self.ended: set[str] = set()
        """The stages that have run to their end: "train", "eval" and "sanity"."""
        self.scalars: dict[str, Route] = {}
        """Each name that can be monitored."""
        self._keys: dict[str, Route] = {}
        """Those of all logged values, including vectors and artifacts."""
        self._unresolved: set[str] = set()
        """Keys of metrics that have had no result yet."""
        self._metrics: dict[str, Metric] = {}
        """By key: the metric that was logged, or whose result was."""

    def take_in(self, stage: Stage) -> None:
        """Note the names that a stage has logged so far."""
        self._keys |= {route.name: route for route, _ in stage.calls.single.values()}
        self._metrics |= {route.name: metric for route, metric in stage.batch_results.by_identity.items()}
        self._metrics |= {route.name: entry.metric for route, entry in stage.entries.items()}
        for route, keys in stage.scalar_keys().items():
            if keys is None:
                self._unresolved.add(route.name)
            else:
                self._unresolved.discard(route.name)
            for key in [route.name] if keys is None else keys:
                if route.on_epoch:
                    self.scalars.update(dict.fromkeys(route.names(key, False), route))
                if route.on_step and stage.stage == "train":
                    self.scalars.update(dict.fromkeys(route.names(key, True), route))

    def check_name(self, monitor: Monitor) -> None:
        name, parent = monitor.name, monitor.name.rpartition("/")[0]
        if name in self.scalars or self._has_value(name) or name.startswith(tuple(f"{k}/" for k in self._unresolved)):
            return
        if self._trainer.enable_validation and self.ended.isdisjoint(("eval", "sanity")):
            return
        near = [route for known, route in self.scalars.items() if is_variant(name, known)]
        # It names an artifact, or a class that a metric lacks. Other results may gain entries with more samples.
        key = parent if parent not in self.scalars and class_count(self._metrics.get(parent)) else name
        if key in self._keys:
            near.append(self._keys[key])
        if any(is_misspelling(name, known) for known in self.scalars) or not all(map(self._awaits_hook, near)):
            self._messages.warn(f"{monitor}: {self._what_to_choose(name, 'so far')}", topic=(str(monitor), "name"))

    def check_was_logged(self, monitor: Monitor) -> None:
        if not self._has_value(monitor.name):
            text = self._what_to_choose(monitor.name, "in this run")
            self._messages.warn(f"{monitor} never had a value to act on: {text}")

    def check_mode(self, monitor: Monitor) -> None:
        key = bare(monitor.name)
        route = self.scalars.get(monitor.name)
        whole = route.name if route else key
        metric = self._metrics.get(whole)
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
        near = difflib.get_close_matches(name, self.scalars, 4, 0.3)
        hint = f" The nearest names are {quoted(near)}." if near else ""
        return f"no scalar has been logged as {name!r} {when}.{hint}"

    def _has_value(self, name: str) -> bool:
        return name in ("epoch", "step") or name in lightning.stored(self._trainer, "callback")

    def _awaits_hook(self, route: Route) -> bool:
        """An epoch-end hook often logs a variant of a name: "loss_epoch" from "loss", or "loss" from "loss/news"."""
        if "eval" not in self.ended and self._is_unseen("on_validation_epoch_end"):
            return True
        return "validation" not in route.hook and "train" not in self.ended and self._is_unseen("on_train_epoch_end")

    def _is_unseen(self, hook: str) -> bool:
        """Whether the user's code has this hook, and nothing has been logged from it."""
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        packages = {str(getattr(getattr(owner, hook), "__module__", "")).partition(".")[0] for owner in owners}
        is_defined = bool(packages - {"lightning", "pytorch_lightning", __name__.partition(".")[0]})
        return is_defined and all(route.hook != hook for route in self.scalars.values())
