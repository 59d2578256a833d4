"""Draws matrices, curves and histograms with matplotlib, without pyplot and without changing any of its settings."""

import math
from typing import Any

import numpy as np
import PIL.Image
from matplotlib import colormaps, font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import ImageChops, ImageOps

from ..tables.tabulation import Line
from ..types import Curve, Histogram, Matrix, as_array
from .pictures import Picture

AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
"""For every text that comes from the user."""

_MAX_ANNOTATED = 20  # cells show their value up to this many rows and columns
_MAX_LABELS = 30
_MAX_CELLS = 240  # per side: beyond it a cell would be thinner than two pixels
_MAX_NAMED_LINES = 10
_AREA_NAMES = {"True positive rate": "AUC", "Precision": "AP"}


def draw_matrix(matrix: Matrix, title: str) -> Picture:
    values = as_array(matrix.values).astype(np.float64)
    block = math.ceil(max(values.shape) / _MAX_CELLS)
    shown = _strongest_of_blocks(values, block)
    finite = shown[np.isfinite(shown)]
    strongest, is_whole = np.abs(finite).max(initial=0) or 1, (finite == finite.round()).all()
    low = -strongest if (finite < 0).any() else 0

    axes, (rows, columns) = _axes(title, matrix.column_title, matrix.row_title), values.shape
    colours = colormaps["RdBu_r" if low else "Blues"].with_extremes(bad="0.75")
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    heat = axes.imshow(
        shown, colours, aspect="auto", origin="upper", interpolation="nearest", vmin=low, vmax=strongest, extent=extent
    )
    scale = axes.figure.colorbar(heat, axes.inset_axes((1.03, 0, 0.035, 1)), ticks=MaxNLocator(6, integer=is_whole))
    if block > 1:
        scale.set_label(f"largest of each {block} x {block} cells")
    axes.grid(False)
    axes.set_yticks(*_ticks(matrix.labels(0)), **AS_TYPED)
    places, labels = _ticks(matrix.labels(1))
    axes.set_xticks(places, labels, **AS_TYPED)
    if len(labels) * max(map(len, labels)) > 52:
        axes.set_xticks(places, labels, rotation=45, ha="right", rotation_mode="anchor")

    if max(rows, columns) <= _MAX_ANNOTATED:
        # In a larger matrix, blank zeros make the errors stand out.
        texts = {at: _number(v, is_whole) for at, v in np.ndenumerate(values) if v or values.size <= 16}
        size = min(12, 480 / columns / max(map(len, texts.values()), default=1))
        for (row, column), text in texts.items() if size >= 5 else ():
            colour = "white" if abs(values[row, column]) > 0.55 * strongest else "black"
            axes.text(column, row, text, size=size, color=colour, ha="center", va="center")
    return _picture(axes)


def draw_curve(curve: Curve, lines: list[Line], title: str) -> Picture:
    axes, area = _axes(title, curve.x_title, curve.y_title), _AREA_NAMES.get(curve.y_title)
    names = [legible(line.name, f"#{index}") for index, line in enumerate(lines)]
    named = {index: name for index, name in enumerate(names) if not lines[index].missing}
    notes = [f"{name} ({line.missing})" for name, line in zip(names, lines, strict=True) if line.missing]
    if len(notes) > _MAX_NAMED_LINES:
        notes = [f"{len(notes):,} classes (no samples)"]
    if len(named) > _MAX_NAMED_LINES:
        points = [np.column_stack([line.x, line.y]) for line in lines]
        axes.add_collection(LineCollection(points, color="0.4", linewidth=0.5, alpha=len(named) ** -0.35))
        notes.insert(0, f"grey: all {len(named):,} lines")
        ranked = sorted(named, key=lambda index: lines[index].area)
        picks = {"best": ranked[-1], "median": ranked[len(ranked) // 2], "worst": ranked[0]}
        named = {index: f"{rank}: {names[index]}" for rank, index in picks.items()}
    labels = []
    for index, name in named.items():
        line = lines[index]
        axes.plot(line.x, line.y, "o" if len(line.x) == 1 else "-")
        labels.append(f"{name} ({area} {line.area:.3f})" if area else name)
    for _ in notes:
        axes.plot([], " ")
    add_legend(axes, labels + notes, loc="upper left", bbox_to_anchor=(1, 1))
    if area:  # a ROC curve shows the line of chance, and both kinds show the whole square
        axes.plot([0, 1], [0, 1], "--" if area == "AUC" else " ", color="0.6", linewidth=1, zorder=1)
    axes.margins(0.02)
    return _picture(axes)


def draw_histogram(histogram: Histogram, title: str) -> Picture:
    axes = _axes(title, "value", "count")
    axes.stairs(*histogram.counts_and_edges(), fill=True)
    return _picture(axes)


def add_legend(axes: Axes, labels: list[str], **options: Any) -> None:
    """Name the axes' lines. The texts are set afterwards, because matplotlib skips a label that starts with `_`."""
    legend = axes.legend(axes.lines, ["line"] * len(labels), frameon=False, **options)
    for text, label in zip(legend.texts, labels, strict=True):
        text.set(text=label, **AS_TYPED)


def legible(text: str, otherwise: str = "", limit: int = 22) -> str:
    """One short line. Text that the font cannot show gives `otherwise`, or else gets question marks."""
    text, font = " ".join(text.split()), font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    shown = "".join(character if font.get_char_index(ord(character)) else "?" for character in text[: limit + 1])
    if otherwise and not text.startswith(shown):
        return otherwise
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def _axes(title: str, x_title: str, y_title: str) -> Axes:
    """480 pixels square, with room for any labels. Cropping that room is twice as fast as a layout engine."""
    figure = Figure((12, 8), dpi=100, layout="none")  # type: ignore[arg-type]
    axes = figure.add_axes((0.25, 0.3, 0.4, 0.6), axisbelow=True)
    axes.set_title(legible(title, limit=52), y=1, pad=10, **AS_TYPED)
    axes.set_xlabel(legible(x_title, limit=52), **AS_TYPED)
    axes.set_ylabel(legible(y_title, limit=52), **AS_TYPED)
    axes.grid(alpha=0.3)
    return axes


def _picture(axes: Axes) -> Picture:
    canvas = FigureCanvasAgg(axes.figure)  # type: ignore[arg-type]
    canvas.draw()
    picture = PIL.Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    vars(canvas.renderer).clear()  # a figure is cyclic garbage, which would keep these 4 MB until a full collection
    background = picture.getpixel((0, 0))
    used = ImageChops.difference(picture, PIL.Image.new("RGB", picture.size, background)).getbbox()
    return ImageOps.expand(picture.crop(used), 12, background)  # type: ignore[arg-type]


def _ticks(labels: list[str]) -> tuple[range, list[str]]:
    step = 1 if len(labels) <= _MAX_LABELS else int(MaxNLocator(12, integer=True).tick_values(0, len(labels))[1])
    places = range(0, len(labels), step)
    return places, [legible(labels[index], f"#{index}") for index in places]


def _number(value: float, is_whole: bool) -> str:
    if is_whole:
        return f"{value:.0f}"
    return f"{value:.2g}" if abs(value) < 1 else f"{value:.3g}"


def _strongest_of_blocks(values: np.ndarray, block: int) -> np.ndarray:
    """Left to the resampling, single cells would vanish."""
    rows, columns = (np.arange(0, size, block) for size in values.shape)
    high, low = (pick.reduceat(pick.reduceat(values, rows, 0), columns, 1) for pick in (np.fmax, np.fmin))
    return np.where(high >= -low, high, low)
