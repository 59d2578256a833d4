"""Puts together what the ranks have logged under one key, in the dataset's order."""

from dataclasses import dataclass, replace
from itertools import cycle, islice

from torch import Tensor

from ..recognition import without_native
from ..types import Artifact, Image, Table, for_another_thread
from .joining import stacked


@dataclass
class Placed:
    """One rank's artifact, in a form that can be sent to another."""

    artifact: Artifact
    places: list[int]
    """In the dataset: one for each row of a table, and one for anything else."""

    @classmethod
    def of(cls, artifact: Artifact, places: list[int]) -> "Placed":
        artifact = replace(for_another_thread(artifact), native=None)
        if isinstance(artifact, Table):
            artifact.rows = [list(map(without_native, row)) for row in artifact.rows]
        elif isinstance(artifact, Image):
            artifact.data = without_native(artifact.data)
        return cls(artifact, places)


def places_of(count: int, positions: Tensor | None) -> list[int]:
    """For rows that a batch has added. Where they are not per sample, they stand with the batch's first sample."""
    samples = [0] if positions is None or not len(positions) else positions.tolist()
    each, rest = divmod(count, len(samples))
    return [samples[0]] * count if rest else [place for place in samples for _ in range(each)]


def merged(by_rank: list[Placed]) -> Artifact:
    """Tables become one. Of anything else, the last in the dataset counts, as the last batch's does on one rank."""
    tables = [(own.artifact, own.places) for own in by_rank if isinstance(own.artifact, Table)]
    if not tables:
        return max(by_rank, key=lambda own: own.places).artifact
    whole = stacked([table for table, _ in tables])
    # A wandb chart is logged whole, and has one place for all its rows.
    places = [place for table, own in tables for place in islice(cycle(own), len(table.rows))]
    return Table(whole.columns, [whole.rows[row] for row in sorted(range(len(places)), key=places.__getitem__)])
