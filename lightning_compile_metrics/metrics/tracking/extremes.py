"""MinMaxMetric's lowest and highest results, which it keeps outside its state and never resets."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torchmetrics import Metric, MinMaxMetric

from ..._compat import torchmetrics as compat
from ...loop.position import LIVE, Scope
from .unit import State


class Extremes:
    """The metric's own serve the first scope that logs it. Other scopes, and batch values, each get theirs."""

    def __init__(self, nodes: list[Metric]) -> None:
        self._holders = [vars(node) for node in nodes if isinstance(node, MinMaxMetric) and compat.is_tested_version()]
        self._owner: Scope | None = None
        self._others: dict[Scope | None, State] = {}

    @contextmanager
    def of(self, scope: Scope | None) -> Iterator[None]:
        """`scope` is None for a batch's value."""
        self._owner = self._owner or (None if scope == LIVE else scope)
        if not self._holders or (scope is not None and scope in (LIVE, self._owner)):
            yield
            return
        own = self._take()
        initial = [{name: torch.tensor(value) for name, value in compat.EXTREMES.items()} for _ in self._holders]
        self._put(self._others.get(scope, initial))
        try:
            yield
        finally:
            self._others[scope] = self._take()
            self._put(own)

    def savepoint(self) -> Callable[[], None]:
        own = self._take()

        def restore() -> None:
            self._put(own)
            self._others.clear()

        return restore

    def _take(self) -> State:
        return [{name: holder[name] for name in compat.EXTREMES} for holder in self._holders]

    def _put(self, extremes: State) -> None:
        for holder, values in zip(self._holders, extremes, strict=True):
            holder.update(values)
