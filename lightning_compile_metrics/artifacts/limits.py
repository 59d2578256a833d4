"""How large an artifact may be. A larger one is cut or rejected by its shape alone, before anything is copied."""

import math
from dataclasses import dataclass
from pathlib import Path

from .types import Array, Artifact, Marked, Matrix, Media, Text, Video

_DEFAULT_ROWS = 100_000
_RAISE = "or raise `max_rows`, which raises this limit too."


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

    @property
    def clips(self) -> int:
        """The images or clips in a batch."""
        return self._scaled(10_000)

    def cut(self, artifact: Artifact) -> tuple[Artifact, str | None]:
        """A view of the part that fits, and what to tell the user if that is not all."""
        if isinstance(artifact, Matrix | Text):
            size = size_of(artifact.values if isinstance(artifact, Matrix) else artifact.text)
            if size > self.values:
                advice = f"Wrap an image in `Image`, log a `Histogram`, a Path or a part, {_RAISE}"
                raise ValueError(f"it has {size:,} values, and {self.values:,} fit. {advice}")
        if isinstance(artifact, Marked) and artifact.native is None:
            return self._first_parts(artifact)
        return artifact, None

    def read(self, path: Path) -> Media:
        if not path.is_file():
            raise FileNotFoundError(f"{str(path)[-120:]!r} is not a file. Log the Path of a file that rank 0 can read.")
        if (size := path.stat().st_size) > self.media_values:
            raise ValueError(f"its file has {size:,} bytes, and {self.media_values:,} fit. Log a smaller one, {_RAISE}")
        extension = f".tar{path.suffix}" if path.stem.endswith(".tar") else path.suffix
        return Media(path.read_bytes(), extension or ".bin")

    def _scaled(self, default: int) -> int:
        return default * max(self.max_rows, _DEFAULT_ROWS) // _DEFAULT_ROWS

    def _first_parts(self, marked: Marked) -> tuple[Marked, str | None]:
        size = size_of(marked.payload)
        is_divisible = marked.is_batch or isinstance(marked, Video)
        length = len(marked.payload) if is_divisible else 1
        fitting = length if size <= self.media_values else length * self.media_values // size
        kept = min(fitting, self.clips) if marked.is_batch else fitting
        if kept == length:
            return marked, None
        if not kept:
            raise ValueError(f"it has {size:,} values, and {self.media_values:,} fit. Log a smaller one, {_RAISE}")
        parts = "images or clips" if marked.is_batch else "frames"
        return marked.part(slice(kept)), f"keeps the first {kept:,} of {length:,} {parts}. Log fewer, {_RAISE}"


def size_of(value: object) -> int:
    """Roughly how many values or bytes it holds. A table is judged by its first row."""
    if isinstance(value, Array):
        return math.prod(value.shape)
    if isinstance(value, Artifact):
        value = vars(value)
    if isinstance(value, list | tuple) and value and isinstance(value[0], list | int | float):
        return len(value) * size_of(value[0])
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    if hasattr(value, "getbands"):
        return math.prod(value.size) * len(value.getbands())  # type: ignore[attr-defined]
    return len(value) if isinstance(value, str | bytes) else 1
