"""Draws a run's history: a grid of panels by epoch, or by step if the run is a single epoch."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .canvas import legible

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
    unit = "step" if len(history) > 1 and history[0]["epoch"] == history[-1]["epoch"] else "epoch"
    places = _places(history) if unit == "epoch" else {}
    marks = {name: places.get((record["epoch"], record["step"]), record[unit]) for name, record in best.items()}
    for index, (title, names) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, index, title=_label(title), xlabel=unit)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.grid(color="0.92")
        entries = [name.split("/", 1)[-1].replace("_epoch", "") for name in names]
        for name, entry in zip(names, entries, strict=True):
            is_training = name in from_training
            # An epoch's training value stands in each of its records, which all fall on the epoch's end here.
            points = {
                record[unit] if is_training or not places else places[record["epoch"], record["step"]]: record[name]
                for record in history
                if name in record
            }
            colour = f"C{list(dict.fromkeys(entries)).index(entry)}"  # a class has one colour in both stages
            style = ("." if len(points) < 30 else "") + ("--" if is_training else "-")
            axes.plot(list(points), list(points.values()), style, color=colour, linewidth=3 if name in best else 1.5)
            if name in best:
                axes.scatter(marks[name], best[name][name], 160, colour, marker="*", edgecolors="black", zorder=3)
        if len(names) <= _MAX_LEGEND:
            labels = list(map(_label, names))
            axes.legend(axes.lines, labels, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=8)
        for place in marks.values():
            axes.axvline(place, color="0.4", linestyle=":")
    notes = [f"best {_label(name)}: {unit} {record[unit]}" for name, record in best.items()]
    if len(panels) > len(shown):
        notes.append(f"{len(shown)} of {len(panels)} panels")
    figure.suptitle("; ".join(notes), wrap=True)
    return figure


def _places(history: Sequence[Mapping[str, float]]) -> dict[tuple[float, float], float]:
    """By epoch and step: the x value. An epoch's last record is at its number, and earlier ones come before."""
    counts = Counter(record["epoch"] for record in history)
    remaining, places = counts.copy(), {}
    for record in history:
        epoch = record["epoch"]
        remaining[epoch] -= 1
        places[epoch, record["step"]] = epoch - remaining[epoch] / counts[epoch]
    return places


def _label(text: str) -> str:
    return legible(text, limit=32).replace("$", r"\$")
