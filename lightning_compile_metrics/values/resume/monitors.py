"""The monitors' part of the callback's checkpoint entry."""

from typing import TypedDict

Record = dict[str, float | int]
"""`epoch`, `step` and all scalar values of one moment."""


class BestMoment(TypedDict):
    """What belongs to a monitor's best moment, besides its scalar values."""

    logger_step: int
    """The step at which the loggers have its values."""
    file: str
    """The checkpoint that holds its weights, or ""."""
    checksum: float | None
    """Of its parameters, once they have been restored. A later `fit` recognizes them by it."""
    artifacts: dict[str, bytes | None]
    """By key: the packed form, or None for one that was too large for a checkpoint."""


class Monitors(TypedDict):
    """What a resumed run needs for its monitors to act as in an unbroken one, and for `best` and `history`."""

    values: dict[str, float | int]
    """All of `callback_metrics`."""
    latest: Record
    """The values among them that are from the checkpoint's own epoch."""
    fresh_at: dict[str, int]
    from_training: list[str]
    plateaus_due: dict[str, int]
    best: dict[str, Record]
    moments: dict[str, BestMoment]
    history: list[Record]


def migrated(monitors: Monitors) -> Monitors:
    """Bring the monitors' part from checkpoint format 2 to format 3."""
    moments = {name: new_moment(int(record["step"]) - 1) for name, record in monitors["best"].items()}
    return monitors | {"latest": monitors["values"], "moments": moments, "history": []}


def new_moment(logger_step: int, file: str = "") -> BestMoment:
    return BestMoment(logger_step=logger_step, file=file, checksum=None, artifacts={})
