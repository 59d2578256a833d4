"""What all sinks have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ..._compat import lightning
from ..._messages import Messages
from ..item import Item

_T = TypeVar("_T")


class Sink(ABC):
    """Writes artifacts to one logger. It is made on rank 0, once per Trainer call. Subclasses implement `send`."""

    def __init__(self, logger: Any, default_root_dir: str, messages: Messages) -> None:
        self.logger = logger
        self._default_root_dir, self._messages = default_root_dir, messages
        self._owners: dict[str, Hashable] = {}

    @abstractmethod
    def send(self, item: Item) -> None:
        """Store `item`. An exception becomes a warning, and the other sinks still get the item."""

    def _name(self, item: Item, suffix: str = "", clean: Callable[[str], str] = str) -> str:
        """The item's name in this logger, which no other key gets."""
        name = clean(lightning.logger_prefix(self.logger) + item.key + suffix)
        while self._owners.setdefault(name, (item.key, suffix)) != (item.key, suffix):
            name += "_"
        return name

    def _at_most(self, item: Item, values: Sequence[_T], limit: int, what: str, advice: str) -> Sequence[_T]:
        if len(values) > limit:
            self._warn(
                item, what, f"takes {limit:,} {what}, so it gets the first {limit:,} of {len(values):,}. {advice}"
            )
        return values[:limit]

    def _warn(self, item: Item, topic: str, text: str) -> None:
        logger = type(self.logger).__name__
        self._messages.warn(f"{item.key!r}: {logger} {text}", topic=(item.key, logger, topic))


def distinct(names: Sequence[str]) -> list[str]:
    """Column names for a logger that keys its columns by name."""
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)
