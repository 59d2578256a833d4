"""What all sinks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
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
        self._default_root_dir, self._messages = default_root_dir, messages
        self._owners: dict[str, Hashable] = {}

    @property
    def has_finished(self) -> bool:
        """Whether the user has ended the logger's run, so that it takes nothing more."""
        return False

    @abstractmethod
    def send(self, item: Item) -> None:
        """Store `item`. An exception becomes a warning, and the other sinks still get the item."""

    def summarize(self, values: Mapping[str, float]) -> None:  # noqa: B027
        """Put the best values in the run's summary. The logger has had them as scalars already."""

    def catch_up(self) -> None:  # noqa: B027
        """Work that must stay on the training thread. Called about once a minute, and when all has been sent."""

    def _name(self, item: Item, suffix: str = "", clean: Callable[[str], str] = str) -> str:
        """The item's name in this logger, which no other key gets."""
        name = clean(lightning.logger_prefix(self.logger) + item.key + suffix)
        while self._owners.setdefault(name, (item.key, suffix)) != (item.key, suffix):
            name += "_"
        return name

    def _names(self, item: Item, count: int, clean: Callable[[str], str] = str) -> list[str]:
        """One for each image or clip of a batch."""
        return [self._name(item, f"/{index}" if count > 1 else "", clean) for index in range(count)]

    def _at_most(self, item: Item, values: Sequence[_T], limit: int, what: str, advice: str) -> Sequence[_T]:
        if len(values) > limit:
            self._warn(
                item, what, f"takes {limit:,} {what}, so it gets the first {limit:,} of {len(values):,}. {advice}"
            )
        return values[:limit]

    def _warn(self, item: Item, topic: str, text: str) -> None:
        logger = type(self.logger).__name__
        self._messages.warn(f"{item.key!r}: {logger} {text}", topic=(item.key, logger, topic))
