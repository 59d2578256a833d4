"""The plain scalars of one stage, with Lightning's arithmetic. A vector is kept as one tensor until it is read."""

import numbers
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ...routing.route import Reduction, Route
from ..sync.exchange import GATHER, Field, Offer, Pooled

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean": torch.add,
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}

Names = dict[str, int] | None
"""A vector's scalars by name, each with its index. None for a scalar."""


class Tally(NamedTuple):
    """What has been accumulated for one scalar: for a mean, the sum of value times batch size."""

    reduction: Reduction
    total: Tensor
    weight: Tensor | int

    @property
    def value(self) -> Tensor:
        return self.total / self.weight if self.reduction.name == "mean" else self.total

    def plus(self, other: "Tally | None") -> "Tally":
        if other is None:
            return self
        total = _COMBINE[self.reduction.name](other.total.to(self.total.device), self.total)
        return Tally(self.reduction, total, other.weight + self.weight)

    def offer(self) -> Offer:
        if self.reduction.group is not None:
            return Offer({"tally": Field(GATHER, self._replace(reduction=self.reduction[:2]))}, from_every_rank=True)  # type: ignore[arg-type]
        operation = "sum" if self.reduction.name == "mean" else self.reduction.name
        weight = {"weight": Field("sum", torch.as_tensor(self.weight))} if self.reduction.name == "mean" else {}
        return Offer({"total": Field(operation, self.total), **weight})  # type: ignore[dict-item]


def pooled_value(pooled: Pooled, own: Tally | None) -> Tensor | None:
    """None for a scalar of a process group, on a rank that has not logged it."""
    if "tally" not in pooled:
        total = cast(Tensor, pooled["total"])
        return (total / cast(Tensor, pooled["weight"])).to(total.dtype) if "weight" in pooled else total
    if own is None or own.reduction.group is None:
        return None
    ranks, whole = dist.get_process_group_ranks(cast(dist.ProcessGroup, own.reduction.group)), None
    for rank, tally in cast(list[tuple[int, Tally]], pooled["tally"]):
        whole = tally._replace(reduction=own.reduction).plus(whole) if rank in ranks else whole
    return whole and whole.value


@dataclass(slots=True)
class _Series:
    route: Route
    reduction: Reduction
    names: Names
    is_padding: bool
    total: Tensor
    weight: Tensor | int


class Scalars:
    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}
        self._carried: dict[Route, Tally] = {}
        self._tallies: dict[Route, Tally] | None = None
        self.synced_calls = 0
        self.latest: dict[Route, tuple[Tensor, Names, Reduction]] = {}
        """The step values. As in Lightning, each stays until it is logged again."""

    def add(
        self, route: Route, reduction: Reduction, value: Tensor, names: Names, weight: Tensor | int, is_padding: bool
    ) -> None:
        """For the epoch's value. Neither tensor is kept."""
        key = (route, is_padding) if names is None else (route, is_padding, len(value), *names.items())
        amount = value * weight if reduction.name == "mean" else value
        if (series := self._series.get(key)) is None:
            self._series[key] = _Series(route, reduction, names, is_padding, amount.clone(), weight + 0)
        else:
            series.total = _COMBINE[reduction.name](
                series.total.to(amount.device, non_blocking=not amount.is_cpu), amount
            )
            series.weight = series.weight + weight
        self._tallies = None
        self.synced_calls += reduction.is_synced

    def carry_in(self, route: Route, tally: Tally) -> None:
        """From before a resume."""
        self._carried[route], self._tallies = tally.plus(self._carried.get(route)), None

    def tallies(self) -> dict[Route, Tally]:
        """One for each scalar, under a route with its own name. They stay the same objects until more is logged."""
        if self._tallies is None:
            logged = list(self._each(is_padding=False))
            again = {route for route, _ in logged if not route.in_batch}  # a resume repeats the start hooks
            self._tallies = tallies = {route: tally for route, tally in self._carried.items() if route not in again}
            for route, tally in logged:
                tallies[route] = tally.plus(tallies.get(route))
            for route, tally in list(tallies.items()):
                if whole := route.over_all_sets():
                    tallies[whole] = tally.plus(tallies.get(whole))
        return self._tallies

    def stand_ins(self) -> dict[Route, Tally]:
        """For the scalars that this rank has logged on padding alone. They count nowhere, but can be read."""
        found = dict(self._each(is_padding=True))
        found |= {whole: tally for route, tally in found.items() if (whole := route.over_all_sets())}
        return {route: tally for route, tally in found.items() if route not in self.tallies()}

    def names(self) -> dict[Route, list[str]]:
        """The scalars that each route has given so far."""
        pairs = [(own.route, own.names) for own in self._series.values()]
        pairs += [(route, names) for route, (_, names, _) in self.latest.items()]
        return {route: list(names or [route.name]) for route, names in pairs}

    def mean_of(self, route: Route) -> Tensor | None:
        """This rank's epoch value of a scalar or a vector, if that is a mean of its batches."""
        found = [own for own in self._series.values() if own.route == route and not own.is_padding]
        is_mean = len(found) == 1 and found[0].reduction.name == "mean" and route not in self._carried
        return found[0].total / found[0].weight if is_mean else None

    def _each(self, is_padding: bool) -> Iterator[tuple[Route, Tally]]:
        for series in self._series.values():
            for name, total in (
                named(series.route.name, series.total, series.names) if series.is_padding == is_padding else ()
            ):
                yield series.route._replace(name=name), Tally(series.reduction, total, series.weight)


def named(name: str, value: Tensor, names: Names) -> Iterator[tuple[str, Tensor]]:
    if names is None:
        return iter([(name, value)])
    entries = value.unbind()
    return ((own, entries[index]) for own, index in names.items())


def as_logged(value: Tensor | numbers.Number, device: torch.device) -> Tensor:
    """In the dtype that Lightning gives it. `torch.tensor` would wait for the device, and `torch.full` does not."""
    dtype = torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32
    if not isinstance(value, Tensor):
        return torch.full((), float(value), dtype=dtype, device=device)  # type: ignore[arg-type]
    value = value.detach() if value.requires_grad else value
    return value if value.dtype in (torch.float32, torch.float64) else value.to(dtype)
