"""How large an artifact may be. A larger one is rejected by its shape alone, before anything is copied."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .types import Array, Artifact, Marked, Matrix, Media, Text

_DEFAULT_ROWS = 100_000


@dataclass(frozen=True)
class Limits:
    """The size limits of one artifact. All grow with `max_rows`, so that one argument lifts any of them."""

    max_rows: int

    @property
    def values(self) -> int:
        """The numbers in a table or matrix, and the characters of a text."""
        return self._scaled(10_000_000)

    @property
    def media_values(self) -> int:
        """The numbers in images, audio or video, and the bytes of a file."""
        return self._scaled(250_000_000)

    def check(self, artifact: Artifact) -> None:
        """Raise a ValueError if it is too large."""
        if isinstance(artifact, Marked) and artifact.native is None:
            _require(size_of(artifact), self.media_values, "values")
            _require(len(artifact.payload) if artifact.is_batch else 1, self._scaled(10_000), "images or clips")
        elif isinstance(artifact, Matrix):
            _require(size_of(artifact.values), self.values, "values as a matrix (wrap an image in `Image`)")
        elif isinstance(artifact, Text):
            _require(len(artifact.text), self.values, "characters")

    def read(self, path: Path) -> Media:
        if not path.is_file():
            raise FileNotFoundError(f"{str(path)[-120:]!r} is not a file. Log the Path of a file that rank 0 can read.")
        _require(path.stat().st_size, self.media_values, "bytes")
        return Media(path.read_bytes(), path.suffix or ".bin")

    def _scaled(self, default: int) -> int:
        return default * max(self.max_rows, _DEFAULT_ROWS) // _DEFAULT_ROWS


def _require(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ValueError(
            f"it has {size:,} {unit}, and {limit:,} fit. Log less, or raise `max_rows` to raise this limit."
        )


def size_of(data: Any) -> int:
    """The number of values in a tensor or array, or in a list or a wrapper of them. Anything else counts as one."""
    if isinstance(data, Marked):
        return sum(size_of(getattr(data, name)) for name in data.FIELDS)
    if isinstance(data, list | tuple):
        return sum(math.prod(part.shape) if isinstance(part, Array) else 1 for part in data)
    return math.prod(data.shape) if isinstance(data, Array) else 1
