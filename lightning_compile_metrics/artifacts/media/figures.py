"""matplotlib figures: finding, drawing and closing them, without importing matplotlib."""

import io
import sys
from typing import TYPE_CHECKING

import numpy as np
import PIL.Image

from ..foreign import is_instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_of(value: object) -> "Figure | None":
    """The figure behind a figure, its axes, or the pair that `metric.plot()` and `plt.subplots()` return."""
    if is_instance(value, "matplotlib.figure", "Figure"):
        return value
    if isinstance(value, tuple) and len(value) == 2 and (value[0] is None or figure_of(value[0]) is value[0]):
        value = value[1]  # `metric.plot(ax=...)` gives None for the figure
        if isinstance(value, np.ndarray | list) and len(value):
            value = value.flat[0] if isinstance(value, np.ndarray) else value[0]
    # The second step leads from a subfigure to the whole.
    return value.figure.figure if is_instance(value, "matplotlib.axes", "Axes") else None


def drawn(figure: "Figure") -> PIL.Image.Image:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", pil_kwargs={"compress_level": 0})
    return PIL.Image.open(stream).convert("RGBA")


def close(figure: "Figure") -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)
