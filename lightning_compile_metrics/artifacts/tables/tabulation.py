"""The numbers behind matrices, curves and histograms, as tables."""

from typing import NamedTuple

import numpy as np

from ..types import Artifact, Curve, Histogram, Matrix, Table, as_array

CURVE_POINTS = 200
_MISSING_BY_END = {(0, 0): "no samples", (1, 0): "no samples", (0, 1): "no negative samples"}


class Line(NamedTuple):
    """One line of a curve."""

    name: str
    x: np.ndarray
    y: np.ndarray
    area: float
    """Under the whole line, before it was thinned. NaN if samples are `missing`."""
    thresholds: np.ndarray
    """Of each point. NaN where it has none."""
    missing: str
    """Why it has no points, such as "no samples". Empty for a line that is drawn."""


def lines_of(curve: Curve, is_thinned: bool = True) -> list[Line]:
    """The curve's lines. A thinned one has at most `CURVE_POINTS` points."""
    lines = []
    for name, pair in curve.lines.items():
        x, y, given = (as_array(part).astype(np.float64).ravel() for part in (*pair, curve.thresholds.get(name, [])))
        thresholds = np.append(given, np.full(len(x), np.nan))  # a precision-recall curve's last point has none
        if len(given) > 1 and given[0] == given[1]:  # a ROC curve starts at 1, which a score may reach
            thresholds[0] = np.nan
        kept = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
        # Precision is held from each threshold to the next, which makes the area the average precision.
        heights = y[kept[:-1]] if curve.y_title == "Precision" else (y[kept[:-1]] + y[kept[1:]]) / 2
        area = abs(float(np.diff(x[kept]) @ heights))
        missing = _missing_samples(curve, x[kept], y[kept]) if name in curve.thresholds else ""
        if missing:
            kept, area = kept[:0], np.nan
        if is_thinned and len(kept) > CURVE_POINTS:
            kept = kept[_evenly_spaced(x[kept], y[kept])]
        lines.append(Line(str(name), x[kept], y[kept], area, thresholds[kept], missing))
    return lines


def _missing_samples(curve: Curve, x: np.ndarray, y: np.ndarray) -> str:
    """Where a class has no positive samples, or a ROC curve no negative ones, torchmetrics fills a rate with zeros."""
    if curve.y_title == "True positive rate":
        return _MISSING_BY_END.get((x.max(initial=0), y.max(initial=0)), "")
    return "no samples" if curve.y_title == "Precision" and not y[:-1].any() else ""


def _evenly_spaced(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The indices of some of a line's own points, at even distances along it. Both ends are among them."""
    steps = np.abs(np.diff(x)) / (np.ptp(x) or 1) + np.abs(np.diff(y)) / (np.ptp(y) or 1)
    travelled = np.concatenate([[0], steps.cumsum()])
    inner = np.searchsorted(travelled, np.linspace(0, travelled[-1], CURVE_POINTS)[1:-1])
    return np.unique(np.concatenate([[0], inner, [len(x) - 1]]))


def curve_table(curve: Curve, lines: list[Line]) -> Table:
    """A row for each point, with its threshold if the curve has thresholds."""
    columns = ["class", curve.x_title, curve.y_title]
    if curve.thresholds:
        columns.append("threshold")
    rows = []
    for line in lines:
        thresholds = np.where(np.isnan(line.thresholds), None, line.thresholds)  # type: ignore[call-overload]
        for point in np.column_stack([line.x, line.y, thresholds]).tolist():
            rows.append([line.name, *point][: len(columns)])
    return Table(columns, rows)


def table_of(artifact: Artifact) -> Table | None:
    if isinstance(artifact, Matrix):
        labelled = zip(artifact.labels(0), as_array(artifact.values).tolist(), strict=True)
        corner = f"{artifact.row_title} \\ {artifact.column_title}"
        return Table([corner, *artifact.labels(1)], [[label, *row] for label, row in labelled])
    if isinstance(artifact, Histogram):
        counts, edges = (values.tolist() for values in artifact.counts_and_edges())
        return Table(["from", "to", "count"], [list(row) for row in zip(edges, edges[1:], counts, strict=False)])
    return artifact if isinstance(artifact, Table) else None
