"""Weights & Biases: tables, charts and media."""

import copy
import math
import re
from typing import Any

import numpy as np

from ..._compat import lightning
from .. import tabulation
from ..item import Item
from ..types import Curve, Histogram, Image, Matrix, Media, Table, Text, as_array
from .base import Sink, distinct
from .encoding import shortened

MAX_BINS = 512
MAX_IMAGES = 108
MAX_KEY = 100
_KEEP_ALL = "Add a CSVLogger to keep them all."


class WandbSink(Sink):
    def send(self, item: Item) -> None:
        prefix = lightning.logger_prefix(self.logger)
        if _as_path(item.key) != item.key:
            self._warn(item, "key", f"does not take this key as it is, and stores it as {_as_path(item.key)!r}.")
        row = {self._name(item, suffix, _as_path): value for suffix, value in self._values(item).items()}
        # Through the logger, which adds its step axis. A `step=` given to wandb itself may never go back.
        self.logger.log_metrics({name.removeprefix(prefix): value for name, value in row.items()}, item.step)

    def _values(self, item: Item) -> dict[str, Any]:
        """What to log, by suffix of the key."""
        import wandb

        artifact = item.artifact
        if isinstance(artifact, Table):
            table = self._table(item, artifact)
            if artifact.native is None:
                return {"": table}
            return {"": self._chart(item, type(artifact.native)(table, copy.copy(artifact.native.spec)))}
        if artifact.native is not None:
            return {"": artifact.native}
        if isinstance(artifact, Text):
            return {"": wandb.Table(columns=["text"], data=[[artifact.text]])}
        if isinstance(artifact, Histogram):
            return {"": wandb.Histogram(np_histogram=self._bins(item, artifact))}
        if isinstance(artifact, Image):
            images = self._at_most(item, _images(artifact), MAX_IMAGES, "images", _KEEP_ALL)
            return {"": images[0] if len(images) == 1 else images}
        if isinstance(artifact, Curve):
            return self._curve(item, artifact)
        if isinstance(artifact, Matrix):
            return self._matrix(item, artifact)
        raise TypeError("W&B takes media only as its own objects, such as wandb.Audio")

    def _table(self, item: Item, table: Table) -> Any:
        import wandb

        rows = [
            list(map(_cell, row)) for row in self._at_most(item, table.rows, wandb.Table.MAX_ROWS, "rows", _KEEP_ALL)
        ]
        columns: list[Any] = distinct(table.columns)
        if all(
            len(kinds := set(map(type, c))) == 1 and kinds <= {int, float, str, bool} for c in zip(*rows, strict=True)
        ):
            # wandb infers the types anew from each cell, which is slow. Here the first row tells them all.
            made = wandb.Table(columns=columns, data=rows[:1])
            made.data.extend(rows[1:])
            return made
        try:
            return wandb.Table(columns=columns, data=rows)
        except TypeError:
            return wandb.Table(columns=columns, data=rows, allow_mixed_types=True)

    def _chart(self, item: Item, chart: Any) -> Any:
        self._name(item, "_table", _as_path)  # wandb stores the chart's data under this name
        return chart

    def _curve(self, item: Item, curve: Curve) -> dict[str, Any]:
        import wandb

        table = tabulation.curve_table(curve, item.lines)
        if len(table.rows) > wandb.Table.MAX_ROWS:
            points = max(2, wandb.Table.MAX_ROWS // len(item.lines))
            self._warn(
                item, "points", f"takes {wandb.Table.MAX_ROWS:,} rows, so its chart has {points} points per line."
            )
            table = tabulation.curve_table(curve, tabulation.lines_of(curve, points))
        fields = {"x": curve.x_title, "y": curve.y_title, "class": "class"}
        titles = {"title": item.key, "x-axis-title": curve.x_title, "y-axis-title": curve.y_title}
        return {
            "": self._chart(
                item, wandb.plot_table("wandb/area-under-curve/v0", self._table(item, table), fields, titles)
            )
        }

    def _matrix(self, item: Item, matrix: Matrix) -> dict[str, Any]:
        import wandb

        assert item.table is not None
        if not matrix.is_confusion or math.prod(matrix.values.shape) > wandb.Table.MAX_ROWS:
            picture = {"": wandb.Image(item.pictures[0])} if item.pictures else {}
            return {**picture, "_table": self._table(item, item.table)}
        names, counts = matrix.labels(0), as_array(matrix.values).tolist()
        rows = [[names[i], names[j], count] for i, row in enumerate(counts) for j, count in enumerate(row)]
        columns = ["Actual", "Predicted", "nPredictions"]
        table, fields = self._table(item, Table(columns, rows)), dict(zip(columns, columns, strict=True))
        return {
            "": self._chart(item, wandb.plot_table("wandb/confusion_matrix/v1", table, fields, {"title": item.key}))
        }

    def _bins(self, item: Item, histogram: Histogram) -> tuple[np.ndarray, np.ndarray]:
        counts, edges = histogram.counts_and_edges()
        if len(counts) <= MAX_BINS:
            return counts, edges
        starts = np.arange(0, len(counts), math.ceil(len(counts) / MAX_BINS))
        self._warn(item, "bins", f"takes {MAX_BINS} bins, so {len(counts):,} were merged into {len(starts)}.")
        return np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])


def _as_path(key: str) -> str:
    """wandb builds the paths and artifact names of its media files from the key."""
    parts = re.sub(r"\\|(?<=^.):", "_", key).split("/")  # a backslash, or what looks like a drive
    parts = [f"_{part}" if part in ("", ".", "..") else part for part in parts]
    return shortened("/".join(parts), MAX_KEY)


def _images(image: Image) -> list[Any]:
    import wandb

    if image.native is not None:
        return [image.native]
    if isinstance(image.data, list) and all(isinstance(part, Image) for part in image.data):
        return [made for part in image.data for made in _images(part)]
    return [wandb.Image(picture, caption=image.caption) for picture in Item("", 0, image).pictures]


def _cell(value: Any) -> Any:
    if isinstance(value, Image):
        images = _images(value)
        return images[0] if len(images) == 1 else images
    if isinstance(value, list):
        return list(map(_cell, value))
    return value.native if isinstance(value, Media) else value
