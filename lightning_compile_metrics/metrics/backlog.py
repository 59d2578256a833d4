"""Holds a metric's uncounted batches, and has them counted when there are many or its state is read.

While batches wait, the metric's state attributes are taken off the instance. Reading one then reaches a descriptor on
the class, which counts the batches first, so nobody can see a state that is behind.
"""

from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.classification import MulticlassStatScores

from .._compat import torchmetrics as compat
from .._patch import Patches
from .kernels import Check, Uncounted, count_together

_MAX_BATCHES = 64
_MAX_VALUES = 1 << 18
_STATES = ("tp", "fp", "tn", "fn")
_WAITING: dict[int, "Backlog"] = {}


class _CountsWhenRead:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, metric: Any, owner: type | None = None) -> Any:
        if id(metric) not in _WAITING:
            raise AttributeError(self._name)
        _WAITING[id(metric)].settle()
        return vars(metric)[self._name]


def install_descriptors(patches: Patches) -> None:
    for name in _STATES:
        if name not in vars(MulticlassStatScores):  # an enclosing Trainer call may have done it
            setattr(MulticlassStatScores, name, _CountsWhenRead(name))
            patches.callback(delattr, MulticlassStatScores, name)


class Backlog:
    def __init__(self, metric: Metric, add_checks: Callable[[list[Check]], None]) -> None:
        self._metric, self._attributes = metric, vars(metric)
        self._batches: list[Uncounted] = []
        self._values = 0
        self._hidden: dict[str, Any] = {}
        self._add_checks = add_checks

    def add(self, batch: Uncounted) -> None:
        attributes = self._attributes
        if self._batches and not attributes.keys().isdisjoint(_STATES):
            self.settle()  # the user has assigned to a state
        if not self._batches:
            self._hidden = {name: attributes.pop(name) for name in _STATES}
            attributes["__getstate__"] = self._state_for_a_copy
            _WAITING[id(self._metric)] = self
        self._batches.append(batch)
        attributes[compat.UPDATE_COUNT] += 1
        self._values += batch.preds.numel()
        if len(self._batches) == _MAX_BATCHES or self._values >= _MAX_VALUES:
            self.settle()

    def settle(self) -> None:
        if not self._batches:
            return
        batches, state, self._batches, self._values = self._batches, self._hidden, [], 0
        del _WAITING[id(self._metric)], self._attributes["__getstate__"]
        try:
            with torch.inference_mode(False):
                for delta, checks in count_together(batches):
                    state = {name: state[name] + delta[name] for name in _STATES}
                    self._add_checks(checks)
        finally:
            for name, value in state.items():
                self._attributes.setdefault(name, value)  # unless the user has assigned to it in the meantime

    def _state_for_a_copy(self) -> Any:
        self.settle()
        return self._metric.__getstate__()
