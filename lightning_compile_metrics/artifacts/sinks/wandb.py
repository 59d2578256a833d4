"""Weights & Biases: tables, charts and media."""

import copy
import glob
import math
import platform
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ..._compat import lightning, loggers
from ..foreign import is_instance
from ..item import Item
from ..types import Curve, Histogram, Image, Mask, Matrix, Media, Table, Text
from .base import Sink
from .encoding import extension_of, folder_of, shortened, stems
from .wandb_values import WandbValues

if TYPE_CHECKING:
    import wandb

MAX_KEY = 100
_MAX_ARTIFACT_NAME = 128 - len("run--_table-crc32.")  # what is left for the run's id and the key
# By logger and name, across Trainer calls: the user's incremental table, and the copy that W&B has had.
_INCREMENTAL: WeakKeyDictionary[object, dict[str, tuple["wandb.Table", "wandb.Table"]]] = WeakKeyDictionary()


class WandbSink(Sink):
    """Logs each artifact as wandb's nearest type."""

    def send(self, item: Item) -> None:
        prefix = lightning.logger_prefix(self.logger)
        with tempfile.TemporaryDirectory() as directory:
            values = WandbValues(directory)
            row = {self._name(item, suffix): made for suffix, made in self._row(item, values).items()}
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
            table = values.table(artifact)
            return {"": table if native is None else self._chart(item, type(native)(table, copy.copy(native.spec)))}
        if native is not None:
            return {"": native}
        if isinstance(artifact, Text):
            return {"": wandb.Table(columns=["text"], data=[[artifact.text]])}
        if isinstance(artifact, Histogram):
            return {"": wandb.Histogram(np_histogram=artifact.counts_and_edges())}
        if item.table is not None:
            return self._plot(item, item.table, values)
        if isinstance(artifact, Image | Mask):
            images = values.images(artifact)
            return {"": images[0] if len(images) == 1 else images}
        # Each under its own key, because wandb needs soundfile for a list of sounds.
        clips = [values.media(clip) or self._save_file(item, clip) for clip in item.media]
        return {f"/{index}" if len(clips) > 1 else "": clip for index, clip in enumerate(clips)}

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

    def _save_file(self, item: Item, media: Media) -> str:
        """Among the run's files. The history gets its path."""
        run, folder = self.logger.experiment, Path("artifacts", folder_of(item.key))
        paths = (folder / (stem + extension_of(media)) for stem in stems(item.step))
        path = next(path for path in paths if not Path(run.dir, path).exists())
        Path(run.dir, folder).mkdir(parents=True, exist_ok=True)
        Path(run.dir, path).write_bytes(media.content)
        run.save(str(Path(run.dir, glob.escape(str(path)))), base_path=run.dir, policy="now")
        return path.as_posix()

    def _chart(self, item: Item, chart: object) -> object:
        self._name(item, "_table")  # wandb stores the chart's data under this name
        return chart

    def _plot(self, item: Item, numbers: Table, values: WandbValues) -> dict[str, object]:
        """W&B's own chart of a curve or confusion matrix if it fits, and otherwise the picture and its table."""
        import wandb

        plot, limit = item.artifact, wandb.Table.MAX_ROWS
        if isinstance(plot, Curve) and len(numbers.rows) <= limit:
            fields = {"x": plot.x_title, "y": plot.y_title, "class": "class"}
            titles = {"title": item.key, "x-axis-title": plot.x_title, "y-axis-title": plot.y_title}
            chart = wandb.plot_table("wandb/area-under-curve/v0", values.table(numbers), fields, titles)
        elif isinstance(plot, Matrix) and plot.is_confusion and math.prod(plot.values.shape) <= limit:
            names, columns = plot.labels(0), ["Actual", "Predicted", "nPredictions"]
            rows = [[true, *cell] for true, *counts in numbers.rows for cell in zip(names, counts, strict=True)]
            fields = dict(zip(columns, columns, strict=True))
            chart = wandb.plot_table(
                "wandb/confusion_matrix/v1", values.table(Table(columns, rows)), fields, {"title": item.key}
            )
        else:
            picture = {"": wandb.Image(item.pictures[0])} if item.pictures else {}
            return {**picture, "_table": values.table(numbers)}
        return {"": self._chart(item, chart)}

    def _clean(self, name: str) -> str:
        """wandb builds the paths and artifact names of its media files from the key."""
        if platform.system() == "Windows":
            name = folder_of(name)
        parts = re.sub(r"[\\\0]|(?<=^.):", "_", name).split("/")  # also what looks like a drive
        parts = [f"_{part}" if part in ("", ".", "..") else part for part in parts]
        return shortened("/".join(parts), max(20, min(MAX_KEY, _MAX_ARTIFACT_NAME - len(self.logger.experiment.id))))
