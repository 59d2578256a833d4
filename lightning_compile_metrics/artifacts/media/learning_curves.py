"""Draws a run's history: a grid of panels with the epoch on the x axis."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 30
_MAX_LEGEND = 12
_COLUMNS = 3


class Series(NamedTuple):
    """One line of a panel."""

    name: str
    is_training: bool
    colour: int


def draw_learning_curves(
    history: Sequence[Mapping[str, float]],
    panels: Mapping[str, Sequence[Series]],
    best: Mapping[str, Mapping[str, float]],
) -> "Figure":
    """Training values are dashed. Every panel marks the best moments, and a star shows a monitored name's own."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    shown = list(panels.items())[:MAX_PANELS]
    columns = min(len(shown), 2 if len(shown) == 4 else _COLUMNS)
    rows = math.ceil(len(shown) / columns)
    figure = Figure((4.4 * columns + 0.4, 3.1 * rows + 0.4), dpi=100, layout="constrained")
    places = _places(history)
    marks = {name: _place_of(record, history, places) for name, record in best.items()}
    for index, (title, lines) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, index, xlabel="epoch")
        axes.set_title(_label(title), fontsize=11)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(color="0.92")
        for name, is_training, colour in lines:
            # An epoch's training value stands in each of its records. It is drawn once, at the epoch's end.
            points = {
                record["epoch"] if is_training else place: record[name]
                for place, record in zip(places, history, strict=True)
                if name in record
            }
            style = "--" if is_training else "-"
            axes.plot(*zip(*points.items(), strict=True), f"C{colour % 10}{style}", marker="." * (len(points) < 30))
            if name in best:
                axes.scatter(
                    marks[name], best[name][name], 140, f"C{colour % 10}", marker="*", edgecolors="k", zorder=3
                )
        if len(lines) <= _MAX_LEGEND:
            axes.legend(axes.lines, [_label(line.name) for line in lines], fontsize=8, framealpha=0.6)
        for place in marks.values():
            axes.axvline(place, color="0.4", linestyle=":")
    notes = [f"best {_label(name)}: epoch {record['epoch']}" for name, record in best.items()]
    if len(panels) > len(shown):
        notes.append(f"{len(shown)} of {len(panels)} panels")
    figure.suptitle("; ".join(notes), fontsize=11, wrap=True)
    return figure


def _places(history: Sequence[Mapping[str, float]]) -> list[float]:
    """Each record's x value. An epoch's last record is at its number, and earlier ones are spread before that."""
    counts = Counter(record["epoch"] for record in history)
    remaining, places = counts.copy(), []
    for record in history:
        epoch = record["epoch"]
        remaining[epoch] -= 1
        places.append(epoch - remaining[epoch] / counts[epoch])
    return places


def _place_of(best: Mapping[str, float], history: Sequence[Mapping[str, float]], places: list[float]) -> float:
    by_step = {record["step"]: place for record, place in zip(history, places, strict=True)}
    return by_step.get(best["step"], best["epoch"])


def _label(text: str) -> str:
    from .canvas import legible

    return legible(text, limit=40).replace("$", r"\$")
