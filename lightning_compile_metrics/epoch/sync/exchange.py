"""Pools what the ranks offer under the same keys, in a number of collectives that does not depend on the offers.

Sums, maxima and minima travel in three packed buffers, and cost a rank their own size. Only the rest is gathered.
"""

import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .transport import Transport

_Key = TypeVar("_Key", bound=Hashable)
GATHER = "gather"
_ALL_BUT_THE_SIGN = (1 << 63) - 1


class Field(NamedTuple):
    operation: str
    """"sum", "max" or "min" for a tensor, or GATHER for anything."""
    value: object


@dataclass(eq=False)
class Offer:
    """One rank's part of something. It travels once, however often and under however many keys it is offered."""

    fields: dict[Hashable, Field]
    from_every_rank: bool = False
    """Otherwise ranks that see the same samples, as tensor-parallel ones do, count once."""


class Mismatch(NamedTuple):
    """In place of a field that has different shapes on different ranks."""

    shapes: list[tuple[int, ...]]


Pooled = dict[Hashable, object]
"""By field: a tensor, a `Mismatch`, or for a gathered one a list of ranks and their values."""


class _Form(NamedTuple):
    operation: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.int64


class _Listing(NamedTuple):
    """An offer, as the other ranks need to know it."""

    number: int
    from_every_rank: bool
    forms: dict[Hashable, _Form]


class _Slot(NamedTuple):
    forms: dict[Hashable, _Form | Mismatch]
    own: Offer | None
    result: Pooled


class Exchange:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._numbers: dict[Offer, int] = {}
        self._pooled: dict[Hashable, Pooled] = {}

    def pool(self, offers: Mapping[_Key, Offer]) -> dict[_Key, Pooled]:
        """Every rank must call this. Each gets the result for all keys that any of them has offered."""
        transport, offers = self._transport, {key: offers[key] for key in sorted(offers, key=repr)}
        own = {key: self._listing(offer) for key, offer in offers.items()}
        shares_samples = transport.shards < transport.size
        layouts = transport.compare((transport.shard if shares_samples else None, own))
        if shares_samples and len(layouts) == 1:  # all have the same samples, and only the first may offer them
            layouts *= transport.size
        me = transport.rank if len(layouts) > 1 else 0
        results, slots = {}, []
        for key in dict.fromkeys(key for _, layout in layouts for key in layout):
            counting: dict[Hashable, tuple[int, _Listing]] = {}
            for rank, (shard, layout) in enumerate(layouts):
                if listing := layout.get(key):
                    counting.setdefault((rank,) if shard is None or listing.from_every_rank else shard, (rank, listing))
            listings = dict(counting.values())
            identity = (len(layouts), *((rank, listing.number) for rank, listing in listings.items()))
            if identity not in self._pooled:
                self._pooled[identity] = {}
                slots.append(
                    _Slot(_common_forms(listings), offers[key] if me in listings else None, self._pooled[identity])
                )
            results[key] = self._pooled[identity]
        if slots:
            self._reduce(slots)
            self._gather(slots)
        return results

    def _listing(self, offer: Offer) -> _Listing:
        forms = {
            name: _Form(how, tuple(value.shape), value.dtype)
            if isinstance(value, Tensor) and how != GATHER
            else _Form(how)
            for name, (how, value) in offer.fields.items()
        }
        return _Listing(self._numbers.setdefault(offer, len(self._numbers)), offer.from_every_rank, forms)

    def _reduce(self, slots: list[_Slot]) -> None:
        """Whole numbers, fractions, and then all maxima and minima as whole numbers that keep their order."""
        lanes: list[list[tuple[_Slot, Hashable, _Form]]] = [[], [], []]
        for slot in slots:
            for name, form in slot.forms.items():
                if isinstance(form, Mismatch):
                    slot.result[name] = form
                elif form.operation != GATHER:
                    lanes[form.dtype.is_floating_point if form.operation == "sum" else 2].append((slot, name, form))
        for lane, dtype, empty in zip(
            lanes, (torch.int64, torch.float64, torch.int64), (0, 0, ~_ALL_BUT_THE_SIGN), strict=True
        ):
            sizes = [math.prod(form.shape) for *_, form in lane]
            buffer = torch.full((sum(sizes) + 1,), empty, dtype=dtype, device=self._transport.device)
            for (slot, name, form), place in zip(lane, buffer[:-1].split(sizes) if lane else (), strict=True):
                if slot.own and name in slot.own.fields and isinstance(value := slot.own.fields[name].value, Tensor):
                    place.copy_((value if form.operation == "sum" else _ordered(value, form)).detach().reshape(-1))
            reduced = self._transport.reduce(buffer, is_sum=not empty)
            for (slot, name, form), place in zip(lane, reduced[:-1].split(sizes) if lane else (), strict=True):
                value = place if form.operation == "sum" else _unordered(place, form)
                dtype = torch.int64 if (form.operation, form.dtype) == ("sum", torch.bool) else form.dtype
                slot.result[name] = value.view(form.shape).to(dtype)

    def _gather(self, slots: list[_Slot]) -> None:
        wanted = [(s, name) for s in slots for name, form in s.forms.items() if form == _Form(GATHER)]
        own = {i: s.own.fields[name].value for i, (s, name) in enumerate(wanted) if s.own and name in s.own.fields}
        by_rank = self._transport.gather(own) if wanted else []
        for index, (slot, name) in enumerate(wanted):
            slot.result[name] = [(rank, values[index]) for rank, values in enumerate(by_rank) if index in values]


def alone(offer: Offer) -> Pooled:
    """What pooling would give if no other rank offered anything."""
    return {name: [(0, value)] if operation == GATHER else value for name, (operation, value) in offer.fields.items()}


def _common_forms(listings: Mapping[int, _Listing]) -> dict[Hashable, _Form | Mismatch]:
    by_name: dict[Hashable, dict[_Form, None]] = {}
    for listing in listings.values():
        for name, form in listing.forms.items():
            by_name.setdefault(name, {})[form] = None
    return {
        name: Mismatch(sorted(form.shape for form in forms))
        if len({form[:2] for form in forms}) > 1
        else next(iter(forms))._replace(dtype=functools.reduce(torch.promote_types, [form.dtype for form in forms]))
        for name, forms in by_name.items()
    }


def _ordered(value: Tensor, form: _Form) -> Tensor:
    """Whole numbers, of which the largest stands for the maximum or the minimum. A NaN beats all, as in torch."""
    numbers = _flipped(value.detach().double().view(torch.int64)) if form.dtype.is_floating_point else value.long()
    return (~numbers if form.operation == "min" else numbers).masked_fill(value.isnan(), _ALL_BUT_THE_SIGN)


def _unordered(numbers: Tensor, form: _Form) -> Tensor:
    numbers = ~numbers if form.operation == "min" else numbers
    return _flipped(numbers).view(torch.float64) if form.dtype.is_floating_point else numbers


def _flipped(bits: Tensor) -> Tensor:
    """The bits of floats sort like the floats, once those of negative ones are reversed."""
    return bits ^ ((bits >> 63) & _ALL_BUT_THE_SIGN)
