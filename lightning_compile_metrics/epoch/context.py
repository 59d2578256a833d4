"""What the stages of one Trainer call work with."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._compat import lightning
from .._messages import Messages
from ..loop.events import LoopEvents
from ..metrics.tracking.registry import Registry
from ..metrics.tracking.results import Origins
from ..routing.values import Splitter
from .sync.transport import Transport


@dataclass(frozen=True)
class Context:
    trainer: lightning.Trainer
    loop: LoopEvents
    registry: Registry
    origins: Origins
    splitter: Splitter
    transport: Transport
    messages: Messages
    monitored: Callable[[], Collection[str]]
