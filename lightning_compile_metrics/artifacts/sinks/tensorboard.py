"""TensorBoard: images, text and histograms. What it cannot hold exactly is also kept in files beside its events."""

import io
import re
import wave
from typing import Any

import numpy as np

from ..._compat.loggers import add_png_to_tensorboard
from ..item import Item
from ..types import Histogram, Image, Media, Table, Text
from .files import FileSink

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
        elif isinstance(artifact, Media):
            if not _add_audio(writer, self._name(item), artifact, step):
                writer.add_text(
                    self._name(item), _escaped(f"Stored as a {artifact.extension} file in artifacts."), step
                )
        else:
            for index, picture in enumerate(item.pictures):
                tag = self._name(item, f"/{index}" if len(item.pictures) > 1 else "")
                if not add_png_to_tensorboard(writer, tag, item.pngs[index], picture.size, step):
                    writer.add_image(tag, np.atleast_3d(np.asarray(picture)), step, dataformats="HWC")
        if not isinstance(artifact, Text | Image | Histogram):
            super().send(item)
        writer.flush()

    def _markdown(self, item: Item, table: Table) -> str:
        rows = self._at_most(item, table.rows, MAX_ROWS, "rows", "The CSV file in its directory has them all.")
        lines = [[_cell(name) for name in table.columns], ["---"] * len(table.columns)]
        lines += [[_cell(value) for value in row] for row in rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, Image | Media):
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


def _add_audio(writer: Any, tag: str, media: Media, step: int) -> bool:
    """False for anything but 16-bit WAV, which is what wandb.Audio writes."""
    try:
        with wave.open(io.BytesIO(media.content)) as sound:
            form, frames = sound.getparams(), sound.readframes(sound.getnframes())
    except (wave.Error, EOFError):
        return False
    if form.sampwidth != 2 or form.nframes < 2:
        return False
    mono = np.frombuffer(frames, "<i2").reshape(-1, form.nchannels).mean(1) / 2**15
    writer.add_audio(tag, mono, step, sample_rate=form.framerate)
    return True
