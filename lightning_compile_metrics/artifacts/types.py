"""The kinds of artifact. Making one is cheap: its tensors stay on their device until a sink asks for them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

CHANNELS = (1, 3, 4)


@dataclass
class Artifact:
    native: Any = field(default=None, kw_only=True, repr=False)
    """The wandb object that this was made from, which W&B gets as it is."""

    def check(self) -> None:
        """Raise a ValueError if it cannot be shown."""

    def snapshot(self) -> Self:
        """A copy that later changes to the user's data do not reach."""
        return replace(self, **{name: _copied(value) for name, value in vars(self).items() if name != "native"})


@dataclass
class Table(Artifact):
    """Rows of numbers, strings, None and `Image`s."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def check(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"each row of the table must have {len(self.columns)} cells, one per column.")


@dataclass
class Matrix(Artifact):
    """Shown as a heat map, and stored with its exact values."""

    values: Tensor | np.ndarray
    row_labels: Sequence[str] | None = None
    column_labels: Sequence[str] | None = None
    row_title: str = "row"
    column_title: str = "column"
    is_confusion: bool = False

    def check(self) -> None:
        labels = (self.row_labels, self.column_labels)
        if self.values.ndim != 2 or any(
            n and len(n) != size for n, size in zip(labels, self.values.shape, strict=True)
        ):
            raise ValueError(f"a Matrix needs 2 dimensions and one label per row and column, not {self.values.shape}.")

    def labels(self, axis: int) -> list[str]:
        given = (self.row_labels, self.column_labels)[axis]
        return [str(label) for label in given or range(self.values.shape[axis])]


@dataclass
class Curve(Artifact):
    """Lines by name, each a pair of x and y values."""

    lines: dict[str, tuple[Any, Any]]
    x_title: str = "x"
    y_title: str = "y"

    def check(self) -> None:
        if any(len(x) != len(y) for x, y in self.lines.values()):
            raise ValueError("each line of a Curve needs as many x values as y values.")


@dataclass
class Image(Artifact):
    """Marks a tensor or array as a picture, or a batch of them: HW, CHW, HWC, NHW, NCHW or NHWC.

    uint8 is shown as it is. Other values are read as 0 to 1 or 0 to 255 where they fit, and stretched otherwise.

    >>> Image(torch.rand(8, 3, 32, 32), caption="inputs").check()
    """

    data: Any
    caption: str | None = None

    def check(self) -> None:
        if isinstance(self.data, Tensor | np.ndarray):
            shape = tuple(self.data.shape)
            fits = len(shape) in (2, 3) or (len(shape) == 4 and (shape[1] in CHANNELS or shape[3] in CHANNELS))
            if not fits or 0 in shape:
                raise ValueError(f"an Image must be HW, CHW or HWC with 1, 3 or 4 channels, or a batch; got {shape}.")
        elif isinstance(self.data, list | tuple):
            for part in self.data:
                (part if isinstance(part, Image) else Image(part)).check()
        elif not (hasattr(self.data, "savefig") or hasattr(self.data, "getbands")):
            raise ValueError(f"an Image takes a tensor, an array or a PIL image, not a {type(self.data).__name__}.")


@dataclass
class Histogram(Artifact):
    """Marks a tensor or array as a distribution. NaN and infinite values are left out.

    >>> Histogram(torch.randn(1000), bins=20).check()
    """

    values: Any
    bins: int | Sequence[float] = 64
    """A number of equal bins, or their edges."""
    weights: Any = None

    def check(self) -> None:
        if not isinstance(self.values, Tensor | np.ndarray | list | tuple):
            raise ValueError(f"a Histogram takes a tensor, an array or a list, not a {type(self.values).__name__}.")
        if (self.bins if isinstance(self.bins, int) else len(self.bins) - 1) < 1:
            raise ValueError("a Histogram needs at least one bin.")

    def counts_and_edges(self) -> tuple[np.ndarray, np.ndarray]:
        values = as_array(self.values).astype(np.float64).ravel()
        finite = np.isfinite(values)
        weights = None if self.weights is None else as_array(self.weights).ravel()[finite]
        return np.histogram(values[finite], self.bins, weights=weights)


@dataclass
class Text(Artifact):
    text: str


@dataclass
class Media(Artifact):
    """The content of an audio, video, HTML or other file."""

    content: bytes
    extension: str


def as_array(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Artifact):
        return value.snapshot()
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) or hasattr(value, "getbands"):
        return value.copy()
    if hasattr(value, "savefig"):
        return _copied_figure(value)
    return value


def _copied_figure(figure: Any) -> Any:
    """Copying is faster than drawing, and the figure may yet be replaced by a later one."""
    from .pictures import from_figure

    # A copy of a pyplot figure would register itself with pyplot, and stay open.
    manager, figure.canvas.manager = figure.canvas.manager, None
    try:
        return copy.deepcopy(figure)
    except Exception:
        return from_figure(figure)
    finally:
        figure.canvas.manager = manager
