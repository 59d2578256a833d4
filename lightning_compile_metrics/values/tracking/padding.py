"""Leaves the sample that a distributed sampler repeats out of a metric's input. The step has seen it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.batch import Batch, Groups
from ..loop.events import LoopEvents
from ..loop.position import Position
from ..metrics.checks import as_guessed, guesses, scores_among
from ..metrics.epoch_metric import EpochMetric
from .adapter import Call, Content, MetricAdapter, Row, State

_ROWS, _OTHER_ROWS, _UNKNOWN = "one row per sample", "different rows", "unknown"


class InputHistory:
    """Judges whether an input has one row per sample. One batch could match by coincidence, so all must."""

    def __init__(self) -> None:
        self._first: list[object] | None = None
        self._has_matched = True
        self.has_rows = False
        """Whether the latest input had any rows, unlike a single score."""

    def repeated_row(self, value: object, position: Position) -> int | None:
        """Call this for each batch. Returns the row to leave out, if there is one and it can be told."""
        outline = list(_outline(value, position.size))
        self._first = self._first or outline
        self.has_rows = _ROWS in outline or _OTHER_ROWS in outline
        self._has_matched &= outline == self._first and _ROWS in outline
        self._has_matched &= _OTHER_ROWS not in outline and _UNKNOWN not in outline
        return position.repeated if self._has_matched else None


class PaddedUpdates:
    """Makes one metric's updates on a rank whose dataloader has padding.

    The metric counts its input without the repeated row. A batch's own value comes from the whole batch, on a copy of
    the state. A batch of nothing but padding reaches the metric, and is taken back when the batch ends.
    """

    def __init__(self, adapter: MetricAdapter, loop: LoopEvents) -> None:
        self._adapter, self._loop, self._history = adapter, loop, InputHistory()
        self.is_counted = False
        """Whether the running stage's padding may count in the metric's value."""
        self.state_without: State | None = None
        """While a batch of nothing but padding is in the metric: its state from before."""
        self.state_with: State | None = None
        """Its state as it would be if the running stage's latest padding counted."""

    def feed(self, call: Call, work: Batch, rows: list[Row], batch_rows: list[Row]) -> object:
        """As `MetricAdapter.feed`. `batch_rows` get the whole batch."""
        adapter, position = self._adapter, self._loop.position
        if position.is_padding:
            if self.state_without is None:
                self.state_without = adapter.take()
                adapter.put(adapter.copied(self.state_without))
                self._loop.at_batch_end.callback(self.take_back)
            value = adapter.feed(call._replace(has_padding=True), work, batch_rows)
            self.is_counted |= adapter.communicates or not adapter.can_be_copied()
            return value
        inputs: Iterable[object] = call.args
        if isinstance(call.node, EpochMetric):  # its lists hold one object per sample, whatever those are
            inputs = [range(len(each)) if isinstance(each, list | tuple) else each for each in inputs]
        row = self._history.repeated_row({"args": dict(enumerate(inputs)), "kwargs": call.kwargs}, position)
        needs_whole = bool(call.forward or batch_rows) or not adapter.has_been_observed()
        if row is None or adapter.communicates or (needs_whole and not adapter.can_run_again()):
            # An epoch-end hook may give a metric a finished score, as for the best value so far.
            self.is_counted |= position.repeated is not None and (self._history.has_rows or not position.is_epoch_end)
            return adapter.feed(call, work, rows + batch_rows)
        shortened = _shortened(call, position.size, row)
        if not needs_whole:
            self._count(shortened, call, rows, row)
            return None
        with adapter.showing(adapter.copied(adapter.take()), None):
            second_run = adapter.second_run(call)
            value = adapter.feed(call._replace(has_padding=True), work, batch_rows)
            self.state_with = adapter.take()
        if adapter.can_run_again():
            with second_run:
                self._count(shortened, call._replace(forward=None), rows, row)
        else:
            adapter.put(self.state_with)
            self.is_counted = True
            for other in rows:
                other.content = Content.UNKNOWN
        return value

    def take_back(self) -> None:
        if self.state_without is not None:
            self.state_with = self._adapter.take()
            self._adapter.put(self.state_without)
            self.state_without = None

    def close_stage(self) -> None:
        self.is_counted, self.state_with = False, None

    def _count(self, shortened: Call, whole: Call, rows: Sequence[Row], row: int) -> None:
        """An update may need its whole batch, as one does that squeezes its input."""
        adapter, node = self._adapter, whole.node
        earlier = adapter.copied(adapter.take())
        if isinstance(node, EpochMetric) and node.batch_positions is not None:
            node.batch_positions = _without(node.batch_positions, len(node.batch_positions), row)
        with suppress(Exception):
            adapter.feed(shortened, Batch(), rows)
            return
        adapter.put(earlier)
        adapter.feed(whole, Batch(), rows)
        self.is_counted = True


def _shortened(call: Call, size: int | None, row: int) -> Call:
    args: Sequence[object] = call.args
    kwargs, scores = call.kwargs, _without(scores_among(args, call.kwargs), size, row)
    if guesses(call.node) and isinstance(scores, Tensor) and ((scores >= 0) & (scores <= 1)).all():
        args, kwargs = as_guessed(call.node, args, kwargs)  # the repeated row may be all that shows them to be logits
    shortened = tuple(_without(value, size, row) for value in args)
    return Call(call.node, call.update, None, shortened, _without(kwargs, size, row))


def _outline(value: Any, size: int | None) -> Iterator[object]:
    """For each part of an input: what its rows are, or the number that it is."""
    if isinstance(value, Batch) and value.groups:  # from `Grouped`
        value = value.groups.indices
    if type(value) is dict:
        for part in value.values():
            yield from _outline(part, size)
    elif type(value) in (list, tuple):
        # A list of two outputs for two samples each could as well hold one entry per sample.
        holds_columns = all(_length(part) == size for part in value)
        if holds_columns != (len(value) == size) and value:
            yield _ROWS
        else:
            yield _OTHER_ROWS
    elif (length := _length(value)) is not None:
        yield _ROWS if length == size else _OTHER_ROWS
    elif type(value) in (int, float) and value != size:  # a count of the samples would not be cut with them
        yield value
    elif not isinstance(value, str | bool | None):
        yield _UNKNOWN


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, range) or (isinstance(value, Tensor | np.ndarray) and value.ndim) else None


def _without(value: Any, size: int | None, row: int) -> Any:
    if isinstance(value, Batch) and value.groups:
        return Batch(Groups(_without(value.groups.indices, size, row), value.groups.number))
    if type(value) is dict:
        return {name: _without(part, size, row) for name, part in value.items()}
    if isinstance(value, list | tuple):
        if len(value) == size:
            return value[:row] + value[row + 1 :]  # type: ignore[operator]
        return type(value)(_without(part, size, row) for part in value)
    if isinstance(value, Tensor):
        return torch.cat([value[:row], value[row + 1 :]])
    return np.delete(value, row, 0) if isinstance(value, np.ndarray | range) else value
