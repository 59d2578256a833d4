"""Draws matrices, curves and histograms."""

import math

import numpy as np
import PIL.Image
from matplotlib import colormaps

from ..tables.tabulation import Line
from ..types import Curve, Histogram, Matrix, as_array
from .canvas import INK, NORMAL, Canvas, Colour, Ticks, legible, number_ticks, text_width
from .pictures import Picture

_SIDE = 480
_MAX_ANNOTATED = 20  # cells show their value up to this many rows and columns
_MAX_LABELS = 30
_SMALLEST_TEXT = 7
_MAX_CELLS = _SIDE // 2  # per side: beyond it a cell would be thinner than two pixels
_PALETTE: list[Colour] = [tuple(rgba[:3]) for rgba in colormaps["tab10"](range(10), bytes=True).tolist()]
_GREY: Colour = (150, 150, 150)
_WHITE: Colour = (255, 255, 255)
_AREA_NAMES = {"True positive rate": "AUC", "Precision": "AP"}


def draw_matrix(matrix: Matrix, title: str) -> Picture:
    values = as_array(matrix.values).astype(np.float64)
    shown, block = _coarsened(values)
    finite = shown[np.isfinite(shown)]
    strongest = float(np.abs(finite).max(initial=0)) or 1.0
    low = -strongest if (finite < 0).any() else 0.0
    colours = colormaps["RdBu_r" if low else "Blues"].with_extremes(bad="0.75")
    is_whole = bool((finite == finite.round()).all())
    scale = number_ticks(low, strongest, is_whole)

    row_ticks = [(1 - place, label) for place, label in _label_ticks(matrix.labels(0))]
    margin = 56 + max(text_width(label) for _, label in scale) + 24 * (block > 1)
    canvas = Canvas((_SIDE, _SIDE), _label_ticks(matrix.labels(1)), row_ticks, margin)
    heat = PIL.Image.fromarray(colours((shown - low) / (strongest - low), bytes=True)[..., :3])
    covered = (0, 0, values.shape[1] / block, values.shape[0] / block)
    canvas.image.paste(heat.resize((_SIDE, _SIDE), PIL.Image.Resampling.NEAREST, covered), (canvas.left, canvas.top))
    if max(values.shape) <= _MAX_ANNOTATED:
        _annotate(canvas, values, strongest, is_whole)

    bar = colours(np.linspace(1, 0, _SIDE)[:, None].repeat(16, 1), bytes=True)[..., :3]
    canvas.image.paste(PIL.Image.fromarray(bar), (canvas.right + 16, canvas.top))
    canvas.pen.rectangle((canvas.right + 15, canvas.top - 1, canvas.right + 32, canvas.bottom), outline=INK)
    for place, label in scale:
        canvas.text(canvas.right + 38, canvas.bottom - place * _SIDE, label, align=0)
    if block > 1:
        canvas.upright_text(canvas.image.width - 20, canvas.top + _SIDE / 2, f"largest of each {block} x {block} cells")
    return canvas.finish(title, matrix.column_title, matrix.row_title)


def draw_curve(curve: Curve, lines: list[Line], title: str) -> Picture:
    area = _AREA_NAMES.get(curve.y_title)
    named = {index: legible(line.name, index) for index, line in enumerate(lines)}
    absent = [f"{named.pop(index)} ({line.missing})" for index, line in enumerate(lines) if line.missing]
    drawn = len(named)
    if drawn > len(_PALETTE):
        ranked = sorted(named, key=lambda index: lines[index].area)
        picks = {"best": ranked[-1], "median": ranked[len(ranked) // 2], "worst": ranked[0]}
        named = {index: f"{rank}: {named[index]}" for rank, index in picks.items()}
    legend = [
        (f"{name} ({area} {lines[i].area:.3f})" if area else name, c)
        for (i, name), c in zip(named.items(), _PALETTE, strict=False)
    ]
    legend += [(f"all {drawn:,} lines", _GREY)] * (drawn > len(named))
    if len(absent) > len(_PALETTE):
        absent = [f"{len(absent):,} classes (no samples)"]
    legend += [(label, _WHITE) for label in absent]

    points = [np.column_stack([line.x, line.y]) for line in lines]
    everything = np.concatenate([*points, *([[[0, 0], [1, 1]]] if area or not sum(map(len, points)) else [])])
    margin = np.where(np.ptp(everything, axis=0) > 0, np.ptp(everything, axis=0) * 0.02, 0.5)
    low, high = everything.min(0) - margin, everything.max(0) + margin
    legend_width = 60 + max((text_width(label) for label, _ in legend), default=0)
    canvas = Canvas((_SIDE, _SIDE), number_ticks(low[0], high[0]), number_ticks(low[1], high[1]), legend_width)
    canvas.grid()

    placed = [(line - low) / (high - low) for line in points]
    if drawn > len(named):
        layers = min(len(lines), 24)  # each is translucent, so that the shade shows where most lines run
        for layer in range(layers):
            canvas.faint_lines(placed[layer::layers], (90, 90, 90), 0.5 / math.log10(len(lines)) ** 2)
    chance = (np.linspace(0, 1, 60).repeat(2).reshape(-1, 2, 2) - low) / (high - low)
    dashes = [(dash, _GREY, 2) for dash in chance if area == "AUC"]
    canvas.lines(dashes + [(placed[index], colour, 4) for index, colour in zip(named, _PALETTE, strict=False)])
    for row, (label, colour) in enumerate(legend):
        y = canvas.top + 10 + 21 * row
        canvas.pen.line([(canvas.right + 14, y), (canvas.right + 38, y)], colour, 3)
        canvas.text(canvas.right + 44, y, label, align=0)
    return canvas.finish(title, curve.x_title, curve.y_title)


def draw_histogram(histogram: Histogram, title: str) -> Picture:
    counts, edges = histogram.counts_and_edges()
    top = 1.05 * (counts.max() or 1)
    canvas = Canvas((600, 380), number_ticks(edges[0], edges[-1]), number_ticks(0, top, whole=True), 36)
    canvas.grid()
    xs = canvas.left + (edges - edges[0]) / (edges[-1] - edges[0]) * (canvas.width - 1)
    for start, end, count in zip(xs, xs[1:], counts, strict=False):
        if count > 0:
            canvas.pen.rectangle(
                (start, canvas.bottom - 1 - count / top * canvas.height, end, canvas.bottom), _PALETTE[0]
            )
    return canvas.finish(title, "value", "count")


def _label_ticks(labels: list[str]) -> Ticks:
    steps = (factor * 10**power for power in range(9) for factor in (1, 2, 5))
    step = 1 if len(labels) <= _MAX_LABELS else next(step for step in steps if len(labels) / step <= 12)
    return [((index + 0.5) / len(labels), legible(labels[index], index)) for index in range(0, len(labels), step)]


def _annotate(canvas: Canvas, values: np.ndarray, strongest: float, is_whole: bool) -> None:
    # In a larger matrix, blank zeros make the errors stand out.
    cells = [(index, value) for index, value in np.ndenumerate(values) if value or values.size <= 16]
    texts = [f"{value:.0f}" if is_whole else f"{value:.2g}" if abs(value) < 1 else f"{value:.3g}" for _, value in cells]
    height, width = _SIDE / values.shape[0], _SIDE / values.shape[1]
    size = int(min(NORMAL + 2, 0.6 * height, 1.4 * width / max(map(len, texts), default=1)))
    if size < _SMALLEST_TEXT:
        return
    for ((row, column), value), text in zip(cells, texts, strict=True):
        colour = _WHITE if abs(value) > 0.55 * strongest else INK
        canvas.text(
            canvas.left + (column + 0.5) * width, canvas.top + (row + 0.5) * height, text, size=size, colour=colour
        )


def _coarsened(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Each block's largest value. Left to the resampling, single cells would vanish."""
    block = math.ceil(max(values.shape) / _MAX_CELLS)
    if block == 1:
        return values, 1
    starts = [np.arange(0, size, block) for size in values.shape]
    high, low = (f.reduceat(f.reduceat(values, starts[0], 0), starts[1], 1) for f in (np.fmax, np.fmin))
    return np.where(high >= -low, high, low), block
