"""Where a Trainer call stands."""

from contextlib import ExitStack
from typing import NamedTuple, Protocol

from torch import Tensor

Scope = tuple[str, int | None]
"""A stage, "train" or "eval", and one of its dataloaders, or None for the whole stage."""

TRAIN: Scope = ("train", None)
LIVE: Scope = ("live", None)
"""The samples that a metric object itself holds: what the user's `compute()` sees."""


class Position(NamedTuple):
    scopes: tuple[Scope, ...] = ()
    """Those that a sample belongs to now: the stage, and then its dataloader if it has several."""
    batch: int | None = None
    """A number that no other batch of the call has. None between batches."""
    size: int | None = None
    """The batch's samples, or at the epoch's end all of them. Known only for a dataloader with padding on this rank."""
    repeated: int | None = None
    """Which of them the sampler has repeated as padding, if any."""
    is_padding: bool = False
    """Whether the batch holds nothing else."""
    is_epoch_end: bool = False

    @property
    def stage(self) -> str | None:
        return self.scopes[0][0] if self.scopes else None


class LoopState(Protocol):
    """What the other parts may ask of the loops."""

    at_batch_end: ExitStack
    """Closed when a batch of nothing but padding ends."""

    @property
    def position(self) -> Position: ...

    def sample_places(self) -> Tensor | None:
        """Where the running batch's samples stand in the dataset, if the sampler makes that known."""
