"""The kinds of artifact. Making one is cheap: its tensors stay on their device until a sink asks for them."""

import math
import numbers
import reprlib
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from .media import figures

if TYPE_CHECKING:
    import pandas as pd

Array = Tensor | np.ndarray
Numbers = Array | Sequence[float]

CHANNELS = (1, 3, 4)
MAX_AUDIO_CHANNELS = 8
PLAIN = frozenset({str, int, float, bool, type(None)})
"""The types of cell that need no copy and no conversion."""


@dataclass(repr=False)
class Artifact:
    """The base of all values that go to the loggers, but not as scalars."""

    native: Any = field(default=None, kw_only=True)
    """The wandb object that this was made from, which W&B gets as it is."""

    def check(self) -> None:
        """Raise a ValueError if it cannot be shown."""

    def __repr__(self) -> str:
        """Short, because a notebook stores it."""
        fields = (f"{name}={reprlib.repr(value)}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(fields)})"

    def _repr_html_(self) -> str:
        from .notebook import as_html

        return as_html(self)


@dataclass(repr=False)
class Table(Artifact):
    """A table with named columns.

    Args:
        columns: The columns' names. They may repeat.
        rows: One cell per column in each row: a number, string, None, tensor, `Image`, `Mask`, `Audio` or `Video`.
            Any other object is shown as its `str`.

    Raises:
        ValueError: From `log`, if a row has the wrong number of cells.

    >>> Table(["word", "count"], [["bee", 2]]).check()
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def check(self) -> None:
        if set(map(len, self.rows)) - {len(self.columns)}:
            raise ValueError(f"each row of the table must have {len(self.columns)} cells, one per column.")

    def to_pandas(self) -> "pd.DataFrame":
        """The table as a DataFrame. A cell with an image or clip holds that object."""
        import pandas as pd

        return pd.DataFrame(self.rows, columns=list(self.columns))


@dataclass(repr=False)
class Matrix(Artifact):
    """A 2-d tensor or array that is shown as a heat map, and stored as a table of its exact values.

    Args:
        values: The matrix.
        row_labels: One name per row. Default: the rows' numbers.
        column_labels: One name per column. Default: the columns' numbers.
        row_title: The vertical axis' title. Default: "row".
        column_title: The horizontal axis' title. Default: "column".
        is_confusion: Whether W&B and Comet show it in their confusion matrix view. Default: False.

    Raises:
        ValueError: From `log`, if `values` is not 2-d, or the labels do not match its shape.

    >>> Matrix(torch.eye(2), row_labels=["cat", "dog"]).check()
    """

    values: Array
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

    def to_pandas(self) -> "pd.DataFrame":
        """The values as a DataFrame, with the labels as its index and columns, or else numbers."""
        import pandas as pd

        frame = pd.DataFrame(as_array(self.values), self.row_labels, self.column_labels, copy=True)
        return frame.rename_axis(index=self.row_title, columns=self.column_title)


@dataclass(repr=False)
class Curve(Artifact):
    """Lines that are shown as a plot, and stored as a table of at most 200 points per line.

    Args:
        lines: For each line's name, its x values and its y values. Points that are not finite are left out.
        x_title: The horizontal axis' title. Default: "x".
        y_title: The vertical axis' title. Default: "y".
        thresholds: For a line's name, the threshold of each point, from the first on. The table then has a column
            "threshold". Default: none.

    Raises:
        ValueError: From `log`, if a line has different numbers of x and y values.

    >>> Curve({"calibration": ([0, 0.5, 1], [0, 0.4, 1])}, "confidence", "accuracy").check()
    """

    lines: dict[str, tuple[Numbers, Numbers]]
    x_title: str = "x"
    y_title: str = "y"
    thresholds: dict[str, Numbers] = field(default_factory=dict)

    def check(self) -> None:
        if any(len(x) != len(y) for x, y in self.lines.values()):
            raise ValueError("each line of a Curve needs as many x values as y values.")

    def to_pandas(self) -> "pd.DataFrame":
        """A DataFrame with the columns of the stored table, and a row for every point: these are not thinned."""
        from .tables.tabulation import curve_table, lines_of

        return curve_table(self, lines_of(self, is_thinned=False)).to_pandas()


class Marked(Artifact):
    """A tensor, or a list of tensors, that the user has marked as images, audio or video."""

    FIELDS: ClassVar[tuple[str, ...]]
    """The fields that hold data. The first is the payload."""

    @property
    def payload(self) -> Any:
        return getattr(self, self.FIELDS[0])

    def changed(self, change: Callable[[Any], object]) -> Self:
        """The same kind and settings, with `change` applied to its data."""
        data: Any = {name: change(value) for name in self.FIELDS if (value := getattr(self, name)) is not None}
        return replace(self, **data, native=None)

    def part(self, index: int | slice) -> Self:
        """One sample of a batch, or several."""
        return self.changed(itemgetter(index))

    @property
    def is_batch(self) -> bool:
        """Whether the payload's first dimension counts separate images or clips."""
        has_list = any(isinstance(getattr(self, name), list | tuple) for name in self.FIELDS)
        return has_list or self._is_batch(tuple(getattr(self.payload, "shape", ())))

    @staticmethod
    def _is_batch(shape: tuple[int, ...]) -> bool:
        raise NotImplementedError

    def _shapes(self) -> list[tuple[int, ...]]:
        parts = self.payload if isinstance(self.payload, list | tuple) else [self.payload]
        if wrong := [type(part).__name__ for part in parts if not isinstance(part, Array)]:
            raise ValueError(f"{type(self).__name__} takes tensors or arrays, not a {wrong[0]}. Log a file as a Path.")
        return [tuple(part.shape) for part in parts]


@dataclass(repr=False)
class Image(Marked):
    """Marks a tensor or array as an image, or a batch of images. Each is stored as PNG.

    uint8 is shown as it is. Other values are read as 0 to 1 or 0 to 255 where they fit, and stretched otherwise.

    Args:
        data: HW, CHW or HWC with 1, 3 or 4 channels, a batch NHW, NCHW or NHWC, a PIL image, a matplotlib figure,
            or a list of these.
        caption: Text that W&B shows below the image. Default: None.

    Raises:
        ValueError: From `log` or `log_rows`, if `data` has another type or shape.

    >>> Image(torch.rand(8, 3, 32, 32), caption="inputs").check()
    """

    FIELDS = ("data",)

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
                (part if isinstance(part, Image | Mask) else Image(part)).check()
        elif not (hasattr(self.data, "savefig") or hasattr(self.data, "getbands")):
            raise ValueError(f"an Image takes a tensor, an array or a PIL image, not a {type(self.data).__name__}.")

    @staticmethod
    def _is_batch(shape: tuple[int, ...]) -> bool:
        return len(shape) == 4 or (len(shape) == 3 and shape[0] not in CHANNELS and shape[2] not in CHANNELS)


@dataclass(repr=False)
class Mask(Marked):
    """Marks a tensor or array as a segmentation mask, or a batch of masks. Each is stored as PNG.

    A class has one colour in every mask and run. Class 0 is black, and 255 and negative labels are white.

    Args:
        labels: Class ids as integers or booleans: HW or 1HW, a batch NHW or N1HW, or a list of masks.
        image: For each mask an image of its size, in a form that `Image` takes. The mask is then a translucent
            overlay, which leaves class 0 uncoloured. Default: None.
        class_names: The classes' names by id, which W&B shows. Default: the callback's `class_names`.

    Raises:
        ValueError: From `log` or `log_rows`, if `labels` has another type or shape, or `image` does not match it.

    >>> Mask(torch.randint(3, (8, 32, 32)), image=torch.rand(8, 3, 32, 32)).check()
    """

    FIELDS = ("labels", "image")

    labels: Array | Sequence[Array]
    image: Any = None
    class_names: Sequence[str] | None = None

    def check(self) -> None:
        shapes = self._shapes()
        if self.is_batch:
            if self.image is not None and (not isinstance(self.image, Sized) or len(self.image) != len(self.labels)):
                raise ValueError(f"a Mask needs one image for each of its {len(self.labels)} masks.")
            for index in range(len(shapes)):
                self.part(index).check()
            return
        (shape,), dtype = shapes, self.payload.dtype
        if len(shape) < 2 or shape[:-2] not in ((), (1,)) or 0 in shape or "float" in str(dtype):
            raise ValueError(
                f"a Mask takes integer class ids of shape HW, or a batch NHW; got {dtype} of shape {shape}. "
                "Use `argmax` for scores, and `long()` for ids."
            )
        if self.image is not None:
            (image := Image(self.image)).check()
            other = tuple(np.shape(self.image))
            if shape[-2:] not in (other[-2:], other[-3:-1]) or (image.is_batch and other[0] > 1):
                raise ValueError(f"a Mask of shape {shape} needs one image of that height and width, not {other}.")

    @staticmethod
    def _is_batch(shape: tuple[int, ...]) -> bool:
        return (len(shape) == 4 and shape[1] == 1) or (len(shape) == 3 and shape[0] > 1)


@dataclass(repr=False)
class Audio(Marked):
    """Marks a tensor or array as audio. Each clip is stored as 16-bit WAV.

    Args:
        samples: One clip is T, or CT or TC with one or two channels. A batch is NT, NCT with up to 8 channels, or a
            list of clips. Floats span -1 to 1, and a louder clip is scaled down to that range.
        rate: The number of samples per second.

    Raises:
        ValueError: From `log` or `log_rows`, if `samples` has another shape, or `rate` is not a positive integer.

    >>> Audio(torch.sin(torch.arange(16_000) * 0.2), rate=16_000).check()
    """

    FIELDS = ("samples",)

    samples: Array | Sequence[Array]
    rate: int

    def check(self) -> None:
        if not _is_positive(self.rate) or self.rate != int(self.rate):
            raise ValueError(f"an Audio's rate is an integer number of samples per second, not {self.rate!r:.40}.")
        for shape in self._shapes():
            if 0 in shape or not 1 <= len(shape) <= 3 or (len(shape) == 3 and min(shape[1:]) > MAX_AUDIO_CHANNELS):
                raise ValueError(f"an Audio must be T, CT or TC, or a batch NT or NCT; got {shape}.")

    @staticmethod
    def _is_batch(shape: tuple[int, ...]) -> bool:
        return len(shape) == 3 or (len(shape) == 2 and min(shape) > 2)


@dataclass(repr=False)
class Video(Marked):
    """Marks a tensor or array as a video. Its values are read as an `Image`'s are.

    Args:
        frames: THW, TCHW or THWC, or a batch or list of videos.
        fps: The number of frames per second.
        format: "gif" (default), which every logger plays, or "mp4", which gives smaller files with all colours and
            needs the package `av`.

    Raises:
        ValueError: From `log` or `log_rows`, for another shape or format, or an `fps` that is not positive.

    >>> Video(torch.rand(12, 3, 32, 32), fps=4).check()
    """

    FIELDS = ("frames",)

    frames: Array | Sequence[Array]
    fps: float
    format: Literal["gif", "mp4"] = "gif"

    def check(self) -> None:
        if not _is_positive(self.fps):
            raise ValueError(f"a Video's fps must be a number above 0, not {self.fps!r:.40}.")
        for shape in self._shapes():
            fits = len(shape) == 3 or (len(shape) in (4, 5) and (shape[-3] in CHANNELS or shape[-1] in CHANNELS))
            if not fits or 0 in shape:
                raise ValueError(f"a Video must be THW, or TCHW or THWC with 1, 3 or 4 channels; got {shape}.")
            if isinstance(self.frames, list | tuple) and len(shape) == 3 and {shape[0], shape[2]} & set(CHANNELS):
                raise ValueError(
                    f"a Video's list holds whole videos, but {shape} looks like a frame. Stack the frames."
                )
        if self.format not in ("gif", "mp4"):
            raise ValueError(f'a Video\'s format is "gif" or "mp4", not {self.format!r:.40}.')

    @staticmethod
    def _is_batch(shape: tuple[int, ...]) -> bool:
        return len(shape) == 5


@dataclass(repr=False)
class Histogram(Artifact):
    """Marks a tensor or array as a distribution. NaN and infinite values are left out.

    Args:
        values: A tensor, array or list of any shape.
        bins: The number of equal bins, or their edges. Default: 64.
        weights: One weight per value. Default: each value counts once.

    Raises:
        ValueError: From `log`, if `values` has another type, or there is no bin.

    >>> Histogram(torch.randn(1000), bins=20).check()
    """

    values: Numbers
    bins: int | Sequence[float] = 64
    weights: Numbers | None = None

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


@dataclass(repr=False)
class Text(Artifact):
    """Plain text, which is what a logged string becomes. Loggers show it as typed, not as Markdown or HTML.

    Args:
        text: The text.

    >>> Text("all is well").text
    'all is well'
    """

    text: str


@dataclass(repr=False)
class Media(Artifact):
    """The content of an audio, video, HTML or other file.

    Args:
        content: The file's bytes.
        extension: Such as ".html". It tells the loggers how to show the file.

    Raises:
        ValueError: From `log`, if `content` is not bytes, or `extension` is not a string.

    >>> Media(b"<p>all is well</p>", ".html").check()
    """

    content: bytes
    extension: str

    def check(self) -> None:
        if not isinstance(self.content, bytes | bytearray) or not isinstance(self.extension, str):
            raise ValueError('a Media takes bytes and an extension such as ".html". Log a file as a Path.')


def as_array(values: object) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy()


def copied(value: Any, device: str | None = None) -> Any:
    """A copy of an artifact or of its parts, with figures drawn. Tensors go to `device`, or stay where they are."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, Artifact):
        return replace(value, **{name: copied(part, device) for name, part in vars(value).items() if name != "native"})
    if isinstance(value, list | tuple):
        return list(value) if PLAIN.issuperset(map(type, value)) else [copied(item, device) for item in value]
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, np.ndarray | bytearray) or hasattr(value, "getbands"):
        return value.copy()
    return figures.drawn(value) if hasattr(value, "savefig") else value


def _is_positive(number: object) -> bool:
    return isinstance(number, numbers.Real) and 0 < float(number) < math.inf
