"""Turns other libraries' objects into artifacts, without importing those libraries."""

import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .._compat import loggers
from .types import Artifact, Histogram, Image, Media, Table, Text

_USER_TYPES: dict[type, Callable[[Any], Any]] = {}


def register_type(kind: type, convert: Callable[[Any], Any]) -> None:
    """Let `self.log` take instances of `kind`. `convert` returns anything that can be logged.

    >>> from fractions import Fraction
    >>> register_type(Fraction, lambda value: {"above": value.numerator, "below": value.denominator})
    """
    if not isinstance(kind, type) or not callable(convert):
        raise TypeError("register_type(kind, convert) takes a class and a function.")
    _USER_TYPES[kind] = convert


def user_converter(value: object) -> Callable[[Any], Any] | None:
    return (
        next((_USER_TYPES[kind] for kind in type(value).__mro__ if kind in _USER_TYPES), None) if _USER_TYPES else None
    )


def is_instance(value: object, module: str, name: str) -> bool:
    """A library that was never imported has no instances."""
    try:
        return isinstance(value, attrgetter(name)(sys.modules[module]))
    except (KeyError, AttributeError):
        return False


def converter(value: object) -> Callable[[Any], Artifact] | None:
    """The function that takes a snapshot of `value` as an artifact, if it is of a known kind."""
    if isinstance(value, Table):
        return lambda table: table_of(table.columns, table.rows)
    if isinstance(value, Artifact):
        return type(value).snapshot
    if isinstance(value, str):
        return Text
    return next((convert for module, name, convert in _KNOWN if is_instance(value, module, name)), None)


def table_of(columns: Any, rows: Any, native: Any = None) -> Table:
    return Table([str(column) for column in columns], [[cell(value) for value in row] for row in rows], native=native)


def cell(value: Any) -> Any:
    """A snapshot of a table's cell: a plain Python value, an Image or a Media."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, np.datetime64 | np.timedelta64):
        return str(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [cell(item) for item in value]
    if isinstance(value, dict):
        return {str(key): cell(item) for key, item in value.items()}
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    convert = None if isinstance(value, str) else converter(value)
    artifact = convert(value) if convert else None
    return artifact if isinstance(artifact, Image | Media) else str(value)


def _from_pandas(frame: Any) -> Table:
    index = frame.index
    if any(index.names) or index.dtype.kind not in "iu":  # an index that says more than the row's number
        frame = frame.reset_index(allow_duplicates=True)
    columns = ["/".join(str(p) for p in name if p != "") if isinstance(name, tuple) else name for name in frame.columns]
    return table_of(columns, frame.itertuples(index=False, name=None))


def _from_series(series: Any) -> Table:
    """Its index is half of its meaning, unless that only counts the rows."""
    counts_rows = series.index.name is None and list(series.index) == list(range(len(series)))
    return _from_pandas(series.to_frame() if counts_rows else series.to_frame().reset_index(allow_duplicates=True))


def _from_wandb_image(image: Any) -> Image:
    picture = image.image  # None for an image that is only a URL
    return Image([] if picture is None else picture.copy(), loggers.wandb_caption(image), native=image)


def _from_wandb_histogram(histogram: Any) -> Histogram:
    edges = np.asarray(histogram.bins, dtype=np.float64)
    return Histogram((edges[1:] + edges[:-1]) / 2, edges.tolist(), np.array(histogram.histogram), native=histogram)


def _from_wandb_media(media: Any) -> Media:
    path = Path(loggers.wandb_media_path(media) or "")
    return Media(path.read_bytes() if path.is_file() else b"", path.suffix or ".bin", native=media)


_KNOWN: list[tuple[str, str, Callable[[Any], Artifact]]] = [
    ("pandas", "DataFrame", _from_pandas),
    ("pandas", "Series", _from_series),
    ("polars", "DataFrame", lambda frame: table_of(frame.columns, frame.iter_rows())),
    ("matplotlib.figure", "Figure", lambda figure: Image(figure).snapshot()),
    ("PIL.Image", "Image", lambda picture: Image(picture.copy())),
    ("wandb", "Table", lambda table: table_of(table.columns, table.data)),
    ("wandb", "Image", _from_wandb_image),
    ("wandb", "Histogram", _from_wandb_histogram),
    ("wandb", "plot.CustomChart", lambda chart: table_of(chart.table.columns, chart.table.data, native=chart)),
    ("wandb.sdk.data_types.base_types.media", "Media", _from_wandb_media),
]
