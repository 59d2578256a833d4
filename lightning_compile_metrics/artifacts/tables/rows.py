"""Per-sample rows from `log_rows`, collected over an epoch in bounded memory.

The columns stay on their device. The host ranks them, from copies of the scores that it never waits for in a step.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..limits import Limits
from ..types import Table
from .chunks import Chunk, Column, length_of, values_per_row
from .columns import checked_columns

_PRUNE_SLACK = 256  # rows are ranked only once this many have piled up


@dataclass
class _Held:
    chunk: Chunk
    scores: Tensor | None
    """The column `by`. On the host by the time that it is ranked."""
    copying: torch.Event | None = None
    """Passed once the scores have arrived."""

    @property
    def has_arrived(self) -> bool:
        return self.copying is None or self.copying.query()


class Rows:
    def __init__(self, names: list[str], top_k: int | None, by: str | None, limit: int) -> None:
        self.names, self.top_k, self.by, self.limit = names, top_k, by, limit
        self.size = top_k or limit
        """How many rows stay. Fewer than were asked for, if they are very wide."""
        self.held = self.seen = 0
        self._held: list[_Held] = []
        self._last_position: int | None = None
        """Of the rows that stay, once there are `size` of them. Without `by`, no later row can get in."""

    def __reduce__(self) -> tuple[object, ...]:
        """Without the copies that are under way. Another rank makes its own."""
        return Rows.from_plain, (self.as_plain(), self.limit)

    @property
    def chunks(self) -> list[Chunk]:
        return [held.chunk for held in self._held]

    @property
    def was_cut(self) -> bool:
        return self.size < min(self.seen, self.top_k or self.seen)

    def add(self, columns: Mapping[str, object], positions: Tensor | None) -> None:
        columns = {name: columns[name] for name in self.names}
        count = length_of(columns[self.names[0]])
        self.seen += count
        self._make_room_for(columns)
        if positions is not None:
            is_per_sample = len(positions) and count % len(positions) == 0
            positions = positions.repeat_interleave(count // len(positions)) if is_per_sample else None
        if count := self._candidates(count, positions):
            chunk = Chunk.of(columns, positions, count)
            self._hold(_Held(chunk, None) if self.by is None else _with_scores_under_way(chunk, chunk.columns[self.by]))

    def extend(self, chunks: list[Chunk], seen: int) -> None:
        """Take in the rows of another rank, or of a checkpoint."""
        self.seen += seen
        for chunk in filter(len, chunks):
            self._make_room_for(chunk.columns)
            on_host = Chunk(chunk.columns, None if chunk.positions is None else chunk.positions.cpu())
            self._hold(_Held(on_host, None if self.by is None else _scores(chunk.columns[self.by]).cpu()))

    def prune(self) -> None:
        """Drop all rows that do not stay. This waits for the device."""
        for held in self._held:
            if held.copying is not None:
                held.copying.synchronize()
        self._drop_beaten(len(self._held))

    def table(self) -> Table:
        self.prune()
        cells = [held.chunk.cells() for held in self._held]
        rows = [row for own in cells for row in zip(*(own[name] for name in self.names), strict=True)]
        return Table(self.names, [list(rows[index]) for index in _ranking(self._held)])

    def as_plain(self) -> dict[str, object]:
        """The form in a checkpoint. A list column may hold pictures, which a checkpoint cannot store."""
        self.prune()
        chunks = [chunk.as_plain() for chunk in self.chunks]
        return {"names": self.names, "top_k": self.top_k, "by": self.by, "seen": self.seen, "chunks": chunks}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any], limit: int) -> "Rows":
        """Raises a ValueError if `saved` is damaged."""
        try:
            names, top_k, by, seen = list(saved["names"]), saved["top_k"], saved["by"], saved["seen"]
            chunks = [Chunk.from_plain(chunk) for chunk in saved["chunks"]]
            for columns in [dict.fromkeys(names, ()), *(chunk.columns for chunk in chunks)]:
                if checked_columns(columns, top_k, by).keys() != set(names):
                    raise ValueError("its columns are not those that it names")
            if type(seen) is not int or seen < sum(map(len, chunks)):
                raise ValueError("its count of rows is wrong")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"The stored rows are damaged: {error}") from error
        rows = cls(names, top_k, by, limit)
        rows.extend(chunks, seen)
        return rows

    def _make_room_for(self, columns: Mapping[str, object]) -> None:
        limits, (plain, marked) = Limits(max(self.limit, self.top_k or 0)), values_per_row(columns)
        self.size = min(self.size, limits.values // max(plain, 1), limits.media_values // max(marked, 1))

    def _candidates(self, count: int, positions: Tensor | None) -> int:
        """How many of a call's first rows could stay. The others are not even copied."""
        if self.by is not None or not count:
            return count if self.size else 0
        if positions is None:
            return max(0, min(count, self.size - self.held))
        is_late = self._last_position is not None and _host_view(positions).min() >= self._last_position
        return 0 if is_late or not self.size else count

    def _hold(self, held: _Held) -> None:
        self._held.append(held)
        self.held += len(held.chunk)
        if self.held > self.size + max(_PRUNE_SLACK, self.size // 4):
            under_way = (index for index, own in enumerate(self._held) if not own.has_arrived)
            self._drop_beaten(next(under_way, len(self._held)))

    def _drop_beaten(self, count: int) -> None:
        """Among the first `count` chunks."""
        ranked, kept = self._held[:count], []
        for held in ranked:
            held.scores = None if held.scores is None else held.scores.to("cpu")
        order = _ranking(ranked)
        if len(order) <= self.size:
            return
        stays = np.zeros(len(order), bool)
        stays[order[: self.size]] = True
        for held, own in zip(ranked, np.split(stays, np.cumsum([len(held.chunk) for held in ranked])), strict=False):
            if own.all():
                kept.append(held)
            elif own.any():
                scores = None if held.scores is None else torch.from_numpy(_host_view(held.scores)[own])
                kept.append(_Held(held.chunk.select(np.flatnonzero(own)), scores))
        self._held[:count] = kept
        self.held -= len(order) - self.size
        if kept and (positions := _positions(kept)) is not None:
            self._last_position = int(positions.max())


def _ranking(held: list[_Held]) -> np.ndarray:
    """The rows' order: largest score first, NaN last, and otherwise as in the dataset, or as they came."""
    positions = _positions(held) if held else None
    order = np.arange(sum(len(own.chunk) for own in held)) if positions is None else positions.argsort(kind="stable")
    if scores := [_host_view(own.scores).astype(np.float64) for own in held if own.scores is not None]:
        order = order[(-np.concatenate(scores)[order]).argsort(kind="stable")]
    return order


def _positions(held: list[_Held]) -> np.ndarray | None:
    known = [_host_view(own.chunk.positions) for own in held if own.chunk.positions is not None]
    return np.concatenate(known) if len(known) == len(held) else None


def _host_view(tensor: Tensor) -> np.ndarray:
    """Fails for a tensor on a device, where a read would make the host wait."""
    return np.from_dlpack(tensor)


def _scores(column: Column) -> Tensor:
    if isinstance(column, Tensor):
        return column.flatten().float() if column.element_size() < 4 else column.flatten()  # NumPy has no bfloat16
    assert isinstance(column, list)
    return torch.from_numpy(np.array(column, dtype=np.float64))  # None becomes NaN


def _with_scores_under_way(chunk: Chunk, column: Column) -> _Held:
    scores = _scores(column)
    if scores.device.type not in ("cuda", "xpu"):  # others cannot say whether a copy has arrived, and wait to rank
        return _Held(chunk, scores)
    on_host, copying = scores.to("cpu", non_blocking=True), torch.Event(scores.device)
    copying.record(torch.accelerator.current_stream(scores.device))
    return _Held(chunk, on_host, copying)
