"""MinMaxMetric's lowest and highest results, which are not samples and outlast `reset`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torchmetrics import Metric, MinMaxMetric

from ..._compat import torchmetrics as compat
from ..loop.position import LIVE, Scope
from .adapter import State


class Extremes:
    """Keeps a separate minimum and maximum for each scope, and for batch values.

    The metric's attributes serve the first scope that logs it.
    """

    def __init__(self, nodes: list[Metric]) -> None:
        self._holders = [vars(node) for node in nodes if isinstance(node, MinMaxMetric)]
        self._owner: Scope | None = None
        self._others: dict[Scope | None, State] = {}

    @contextmanager
    def of(self, scope: Scope | None) -> Iterator[None]:
        """`scope` is None for a batch's value."""
        self._owner = self._owner or (None if scope == LIVE else scope)
        if not self._holders or (scope is not None and scope in (LIVE, self._owner)):
            yield
            return
        earlier = self._take()
        initial = [{name: torch.tensor(value) for name, value in compat.EXTREMES.items()} for _ in self._holders]
        self._put(self._others.get(scope, initial))
        try:
            yield
        finally:
            self._others[scope] = self._take()
            self._put(earlier)

    def savepoint(self) -> Callable[[], None]:
        earlier = self._take()

        def restore() -> None:
            self._put(earlier)
            self._others.clear()

        return restore

    def _take(self) -> State:
        return [{name: holder[name] for name in compat.EXTREMES} for holder in self._holders]

    def _put(self, extremes: State) -> None:
        for holder, values in zip(self._holders, extremes, strict=True):
            holder.update(values)
