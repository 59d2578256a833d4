"""Draws matrices, curves and histograms. It needs no display, and pyplot never learns of these figures."""

import math
from functools import cache
from typing import Any

import numpy as np
import PIL.Image
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from .pictures import Picture
from .tabulation import Line
from .types import Curve, Histogram, Matrix, as_array

_MAX_ANNOTATED = 15  # cells show their value up to this many rows and columns
_MAX_TICKS = 25
_MAX_LEGEND = 10
_MAX_CELLS = 250  # per side: beyond it a cell would be thinner than two pixels
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
_CHARACTER_INCHES = 0.075


def draw_matrix(matrix: Matrix, title: str) -> Picture:
    values = as_array(matrix.values)
    rows, columns = values.shape
    ticks = [range(0, size, _tick_step(size)) for size in values.shape]
    row_labels, column_labels = (_tick_labels(matrix.labels(axis), ticks[axis]) for axis in (0, 1))
    side, longest = 4.4, max(map(len, column_labels)) * _CHARACTER_INCHES
    slanted = longest > 0.9 * side / len(column_labels)
    left = max(0.65 + max(map(len, row_labels)) * _CHARACTER_INCHES, 0.75 * longest * slanted)
    bottom = 0.7 + 0.75 * longest * slanted
    figure, axes = _canvas(title, (left, bottom, side, side), right=1.15)

    shown, block = _coarsened(values.astype(np.float64))
    finite = shown[np.isfinite(shown)]
    low, high = (min(finite.min(), 0), max(finite.max(), 0)) if finite.size else (0, 0)
    limits = (-max(-low, high), max(-low, high)) if low < 0 else (0, high or 1)
    extent = (-0.5, shown.shape[1] * block - 0.5, shown.shape[0] * block - 0.5, -0.5)
    colours = colormaps["RdBu_r" if low < 0 else "Blues"].with_extremes(bad="0.75")
    heat = axes.imshow(
        shown, colours, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="nearest", extent=extent
    )
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_yticks(ticks[0], row_labels, fontsize=9, **_AS_TYPED)
    axes.set_xticks(ticks[1], column_labels, fontsize=9, **slant, **_AS_TYPED)
    axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    _label_axes(axes, matrix.column_title, matrix.row_title, left, bottom)

    box = axes.get_position()
    bar = figure.colorbar(heat, figure.add_axes((box.x1 + 0.025, box.y0, 0.025, box.height)))
    bar.ax.tick_params(labelsize=9)
    if block > 1:
        bar.set_label(f"largest of each {block} x {block} cells", fontsize=9)
    if max(rows, columns) <= _MAX_ANNOTATED:
        _annotate(axes, values, limits[1], side / columns)
    return _pixels(figure)


def draw_curve(curve: Curve, lines: list[Line], title: str) -> Picture:
    is_roc, is_precision = curve.y_title == "True positive rate", curve.y_title == "Precision"
    area = "AUC" if is_roc else "AP" if is_precision else None
    if len(lines) <= _MAX_LEGEND:
        named = [(line, _legible(line.name, index)) for index, line in enumerate(lines)]
    else:
        ranked = sorted(enumerate(lines), key=lambda pair: pair[1].area)
        picks = {"best": ranked[-1], "median": ranked[len(ranked) // 2], "worst": ranked[0]}
        named = [(line, f"{rank}: {_legible(line.name, index)}") for rank, (index, line) in picks.items()]
    labels = [f"{name} ({area} {line.area:.3f})".lstrip() if area else name for line, name in named]
    legend_inches = 0.8 + max((len(label) for label in labels), default=0) * _CHARACTER_INCHES
    figure, axes = _canvas(title, (0.75, 0.65, 4.4, 4.4), right=legend_inches)

    handles: list[Any] = [axes.plot(line.x, line.y, linewidth=1.5)[0] for line, _ in named]
    if len(lines) > len(named):
        segments = [np.column_stack([line.x, line.y]) for line in lines]
        alpha = max(0.03, min(0.5, 8 / len(lines)))
        axes.add_collection(LineCollection(segments, colors="0.4", linewidths=0.6, alpha=alpha, zorder=1))
        handles.append(axes.plot([], [], color="0.7", linewidth=0.8)[0])
        labels.append(f"all {len(lines):,} lines")
    if is_roc:
        axes.plot([0, 1], [0, 1], color="0.6", linestyle=":", linewidth=1)
    if area:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    _label_axes(axes, curve.x_title, curve.y_title, 0.75, 0.65)
    legend = axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.01, 1), fontsize=9, frameon=False)
    for text in legend.get_texts():
        text.set(**_AS_TYPED)
    return _pixels(figure)


def draw_histogram(histogram: Histogram, title: str) -> Picture:
    figure, axes = _canvas(title, (0.95, 0.65, 5.2, 3.4), right=0.3)
    axes.stairs(*histogram.counts_and_edges(), fill=True)
    _label_axes(axes, "value", "count", 0.95, 0.65)
    return _pixels(figure)


def _canvas(title: str, box: tuple[float, float, float, float], right: float) -> tuple[Figure, Axes]:
    """`box` is the plot's place in inches. An automatic layout would draw everything twice."""
    left, bottom, width, height = box
    size = (left + width + right, bottom + height + 0.5)
    figure = Figure(figsize=size, dpi=110, facecolor="white")
    figure.set_layout_engine("none")
    axes = figure.add_axes((left / size[0], bottom / size[1], width / size[0], height / size[1]))
    axes.set_title(_legible(title, None, 56), y=1.01, fontsize=11, **_AS_TYPED)
    return figure, axes


def _label_axes(axes: Axes, x_title: str, y_title: str, left: float, bottom: float) -> None:
    width, height = axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi
    axes.set_xlabel(_legible(x_title, None, 56), **_AS_TYPED)
    axes.set_ylabel(_legible(y_title, None, 56), **_AS_TYPED)
    axes.xaxis.set_label_coords(0.5, -(bottom - 0.3) / height)
    axes.yaxis.set_label_coords(-(left - 0.3) / width, 0.5)


def _annotate(axes: Axes, values: np.ndarray, strongest: float, cell_inches: float) -> None:
    is_whole = values.dtype.kind in "biu" or bool((values == np.round(values)).all())
    texts = {index: f"{value:.0f}" if is_whole else f"{value:.2g}" for index, value in np.ndenumerate(values) if value}
    if values.size <= 16:  # in a larger matrix, blank zeros make the errors stand out
        texts = {index: texts.get(index, "0") for index in np.ndindex(values.shape)}
    size = min(12.0, 105 * cell_inches / max((len(text) for text in texts.values()), default=1), 40 * cell_inches)
    for (row, column), text in texts.items():
        colour = "white" if abs(float(values[row, column])) > 0.55 * strongest else "black"
        axes.text(column, row, text, ha="center", va="center", fontsize=size, color=colour)


def _coarsened(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Each block's largest value. Left to the resampling, single cells would vanish."""
    block = math.ceil(max(values.shape) / _MAX_CELLS)
    if block == 1:
        return values, 1
    starts = [np.arange(0, size, block) for size in values.shape]
    high, low = (f.reduceat(f.reduceat(values, starts[0], 0), starts[1], 1) for f in (np.fmax, np.fmin))
    return np.where(high >= -low, high, low), block


def _tick_step(size: int) -> int:
    steps = (factor * 10**power for power in range(9) for factor in (1, 2, 5))
    return next(step for step in steps if size / step <= (_MAX_TICKS if step == 1 else 12))


def _tick_labels(labels: list[str], ticks: range) -> list[str]:
    return [_legible(labels[index], index) for index in ticks]


def _legible(text: str, index: int | None, limit: int = 22) -> str:
    """One short line. A name that the font cannot show is replaced by its number; the tables have it whole."""
    text, known = " ".join(text.split()), _glyphs()
    if any(ord(character) not in known for character in text):
        text = "".join(c if ord(c) in known else "?" for c in text) if index is None else f"#{index}"
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _glyphs() -> frozenset[int]:
    return _glyphs_of(font_manager.findfont(font_manager.FontProperties()))


@cache
def _glyphs_of(font: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font).get_charmap())


def _pixels(figure: Figure) -> Picture:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return PIL.Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
