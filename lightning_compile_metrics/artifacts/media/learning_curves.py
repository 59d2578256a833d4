"""Draws a run's history: a grid of panels by epoch, or by step if an epoch has several records."""

import math
from collections.abc import Container, Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .plots import AS_TYPED, add_legend, legible

MAX_PANELS = 30
_MAX_LEGEND = 12
_COLUMNS = 2  # a logger's card is narrow


def draw_learning_curves(
    history: Sequence[Mapping[str, float]],
    panels: Mapping[str, Sequence[str]],
    from_training: Container[str],
    best: Mapping[str, Mapping[str, float]],
) -> Figure:
    """Training values are dashed. Every panel marks the best moments, and a star shows a monitored name's own."""
    shown = list(panels.items())[:MAX_PANELS]
    columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
    figure = Figure((4.6 * columns, 3.7 * rows + 0.3), dpi=100, layout="constrained")
    unit = "epoch" if len({record["epoch"] for record in history}) == len(history) else "step"
    for index, (title, names) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, index, xlabel=unit)
        axes.set_title(_label(title), **AS_TYPED)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        colours: dict[str, str] = {}
        for name in names:
            # A class has one colour in both stages.
            colour = colours.setdefault(name.split("/", 1)[-1].replace("_epoch", ""), f"C{len(colours)}")
            points = {record[unit]: record[name] for record in history if name in record}
            style = ("." if len(points) < 30 else "") + ("--" if name in from_training else "-")
            axes.plot(list(points), list(points.values()), style, color=colour, linewidth=3 if name in best else 1.5)
            if name in best:
                axes.scatter(best[name][unit], best[name][name], 160, colour, marker="*", edgecolors="black", zorder=3)
        if len(names) <= _MAX_LEGEND:
            add_legend(
                axes, list(map(_label, names)), loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=8
            )
        for record in best.values():
            axes.axvline(record[unit], color="0.4", linestyle=":")
    notes = [f"best {_label(name)}: {unit} {record[unit]}" for name, record in best.items()]
    if len(panels) > len(shown):
        notes.append(f"{len(shown)} of {len(panels)} panels")
    figure.suptitle("\n".join(notes), **AS_TYPED)
    return figure


def _label(text: str) -> str:
    return legible(text, limit=32)
