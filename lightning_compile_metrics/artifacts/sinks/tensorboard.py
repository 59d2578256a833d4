"""TensorBoard: images, text and histograms. What it cannot hold exactly is also kept in files beside its events."""

import html
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import ImageOps

from ..._compat import loggers
from ..item import Item
from ..media.pictures import pictures_of, thumbnail
from ..types import Histogram, Image, Marked, Mask, Media, Table, Text
from .encoding import extension_of
from .files import FileSink
from .hparams import add_to_hparams

MAX_ROWS = 1000  # a longer table stalls the browser
MAX_GRID_ROWS = 64
_ALIGNED = re.compile(r"  |\t|^ ", re.MULTILINE)


class TensorBoardSink(FileSink):
    """Writes summaries, and files for what a summary cannot hold exactly."""

    def send(self, item: Item) -> None:
        writer, artifact, step = self.logger.experiment, item.artifact, item.step
        if not isinstance(artifact, Text | Image | Mask | Histogram):
            super().send(item)
        if isinstance(artifact, Table):
            self._add_table(item, artifact)
        elif isinstance(artifact, Text):
            writer.add_text(self._name(item), f"<p>{_as_typed(artifact.text)}</p>", step)
        elif isinstance(artifact, Histogram):
            _add_histogram(writer, self._name(item), artifact, step)
        else:
            for tag, media in self._named(item, item.parts):
                _add_media(writer, tag, media, step)
        if not self.background:  # a flush holds the lock that the training thread needs for its scalars
            writer.flush()

    def summarize(self, values: Mapping[str, float]) -> None:
        super().summarize(values)
        add_to_hparams(self.logger, values)

    def _add_table(self, item: Item, table: Table) -> None:
        """As text. The images of each column go to a grid, in the rows' order."""
        writer = self.logger.experiment
        header = "".join(f"<th>{_as_typed(name)}</th>" for name in table.columns)
        rows = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in table.rows[:MAX_ROWS])
        page = f"<table><tr>{header}</tr>{rows}</table>"
        if len(table.rows) > MAX_ROWS:
            page += f"<p>The CSV file has all {len(table.rows):,} rows.</p>"
        writer.add_text(self._name(item), page, item.step)
        for name, *cells in zip(table.columns, *table.rows[:MAX_GRID_ROWS], strict=True):
            if pictures := pictures_of([cell for cell in cells if isinstance(cell, Image | Mask)]):
                tiles = [ImageOps.pad(thumbnail(picture).convert("RGB"), (128, 128)) for picture in pictures]
                framed = np.stack([np.asarray(ImageOps.expand(tile, 4, "white")) for tile in tiles])
                writer.add_images(self._name(item, f"/{name}"), framed, item.step, dataformats="NHWC")


def _cell(value: object) -> str:
    if isinstance(value, Marked | Media):
        value = "see Images" if isinstance(value, Image | Mask) else "see the CSV file"
    elif isinstance(value, float):
        value = f"{value:.7g}"
    return f"<td>{_as_typed('' if value is None else str(value))}</td>"


def _as_typed(text: str) -> str:
    """For use within HTML, where TensorBoard reads no Markdown. Text that is aligned with spaces stays aligned."""
    lines = "<br>".join(html.escape(text).splitlines())
    return f"<pre>{lines}</pre>" if _ALIGNED.search(text) else lines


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
        writer.add_text(tag, f"<p>Stored as a {_as_typed(extension)} file in artifacts.</p>", step)
