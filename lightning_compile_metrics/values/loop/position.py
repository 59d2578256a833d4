"""Where a Trainer call stands."""

from typing import NamedTuple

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
