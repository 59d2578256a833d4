"""Comet: confusion matrices, curves, images, histograms, text, and CSV files as tables."""

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..._compat import lightning, loggers
from ..item import Item
from ..types import Curve, Histogram, Matrix, Media, Text, as_array
from .base import Sink
from .encoding import extension_of, folder_of, shortened, stems, table_files
from .scalar_names import CometNames, comet_key

MAX_CATEGORIES = 25
MAX_CURVES = 25
_HISTOGRAM_SAMPLES = 100_000
_FILE_NAME_ROOM = 50


class CometSink(Sink):
    """Uses Comet's own form of an artifact where it has one, beside the image and the CSV file."""

    scalar_names = CometNames

    @property
    def has_finished(self) -> bool:
        return loggers.has_finished(self.logger.experiment)

    def send(self, item: Item) -> None:
        experiment, artifact, step = self.logger.experiment, item.artifact, item.step
        if experiment.disabled:
            advice = "To store a run offline, set COMET_START_ONLINE=0 instead of `online=False`."
            self._messages.warn(f"CometLogger's experiment is disabled, so it gets no artifacts. {advice}")
            return
        name = self._name(item, clean=self._clean)
        if isinstance(artifact, Text):
            experiment.log_text(artifact.text, step=step, metadata={"key": name})
        elif isinstance(artifact, Histogram):
            experiment.log_histogram_3d(_samples(artifact), name=name, step=step)
        else:
            for part, png in zip(self._names(item, len(item.pngs), self._clean), item.pngs, strict=True):
                experiment.log_image(io.BytesIO(png), name=part, step=step)
            for part, media in zip(self._names(item, len(item.media), self._clean), item.media, strict=True):
                self._media(part, media, step)
        if item.table is not None:
            # As assets, because `log_table` takes no step. Comet shows a CSV asset as a table.
            for file_name, content in table_files(item.table, next(stems(step))).items():
                experiment.log_asset(io.BytesIO(content), file_name=f"{name}/{file_name}", step=step)
        if isinstance(artifact, Matrix) and artifact.is_confusion:
            self._confusion(item, name, artifact)
        if isinstance(artifact, Curve):
            lines = [line for line in item.lines if len(line.x)]
            for line in self._at_most(item, lines, MAX_CURVES, "curves", "Its image and table have them all."):
                line_name = self._name(item, f"/{line.name}" if len(item.lines) > 1 else "", self._clean)
                experiment.log_curve(line_name, line.x.tolist(), line.y.tolist(), step=step)

    def summarize(self, values: Mapping[str, float]) -> None:
        prefix = lightning.logger_prefix(self.logger)
        self.logger.experiment.log_others({comet_key(prefix + name): v for name, v in values.items()})

    def _clean(self, key: str) -> str:
        """Comet would cut a long name at the length that its server states, and so merge keys."""
        limit = self.logger.experiment.asset_name_max_length
        return shortened(folder_of(key), max(limit - _FILE_NAME_ROOM, 20)) if limit else folder_of(key)

    def _confusion(self, item: Item, name: str, matrix: Matrix) -> None:
        if len(matrix.values) > MAX_CATEGORIES:
            self._warn(item, "classes", f"shows {MAX_CATEGORIES} classes, so it gets only an image and a table.")
            return
        self.logger.experiment.log_confusion_matrix(
            matrix=as_array(matrix.values).tolist(),
            labels=matrix.labels(0),
            title=item.key,
            file_name=f"{name}.json",
            step=item.step,
        )

    def _media(self, name: str, media: Media, step: int) -> None:
        experiment, extension = self.logger.experiment, extension_of(media)
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, next(stems(step)) + extension)).write_bytes(media.content)
            if extension.lower() == ".wav":
                experiment.log_audio(str(path), file_name=f"{name}.wav", step=step)
            elif extension.lower() in (".mp4", ".gif", ".mov", ".wmv"):
                experiment.log_video(str(path), name=name, step=step)
            elif extension.lower() in (".png", ".jpg", ".jpeg"):
                experiment.log_image(str(path), name=name, step=step)
            else:
                experiment.log_asset(io.BytesIO(media.content), file_name=f"{name}/{path.name}", step=step)


def _samples(histogram: Histogram) -> np.ndarray:
    """Comet bins values itself, so it gets each bin's centre as often as the bin's share."""
    counts, edges = histogram.counts_and_edges()
    scale = min(1.0, _HISTOGRAM_SAMPLES / max(counts.sum(), 1))
    return np.repeat((edges[1:] + edges[:-1]) / 2, np.ceil(counts * scale).astype(int))
