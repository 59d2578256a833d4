"""All that a custom metric holds, registered as a state or not, and which of it `update` is seen to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast
from weakref import WeakSet

import torch
from torch import nn
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from .adapter import State, copy_of_state, holds_samples
from .copies import MAX_PARTS, SCALARS, Snapshot, is_network

_PATCHED = frozenset({"forward", "reset", "merge_state"})

Snapshots = dict[tuple[int, str], tuple[object, Snapshot]]
"""Mutable attributes, by their metric's index and their name: the object, and its contents at one time."""


class Absent:
    """Stands for an attribute that the metric did not have yet."""


class Attributes:
    """The attributes of a metric and of the metrics inside it, told apart into samples and settings.

    An attribute holds samples if it is a state, or if `update` changes it. Any other is a setting, which the user may
    change between batches, and which is always read from the metric itself.
    """

    def __init__(self, nodes: list[Metric]) -> None:
        self._nodes, self._is_stock = nodes, all(map(compat.is_builtin, nodes))
        self.current: State = list(map(vars, nodes))
        self._ignored = (compat.base_metric_attributes() | _PATCHED) - {compat.UPDATE_COUNT}
        self._has_custom_reset = any(
            not type(node).reset.__module__.startswith(("torchmetrics.", compat.PACKAGE)) for node in nodes
        )
        self._changed: list[set[str]] = [set() for _ in nodes]
        self._known = [self._ignored | {compat.UPDATE_COUNT, *compat.defaults(node)} for node in nodes]
        self.shared: list[object] = list(nodes)
        """What copies refer to, instead of copying it."""
        self.networks: WeakSet[nn.Module] = WeakSet()
        """The modules with parameters that copies have come across, however deep in an attribute."""
        self.has_uncopyable_parts = False
        self._unused: State = []
        """Copies from before the first update since the last reset."""
        self._baseline: Snapshots = {}
        self._may_be_used = True

    @property
    def may_hide_samples(self) -> bool:
        """Whether a part that cannot be copied may hold samples. One that `reset` leaves alone does not."""
        return self.has_uncopyable_parts and (self._has_custom_reset or not any(map(compat.defaults, self._nodes)))

    def everything(self) -> State:
        return [{name: values[name] for name in values if name not in self._ignored} for values in self.current]

    def holding_samples(self, attributes: State) -> State:
        state = []
        for node, values, unregistered in zip(self._nodes, attributes, self.unregistered(), strict=True):
            names = (*compat.defaults(node), compat.UPDATE_COUNT, *unregistered)
            state.append({name: values.get(name, Absent) for name in names})
        return state

    def blank(self) -> State:
        self.note_unused()
        return self.copies(self.holding_samples(self._unused))

    def unregistered(self) -> list[set[str]]:
        """For each metric, the attributes other than its states that hold samples."""
        if self._baseline:
            self._find_late_changes()
        return self._changed

    def note_assignments(self, before: State) -> None:
        """Compare with a copy of each metric's `vars` from just before an update."""
        for now, known, changed, earlier in zip(self.current, self._known, self._changed, before, strict=True):
            for name in now.keys() - known:
                if now[name] is not earlier.get(name, Absent):
                    changed.add(name)

    def snapshots(self) -> Snapshots:
        """Of the mutable attributes that are not known to hold samples. torchmetrics' classes change none in place."""
        found: Snapshots = {}
        if self._is_stock:
            return found
        for index, values in enumerate(self.current):
            for name in values.keys() - self._changed[index] - self._known[index]:
                if type(value := values[name]) in SCALARS:
                    continue
                if snapshot := self._snapshot(value):
                    found[index, name] = (value, snapshot)
                else:
                    self.shared.append(value)
                    self.has_uncopyable_parts = True
        return found

    def note_changes_in_place(self, before: Snapshots) -> None:
        for index, name in self._differing(before):
            self._changed[index].add(name)

    def note_unused(self) -> None:
        """Call this before anything gives the metric samples."""
        if self._unused:
            return
        baseline, attributes = self.snapshots(), self.everything()
        is_used = self._may_be_used and any(map(holds_samples, self._nodes, attributes))
        self._unused = self.after_reset() if is_used else self.copies(attributes)
        self._baseline = baseline if self._has_custom_reset else {}

    def forget_unused(self, is_reset: bool) -> None:
        if any(self.unregistered()) or self._has_custom_reset or not is_reset:
            self._unused, self._baseline, self._may_be_used = [], {}, not is_reset

    def after_reset(self) -> State:
        """`everything`, as the metric's `reset` leaves it on a copy."""
        with self.replaced([{} for _ in self._nodes]):
            for node in self._nodes:
                type(node).reset(node)
            return self.everything()

    def put(self, state: State) -> None:
        for attributes, values in zip(self.current, state, strict=True):
            attributes.update(values)
            attributes[compat.RESULT_CACHE] = None
            for name, value in values.items():
                if value is Absent:
                    del attributes[name]

    @contextmanager
    def replaced(self, state: State) -> Iterator[None]:
        """Within the block the metric has `state`, and copies of its other attributes. Afterwards it is as it was."""
        originals = list(map(dict, self.current))
        pairs = zip(self.everything(), state, strict=True)
        self.put(self.copies([{name: values[name] for name in values if name not in given} for values, given in pairs]))
        self.put(state)
        try:
            yield
        finally:
            for attributes, original in zip(self.current, originals, strict=True):
                attributes.update(original)
                for name in attributes.keys() - original.keys():
                    del attributes[name]

    def copies(self, state: State) -> State:
        with torch.inference_mode(False), torch.no_grad():
            copies, mutable = [], {}
            for index, (node, values) in enumerate(zip(self._nodes, state, strict=True)):
                copies.append(dict(values))
                for name, value in values.items():
                    if name in compat.defaults(node):
                        copies[index][name] = copy_of_state(value)
                    elif type(value) not in SCALARS and not self._is_stock:
                        mutable[index, name] = value
            try:  # in one piece, so that attributes that refer to each other go on doing so
                if mutable:
                    snapshot = Snapshot(mutable, self.shared)
                    self.networks.update(filter(is_network, snapshot.parts))
                    mutable = cast(dict, snapshot.restored())
            except Exception:
                self.has_uncopyable_parts = True
        for (index, name), value in mutable.items():
            copies[index][name] = value
        return copies

    def is_same(self, value: object, other: object) -> bool:
        first, second = self._snapshot(value), self._snapshot(other)
        return bool(first and second and first.equals(second))

    def _snapshot(self, value: object) -> Snapshot | None:
        try:
            return Snapshot(value, self.shared, MAX_PARTS)
        except Exception:
            return None

    def _differing(self, before: Snapshots) -> list[tuple[int, str]]:
        """Those that are the same object as before, with different contents."""
        found = []
        for (index, name), (value, snapshot) in before.items():
            is_in_place = self.current[index].get(name) is value and name not in self._changed[index]
            if is_in_place and not ((now := self._snapshot(value)) and now.equals(snapshot)):
                found.append((index, name))
        return found

    def _find_late_changes(self) -> None:
        """An attribute that has changed in place, by whoever, holds samples if `reset` changes it back."""
        differing = self._differing(self._baseline)
        cleared = self.after_reset() if differing and not self.has_uncopyable_parts else None
        for index, name in differing:
            value, _ = self._baseline.pop((index, name))
            if not (cleared and self.is_same(cleared[index].get(name), value)):
                self._changed[index].add(name)
