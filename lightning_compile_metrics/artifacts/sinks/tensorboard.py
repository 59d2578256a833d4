"""TensorBoard: images, text and histograms. What it cannot hold exactly is also kept in files beside its events."""

import re
from collections.abc import Mapping
from typing import Any

from ..._compat import lightning, loggers
from ..item import Item
from ..types import Histogram, Image, Marked, Media, Table, Text
from .encoding import extension_of
from .files import FileSink
from .hparams import list_in_hparams

MAX_ROWS = 1000  # a longer Markdown table stalls the browser

# Everything that Markdown or HTML could give a meaning. A dot or dash between digits has none.
_MARKUP = re.compile(r"[\\`*_{}\[\]()<>#+!|&~=:]|(?<!\d)-(?!\d)|(?<=\d)\.(?!\d)|^\s+")


class TensorBoardSink(FileSink):
    def send(self, item: Item) -> None:
        writer, artifact, step = self.logger.experiment, item.artifact, item.step
        if isinstance(artifact, Table):
            writer.add_text(self._name(item), self._markdown(item, artifact), step)
        elif isinstance(artifact, Text):
            writer.add_text(self._name(item), _escaped(artifact.text), step)
        elif isinstance(artifact, Histogram):
            _add_histogram(writer, self._name(item), artifact, step)
        else:
            for tag, png in zip(self._names(item, len(item.pngs)), item.pngs, strict=True):
                loggers.add_picture_to_tensorboard(writer, tag, png, step)
            for tag, media in zip(self._names(item, len(item.media)), item.media, strict=True):
                _add_media(writer, tag, media, step)
        if not isinstance(artifact, Text | Image | Histogram):
            super().send(item)
        if not self.background:  # a flush holds the lock that the training thread needs for its scalars
            writer.flush()

    def summarize(self, values: Mapping[str, float]) -> None:
        super().summarize(values)
        list_in_hparams(self.logger, [lightning.logger_prefix(self.logger) + name for name in values])

    def _markdown(self, item: Item, table: Table) -> str:
        rows = self._at_most(item, table.rows, MAX_ROWS, "rows", "The CSV file in its directory has them all.")
        lines = [[_cell(name) for name in table.columns], ["---"] * len(table.columns)]
        lines += [[_cell(value) for value in row] for row in rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if isinstance(value, Marked | Media):
        return "see artifacts"
    return "" if value is None else str(value) if isinstance(value, int | float) else _escaped(str(value))


def _escaped(text: str) -> str:
    entities = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}

    def entity(match: re.Match[str]) -> str:
        return "".join(entities.get(character, f"&#{ord(character)};") for character in match[0])

    return "<br>".join(_MARKUP.sub(entity, line) for line in text.splitlines())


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
        writer.add_text(tag, _escaped(f"Stored as a {extension} file in artifacts."), step)
