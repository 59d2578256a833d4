"""The plain scalars of one stage, with Lightning's arithmetic. A vector is kept as one tensor until it is read."""

import numbers
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat import lightning
from ..kernels.increments import EXTREMES
from ..routing.route import Reduction, Route

EntryNames = dict[str, int] | None
"""A vector's scalars by name, each with its index. None for a scalar."""


class Tally(NamedTuple):
    """What has been accumulated for a scalar or a vector. For a mean, `total` is the sum of value times batch size."""

    reduction: Reduction
    total: Tensor
    weight: Tensor | int

    @property
    def value(self) -> Tensor:
        return self.total / self.weight if self.reduction.name == "mean" else self.total

    def plus(self, earlier: "Tally | None") -> "Tally":
        if earlier is None:
            return self
        total = earlier.total.to(self.total.device, non_blocking=not self.total.is_cpu)
        combine = EXTREMES.get(self.reduction.name, torch.add)
        return Tally(self.reduction, combine(total, self.total), earlier.weight + self.weight)


class _Series(NamedTuple):
    route: Route
    names: EntryNames
    is_padding: bool
    tally: Tally


class Scalars:
    """Accumulates logged scalars and vectors for the epoch, and keeps their latest step values."""

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}
        self._restored: dict[Route, Tally] = {}
        self._tallies: dict[Route, Tally] | None = {}
        self.awaits_sync = False
        """Whether a scalar has been logged with `sync_dist=True` since the ranks last reduced them."""
        self.latest: dict[Route, tuple[Tensor, EntryNames, Reduction]] = {}
        """The step values. As in Lightning, each stays until it is logged again."""

    def add(
        self,
        route: Route,
        reduction: Reduction,
        value: Tensor,
        names: EntryNames,
        weight: Tensor | int,
        is_padding: bool,
    ) -> None:
        """Count a value towards the epoch. Neither tensor is kept."""
        key = (route, is_padding) if names is None else (route, is_padding, len(value), *names.items())
        tally = Tally(reduction, value * weight if reduction.name == "mean" else value.clone(), weight + 0)
        series = self._series.get(key)
        self._series[key] = _Series(route, names, is_padding, tally.plus(series.tally) if series else tally)
        self._tallies = None
        self.awaits_sync |= reduction.is_synced

    def restore(self, route: Route, tally: Tally) -> None:
        """Add what was accumulated before a resume."""
        self._restored[route], self._tallies = tally.plus(self._restored.get(route)), None

    def tallies(self) -> dict[Route, Tally]:
        """One for each scalar, under a route with its own name. It is the same dict until more is logged."""
        if self._tallies is None:
            self._tallies = self._added_to(dict(self._restored), is_padding=False)
        return self._tallies

    def readable(self) -> dict[Route, Tally]:
        """Also the scalars that this rank has logged on padding alone. They count nowhere, but can be read."""
        return self._added_to({}, is_padding=True) | self.tallies()

    def names(self) -> dict[Route, list[str]]:
        """The scalars that each route has given so far."""
        pairs = [(series.route, series.names) for series in self._series.values()]
        pairs += [(route, names) for route, (_, names, _) in self.latest.items()]
        return {route: list(names or [route.name]) for route, names in pairs}

    def mean_of(self, route: Route) -> Tensor | None:
        """This rank's epoch value of a scalar or a vector, if that is a mean of its batches."""
        found = [series.tally for series in self._series.values() if series.route == route and not series.is_padding]
        is_mean = len(found) == 1 and found[0].reduction.name == "mean" and route not in self._restored
        return found[0].value if is_mean else None

    def _added_to(self, tallies: dict[Route, Tally], is_padding: bool) -> dict[Route, Tally]:
        """Add the entries of each series, and then the values over all named dataloaders."""
        for logged, names, from_padding, whole_tally in self._series.values():
            if from_padding != is_padding:
                continue
            for name, total in named(logged.name, whole_tally.total, names).items():
                route = logged._replace(name=name) if names else logged
                earlier = tallies.get(route)
                if earlier and earlier is self._restored.get(route) and not route.in_batch:
                    earlier = None  # a resume runs the start hooks again
                tallies[route] = Tally(whole_tally.reduction, total, whole_tally.weight).plus(earlier)
        for route, tally in list(tallies.items()):
            if route.set_name is not None and (whole := route.over_all_sets()):
                tallies[whole] = tally.plus(tallies.get(whole))
        return tallies


def named(name: str, value: Tensor, names: EntryNames) -> dict[str, Tensor]:
    """A scalar under its name, or a vector's entries under theirs."""
    if names is None:
        return {name: value}
    entries = value.unbind()
    return {entry: entries[index] for entry, index in names.items()}


def as_logged(value: Tensor | numbers.Number, trainer: lightning.Trainer) -> Tensor:
    """The value in the dtype that Lightning gives it."""
    if isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64):
        return value.detach() if value.requires_grad else value
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    if isinstance(value, Tensor):
        return value.detach().to(dtype)
    # `torch.tensor` would cause a host-device sync.
    return torch.full((), float(value), dtype=dtype, device=trainer.lightning_module.device)  # type: ignore[arg-type]
