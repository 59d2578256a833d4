"""Follows a table that the user logs again and again while it grows, so that each row counts and is converted once."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from ..foreign import is_instance
from ..types import PLAIN
from .chunks import Chunk
from .plain import encoded
from .rows import Rows
from .sources import Frame, Source, fields_of

_RECENT_CALLS = 8  # comparing all rows at each call would take quadratic time

RepeatedRow = Callable[[int], int | None] | None
"""Given the number of rows that a call adds, it tells which of them is a sampler's padding, if any."""


class _Piece(NamedTuple):
    """The rows that one call has added."""

    start: int
    originals: Sequence[Any]
    """The user's row objects."""
    contents: list[Any]
    """What they held when they were converted."""
    chunk: Chunk
    repeated: int | None
    """The row among them that the chunk leaves out, because it is a sampler's padding."""

    @property
    def stop(self) -> int:
        return self.start + len(self.originals)


class GrowingTable:
    """One of the user's table objects, and the chunks that it has given to `rows`.

    Each call compares the rows of the last few calls. `read_edits` compares the older rows.
    """

    def __init__(self, rows: Rows, source: Source) -> None:
        self.rows, self._source = rows, source
        self._pieces: list[_Piece] = []
        self._length = 0
        self._has_grown = False

    def is_continued_by(self, source: Source) -> bool:
        """Whether `source` is this table again, and not another one, or the same object with another batch's rows."""
        if source.owner is None or source.owner is not self._source.owner or len(source) < self._length:
            return False
        recent = self._pieces[-_RECENT_CALLS:]
        changed = list(_changed(source, recent))
        if len(source) == self._length and not self._has_grown:
            # Two batches may give the same rows. Only wandb's table is not meant to be refilled.
            return not changed and is_instance(source.owner, "wandb", "Table")
        if isinstance(source, Frame) or not changed or len(changed) < sum(bool(piece.originals) for piece in recent):
            return True
        # An edit leaves most row objects in place. A refill replaces them.
        originals = [row for piece in changed for row in piece.originals]
        return 2 * sum(map(operator.is_, originals, source.rows(changed[0].start, changed[-1].stop))) > len(originals)

    def update(self, source: Source, samples: Tensor | None, repeated_row: RepeatedRow) -> None:
        """Convert the new rows of `source`, and its recent rows that were edited."""
        self._source = source
        self._convert_again(self._pieces[-_RECENT_CALLS:])
        self._has_grown |= bool(self._pieces) and len(source) > self._length
        repeated = repeated_row(len(source) - self._length) if repeated_row else None
        self._note(self.rows.add(source, samples, self._length, repeated), repeated)
        self._length = len(source)

    def read_edits(self) -> None:
        """Convert the older rows that were edited, unless the user has emptied or refilled the table since."""
        older = self._pieces[: -_RECENT_CALLS - 1]
        if older and self.is_continued_by(self._source):
            self._convert_again(older)

    def adopt_restored_rows(self) -> None:
        """After a resume, the user may have restored the table too. Its first rows then are those of the checkpoint."""
        source, restored = self._source, self.rows.chunks
        # A table that only repeats a single chunk may be the next batch's.
        if source.owner is None or len(source) < self.rows.seen + (len(restored) == 1):
            return
        for chunk in restored:
            again = source.read(self._length, self._length + len(chunk))
            if repr(encoded(again.columns)) != repr(encoded(chunk.columns)):  # by their text, for NaN and tensors
                self._pieces, self._length = [], 0
                return
            self._note(chunk)
            self._length += len(chunk)
        self._has_grown = len(restored) > 1

    def _note(self, chunk: Chunk, repeated: int | None = None) -> None:
        originals = self._source.last_read
        self._pieces.append(_Piece(self._length, originals, _contents(originals), chunk, repeated))

    def _convert_again(self, pieces: list[_Piece]) -> None:
        for piece in _changed(self._source, pieces):
            piece.chunk.columns = self._source.read(piece.start, piece.stop).without(piece.repeated).columns
            piece.contents[:] = _contents(self._source.last_read)


def _changed(source: Source, pieces: list[_Piece]) -> Iterator[_Piece]:
    pieces = [piece for piece in pieces if piece.originals]
    if not pieces:
        return
    first = pieces[0].start
    rows = source.rows(first, pieces[-1].stop)  # at once, because each slice of a DataFrame is slow
    for piece in pieces:
        current = rows[piece.start - first : piece.stop - first]
        with suppress(RuntimeError, TypeError, ValueError):  # from comparing two different tensors
            if current == piece.contents or _contents(current) == piece.contents:
                continue
        yield piece


def _contents(value: Any) -> Any:
    """A copy of the containers that shares the cells, so that most comparisons are settled by identity."""
    if isinstance(value, list):
        return list(value) if PLAIN.issuperset(map(type, value)) else list(map(_contents, value))
    if isinstance(value, dict) or dataclasses.is_dataclass(type(value)):
        return {name: _contents(field) for name, field in fields_of(value).items()}
    return value
