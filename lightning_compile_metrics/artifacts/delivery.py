"""Hands artifacts to the sinks of a Trainer's loggers."""

from collections.abc import Callable
from functools import cached_property

from .._compat import lightning
from .._messages import Messages, summary
from .._patch import Patches
from .item import Item
from .sinks import MLflowSink, Sink, sink_class
from .sinks.mlflow import ScalarKeys
from .types import Artifact


class Delivery:
    def __init__(self, trainer: lightning.Trainer, messages: Messages) -> None:
        self._trainer, self._messages = trainer, messages

    def protect_scalar_keys(self, made_by_plugin: Callable[[str], bool], patches: Patches) -> None:
        for logger in self._trainer.loggers:
            if issubclass(sink_class(logger), MLflowSink):
                patches.wrap(logger, "log_metrics", ScalarKeys(made_by_plugin, self._messages))

    def send(self, key: str, make: Callable[[], Artifact], step: int) -> None:
        """Whatever goes wrong here costs one artifact in one logger, and never the run."""
        if not self._trainer.loggers:
            self._messages.info(f"There is no logger, so artifacts go to {self._trainer.default_root_dir}/artifacts.")
        try:
            item = Item(key, step, make())
        except Exception as error:
            self._messages.warn(f"{key!r} could not be converted: {summary(error)}", topic=(key, "conversion"))
            return
        for sink in self._sinks:
            try:
                sink.send(item)
            except Exception as error:
                target = "its file" if sink.logger is None else type(sink.logger).__name__
                text = f"{key!r} could not be written to {target} at step {step}: {summary(error)}. Training goes on."
                self._messages.warn(text, topic=(key, id(sink), type(error).__name__))

    @cached_property
    def _sinks(self) -> list[Sink]:
        trainer = self._trainer
        sinks = []
        for logger in trainer.loggers or [None]:
            try:
                sinks.append(sink_class(logger)(logger, trainer.default_root_dir, self._messages))
            except Exception as error:
                self._messages.warn(f"{type(logger).__name__} gets no artifacts: its sink raised {summary(error)}")
        return sinks
