"""The numbers behind matrices, curves and histograms, as tables."""

from typing import NamedTuple

import numpy as np

from ..types import Artifact, Curve, Histogram, Matrix, Table, as_array

CURVE_POINTS = 200


class Line(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    area: float
    """Under the whole line, before it was thinned."""


def lines_of(curve: Curve, points: int = CURVE_POINTS) -> list[Line]:
    lines = []
    for name, pair in curve.lines.items():
        x, y = (as_array(values).astype(np.float64) for values in pair)
        defined = np.isfinite(x) & np.isfinite(y)
        x, y = x[defined], y[defined]
        # Precision is held from each threshold to the next, which makes the area the average precision.
        heights = y[:-1] if curve.y_title == "Precision" else (y[:-1] + y[1:]) / 2
        kept = np.arange(len(x)) if len(x) <= points else _corners(x, y)
        if len(kept) > points:
            kept = kept[_evenly_spaced(x[kept], y[kept], points)]
        lines.append(Line(str(name), x[kept], y[kept], abs(float(np.diff(x) @ heights))))
    return lines


def _corners(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The indices of all points but those within a level or upright stretch, which are most of an exact ROC curve's."""
    directions = np.sign(np.diff(x)) + 3 * np.sign(np.diff(y))
    is_inner = (directions[1:] == directions[:-1]) & np.isin(directions[1:], (-3, -1, 0, 1, 3))
    return np.flatnonzero(np.concatenate([[True], ~is_inner, [True]]))


def _evenly_spaced(x: np.ndarray, y: np.ndarray, points: int) -> np.ndarray:
    """The indices of at most `points` of a line's own points, at even distances along it. Both ends are among them."""
    steps = np.abs(np.diff(x)) / (np.ptp(x) or 1) + np.abs(np.diff(y)) / (np.ptp(y) or 1)
    travelled = np.concatenate([[0], steps.cumsum()])
    inner = np.searchsorted(travelled, np.linspace(0, travelled[-1], points)[1:-1])
    return np.unique(np.concatenate([[0], inner, [len(x) - 1]]))


def curve_table(curve: Curve, lines: list[Line]) -> Table:
    rows = [[line.name, x, y] for line in lines for x, y in zip(line.x.tolist(), line.y.tolist(), strict=True)]
    return Table(["class", curve.x_title, curve.y_title], rows)


def table_of(artifact: Artifact) -> Table | None:
    if isinstance(artifact, Matrix):
        labelled = zip(artifact.labels(0), as_array(artifact.values).tolist(), strict=True)
        corner = f"{artifact.row_title} \\ {artifact.column_title}"
        return Table([corner, *artifact.labels(1)], [[label, *row] for label, row in labelled])
    if isinstance(artifact, Histogram):
        counts, edges = (values.tolist() for values in artifact.counts_and_edges())
        return Table(["from", "to", "count"], [list(row) for row in zip(edges, edges[1:], counts, strict=False)])
    return artifact if isinstance(artifact, Table) else None
