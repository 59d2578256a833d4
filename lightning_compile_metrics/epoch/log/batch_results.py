"""Which logged scalars are what a metric has returned."""

from collections import Counter

from torch import Tensor
from torchmetrics import Metric

from ...metrics.tracking.results import Origins
from ...routing.route import Route

_COMPARED_BATCHES = 8


class BatchResults:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self.by_identity: dict[Route, Metric] = {}
        self.times_logged: Counter[Route] = Counter()
        self._first: dict[Route, list[tuple[Tensor, list[tuple[Tensor, Metric]]]]] = {}
        """For the others, their first values, each with the results that metrics gave in that batch."""

    def note(self, route: Route, given: object, value: Tensor, is_padding: bool) -> None:
        self.times_logged[route] += not is_padding
        if (origin := self._origins.of(given)) is not None:
            self.by_identity[route] = origin
        elif self.times_logged[route] <= _COMPARED_BATCHES and not value.ndim:
            self._first.setdefault(route, []).append((value, self._origins.scalars()))

    def all(self) -> dict[Route, Metric]:
        """Also those that came through `.item()` or `.detach()`. Comparing their values waits for the device."""
        found = {}
        for route, batches in self._first.items():
            matches = [
                {id(metric) for own, metric in results if own.item() == value.item()} for value, results in batches
            ]
            for _, metric in batches[0][1]:
                if all(id(metric) in ids for ids in matches) and len({value.item() for value, _ in batches}) > 1:
                    found[route] = metric
        return found | self.by_identity
