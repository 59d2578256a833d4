"""Reduces the payloads that the ranks give under the same keys. Metrics, scalars, rows and checkpoints all use it.

1. The ranks compare the keys, shapes and dtypes of their payloads.
2. Sums are all-reduced in up to two packed buffers, and cost a rank only their own size.
3. Everything else is gathered.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..kernels.increments import EXTREMES
from .transport import Transport

GATHER = "gather"

Reduced = dict[Any, Any]
"""By field: the reduced tensor, a list of the ranks' gathered values, or a `ShapeMismatch`."""


@dataclass(eq=False)
class Payload:
    """One rank's contribution to a value. It is sent once, however often and under however many keys it is given."""

    fields: Mapping[Any, tuple[str, Any]]
    """Each value with its operation: "sum", "max" or "min" for a tensor, or `GATHER` for anything."""
    group: Any = None
    """A process group, all of whose ranks count. Without one, ranks with the same shard of the data count once."""

    def unreduced(self) -> Reduced:
        """What an exchange would return if no other rank contributed."""
        return {name: [value] if operation == GATHER else value for name, (operation, value) in self.fields.items()}


class ShapeMismatch(NamedTuple):
    """Stands in for a field that has different shapes on different ranks."""

    shapes: list[tuple[int, ...]]


_Form = tuple[str, tuple[int, ...], torch.dtype]
"""A field's operation, shape and dtype."""
_GATHERED: _Form = (GATHER, (), torch.int64)


class _Slot(NamedTuple):
    """One field on its way through the collectives."""

    result: Reduced
    name: Hashable
    form: _Form
    local: tuple[str, Any] | None
    """None where this rank does not contribute."""


class Exchange:
    """Reduces payloads across ranks, and caches each result by the payloads that went into it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._numbers: dict[Payload, int] = {}
        self._cache: dict[Hashable, Reduced] = {}

    def has_sent(self, payload: Payload) -> bool:
        return payload in self._numbers

    def reduce(self, payloads: Mapping[Any, Payload]) -> dict[Any, Reduced]:
        """The result for each key that any rank of the same process group has given. Every rank must call this."""
        transport, layout = self._transport, {}
        for key in sorted(payloads, key=repr):
            payload = payloads[key]
            ranks = None if payload.group is None else tuple(dist.get_process_group_ranks(payload.group))
            layout[key, ranks] = (self._numbers.setdefault(payload, len(self._numbers)), _forms(payload))
        shard = transport.shard if transport.shards < transport.size else None
        layouts = transport.compare((shard, layout))
        if len(layouts) == 1 and shard is not None:  # all have the same samples, and only the first may send them
            layouts *= transport.size
        this_rank = transport.rank if len(layouts) > 1 else 0

        contributors: dict[Any, dict[int, int]] = defaultdict(dict)
        for rank, (shard, layout) in enumerate(layouts):
            for key, ranks in layout:
                contributors[key, ranks].setdefault(rank if ranks or shard is None else shard, rank)
        results, slots = {}, []
        for (key, ranks), by_shard in contributors.items():
            senders = {rank: layouts[rank][1][key, ranks] for rank in by_shard.values()}
            identity = (len(layouts), *((rank, number) for rank, (number, _) in senders.items()))
            if identity not in self._cache:
                result = self._cache[identity] = {}
                fields = payloads[key].fields if this_rank in senders else {}
                for name, form in _common_forms([forms for _, forms in senders.values()]).items():
                    if isinstance(form, ShapeMismatch):
                        result[name] = form
                    else:
                        slots.append(_Slot(result, name, form, fields.get(name)))
            if ranks is None or transport.rank in ranks:
                results[key] = self._cache[identity]
        self._fill(slots)
        return results

    def _fill(self, slots: list[_Slot]) -> None:
        """The slots are in the same order on every rank, and so are the collectives."""
        gathered, buffers = [], defaultdict(list)
        for slot in slots:
            operation, _, dtype = slot.form
            if operation == "sum":
                buffers[torch.float64 if dtype.is_floating_point else torch.int64].append(slot)
            else:
                gathered.append(slot)
        for dtype, packed in buffers.items():
            self._sum(packed, dtype)
        if gathered:
            by_rank = self._transport.gather([slot.local for slot in gathered])
            for slot, *fields in zip(gathered, *by_rank, strict=True):
                values, extreme = [field[1] for field in fields if field], EXTREMES.get(slot.form[0])
                slot.result[slot.name] = functools.reduce(extreme, values) if extreme else values

    def _sum(self, slots: list[_Slot], dtype: torch.dtype) -> None:
        sizes = [math.prod(slot.form[1]) for slot in slots]
        buffer = torch.zeros(sum(sizes), dtype=dtype, device=self._transport.device)
        for slot, place in zip(slots, buffer.split(sizes), strict=True):
            if slot.local:
                place.copy_(slot.local[1].to(buffer.device).reshape(-1))
        for slot, place in zip(slots, self._transport.reduce(buffer, True).split(sizes), strict=True):
            _, shape, sent_dtype = slot.form
            # As in torchmetrics, a sum of integers stays int64: each rank's may fit a dtype that the total does not.
            slot.result[slot.name] = place.view(shape).to(sent_dtype if dtype.is_floating_point else dtype)


def _forms(payload: Payload) -> dict[Hashable, _Form]:
    return {
        name: _GATHERED if operation == GATHER else (operation, tuple(value.shape), value.dtype)
        for name, (operation, value) in payload.fields.items()
    }


def _common_forms(by_rank: list[dict[Hashable, _Form]]) -> Mapping[Hashable, _Form | ShapeMismatch]:
    variants = defaultdict(set)
    for forms in by_rank:
        for name, form in forms.items():
            variants[name].add(form)
    common: dict[Hashable, _Form | ShapeMismatch] = {}
    for name, found in variants.items():
        operations, shapes, dtypes = zip(*found, strict=True)
        if len(set(operations)) > 1 or len(set(shapes)) > 1:
            common[name] = ShapeMismatch(sorted(shapes))
        else:
            common[name] = (operations[0], shapes[0], functools.reduce(torch.promote_types, dtypes))
    return common
