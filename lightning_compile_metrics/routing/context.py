"""What routing works with."""

from dataclasses import dataclass

from .._messages import Messages
from ..metrics.ledger import Ledger
from ..metrics.transport import Transport
from .values import Splitter


@dataclass
class Context:
    """What the stages of one Trainer call share."""

    ledger: Ledger
    transport: Transport
    splitter: Splitter
    messages: Messages
