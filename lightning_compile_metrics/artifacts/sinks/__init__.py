"""One sink per logger, each of which writes artifacts in that logger's own form."""

from ..._compat import lightning
from .base import Sink
from .comet import CometSink
from .files import FileSink
from .mlflow import MLflowSink
from .tensorboard import TensorBoardSink
from .wandb import WandbSink

__all__ = ["Sink", "register_sink", "sink_class"]

_BUILT_IN: dict[str, type[Sink]] = {
    "WandbLogger": WandbSink,
    "TensorBoardLogger": TensorBoardSink,
    "MLFlowLogger": MLflowSink,
    "CometLogger": CometSink,
}
_REGISTERED: dict[type, type[Sink]] = {}


def register_sink(logger_class: type, sink: type[Sink]) -> None:
    """Send the artifacts of `logger_class`, and of its subclasses, through `sink`.

    Args:
        logger_class: A class of Lightning logger.
        sink: A subclass of `Sink`. It replaces the logger's built-in sink, for the whole process.

    Raises:
        TypeError: If `logger_class` is not a class, or `sink` is not a subclass of `Sink`.

    >>> from lightning.pytorch.loggers import CSVLogger
    >>> class ConsoleLogger(CSVLogger): ...
    >>> class ConsoleSink(Sink):
    ...     def send(self, item):
    ...         print(item.key, item.step)
    >>> register_sink(ConsoleLogger, ConsoleSink)
    """
    if not (isinstance(logger_class, type) and isinstance(sink, type) and issubclass(sink, Sink)):
        raise TypeError("register_sink(logger_class, sink) takes a logger's class and a subclass of Sink.")
    _REGISTERED[logger_class] = sink


def sink_class(logger: object) -> type[Sink]:
    built_in = {cls: sink for name, sink in _BUILT_IN.items() for cls in lightning.classes(f"loggers.{name}")}
    known = built_in | _REGISTERED
    return next((known[cls] for cls in type(logger).__mro__ if cls in known), FileSink)
