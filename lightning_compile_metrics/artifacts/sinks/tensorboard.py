"""TensorBoard: images, text and histograms. What it cannot hold exactly is also kept in files beside its events."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..._compat import loggers
from ..item import Item
from ..media.grid import captioned_grid
from ..media.pictures import pictures_of, png
from ..types import Histogram, Image, Marked, Mask, Media, Table, Text
from .encoding import extension_of
from .files import FileSink
from .hparams import add_to_hparams
from .markdown import cell_text, table_block, text_block

MAX_ROWS = 1000  # a longer Markdown table stalls the browser
MAX_GRID_ROWS = 64
_CAPTION_CELLS = 4


class TensorBoardSink(FileSink):
    """Writes summaries, and files for what a summary cannot hold exactly."""

    def send(self, item: Item) -> None:
        writer, artifact, step = self.logger.experiment, item.artifact, item.step
        if not isinstance(artifact, Text | Image | Mask | Histogram):
            super().send(item)
        if isinstance(artifact, Table):
            self._add_table(item, artifact)
        elif isinstance(artifact, Text):
            writer.add_text(self._name(item), text_block(artifact.text), step)
        elif isinstance(artifact, Histogram):
            _add_histogram(writer, self._name(item), artifact, step)
        else:
            files = item.media or [Media(content, ".png") for content in item.pngs]
            for tag, media in zip(self._names(item, len(files)), files, strict=True):
                _add_media(writer, tag, media, step)
        if not self.background:  # a flush holds the lock that the training thread needs for its scalars
            writer.flush()

    def summarize(self, values: Mapping[str, float]) -> None:
        super().summarize(values)
        add_to_hparams(self.logger, values)

    def _add_table(self, item: Item, table: Table) -> None:
        """As text. The images of each column go to a grid, numbered by row and captioned with the row's first cells."""
        writer = self.logger.experiment
        rows = self._at_most(item, table.rows, MAX_ROWS, "rows", "The CSV file in its directory has them all.")
        texts, grids = [], defaultdict(list)
        for number, row in enumerate(rows, 1):
            shown, caption = [], [f"row {number}"]
            for name, value in zip(table.columns, row, strict=True):
                if isinstance(value, Image | Mask) and number <= MAX_GRID_ROWS and (pictures := pictures_of(value)):
                    grids[name].append((pictures[0], caption))
                    shown.append(f"see Images, row {number}")
                elif isinstance(value, Marked | Media):
                    shown.append("see the CSV file")
                else:
                    shown.append(cell_text(value))
                    caption.append(f"{name[:9]}: {f'{value:.4g}' if isinstance(value, float) else shown[-1]}")
            del caption[_CAPTION_CELLS + 1 :]
            texts.append(shown)
        writer.add_text(self._name(item), table_block(table.columns, texts), item.step)
        for name, tiles in grids.items():
            loggers.add_picture_to_tensorboard(
                writer, self._name(item, f"/{name}"), png(captioned_grid(tiles)), item.step
            )


def _add_histogram(writer: Any, tag: str, histogram: Histogram, step: int) -> None:
    counts, edges = histogram.counts_and_edges()
    centres = (edges[1:] + edges[:-1]) / 2
    moments = (counts.sum(), counts @ centres, counts @ centres**2)
    writer.add_histogram_raw(tag, edges[0], edges[-1], *map(float, moments), edges[1:].tolist(), counts.tolist(), step)


def _add_media(writer: Any, tag: str, media: Media, step: int) -> None:
    extension = extension_of(media).lower()
    if extension in (".png", ".jpg", ".jpeg", ".gif"):  # TensorBoard's own videos are GIFs too
        loggers.add_picture_to_tensorboard(writer, tag, media.content, step)
    elif extension == ".wav":
        loggers.add_wav_to_tensorboard(writer, tag, media.content, step)
    else:
        writer.add_text(tag, text_block(f"Stored as a {extension} file in artifacts."), step)
