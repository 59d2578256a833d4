"""What the end of `fit` sends to the loggers and prints: the best moments and the history."""

from collections.abc import Container

from ..artifacts.delivery import Delivery
from ..artifacts.tables.plain import decoded
from ..artifacts.types import Image, Table
from ..checkpoint import unpack
from ..monitor import without_stage
from .results import FitResults


def send_best(results: FitResults, delivery: Delivery, step: int) -> None:
    """Send each best moment's values as `best/<monitor>/<name>`, and its artifacts as `best/<monitor>/<key>`."""
    values: dict[str, float] = {}
    for monitor, moment in results.moments.items():
        # In a logger, a step is a place on its own charts and sliders.
        for name, value in (moment.record | {"step": moment.logger_step}).items():
            values[f"best/{monitor}/{name}"] = value
        for key, packed in moment.artifacts.items():
            with delivery.converting(key):
                delivery.send(f"best/{monitor}/{key}", decoded(unpack(packed)), moment.logger_step)
    delivery.summarize(values, step)


def send_history(results: FitResults, from_training: Container[str], delivery: Delivery, step: int) -> None:
    """Send the history as the table `history` and the image `history/curves`."""
    from ..artifacts.media.learning_curves import draw_learning_curves  # it imports matplotlib

    history, best = results.history, {name: moment.record for name, moment in results.moments.items()}
    columns = list(dict.fromkeys(name for record in history for name in record))
    delivery.send("history", Table(columns, [list(map(record.get, columns)) for record in history]), step)
    if panels := _panels(columns[2:], best):
        with delivery.converting("history/curves"):
            delivery.send("history/curves", Image(draw_learning_curves(history, panels, from_training, best)), step)


def closing_line(results: FitResults, restored: str | None, folders: list[str]) -> str:
    """The best epoch and score of each monitored name, and where the files are."""
    sentences = []
    for name, moment in results.moments.items():
        text = f"Best {name}: {moment.record[name]:.6g} in epoch {moment.record['epoch']}"
        text += f" (logger step {moment.logger_step})" + (f", saved as {moment.file}" if moment.file else "")
        sentences.append(f"{text}, weights restored." if name == restored else f"{text}.")
    return " ".join(sentences + [f"Artifacts: {folder}" for folder in folders])


def _panels(names: list[str], monitored: Container[str]) -> dict[str, list[str]]:
    """Group names for the learning curves: a name's stages share a panel, and so do a vector's entries."""
    # Of "loss", "loss_step" and "loss_epoch", the last says it all.
    forked = {name.replace("_epoch", form) for name in names if "_epoch" in name for form in ("", "_step")}
    panels: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: name not in monitored):
        if name in monitored or name not in forked:
            key = without_stage(name) or name
            panels.setdefault(key.rpartition("/")[0] or key, []).append(name)
    return panels
