"""Any metric whose code is not known. The real object gets each update once, as on plain Lightning.

A value over other samples than the object holds comes from a copy, on which the updates are made again, and only once
somebody asks for that value. An update that reaches beyond its metric is never made again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import cast

import torch
from torch import Tensor
from torchmetrics import Metric

from ..._compat import distributed
from ..._compat import torchmetrics as compat
from ..._patch import Patches
from ...kernels.batch import Batch
from ...kernels.increments import add_all
from ...loop.position import Scope
from ..checks import InputChecks
from .attributes import Absent, Attributes
from .copies import Copier, is_same
from .extremes import Extremes
from .outside import surroundings
from .unit import Call, Repeatable, State, Unit, Unrepeatable, Update, copy_of_state, own_what_is_stored, update_count

_WATCHED_UPDATES = 3
_CHEAP_TO_KEEP = 1 << 20
_COUNTS_PADDING = (
    "it keeps its samples where they cannot be copied, so the sampler's padding counts in it. Keep them in "
    "`add_state` states, or evaluate on one device."
)
_SENDS_PADDING = (
    "its `update` talks to other ranks, also on a batch that is only the sampler's padding, so its value may include "
    "that sample. Leave the pooling to `add_state`, or evaluate on one device."
)
_MIXES_STAGES = (
    "it serves both training and validation, but cannot be copied or updated twice, so their samples are not kept "
    "apart. Give each its own metric object."
)
_LOSES_SAMPLES = (
    "calling it resets it, and what it keeps outside its states is lost then, so its value may cover only the last "
    "batch. Use `update` instead, or declare that with `add_state`."
)


class OpaqueUnit(Unit):
    def __init__(self, nodes: list[Metric], checks: InputChecks) -> None:
        super().__init__(nodes)
        self._checks = checks
        self._attributes, self._extremes = Attributes(nodes), Extremes(nodes)
        self._updates = 0
        self._reaches_outside = False

    def feed(self, call: Call, work: Batch, counts: bool, keeps_record: bool) -> tuple[object, Update]:
        self._attributes.note_unused()
        work.results.clear()  # it may change its input, from which other members of a collection have made things
        is_watched, size = self._updates < _WATCHED_UPDATES and not self.is_stock, _elements((call.args, call.kwargs))
        self._updates += 1
        keeps_record = keeps_record or self._updates == 1 or size <= _CHEAP_TO_KEEP
        kept = _on_copied_input(call) if keeps_record and self.can_repeat() else None
        would_lose_state = self._forward_would_lose_state(call)
        spare = _on_copied_input(call, keeps_gradients=True) if would_lose_state and self._may_run_twice(call) else None
        collectives, outside = self._collectives(), is_watched and surroundings(self.nodes)

        with nullcontext() if counts else self._attributes.discarding(), self._attributes.watching():
            before = self._sums() if keeps_record and (is_watched or not self.can_repeat()) else None
            lengths = self.stored_lengths()
            value = (call._replace(forward=None) if spare else call).run()
            own_what_is_stored(lengths)
            record = Repeatable(kept, before and self._difference(before), size)
        has_talked = self._collectives() != collectives  # looked for in every update, since a miss would be a hang
        self._reaches_outside |= has_talked or (is_watched and surroundings(self.nodes) != outside)
        if has_talked and not (counts or call.node.dist_sync_on_step):
            self._checks.note(_SENDS_PADDING)
        if not (counts or self.can_be_copied()):
            self._checks.note(_COUNTS_PADDING)
        if would_lose_state and not spare and self._has_state_that_reset_clears():
            self._checks.note(_LOSES_SAMPLES)
        return (self._batch_value(spare) if spare else value), record

    def take(self) -> State:
        return self._attributes.state()

    def put(self, state: State) -> None:
        self._attributes.note_unused()
        self._attributes.put(self._completed(state))

    def blank(self) -> State:
        blank = self._attributes.blank()
        if not any(hasattr(node, "reset_real_features") for node in self.nodes):
            return blank
        # FID and its kin may keep their real images, whenever those came in.
        pairs = zip(blank, self._attributes.after_reset([]), strict=True)
        return [{name: after_reset.get(name, Absent) for name in names} for names, after_reset in pairs]

    def copied(self, state: State) -> State:
        return self._attributes.copies(state)

    def advanced(self, state: State, updates: Sequence[Update]) -> State:
        records = cast(Sequence[Repeatable], updates)
        if not self.can_repeat():
            return self._with_differences(state, records)
        calls = [record.call for record in records if record.call]
        if len(calls) < len(records):
            raise Unrepeatable
        self.unregistered()
        with self._attributes.replaced(self._completed(state)), torch.random.fork_rng([]):  # spares the user's seed
            for call in calls:
                _on_copied_input(call).run()
            return self.take()

    def can_be_copied(self) -> bool:
        keeps_samples_elsewhere = self._reaches_outside and not any(self.reductions) and not self.unregistered()
        return self.is_stock or not (self._attributes.has_uncopyable_parts or keeps_samples_elsewhere)

    def note_mixed(self) -> None:
        self._checks.note(_MIXES_STAGES)

    def can_repeat(self) -> bool:
        return self.is_stock or not (self._attributes.has_uncopyable_parts or self._reaches_outside)

    def unregistered(self) -> list[str]:
        return sorted(name for own in self._attributes.unregistered() for name in own)

    def reset(self, reset: Callable[[], object]) -> object:
        self._attributes.forget_unused(is_reset=True)
        return reset()

    def savepoint(self) -> Callable[[], None]:
        """Others may hold its evaluator or its lists too, so its own `reset` empties those where it can."""
        earlier, restore_extremes = self.copied(self._attributes.everything()), self._extremes.savepoint()

        def restore() -> None:
            restore_extremes()
            if not self.has_samples(self.take()):
                return
            if self.unregistered() and not update_count(earlier):
                type(self.root).reset(self.root)
            pairs = zip(self.take(), earlier, strict=True)
            was = [[(name, value, then.get(name, Absent)) for name, value in now.items()] for now, then in pairs]
            self._attributes.put([{name: old for name, new, old in own if not is_same(new, old)} for own in was])
            self._attributes.forget_unused(is_reset=False)

        return restore

    @contextmanager
    def showing(self, state: State | None, scope: Scope | None) -> Iterator[None]:
        """What `compute` notes on the metric stays for an epoch's value, and not for a batch's."""
        is_batch = scope is None and state is not None
        shown = self._attributes.replaced(self._completed(state or [])) if is_batch else super().showing(state, scope)
        with shown, self._extremes.of(scope):
            yield

    def _forward_would_lose_state(self, call: Call) -> bool:
        """torchmetrics' `forward` resets the metric and restores only its registered state, or it updates twice."""
        if call.forward in (None, call.update):
            return False
        keeps_more = len(self.nodes) > 1 or not self.can_be_copied() or bool(self.unregistered())
        return keeps_more or call.node.full_state_update is not False

    def _may_run_twice(self, call: Call) -> bool:
        """Also one that reaches outside, if torchmetrics' `forward` would make it twice too."""
        return self.can_repeat() or (self.can_be_copied() and call.node.full_state_update is not False)

    def _has_state_that_reset_clears(self) -> bool:
        return not self.is_stock and type(self.root).reset is not Metric.reset

    def _collectives(self) -> int:
        return 0 if self.is_stock else distributed.collectives_so_far()

    def _batch_value(self, call: Call) -> object:
        with self.showing(self.blank(), None), Patches() as patches:
            for node in self.nodes:
                patches.set(node, compat.KEEPS_GRADIENTS, True)
                patches.set(node, compat.SYNCS_ON_COMPUTE, call.node.dist_sync_on_step)
            call.run()
            return call.node.compute()

    def _completed(self, state: State) -> State:
        """With the attributes that have turned out to hold samples since it was taken."""
        if all(own <= values.keys() for own, values in zip(self._attributes.unregistered(), state, strict=True)):
            return state
        return [blank | values for blank, values in zip(self.blank(), state, strict=True)]

    def _sums(self) -> State:
        """The registered states, each list by its length."""
        states = [{name: vars(node)[name] for name in compat.defaults(node)} for node in self.nodes]
        return [{n: len(v) if isinstance(v, list) else copy_of_state(v) for n, v in own.items()} for own in states]

    def _difference(self, before: State) -> State | None:
        """What an update has added to the sums and lists that the metric declares. None if it declares others."""
        difference: State = [{} for _ in self.nodes]
        for node, earlier, added in zip(self.nodes, before, difference, strict=True):
            for name, reduction in compat.reductions(node).items():
                now, then = vars(node)[name], earlier.get(name)
                if isinstance(now, list) and isinstance(then, int):
                    added[name] = now[then:]
                elif reduction == "sum" and _can_subtract(now, then):
                    added[name] = now.detach() - then
                else:
                    return None
        return difference

    def _with_differences(self, state: State, records: Sequence[Repeatable]) -> State:
        differences = [record.difference for record in records if record.difference]
        if len(differences) < len(records) or not (self.can_be_copied() and self.adds_up()):
            raise Unrepeatable
        for index, (values, reductions) in enumerate(zip(state, self.reductions, strict=True)):
            add_all(values, reductions, [difference[index] for difference in differences])
            values[compat.UPDATE_COUNT] += len(records)
        return state


def _on_copied_input(call: Call, keeps_gradients: bool = False) -> Call:
    copier = Copier(keeps_gradients=keeps_gradients)
    kwargs = {name: copier(value) for name, value in call.kwargs.items()}
    return Call(call.node, call.update, None, tuple(map(copier, call.args)), kwargs)


def _elements(value: object) -> int:
    if isinstance(value, list | tuple | Mapping):
        return sum(map(_elements, value.values() if isinstance(value, Mapping) else value))
    return value.numel() if isinstance(value, Tensor) else int(getattr(value, "nbytes", 1))


def _can_subtract(now: object, then: object) -> bool:
    if not (isinstance(now, Tensor) and isinstance(then, Tensor)) or torch.bool in (now.dtype, then.dtype):
        return False
    return now.device == then.device and then.shape in (now.shape, (), (1,))
