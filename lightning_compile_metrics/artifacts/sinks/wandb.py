"""Weights & Biases: tables, charts and media."""

import copy
import glob
import math
import platform
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from ..._compat import lightning, loggers
from ..foreign import is_instance
from ..item import Item
from ..types import Curve, Histogram, Image, Mask, Matrix, Table, Text
from .base import Sink
from .encoding import files_of, folder_of, shortened, stems
from .wandb_values import WandbValues

if TYPE_CHECKING:
    import wandb

MAX_BINS = 512
MAX_IMAGES = 108
MAX_KEY = 100
_MAX_ARTIFACT_NAME = 128 - len("run--_table-crc32.")  # what is left for the run's id and the key
_KEEP_ALL = "Add a CSVLogger to keep them all."
# By logger and name, across Trainer calls: the user's incremental table, and the copy that W&B has had.
_INCREMENTAL: WeakKeyDictionary[object, dict[str, tuple["wandb.Table", "wandb.Table"]]] = WeakKeyDictionary()


class WandbSink(Sink):
    """Logs each artifact as wandb's nearest type, within the limits of W&B."""

    @property
    def has_finished(self) -> bool:
        return loggers.has_finished(self.logger.experiment)

    def send(self, item: Item) -> None:
        prefix = lightning.logger_prefix(self.logger)
        if self._as_path(item.key) != item.key:
            self._warn(item, "key", f"does not take this key as it is, and stores it as {self._as_path(item.key)!r}.")
        with closing(WandbValues()) as values:
            row = {self._name(item, suffix, self._as_path): made for suffix, made in self._row(item, values).items()}
            # Through the logger, which adds its step axis. A `step=` given to wandb itself may never go back.
            self.logger.log_metrics({name.removeprefix(prefix): value for name, value in row.items()}, item.step)

    def summarize(self, values: Mapping[str, float]) -> None:
        prefix = lightning.logger_prefix(self.logger)
        self.logger.experiment.summary.update({prefix + name: value for name, value in values.items()})

    def _row(self, item: Item, values: WandbValues) -> dict[str, object]:
        """What to log, by suffix of the key."""
        import wandb

        artifact, native = item.artifact, item.artifact.native
        if isinstance(artifact, Table):
            if is_instance(native, "wandb", "Table"):
                return {"": self._increment(item, native, len(artifact.rows))}
            table = self._table(item, artifact, values)
            return {"": table if native is None else self._chart(item, type(native)(table, copy.copy(native.spec)))}
        if native is not None:
            return {"": native}
        if isinstance(artifact, Text):
            return {"": wandb.Table(columns=["text"], data=[[artifact.text]])}
        if isinstance(artifact, Histogram):
            return {"": wandb.Histogram(np_histogram=self._bins(item, artifact))}
        if item.table is not None:
            return self._plot(item, item.table, values)
        if isinstance(artifact, Image | Mask):
            images = self._at_most(item, values.images(artifact), MAX_IMAGES, "images", _KEEP_ALL)
            return {"": images[0] if len(images) == 1 else images}
        # Each under its own key, because wandb needs soundfile for a list of sounds.
        clips = self._at_most(item, item.media, MAX_IMAGES, "clips", _KEEP_ALL)
        return {
            f"/{i}" if len(clips) > 1 else "": values.media(c) or self._save_file(item) for i, c in enumerate(clips)
        }

    def _table(self, item: Item, table: Table, values: WandbValues) -> "wandb.Table":
        import wandb

        rows = self._at_most(item, table.rows, wandb.Table.MAX_ARTIFACT_ROWS, "rows", _KEEP_ALL)
        return values.table(table.columns, rows)

    def _increment(self, item: Item, table: "wandb.Table", length: int) -> "wandb.Table":
        """wandb keeps its place on the table object. The user's own may have grown since it was logged."""
        known = _INCREMENTAL.setdefault(self.logger, {})
        source, sent = known.get(item.key, (None, None))
        if sent is None or source is not table or len(sent.data) > length:
            sent = loggers.empty_wandb_table_like(table)
            known[item.key] = (table, sent)
        for row in table.data[len(sent.data) : length]:
            sent.add_data(*row)
        return sent

    def _save_file(self, item: Item) -> str:
        """Among the run's files. The history gets its path."""
        run, folder = self.logger.experiment, Path("artifacts", folder_of(item.key))
        named = (
            (folder / name, content) for stem in stems(item.step) for name, content in files_of(item, stem).items()
        )
        path, content = next((path, content) for path, content in named if not Path(run.dir, path).exists())
        Path(run.dir, folder).mkdir(parents=True, exist_ok=True)
        Path(run.dir, path).write_bytes(content)
        run.save(str(Path(run.dir, glob.escape(str(path)))), base_path=run.dir, policy="now")
        return path.as_posix()

    def _chart(self, item: Item, chart: object) -> object:
        self._name(item, "_table", self._as_path)  # wandb stores the chart's data under this name
        return chart

    def _plot(self, item: Item, numbers: Table, values: WandbValues) -> dict[str, object]:
        """W&B's own chart of a curve or confusion matrix if it fits, and otherwise the picture and its table."""
        import wandb

        plot, limit = item.artifact, wandb.Table.MAX_ROWS
        if isinstance(plot, Curve) and len(numbers.rows) <= limit:
            fields = {"x": plot.x_title, "y": plot.y_title, "class": "class"}
            titles = {"title": item.key, "x-axis-title": plot.x_title, "y-axis-title": plot.y_title}
            chart = wandb.plot_table("wandb/area-under-curve/v0", self._table(item, numbers, values), fields, titles)
        elif isinstance(plot, Matrix) and plot.is_confusion and math.prod(plot.values.shape) <= limit:
            names, columns = plot.labels(0), ["Actual", "Predicted", "nPredictions"]
            rows = [[true, *cell] for true, *counts in numbers.rows for cell in zip(names, counts, strict=True)]
            fields = dict(zip(columns, columns, strict=True))
            chart = wandb.plot_table(
                "wandb/confusion_matrix/v1", values.table(columns, rows), fields, {"title": item.key}
            )
        else:
            picture = {"": wandb.Image(item.pictures[0])} if item.pictures else {}
            return {**picture, "_table": self._table(item, numbers, values)}
        return {"": self._chart(item, chart)}

    def _bins(self, item: Item, histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
        counts, edges = histogram.counts_and_edges()
        if len(counts) <= MAX_BINS:
            return counts, edges
        self._warn(item, "bins", f"takes {MAX_BINS} bins, so it gets that many equal ones instead of {len(counts):,}.")
        return replace(histogram, bins=np.linspace(edges[0], edges[-1], MAX_BINS + 1).tolist()).counts_and_edges()

    def _as_path(self, key: str) -> str:
        """wandb builds the paths and artifact names of its media files from the key."""
        if platform.system() == "Windows":
            key = folder_of(key)
        parts = re.sub(r"[\\\0]|(?<=^.):", "_", key).split("/")  # also what looks like a drive
        parts = [f"_{part}" if part in ("", ".", "..") else part for part in parts]
        return shortened("/".join(parts), max(20, min(MAX_KEY, _MAX_ARTIFACT_NAME - len(self.logger.experiment.id))))
