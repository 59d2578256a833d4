"""MinMaxMetric's lowest and highest results, which it keeps outside its state and never resets."""

from typing import Any

import torch
from torchmetrics import MinMaxMetric

from .._compat import torchmetrics as compat
from .._patch import Patches
from .scopes import Scope
from .unit import Unit


class Extremes:
    """The metric's own serve the first scope that logs it. Other scopes, and batch values, each get theirs."""

    def __init__(self, unit: Unit) -> None:
        self._holders = [vars(node) for node in unit.nodes if isinstance(node, MinMaxMetric)]
        self._owner: Scope | None = None
        self._others: dict[Scope | None, list[dict[str, Any]]] = {}

    def use_those_of(self, scope: Scope | None, patches: Patches) -> None:
        """`scope` is None for a batch's value."""
        self._owner = self._owner or scope
        if self._holders and (scope is None or scope != self._owner):
            initial = [{name: torch.tensor(value) for name, value in compat.EXTREMES.items()} for _ in self._holders]
            patches.callback(self._put, self._take())
            patches.callback(lambda: self._others.update({scope: self._take()}))
            self._put(self._others.get(scope, initial))

    def undo_from_here(self, patches: Patches) -> None:
        patches.callback(self._put, self._take())
        patches.callback(self._others.clear)

    def _take(self) -> list[dict[str, Any]]:
        return [{name: holder[name] for name in compat.EXTREMES} for holder in self._holders]

    def _put(self, extremes: list[dict[str, Any]]) -> None:
        for holder, values in zip(self._holders, extremes, strict=True):
            holder.update(values)
