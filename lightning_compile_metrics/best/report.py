"""What the end of `fit` sends to the loggers and prints: the best moments and the history."""

from functools import partial

from .._compat import lightning
from .._messages import Messages
from ..artifacts.delivery import Delivery
from ..artifacts.types import Image, Table
from ..values.monitors.catalog import Catalog
from .results import FitResults, unpack


def send_best(trainer: lightning.Trainer, results: FitResults, delivery: Delivery, messages: Messages) -> None:
    """Send each best moment's values as `best/<monitor>/<name>`, and its artifacts as `best/<monitor>/<key>`."""
    values: dict[str, float] = {}
    for monitor, record in results.best.items():
        moment = results.moments[monitor]
        # In a logger, a step is a place on its own charts and sliders.
        values |= {
            f"best/{monitor}/{name}": value for name, value in (record | {"step": moment["logger_step"]}).items()
        }
        for key, packed in moment["artifacts"].items():
            if packed is None:
                messages.warn(
                    f"{key!r} is not sent under 'best/{monitor}/': it is from before the resume, and was too large for "
                    f"the checkpoint. The earlier run's loggers have it at step {moment['logger_step']}."
                )
            else:
                delivery.send(f"best/{monitor}/{key}", partial(unpack, packed), moment["logger_step"])
    for logger in trainer.loggers:
        logger.log_metrics(values, lightning.logger_step(trainer))
    delivery.summarize(values)


def send_history(results: FitResults, catalog: Catalog, delivery: Delivery, step: int) -> None:
    """Send the history as the table `history` and the image `history/curves`."""
    from ..artifacts.media.learning_curves import draw_learning_curves  # it imports matplotlib

    history = results.history
    columns = list(dict.fromkeys(name for record in history for name in record))
    delivery.send("history", partial(Table, columns, [list(map(record.get, columns)) for record in history]), step)
    if panels := catalog.panels(columns[2:], results.best):
        delivery.send(
            "history/curves",
            lambda: Image(draw_learning_curves(history, panels, catalog.from_training, results.best)),
            step,
        )


def closing_line(results: FitResults, restored: str | None, folders: list[str]) -> str:
    """The best epoch and score of each monitored name, and where the files are."""
    sentences = []
    for name, record in results.best.items():
        moment = results.moments[name]
        text = f"Best {name}: {record[name]:.6g} in epoch {record['epoch']} (logger step {moment['logger_step']})"
        text += f", saved as {moment['file']}" if moment["file"] else ""
        sentences.append(f"{text}, weights restored." if name == restored else f"{text}.")
    return " ".join(sentences + [f"Artifacts: {folder}" for folder in folders])
