"""All that an opaque metric holds, registered as a state or not, and what of it `update` is seen to change."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from .copies import Copier, is_same
from .unit import State, copy_of_state, holds_samples

_PATCHED = frozenset({"forward", "reset", "merge_state"})


class Absent:
    """Stands for an attribute that the metric did not have yet."""


class Attributes:
    def __init__(self, nodes: list[Metric]) -> None:
        self._nodes = nodes
        self._ignored = (compat.machinery() | _PATCHED) - {compat.UPDATE_COUNT}
        self._changing: list[set[str]] = [set() for _ in nodes]
        self._originals: State = []
        self._unused: State = []
        """Copies of the originals, from before the first update since the last reset."""
        self._may_be_used = True
        self.has_uncopyable_parts = False

    def everything(self) -> State:
        return [{n: v for n, v in vars(node).items() if n not in self._ignored} for node in self._nodes]

    def state(self) -> State:
        """The attributes that hold samples."""
        self.unregistered()
        return [{name: vars(node).get(name, Absent) for name in names} for node, names in self._names()]

    def blank(self) -> State:
        """`state` as it is without samples."""
        self.unregistered()
        self.note_unused()
        pairs = zip(self._names(), self._unused, strict=True)
        return self.copies([{name: unused.get(name, Absent) for name in names} for (_, names), unused in pairs])

    def unregistered(self) -> list[set[str]]:
        """For each metric, the attributes other than its states that updates have changed."""
        for node, own, originals, unused in zip(
            self._nodes, self._changing, self._originals, self._unused, strict=False
        ):
            for name in originals.keys() - own - compat.defaults(node).keys():
                if vars(node).get(name) is originals[name] and not is_same(originals[name], unused.get(name)):
                    own.add(name)
            own.discard(compat.UPDATE_COUNT)
        return self._changing

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what an update assigns to. What `compute` or the user assign to holds no samples."""
        self.note_unused()
        before = self.everything()
        yield
        for node, own, earlier, now in zip(self._nodes, self._changing, before, self.everything(), strict=True):
            own.update(name for name, value in now.items() if value is not earlier.get(name, Absent))
            own.difference_update(compat.defaults(node), [compat.UPDATE_COUNT])

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """An update within this reaches only copies. What it changes in those is noted all the same."""
        real = self.everything()
        with self.replaced([]):
            yield
            for node, own, earlier in zip(self._nodes, self._changing, real, strict=True):
                others = earlier.keys() - compat.defaults(node).keys() - {compat.UPDATE_COUNT}
                own.update(name for name in others if not is_same(vars(node).get(name), earlier[name]))

    def note_unused(self) -> None:
        if not self._unused:
            originals = self.everything()
            is_used = self._may_be_used and any(map(holds_samples, self._nodes, originals))
            self._unused = self.after_reset([]) if is_used else self.copies(originals)
            self._originals = originals

    def forget_unused(self, is_reset: bool) -> None:
        self.unregistered()
        self._originals, self._unused, self._may_be_used = [], [], not is_reset

    def after_reset(self, state: State) -> State:
        """`everything`, as the metric's own `reset` leaves it on a copy."""
        with self.replaced(state):
            for node in self._nodes:
                type(node).reset(node)
            return self.everything()

    def put(self, state: State) -> None:
        for node, values in zip(self._nodes, state, strict=True):
            attributes = vars(node)
            attributes.update(values)
            attributes[compat.RESULT_CACHE] = None
            for name in [name for name, value in values.items() if value is Absent]:
                del attributes[name]

    @contextmanager
    def replaced(self, state: State) -> Iterator[None]:
        """Within this the metric has `state`, and copies of its other attributes. Afterwards it is as it was."""
        originals, state = [dict(vars(node)) for node in self._nodes], state or [{} for _ in self._nodes]
        pairs = zip(self.everything(), state, strict=True)
        self.put(self.copies([{n: v for n, v in own.items() if n not in given} for own, given in pairs]))
        self.put(state)
        try:
            yield
        finally:
            for node, attributes in zip(self._nodes, originals, strict=True):
                vars(node).update(attributes)
                for name in vars(node).keys() - attributes.keys():
                    del vars(node)[name]

    def copies(self, state: State) -> State:
        copier, copies = Copier(self._nodes), []
        with torch.inference_mode(False):
            for node, values in zip(self._nodes, state, strict=True):
                registered = compat.defaults(node)
                copies.append({n: copy_of_state(v) if n in registered else copier(v) for n, v in values.items()})
        self.has_uncopyable_parts |= copier.has_failed
        return copies

    def _names(self) -> Iterable[tuple[Metric, tuple[str, ...]]]:
        pairs = zip(self._nodes, self._changing, strict=True)
        return [(node, (*compat.defaults(node), compat.UPDATE_COUNT, *own)) for node, own in pairs]
