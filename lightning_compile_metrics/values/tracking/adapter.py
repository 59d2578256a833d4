"""A metric's state as a value that can be set aside and put back. `builtin.py` and `custom.py` are the two kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum
from typing import NamedTuple

from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..kernels.batch import Batch
from ..kernels.increments import StateDict
from ..kernels.waiting import Increment
from ..loop.position import Scope

State = list[StateDict]
"""For each metric of an adapter, the attributes that `update` changes."""


class Call(NamedTuple):
    """The user's `update`, or with `forward` their call for the batch's value too."""

    node: Metric
    update: Callable[..., object]
    forward: Callable[..., object] | None
    args: tuple[object, ...]
    kwargs: dict[str, object]
    has_padding: bool = False

    def run(self) -> object:
        return (self.forward or self.update)(*self.args, **self.kwargs)


class Content(Enum):
    """What a row holds."""

    EMPTY = "no samples"
    EXACT = "exactly the samples of its scopes"
    UNKNOWN = "an update could not be counted in it, so it has no value"


class Row:
    """A metric's state over one set of samples: a stage's, a dataloader's or a batch's."""

    waiting_values = 0
    closed_stages: frozenset[str] = frozenset()
    """The stages whose earlier epochs it still holds."""
    inherited: Sequence[State] = ()
    """Training states of ranks that a resumed run no longer has, where they cannot be added to this rank's."""

    def __init__(self, state: State | None, content: Content = Content.EMPTY) -> None:
        self.content = content
        self.state = state
        """None for the row in the metric's attributes. An empty list stands for a state without samples."""
        self.waiting: list[Increment] = []
        """A built-in metric's buffered updates, which are not in `state` yet."""


class MetricAdapter(ABC):
    """Updates a metric, and takes and puts its state. It includes inner metrics, which may serve as scratch space."""

    def __init__(self, nodes: list[Metric]) -> None:
        self.root, self.nodes = nodes[0], nodes
        self._own, self.names = vars(self.root), frozenset((*compat.defaults(self.root), compat.UPDATE_COUNT))
        """The root's attributes, and the names of those that make up its declared state."""
        self.is_builtin = all(map(compat.is_builtin, nodes))
        self.communicates = False
        """Whether its `update` has been seen to make a collective."""
        self._declares_sums = all(map(declares_sums, nodes))
        self._lists: list[tuple[StateDict, str]] = []
        for node in nodes:
            self._lists += [(vars(node), n) for n, v in compat.defaults(node).items() if isinstance(v, list)]

    @property
    def reductions(self) -> list[dict[str, compat.Reduction]]:
        return [compat.reductions(node) for node in self.nodes]

    @abstractmethod
    def feed(self, call: Call, work: Batch, rows: Sequence[Row]) -> object:
        """Make the user's call, and count it in `rows` too. Returns the batch's value if that was asked for."""

    def take(self) -> State:
        """The metric's state. It shares its lists and tensors with the metric."""
        return [{name: self._own[name] for name in self.names}]

    def put(self, state: State) -> None:
        self._own.update(state[0])
        self._own[compat.RESULT_CACHE] = None

    def blank(self) -> State:
        """A state without samples."""
        return [initial_values(self.root, compat.defaults(self.root)) | {compat.UPDATE_COUNT: 0}]

    def state_of(self, row: Row) -> State:
        """The state of a row other than the metric's."""
        row.state = row.state or self.blank()
        return row.state

    def compute(self, compute: Callable[[], object], is_final: bool) -> object:
        """Run the metric's `compute`. Only a final value is worth a wait for the device."""
        return compute()

    def copied(self, state: State) -> State:
        """A state that later updates leave alone. Stored batches never change, so they are shared."""
        return [{name: copy_of_state(value) for name, value in values.items()} for values in state]

    def can_be_copied(self) -> bool:
        return True

    def can_count_twice(self) -> bool:
        """Whether an update can be counted in a second row."""
        return True

    def has_been_observed(self) -> bool:
        """Whether `communicates` can be believed."""
        return True

    def can_run_again(self) -> bool:
        """Whether a second run of an update, in `second_run`, leaves no trace outside the metric."""
        return True

    def second_run(self, call: Call) -> AbstractContextManager[None]:
        """Ask for it before the first run. Within it, the call meets the same random state and buffers again."""
        return nullcontext()

    def is_additive(self) -> bool:
        """Whether one run of `update` gives what a batch adds to any row."""
        return True

    def unregistered(self) -> list[str]:
        """The attributes that `update` has been seen to change, though torchmetrics knows nothing of them."""
        return []

    def note_mixed(self) -> None:  # noqa: B027
        """Validation has reached it while it holds training samples that cannot be set aside."""

    def settle(self) -> None:  # noqa: B027
        """Make the metric's own attributes current."""

    def note_reset(self) -> None:  # noqa: B027
        """The metric is about to be reset."""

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
        earlier = self.take()
        self.put(state)
        try:
            yield
        finally:
            self.put(earlier)

    def registered(self, state: State) -> State:
        """The part of a state that torchmetrics would sync."""
        pairs = zip(state, self.reductions, strict=True)
        return [{name: values[name] for name in (*states, compat.UPDATE_COUNT)} for values, states in pairs]

    def has_samples(self, state: State) -> bool:
        return any(holds_samples(node, values) for node, values in zip(self.nodes, state, strict=True))

    def adds_up(self) -> bool:
        """Whether the metric declares that the states of two sets of samples add up to that of both."""
        return self._declares_sums and not self.unregistered()

    def has_lists(self) -> bool:
        return bool(self._lists)

    def run_and_detach(self, call: Call) -> object:
        """Make a call, and then make what it has stored independent of the model's tensors."""
        lengths = [len(stored) if isinstance(stored := values[name], list) else 0 for values, name in self._lists]
        value = call.run()
        for (values, name), length in zip(self._lists, lengths, strict=True):
            if isinstance(stored := values[name], list):
                stored[length:] = [new.detach().clone() if isinstance(new, Tensor) else new for new in stored[length:]]
        return value


def holds_samples(node: Metric, values: StateDict) -> bool:
    """Also where they came in by a way other than `update`."""
    return values[compat.UPDATE_COUNT] > 0 or any(
        len(values[name]) if isinstance(initial, list) else not _equals(values[name], initial)
        for name, initial in compat.defaults(node).items()
    )


def accumulators(node: Metric) -> dict[str, compat.Reduction]:
    """The states that are declared as lists, extremes or sums from zero, with their reductions."""
    found, initial = {}, compat.defaults(node)
    for name, reduction in compat.reductions(node).items():
        if isinstance(default := initial[name], list):
            accumulates = reduction in ("cat", None)
        else:
            accumulates = reduction in ("max", "min") or (reduction == "sum" and not default.any())
        if accumulates:
            found[name] = reduction
    return found


def declares_sums(node: Metric) -> bool:
    return len(accumulators(node)) == len(compat.defaults(node))


def initial_values(node: Metric, names: Iterable[str]) -> StateDict:
    """Some of a metric's states as they are without samples."""
    initial = compat.defaults(node)
    return {name: copy_of_state(initial[name]) for name in names}


def update_count(state: State) -> int:
    return sum(values[compat.UPDATE_COUNT] for values in state)


def copy_of_state(value: object) -> object:
    if isinstance(value, Tensor):
        return value.detach().clone() if value.requires_grad else value.clone()
    return list(value) if type(value) is list else value


def _equals(value: object, initial: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.shape != initial.shape:
        return False
    return bool((value.to(initial.device) == initial).all())
