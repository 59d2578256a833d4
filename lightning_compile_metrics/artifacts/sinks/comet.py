"""Comet: confusion matrices, curves, images, histograms, text, and CSV files as tables."""

import io
import tempfile
from pathlib import Path

import numpy as np

from ..item import Item
from ..types import Curve, Histogram, Matrix, Media, Text, as_array
from .base import Sink
from .encoding import files_of, folder_of, stems, table_files

MAX_CATEGORIES = 25
MAX_CURVES = 25
_HISTOGRAM_SAMPLES = 100_000


class CometSink(Sink):
    def send(self, item: Item) -> None:
        experiment, artifact, step = self.logger.experiment, item.artifact, item.step
        if experiment.disabled:
            advice = "To store a run offline, set COMET_START_ONLINE=0 instead of `online=False`."
            self._messages.warn(f"CometLogger's experiment is disabled, so it gets no artifacts. {advice}")
            return
        name = self._name(item, clean=folder_of)
        if isinstance(artifact, Text):
            experiment.log_text(artifact.text, step=step, metadata={"key": name})
        elif isinstance(artifact, Histogram):
            experiment.log_histogram_3d(_samples(artifact), name=name, step=step)
        elif isinstance(artifact, Media):
            self._media(item, name, artifact)
        else:
            for index, png in enumerate(item.pngs):
                numbered = self._name(item, f"/{index}" if len(item.pngs) > 1 else "", folder_of)
                experiment.log_image(io.BytesIO(png), name=numbered, step=step)
        if item.table is not None:
            # As assets, because `log_table` takes no step. Comet shows a CSV asset as a table.
            for file_name, content in table_files(item.table, next(stems(step))).items():
                experiment.log_asset(io.BytesIO(content), file_name=f"{name}/{file_name}", step=step)
        if isinstance(artifact, Matrix) and artifact.is_confusion:
            self._confusion(item, name, artifact)
        if isinstance(artifact, Curve):
            for line in self._at_most(item, item.lines, MAX_CURVES, "curves", "Its picture and table have them all."):
                line_name = f"{name}/{line.name}" if len(item.lines) > 1 else name
                experiment.log_curve(line_name, line.x.tolist(), line.y.tolist(), step=step)

    def _confusion(self, item: Item, name: str, matrix: Matrix) -> None:
        if len(matrix.values) > MAX_CATEGORIES:
            self._warn(item, "classes", f"shows {MAX_CATEGORIES} classes, so it gets only a picture and a table.")
            return
        self.logger.experiment.log_confusion_matrix(
            matrix=as_array(matrix.values).tolist(),
            labels=matrix.labels(0),
            title=item.key,
            file_name=f"{name}.json",
            step=item.step,
        )

    def _media(self, item: Item, name: str, media: Media) -> None:
        experiment = self.logger.experiment
        ((file_name, content),) = files_of(item, next(stems(item.step))).items()
        if media.extension not in (".wav", ".mp4", ".gif", ".mov", ".wmv"):
            experiment.log_asset(io.BytesIO(content), file_name=f"{name}/{file_name}", step=item.step)
            return
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, file_name)).write_bytes(content)
            if media.extension == ".wav":
                experiment.log_audio(str(path), file_name=f"{name}.wav", step=item.step)
            else:
                experiment.log_video(str(path), name=name, step=item.step)


def _samples(histogram: Histogram) -> np.ndarray:
    """Comet bins values itself, so it gets each bin's centre as often as the bin's share."""
    counts, edges = histogram.counts_and_edges()
    scale = min(1.0, _HISTOGRAM_SAMPLES / max(counts.sum(), 1))
    return np.repeat((edges[1:] + edges[:-1]) / 2, np.ceil(counts * scale).astype(int))
