"""A metric's state as a value that can be set aside and put back. `known.py` and `opaque.py` are the two kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ...kernels.batch import Batch
from ...kernels.increments import Values
from ...kernels.waiting import Increment
from ...loop.position import Scope

State = list[Values]
"""For each metric of a unit, the attributes that `update` changes."""


class Call(NamedTuple):
    """The user's `update`, or with `forward` their call for the batch's value too."""

    node: Metric
    update: Callable[..., object]
    forward: Callable[..., object] | None
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def run(self) -> object:
        return (self.forward or self.update)(*self.args, **self.kwargs)


class Repeatable(NamedTuple):
    """An update of an opaque metric, kept to be made again on a copy."""

    call: Call | None
    """With copies of its input. None where it must not run again."""
    difference: State | None
    """Otherwise, what it added to each state, if that is known."""
    size: int


Update = Increment | Repeatable
"""The record of one update, from which any other state can be brought along."""


class Unrepeatable(Exception):
    """An update cannot be applied to another state."""


class Unit(ABC):
    """A metric together with the metrics inside it, which it may use as scratch space."""

    def __init__(self, nodes: list[Metric]) -> None:
        self.root, self.nodes = nodes[0], nodes
        self.is_stock = all(map(compat.is_known, nodes))

    @property
    def reductions(self) -> list[dict[str, compat.Reduction]]:
        return [compat.reductions(node) for node in self.nodes]

    @abstractmethod
    def feed(self, call: Call, work: Batch, counts: bool, keeps_record: bool) -> tuple[object, Update]:
        """Make the user's call. Returns the batch's value if that was asked for, and a record of the update."""

    @abstractmethod
    def take(self) -> State:
        """The metric's state. It shares its lists and tensors with the metric."""

    @abstractmethod
    def put(self, state: State) -> None: ...

    @abstractmethod
    def blank(self) -> State:
        """A state without samples."""

    @abstractmethod
    def advanced(self, state: State, updates: Sequence[Update]) -> State:
        """`state`, which may be changed on the way, after these updates."""

    def compute(self, compute: Callable[[], object], is_final: bool) -> object:
        """Run the metric's `compute`. Only a final value is worth a wait for the device."""
        return compute()

    def copied(self, state: State) -> State:
        """A state that later updates leave alone. Stored batches never change, so they are shared."""
        return [{name: copy_of_state(value) for name, value in values.items()} for values in state]

    def can_be_copied(self) -> bool:
        return True

    def can_repeat(self) -> bool:
        return True

    def unregistered(self) -> list[str]:
        """The attributes that `update` has been seen to change, though torchmetrics knows nothing of them."""
        return []

    def note_mixed(self) -> None:  # noqa: B027
        """Validation has reached it while it holds training samples that cannot be set aside."""

    def settle(self) -> None:  # noqa: B027
        """Make the metric's own attributes current."""

    def reset(self, reset: Callable[[], object]) -> object:
        return reset()

    def savepoint(self) -> Callable[[], None]:
        """Returns a function that takes back the samples that came in since. A metric that ends up reset stays so."""
        state = self.copied(self.take())
        return lambda: self.put(state) if self.has_samples(self.take()) else None

    @contextmanager
    def showing(self, state: State | None, scope: Scope | None) -> Iterator[None]:
        """Give the metric another state for a while, if any, to compute the value of `scope` or else of a batch."""
        if state is None:
            yield
            return
        own = self.take()
        self.put(state)
        try:
            yield
        finally:
            self.put(own)

    def registered(self, state: State) -> State:
        """The part of a state that torchmetrics would sync."""
        pairs = zip(state, self.reductions, strict=True)
        return [{name: values[name] for name in (*states, compat.UPDATE_COUNT)} for values, states in pairs]

    def has_samples(self, state: State) -> bool:
        return any(holds_samples(node, values) for node, values in zip(self.nodes, state, strict=True))

    def adds_up(self) -> bool:
        """Whether the metric declares that the states of two sets of samples add up to that of both."""
        return not self.unregistered() and all(map(declares_sums, self.nodes))

    def has_lists(self) -> bool:
        return any(isinstance(initial, list) for node in self.nodes for initial in compat.defaults(node).values())

    def stored_lengths(self) -> list[tuple[Metric, str, int]]:
        pairs = [(node, name) for node in self.nodes for name in compat.defaults(node)]
        return [(node, name, len(own)) for node, name in pairs if isinstance(own := vars(node).get(name), list)]


def holds_samples(node: Metric, values: Values) -> bool:
    """Also where they came in by a way other than `update`."""
    return values[compat.UPDATE_COUNT] > 0 or any(
        len(values[name]) if isinstance(initial, list) else not _equals(values[name], initial)
        for name, initial in compat.defaults(node).items()
    )


def declares_sums(node: Metric) -> bool:
    reductions = compat.reductions(node)
    return all(
        reductions[name] in ("cat", None)
        if isinstance(initial, list)
        else reductions[name] in ("max", "min") or (reductions[name] == "sum" and not initial.any())
        for name, initial in compat.defaults(node).items()
    )


def update_count(state: State) -> int:
    return sum(values[compat.UPDATE_COUNT] for values in state)


def own_what_is_stored(earlier_lengths: list[tuple[Metric, str, int]]) -> None:
    """Make what an update has just stored independent of the model's tensors."""
    for node, name, length in earlier_lengths:
        if isinstance(stored := vars(node)[name], list):
            stored[length:] = [new.detach().clone() if isinstance(new, Tensor) else new for new in stored[length:]]


def copy_of_state(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else list(value) if type(value) is list else value


def cloned(result: object) -> object:
    return result.clone() if type(result) is Tensor else apply_to_collection(result, Tensor, torch.clone)


def _equals(value: object, initial: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != initial.shape:
        return False
    return bool((value.to(initial.device) == initial).all())
