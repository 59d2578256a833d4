"""The accumulator of every table, from `log` or `log_rows`, in bounded memory.

Tensor columns stay on their device. The host ranks them, from copies of the scores that it never waits for in a step.
"""

from collections.abc import Mapping
from itertools import chain, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._devices import abilities
from ..limits import Limits
from ..types import Table
from .chunks import REPEATED, Chunk
from .columns import Columns
from .plain import decoded, encoded
from .sources import Source

_PRUNE_SLACK = 256  # rows are ranked only once this many have piled up


class Rows:
    """The rows of one table: the first `max_rows` in the dataset's order, or the `top_k` with the largest `by`."""

    def __init__(self, max_rows: int, top_k: int | None = None, by: str | None = None) -> None:
        self.top_k, self.by, self._limits = top_k, by, Limits(max(max_rows, top_k or 0))
        self.size = top_k or max_rows
        """How many rows stay. Fewer than were asked for, if they are very wide."""
        self.chunks: list[Chunk] = []
        self.held = self.seen = 0
        self._header: list[str] = []
        """The columns of a table that has no rows."""
        self._native: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return Rows.from_plain, (self.as_plain(), self._limits.max_rows)

    @property
    def names(self) -> list[str]:
        """Each column that any chunk has."""
        return list({name: None for chunk in self.chunks for name in chunk.columns}) or self._header

    @property
    def notice(self) -> str | None:
        """What to tell the user if rows that were asked for have been left out."""
        kept = min(self.held, self.size)
        if kept == min(self.seen, self.top_k or self.seen):
            return None
        return (
            f"keeps {kept:,} of its {self.seen:,} rows, because of max_rows={self._limits.max_rows:,} or the limit on "
            "a table's values. Raise `max_rows`, pass `top_k` and `by` to `log_rows`, or wrap a tensor in `Image`, "
            "`Video`, `Audio` or `Histogram`."
        )

    def add(self, source: Source, samples: Tensor | None, start: int = 0, repeated: int | None = None) -> Chunk:
        """Take the rows of `source` from `start` on, and return their chunk. `samples` are the batch's dataset indices.

        Rows that cannot stay are not copied. Rows that are not per sample stand with the batch's first sample.
        The row `repeated`, counted from `start`, is left out.
        """
        if not self.held:  # the first row tells how wide the table is
            self.size = min(self.size, source.capacity(self._limits))
        new = len(source) - start
        indices = None if samples is None or not len(samples) else np.from_dlpack(samples)
        if indices is not None and new % len(indices):
            indices = indices[:1]
        count = self._candidates(new, indices)
        chunk = source.read(start, start + count)
        if indices is not None:
            chunk.positions = indices[np.arange(count) * len(indices) // max(new, 1)]
        chunk = chunk.without(repeated)
        self.seen += new - (repeated is not None)
        self._header = self._header or list(chunk.columns)
        self._native = source.native if self.seen == len(source) else None
        self._hold(chunk)
        return chunk

    def merge(self, other: "Rows") -> None:
        """Take in the rows of another rank, or of a checkpoint. They are ranked by this table's `by`."""
        self.seen, self.size, self._native = self.seen + other.seen, min(self.size, other.size), None
        for chunk in other.chunks:
            self._hold(Chunk(chunk.columns, chunk.positions))

    def table(self) -> Table:
        """The rows that stay, in order."""
        self._prune()
        names = self.names
        rows = list(chain.from_iterable(chunk.rows(names) for chunk in self.chunks))
        ordered = list(map(rows.__getitem__, _ranking(self.chunks).tolist()))
        return Table([name.rstrip(REPEATED) for name in names], ordered, native=self._native)

    def as_plain(self) -> dict[str, object]:
        """The form in a checkpoint, and between ranks."""
        self._prune()
        chunks = [encoded({"columns": chunk.columns, "positions": chunk.positions}) for chunk in self.chunks]
        return {"names": self.names, "top_k": self.top_k, "by": self.by, "seen": self.seen, "chunks": chunks}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any], max_rows: int) -> "Rows":
        """The inverse of `as_plain`, for every format of checkpoint."""
        rows = cls(max_rows, saved["top_k"], saved["by"])
        rows._header, rows.seen = list(saved["names"]), saved["seen"]
        for plain in saved["chunks"]:
            # Formats 1 and 2 hold a column of media without the tuple around it.
            stored = {name: (own,) if isinstance(own, dict) else own for name, own in plain["columns"].items()}
            chunk = Chunk(decoded(stored))
            if plain["positions"] is not None:
                chunk.positions = plain["positions"].cpu().numpy()
            rows.size = min(rows.size, Columns(chunk.columns).capacity(rows._limits))
            rows._hold(chunk)
        return rows

    def _candidates(self, count: int, indices: np.ndarray | None) -> int:
        """How many of a call's first rows could stay."""
        if self.by is not None:
            return count if self.size else 0
        if indices is None:
            return max(0, min(count, self.size - self.held))
        return count if count == len(indices) else min(count, self.size)  # a later batch may hold earlier samples

    def _hold(self, chunk: Chunk) -> None:
        if not len(chunk):
            return
        if self.by is not None:
            _start_copying_scores(chunk, self.by)
        self.chunks.append(chunk)
        self.held += len(chunk)
        if self.held > self.size + max(_PRUNE_SLACK, self.size // 4):
            self._drop_beaten(list(takewhile(lambda held: not held.copying or held.copying.query(), self.chunks)))

    def _prune(self) -> None:
        """Drop all rows that do not stay. This waits for the device."""
        for chunk in self.chunks:
            if chunk.copying:
                chunk.copying.synchronize()
        self._drop_beaten(self.chunks)

    def _drop_beaten(self, ranked: list[Chunk]) -> None:
        """Among `ranked`, the first chunks."""
        lengths = list(map(len, ranked))
        if sum(lengths) <= self.size:
            return
        stays = _ranking(ranked).argsort() < self.size
        masks = zip(ranked, np.split(stays, np.cumsum(lengths)), strict=False)
        kept = [chunk if mask.all() else chunk.select(mask) for chunk, mask in masks if mask.any()]
        self.chunks[: len(ranked)] = kept
        self.held -= sum(lengths) - self.size


def _ranking(chunks: list[Chunk]) -> np.ndarray:
    """The rows' order: largest score first, NaN last, and otherwise as in the dataset, or as they came."""
    positions = [chunk.positions for chunk in chunks if chunk.positions is not None]
    if positions and len(positions) == len(chunks):
        order = np.concatenate(positions).argsort(kind="stable")
    else:
        order = np.arange(sum(map(len, chunks)))
    if scores := [np.from_dlpack(chunk.scores.to("cpu")) for chunk in chunks if chunk.scores is not None]:
        order = order[(-np.concatenate(scores, dtype=np.float64)[order]).argsort(kind="stable")]
    return order


def _start_copying_scores(chunk: Chunk, by: str) -> None:
    """A device without events cannot tell when a copy has arrived, so its scores are fetched for the ranking."""
    column = chunk.columns.get(by, [None] * len(chunk))
    if isinstance(column, Tensor):
        chunk.scores = column.flatten().float() if column.element_size() < 4 else column.flatten()  # no NumPy bfloat16
    else:
        chunk.scores = torch.from_numpy(np.array(column, dtype=np.float64))  # None becomes NaN
    if abilities(device := chunk.scores.device).has_events:
        chunk.scores, chunk.copying = chunk.scores.to("cpu", non_blocking=True), torch.Event(device)
        chunk.copying.record(torch.accelerator.current_stream(device))
