"""The adapter of `EpochMetric`, which only appends each batch to lists."""

from collections.abc import Sequence
from typing import Any

from ..._compat import torchmetrics as compat
from ..kernels.batch import Batch
from ..kernels.increments import StateDict
from ..metrics.epoch_metric import EpochMetric
from .adapter import Call, MetricAdapter, Row, State


class EpochMetricAdapter(MetricAdapter):
    """Copies a batch once, and appends that copy to every row."""

    root: EpochMetric

    def feed(self, call: Call, work: Batch, rows: Sequence[Row]) -> object:
        columns = self.root.columns_of(*call.args, **call.kwargs)
        chunks = self.root.chunks_of(columns)
        for row in rows:
            row.waiting.append(chunks)
        _append(self._own, chunks)
        self._own[compat.RESULT_CACHE] = None
        return self.root.batch_result(columns) if call.forward else None

    def state_of(self, row: Row) -> State:
        state, waiting, row.waiting = super().state_of(row), row.waiting, []
        for chunks in waiting:
            _append(state[0], chunks)
        return state


def _append(values: StateDict, chunks: Any) -> None:
    values[compat.UPDATE_COUNT] += 1
    for name, chunk in chunks.items():
        values[name].append(chunk)
