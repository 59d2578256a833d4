"""The scalars whose epoch value covers all ranks: those logged with `sync_dist=True`, and monitored ones of steps."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch

from ..._compat import lightning
from ..log.scalars import Tally
from ..log.stage_log import StageLog
from ..routing.route import Reduction, Route
from .epoch_end import PublishedScalar
from .exchange import Payload, Reduced


class SharedScalars:
    """Reduces one stage's scalars across ranks.

    Lightning advises `sync_dist=True` for every other scalar. Here that advice comes only if the ranks' values differ.
    """

    def __init__(self, log: StageLog, monitored: Collection[str]) -> None:
        self._log, self._monitored, self._compared = log, monitored, log.parts.compared_scalars
        self._tallies: dict[Route, Tally] = {}
        self._payloads: dict[Hashable, Payload] = {}
        self._reduced: dict[Route, tuple[Route, Tally]] = {}

    def payloads(self) -> dict[Hashable, Payload]:
        """All of them in every round, since another rank may log one of them later than this one."""
        self._log.scalars.awaits_sync = False
        if (tallies := self._log.scalars.tallies()) is not self._tallies:
            self._tallies = tallies
            for route, tally in tallies.items():
                is_pooled = self._log.rank_reduction(route, tally.reduction) == tally.reduction.name
                if tally.reduction.is_synced or (is_pooled and route.is_among(self._monitored)):
                    self._payloads["scalar", _wherever_shown(route)] = _payload(route, tally)
                elif not route.rank_zero_only and route.name not in self._compared:
                    self._compared.add(route.name)
                    self._payloads["range", route.name] = Payload({end: (end, tally.value) for end in ("min", "max")})
        return dict(self._payloads)

    def receive(self, results: Mapping[Any, Reduced]) -> None:
        for key, fields in results.items():
            if key[0] == "scalar":
                prog_bar, logger = fields["shown"].bool().tolist()
                reduction = Reduction("mean" if "weight" in fields else "sum", True)
                tally = Tally(reduction, fields["total"], fields.get("weight", 1))
                self._reduced[key[1]] = (key[1]._replace(prog_bar=prog_bar, logger=logger), tally)
            elif key[0] == "range" and fields["min"] < fields["max"]:
                lightning.advise_sync_dist(self._log.trainer, key[1])

    def published(self, local: list[PublishedScalar]) -> list[PublishedScalar]:
        """The reduced values in place of this rank's. A synced scalar has no value before its round."""
        reduced, found = dict(self._reduced), []
        for route, tally, reduction in local:
            if (key := _wherever_shown(route)) in reduced:
                reduced[key] = (route, reduced[key][1])
            elif not tally.reduction.is_synced:
                found.append((route, tally, reduction))
        return found + [(route, tally, None) for route, tally in reduced.values()]


def _payload(route: Route, tally: Tally) -> Payload:
    fields = {"shown": ("sum", torch.tensor([route.prog_bar, route.logger]))}
    if tally.reduction.name == "mean":
        fields |= {"total": ("sum", tally.total), "weight": ("sum", torch.as_tensor(tally.weight))}
    else:
        fields["total"] = (tally.reduction.name, tally.total)
    return Payload(fields, tally.reduction.group)


def _wherever_shown(route: Route) -> Route:
    """Ranks may differ in where they show a value, as with `prog_bar=trainer.is_global_zero`."""
    return route._replace(prog_bar=False, logger=False)
