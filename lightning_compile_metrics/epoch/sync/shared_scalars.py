"""The scalars whose epoch value covers all ranks: those logged with `sync_dist=True`, and those that are monitored."""

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor

from ..._compat import lightning
from ...routing.route import Route
from ..context import Context
from ..log.scalars import Scalars, Tally, pooled_value
from .exchange import Field, Offer, Pooled


class SharedScalars:
    def __init__(self, scalars: Scalars, context: Context, advised: set[str]) -> None:
        self._scalars, self._context = scalars, context
        self._advised = advised
        """The names for which it is settled whether Lightning's advice to sync them applies."""
        self._offered: dict[Route, Tally] | None = None
        self._synced_calls = 0
        self._pooled: dict[Route, tuple[Route, Tensor]] = {}

    def values(self) -> Iterator[tuple[Route, Tensor, str | None]]:
        """Each with how the ranks' values would make one, or None where they already have."""
        for route, tally in (self._scalars.stand_ins() | self._scalars.tallies()).items():
            is_awaited = tally.reduction.is_synced and self._context.transport.size > 1
            if not is_awaited and _wherever_shown(route) not in self._pooled:
                yield route, tally.value, "first" if route.rank_zero_only else tally.reduction.name
        yield from ((route, value, None) for route, value in self._pooled.values())

    def is_awaited(self) -> bool:
        """Whether a hook has logged a scalar with `sync_dist=True` since the last round."""
        return self._scalars.synced_calls > self._synced_calls and self._context.transport.size > 1

    def has_news(self, is_last_round: bool) -> bool:
        is_new = self._scalars.tallies() is not self._offered and bool(self._shared())
        return is_new or bool(is_last_round and self._unadvised())

    def offers(self, is_last_round: bool) -> dict[tuple[object, ...], Offer]:
        """All of them each time, since another rank may log one of them later than this one."""
        self._offered, self._synced_calls = self._scalars.tallies(), self._scalars.synced_calls
        offers: dict[tuple[object, ...], Offer] = {}
        for route, tally in self._shared().items():
            offer = offers["scalar", _wherever_shown(route)] = tally.offer()
            offer.fields["shown"] = Field("max", torch.tensor([route.prog_bar, route.logger]))
        for route, tally in self._unadvised().items() if is_last_round else ():
            offers["spread", route.name] = Offer({end: Field(end, tally.value) for end in ("min", "max")})
            self._advised.add(route.name)
        return offers

    def take_in(self, pooled: Mapping[tuple[object, ...], Pooled]) -> None:
        tallies = self._scalars.tallies()
        own_routes = {_wherever_shown(route): route for route in (*self._scalars.stand_ins(), *tallies)}
        for (kind, *rest), own in pooled.items():
            if kind == "scalar":
                key, (prog_bar, logger) = cast(Route, rest[0]), cast(Tensor, own["shown"]).tolist()
                route = own_routes.get(key) or key._replace(prog_bar=prog_bar, logger=logger)
                if (value := pooled_value(own, tallies.get(route))) is not None:
                    self._pooled[key] = (route, value)
            elif kind == "spread" and cast(Tensor, own["min"]) < cast(Tensor, own["max"]):
                lightning.advise_sync_dist(self._context.trainer, str(rest[0]))

    def _shared(self) -> dict[Route, Tally]:
        transport, monitored = self._context.transport, set(self._context.monitored())

        def is_shared(route: Route, tally: Tally) -> bool:
            is_monitored = route.is_among(monitored) and not (route.rank_zero_only and transport.rank)
            return tally.reduction.is_synced or is_monitored

        return {r: tally for r, tally in self._scalars.tallies().items() if transport.size > 1 and is_shared(r, tally)}

    def _unadvised(self) -> dict[Route, Tally]:
        """Syncing is advised only for a scalar that is seen to differ between the ranks."""
        shared = self._shared()
        tallies = self._scalars.tallies() if self._context.transport.size > 1 else {}
        return {r: t for r, t in tallies.items() if not (r in shared or r.rank_zero_only or r.name in self._advised)}


def _wherever_shown(route: Route) -> Route:
    """Ranks may differ in that, as with `prog_bar=trainer.is_global_zero`."""
    return route._replace(prog_bar=False, logger=False)
