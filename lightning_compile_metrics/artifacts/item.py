"""An artifact on its way to the sinks."""

from dataclasses import dataclass, field
from functools import cached_property

from .media import clips, plots
from .media.pictures import Picture, pictures_of, png
from .tables import tabulation
from .types import Artifact, Audio, Curve, Histogram, Image, Mask, Matrix, Media, Table, Video


@dataclass
class Item:
    """An artifact with its key and step, as a `Sink` gets it. Each form is made on first use, once for all sinks.

    Attributes:
        key: The logged name, with Lightning's suffixes.
        step: The step of the scalars that were logged with it.
        artifact: A `Table`, `Matrix`, `Curve`, `Image`, `Mask`, `Audio`, `Video`, `Histogram`, `Text` or `Media`.

    >>> Item("words", 0, Table(["word"], [["bee"]])).table.rows
    [['bee']]
    """

    key: str
    step: int
    artifact: Artifact
    files: dict[str, dict[str, bytes]] = field(default_factory=dict, repr=False)
    written_to: set[str] = field(default_factory=set, repr=False)

    @cached_property
    def table(self) -> Table | None:
        """A table itself, or the numbers behind a matrix, curve or histogram. None for any other artifact."""
        if isinstance(self.artifact, Curve):
            return tabulation.curve_table(self.artifact, self.lines)
        return tabulation.table_of(self.artifact)

    @cached_property
    def lines(self) -> list[tabulation.Line]:
        """A curve's lines, thinned."""
        return tabulation.lines_of(self.artifact) if isinstance(self.artifact, Curve) else []

    @cached_property
    def pictures(self) -> list[Picture]:
        """PIL images: those of an `Image` or `Mask`, or the drawing of a matrix, curve or histogram."""
        artifact = self.artifact
        if isinstance(artifact, Image | Mask):
            return pictures_of(artifact)
        if isinstance(artifact, Curve):
            return [plots.draw_curve(artifact, self.lines, self.key)]
        if isinstance(artifact, Histogram):
            return [plots.draw_histogram(artifact, self.key)]
        if isinstance(artifact, Matrix) and 0 not in artifact.values.shape:
            return [plots.draw_matrix(artifact, self.key)]
        return []

    @cached_property
    def pngs(self) -> list[bytes]:
        """The `pictures` as PNG files."""
        return [png(picture) for picture in self.pictures]

    @cached_property
    def media(self) -> list[Media]:
        """Encoded files: one for each clip of an `Audio` or `Video`, or a `Media` itself."""
        if isinstance(self.artifact, Audio | Video):
            return clips.encoded(self.artifact)
        return [self.artifact] if isinstance(self.artifact, Media) else []

    @property
    def parts(self) -> list[Media]:
        """The `media`, or else the `pngs`."""
        return self.media or [Media(content, ".png") for content in self.pngs]
