"""The monitors' part of the callback's checkpoint entry."""

from typing import TypedDict


class Monitors(TypedDict):
    values: dict[str, float | int]
    fresh_at: dict[str, int]
    from_training: list[str]
    plateaus_due: dict[str, int]
    best: dict[str, dict[str, float | int]]


def migrated(monitors: Monitors) -> Monitors:
    """Bring the monitors' part from checkpoint format 2 to format 3."""
    return monitors
