"""An artifact on its way to the sinks."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from . import tabulation
from .types import Artifact, Curve, Histogram, Image, Matrix, Table

if TYPE_CHECKING:
    from .pictures import Picture


@dataclass
class Item:
    """What a `Sink` is given. Each form is made on first use, and then serves all sinks."""

    key: str
    step: int
    artifact: Artifact
    files: dict[str, dict[str, bytes]] = field(default_factory=dict, repr=False)
    written_to: set[str] = field(default_factory=set, repr=False)

    @cached_property
    def table(self) -> Table | None:
        """A table itself, or the numbers behind a matrix, curve or histogram."""
        if isinstance(self.artifact, Curve):
            return tabulation.curve_table(self.artifact, self.lines)
        return tabulation.table_of(self.artifact)

    @cached_property
    def lines(self) -> list[tabulation.Line]:
        """A curve's lines, thinned."""
        return tabulation.lines_of(self.artifact) if isinstance(self.artifact, Curve) else []

    @cached_property
    def pictures(self) -> list["Picture"]:
        """PIL images: those of an `Image`, or the drawing of a matrix, curve or histogram."""
        artifact = self.artifact
        if isinstance(artifact, Image):
            from .pictures import pictures_of

            return pictures_of(artifact)
        if not isinstance(artifact, Matrix | Curve | Histogram):
            return []
        from . import drawing  # matplotlib takes a moment to load

        if isinstance(artifact, Curve):
            return [drawing.draw_curve(artifact, self.lines, self.key)]
        if isinstance(artifact, Histogram):
            return [drawing.draw_histogram(artifact, self.key)]
        return [drawing.draw_matrix(artifact, self.key)] if 0 not in artifact.values.shape else []

    @cached_property
    def pngs(self) -> list[bytes]:
        from .pictures import png

        return [png(picture) for picture in self.pictures]
