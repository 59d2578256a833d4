"""Finds out which logged scalars are results that a metric has returned."""

import functools
from collections import Counter

from torch import Tensor
from torchmetrics import Metric

from ..._compat import torchmetrics as compat
from ..routing.route import Route
from ..tracking.results import Origins

_COMPARED_BATCHES = 8


class BatchResults:
    """Traces logged scalars back to metrics: by identity, or else by comparing the values of the first batches."""

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self.by_identity: dict[Route, Metric] = {}
        self.computed: set[Route] = set()
        """The routes in `by_identity` whose value was not what a call of the metric has returned."""
        self.times_logged: Counter[Route] = Counter()
        self._first: dict[Route, list[tuple[Tensor, list[tuple[Tensor, Metric]]]]] = {}
        """A key's first values, each with the results that metrics had given in that batch."""

    def note(self, route: Route, given: object, value: Tensor, is_padding: bool) -> None:
        count = self.times_logged[route] = self.times_logged[route] + (not is_padding)
        if (origin := self._origins.of(given)) is not None:
            self.by_identity[route] = origin
            if given is not vars(origin)[compat.FORWARD_CACHE]:
                self.computed.add(route)
        elif count <= _COMPARED_BATCHES and (results := self._origins.scalars()):
            self._first.setdefault(route, []).append((value, results))

    def sources(self) -> dict[Route, tuple[Metric, slice]]:
        """Each key's metric, and the key's entries that are known to come from it. This causes a host-device sync.

        Comparing values finds what went through `.item()`, an index, a dict or a wrapper.
        """
        found, numbers_of = {}, functools.cache(lambda result: set(numbers_in(result)))
        for route, batches in self._first.items():
            for entry, series in enumerate(zip(*(numbers_in(value) for value, _ in batches), strict=False)):
                if route in found or (route.in_batch and len(set(series)) == 1):  # a constant matches by chance
                    continue
                candidates = {id(metric): metric for _, metric in reversed(batches[0][1])}
                for number, (_, results) in zip(series, batches, strict=True):
                    matching = {id(metric) for result, metric in results if number in numbers_of(result)}
                    candidates = {key: candidates[key] for key in candidates if key in matching}
                if candidates:  # of several with that value, the one that gave it last
                    found[route] = (next(iter(candidates.values())), slice(entry, entry + 1))
        return found | {route: (metric, slice(None)) for route, metric in self.by_identity.items()}


def numbers_in(result: object) -> list[float]:
    """The numbers of a tensor, or of the tensors in a dict."""
    parts = result.values() if isinstance(result, dict) else [result]
    return [float(number) for part in parts if isinstance(part, Tensor) for number in part.flatten().tolist()]
