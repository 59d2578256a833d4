"""Custom metrics, and the torchmetrics classes whose states do not simply add up.

Each update is counted when it is made, and no input is kept. As a rule only the metric itself is updated. Where a
stage, dataloader or batch needs a row of its own, there are three ways:

1. An update that only adds to sums, extremes and lists runs once, on empty ones. The result is added to each row.
2. Any other runs again at once for each row, with the same random state and on copies of its networks' buffers.
3. If it communicates with other ranks or changes something outside the metric, the row is marked as unknown.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import distributed
from ..._compat import torchmetrics as compat
from ..kernels.batch import Batch
from ..kernels.increments import StateDict, add_all
from ..loop.position import Scope
from ..metrics.checks import InputChecks
from .adapter import Call, Content, MetricAdapter, Row, State, accumulators, initial_values, update_count
from .attributes import Attributes
from .copies import copy_of_input
from .extremes import Extremes
from .outside import Moment, Outside
from .state_uses import StateUses

_OBSERVED_UPDATES = 3
_MIXES_STAGES = (
    "training and validation both update it, but it cannot be copied or updated twice, so their samples are mixed. "
    "Give each its own metric object."
)
_LOSES_SAMPLES = (
    "calling it runs its `reset`, which clears what it keeps outside its states, so its value may cover only the last "
    "batch. Call `update` instead, or declare those attributes with `add_state`."
)


class CustomMetricAdapter(MetricAdapter):
    """Runs the user's own `update`, and learns from its first calls how to count it in several rows."""

    def __init__(self, nodes: list[Metric], checks: InputChecks) -> None:
        super().__init__(nodes)
        self._checks = checks
        self._attributes, self._extremes = Attributes(nodes), Extremes(nodes)
        self._accumulators = [(node, accumulators(node)) for node in nodes]
        self._updates = self._outlines = self._observations = 0
        self._only_accumulates, self._reaches_outside = self._declares_sums, False

    def feed(self, call: Call, work: Batch, rows: Sequence[Row]) -> object:
        work.results.clear()  # it may change its input, from which other members of a collection have made things
        if not self._updates:
            self._attributes.shared += self._outside.generators
        self._attributes.note_unused()
        self._updates += 1
        loses_state = call.forward is not None and self._forward_would_lose_state(call)
        if not (rows or loses_state or call.has_padding or self._updates <= _OBSERVED_UPDATES):
            return self._run(call)
        if loses_state and self._may_run_twice(call):
            return self._update_and_score(call, rows)
        value = self._count(call, rows)
        if loses_state and not self.is_builtin and type(self.root).reset is not Metric.reset:
            self._checks.note(_LOSES_SAMPLES)
        return value

    def take(self) -> State:
        return self._attributes.holding_samples(self._attributes.current)

    def put(self, state: State) -> None:
        self._attributes.note_unused()
        self._attributes.put(self._completed(state))

    def blank(self) -> State:
        if any(map(compat.keeps_real_features, self.nodes)):
            self._attributes.note_unused()
            return self._attributes.holding_samples(self._attributes.after_reset())
        return self._attributes.blank()

    def copied(self, state: State) -> State:
        return self._attributes.copies(state)

    def can_be_copied(self) -> bool:
        keeps_samples_elsewhere = self._reaches_outside and not any(self.reductions) and not self.unregistered()
        return not (self._attributes.may_hide_samples or keeps_samples_elsewhere)

    def can_count_twice(self) -> bool:
        return self._can_repeat() or self.is_additive()

    def has_been_observed(self) -> bool:
        return self._updates > 0 and not self.is_builtin  # the whole batch keeps BootStrapper's draws as they are

    def can_run_again(self) -> bool:
        return self.is_builtin or self._can_repeat()

    def second_run(self, call: Call) -> AbstractContextManager[None]:
        return self._moment(call).again()

    def is_additive(self) -> bool:
        return self._only_accumulates and not any(self._attributes.unregistered()) and self.can_be_copied()

    def note_mixed(self) -> None:
        self._checks.note(_MIXES_STAGES)

    def unregistered(self) -> list[str]:
        return sorted(name for names in self._attributes.unregistered() for name in names)

    def note_reset(self) -> None:
        self._attributes.forget_unused(is_reset=True)

    def savepoint(self) -> Callable[[], None]:
        """Others may hold its evaluator or its lists too, so its own `reset` empties those where it can."""
        attributes = self._attributes
        attributes.snapshots()  # finds the parts that cannot be copied
        earlier, restore_extremes = self.copied(attributes.everything()), self._extremes.savepoint()

        def restore() -> None:
            restore_extremes()
            if not self.has_samples(self.take()):
                return
            if self.unregistered() and not update_count(earlier):
                type(self.root).reset(self.root)
            restored = attributes.holding_samples(earlier)
            for values, now in zip(restored, self.take(), strict=True):
                values.update({name: now[name] for name in now if attributes.is_same(now[name], values[name])})
            attributes.put(restored)
            attributes.forget_unused(is_reset=False)

        return restore

    @contextmanager
    def showing(self, state: State | None, scope: Scope | None) -> Iterator[None]:
        """What `compute` notes on the metric stays for an epoch's value, and not for a batch's."""
        shown = self._on(state) if state and scope is None else super().showing(state, scope)
        with shown, self._extremes.of(scope):
            yield

    @cached_property
    def _outside(self) -> Outside:
        return Outside(self.nodes, self._attributes.networks)

    def _count(self, call: Call, rows: Sequence[Row]) -> object:
        """Make the call on the metric, and count it in `rows`."""
        states = {row: self.state_of(row) for row in rows if row.content is not Content.UNKNOWN}
        if not states:
            return self._run_watched(call)
        is_additive = self.is_additive()  # by its declaration alone, until an update has been observed
        may_repeat = not is_additive or self._needs_observing()
        spare, moment = (self._on_copied_input(call), self._moment(call)) if may_repeat else (call, None)
        if is_additive:
            value, added = self._run_on_empty_states(call)
            if moment and not self._only_accumulates and self._can_repeat() and not self.unregistered():
                with moment.again():  # the declaration was wrong, so `added` is of no use
                    self._run(self._on_copied_input(spare))
            else:
                self._add(added, self._attributes.current)
        else:
            value = self._run_watched(call, has_rows=self.is_builtin and not self._observations)
        for row, state in states.items():
            if is_additive and self.is_additive():
                self._add(added, state)
            else:
                self._repeat(spare, row, moment or self._moment(call))
        return value

    def _run(self, call: Call) -> object:
        before = list(map(dict, self._attributes.current))
        value = self.run_and_detach(call) if self._lists else call.run()
        self._attributes.note_assignments(before)
        return value

    def _run_watched(self, call: Call, has_rows: bool = False) -> object:
        """Run the call, and find out whether it is safe to repeat. A missed collective would be a hang."""
        # Observing doubles the time of an update that loops in Python, so it waits until a second row needs it.
        is_observed = self._needs_observing() and (has_rows or not self._can_repeat())
        may_run_again = (is_observed and has_rows) or not (self.is_additive() and any(self.reductions))
        looks_outside = call.has_padding or (may_run_again and self._outlines < _OBSERVED_UPDATES)
        self._outlines += looks_outside
        collectives, outline = distributed.collectives_so_far(), self._outside.outline() if looks_outside else set()
        snapshots = self._attributes.snapshots() if is_observed or self._updates <= _OBSERVED_UPDATES else {}
        value = self._run_observed(call) if is_observed else self._run(call)
        self._attributes.note_changes_in_place(snapshots)
        has_communicated = distributed.collectives_so_far() != collectives
        self._reaches_outside |= has_communicated or (looks_outside and not outline <= self._outside.outline())
        self.communicates |= has_communicated and not call.node.dist_sync_on_step
        return value

    def _needs_observing(self) -> bool:
        is_declared_by_torchmetrics = self.is_builtin and self._declares_sums and len(self.nodes) == 1
        return self._observations < _OBSERVED_UPDATES and not is_declared_by_torchmetrics

    def _run_observed(self, call: Call) -> object:
        """Run the call, and find out whether it only adds to the metric's states."""
        uses = StateUses(self._accumulators)
        self._observations += 1

        def observed(*args: object, **kwargs: object) -> object:
            with ExitStack() as stack:
                uses.observe(stack)
                return call.update(*args, **kwargs)

        # torchmetrics' `forward` reads all states itself.
        is_update = call.forward in (None, call.update)
        value = self._run(call._replace(update=observed, forward=None) if is_update else call)
        if is_update and self.is_builtin and self._observations == 1:  # PSNR has a constant among its states
            self._only_accumulates = True
        self._only_accumulates &= uses.only_accumulates
        return value

    def _run_on_empty_states(self, call: Call) -> tuple[object, State]:
        """The call's value, and what it adds to the accumulating states. The metric's stay as they are."""
        current = self._attributes.current
        kept = [
            {name: vars(node)[name] for name in (*names, compat.UPDATE_COUNT)} for node, names in self._accumulators
        ]
        for node, names in self._accumulators:
            vars(node).update(initial_values(node, names))
        added: State = []
        try:
            return self._run_watched(call, has_rows=True), added
        finally:
            for attributes, values in zip(current, kept, strict=True):
                added.append({name: attributes[name] for name in values})
                added[-1][compat.UPDATE_COUNT] -= values[compat.UPDATE_COUNT]
                attributes.update(values)

    def _add(self, added: State, state: list[StateDict]) -> None:
        for (_, reductions), increment, values in zip(self._accumulators, added, state, strict=True):
            add_all(values, reductions, [increment])
            values[compat.UPDATE_COUNT] += increment[compat.UPDATE_COUNT]

    def _repeat(self, call: Call, row: Row, moment: Moment) -> None:
        """Run the update again for `row`, and leave no other trace. If it cannot be, the row is unknown."""
        row.content = Content.UNKNOWN
        if self._can_repeat():
            with self._on(self.state_of(row)), moment.again(), torch.no_grad(), suppress(Exception):
                self._run(self._on_copied_input(call))
                row.state, row.content = self.take(), Content.EXACT

    def _update_and_score(self, call: Call, rows: Sequence[Row]) -> object:
        """What torchmetrics' `forward` does, without its `reset`, which would clear more than it restores."""
        spare = self._on_copied_input(call)
        # Where torchmetrics runs the update twice, the second run has its effects, as on plain Lightning.
        moment = self._moment(call) if call.node.full_state_update is False else None
        self._count(call._replace(forward=None), rows)
        with self.showing(self.blank(), None), ExitStack() as stack:
            if moment:
                stack.enter_context(moment.again())
            for node in self.nodes:
                vars(node).update({compat.KEEPS_GRADIENTS: True, compat.SYNCS_ON_COMPUTE: call.node.dist_sync_on_step})
            spare.run()
            return call.node.compute()

    def _forward_would_lose_state(self, call: Call) -> bool:
        """torchmetrics' `forward` resets the metric and restores only its registered state, or it updates twice."""
        if call.forward is call.update:
            return False
        if len(self.nodes) > 1 or call.node.full_state_update is not False:
            return True
        return not self.can_be_copied() or any(self._attributes.unregistered())

    def _can_repeat(self) -> bool:
        return not (self._attributes.has_uncopyable_parts or self._reaches_outside)

    def _may_run_twice(self, call: Call) -> bool:
        """Including an update that reaches outside, if torchmetrics' `forward` would run it twice too."""
        return self._can_repeat() or (self.can_be_copied() and call.node.full_state_update is not False)

    def _on_copied_input(self, call: Call) -> Call:
        """The call's update, safe from what a custom one may do to its arguments."""
        if self.is_builtin:
            return call._replace(forward=None)
        kwargs = {name: copy_of_input(value) for name, value in call.kwargs.items()}
        return Call(call.node, call.update, None, tuple(map(copy_of_input, call.args)), kwargs)

    def _moment(self, call: Call) -> Moment:
        tensors = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, Tensor)]
        return self._outside.moment({self.root.device, *(tensor.device for tensor in tensors)})

    @contextmanager
    def _on(self, state: State) -> Iterator[None]:
        self._attributes.note_unused()
        with self._attributes.replaced(self._completed(state)):
            yield

    def _completed(self, state: State) -> State:
        """With the attributes that have turned out to hold samples since it was taken."""
        if all(names <= values.keys() for names, values in zip(self._attributes.unregistered(), state, strict=True)):
            return state
        return [blank | values for blank, values in zip(self.blank(), state, strict=True)]
