"""What all sinks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from ..._compat import lightning
from ..._messages import Messages
from ..item import Item
from .scalar_names import ScalarNames

_T = TypeVar("_T")


class Sink(ABC):
    """A logger backend: it writes artifacts to one logger, which is `self.logger`.

    It is made on rank 0, once per call of `fit`, `validate`, `test` or `predict`. Subclasses implement `send`.

    >>> class Uploader(Sink):
    ...     background = True
    ...     def send(self, item):
    ...         self.logger.upload(item.key, item.step, item.pngs)
    """

    background = False
    """Whether `send` runs on another thread, in order, while training goes on."""

    scalar_names: type[ScalarNames] | None = None
    """Renames the scalars that this kind of logger would reject or merge."""

    def __init__(self, logger: Any, default_root_dir: str, messages: Messages) -> None:
        self.logger = logger
        self._owners: dict[str, Hashable] = {}

    @abstractmethod
    def send(self, item: Item) -> None:
        """Store `item`. An exception becomes a warning, and the other sinks still get the item."""

    def summarize(self, values: Mapping[str, float]) -> None:  # noqa: B027
        """Put the best values in the run's summary. The logger has had them as scalars already."""

    def catch_up(self) -> None:  # noqa: B027
        """Work that must stay on the training thread. Called between steps, and when all has been sent."""

    def _clean(self, name: str) -> str:
        """A form of the name that the logger takes."""
        return name

    def _name(self, item: Item, suffix: str = "") -> str:
        """The item's name in this logger, which no other key gets."""
        name = self._clean(lightning.logger_prefix(self.logger) + item.key + suffix)
        while self._owners.setdefault(name, (item.key, suffix)) != (item.key, suffix):
            name += "_"
        return name

    def _named(self, item: Item, parts: Sequence[_T]) -> list[tuple[str, _T]]:
        """The images or clips of a batch, each with its name."""
        return [(self._name(item, f"/{index}" if len(parts) > 1 else ""), part) for index, part in enumerate(parts)]
