"""Adam and AdamW with their scalars worked out beforehand.

Compiled, the stock step takes two powers again for every few elements of a weight, which triples its time on a CPU.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from ..._compat import optim
from ..._compat.optim import Group, State
from ..call import CompiledCall, Way
from ..graph.graph import Graph
from .rounds import Round


class _Shortcut(NamedTuple):
    key: object
    graph: Graph
    places: list[int]
    """Where the graph's inputs are among the round's tensors."""


def suits(optimizer: Optimizer) -> bool:
    """Scalars that are kept on a device could not be read without waiting for it."""
    return isinstance(optimizer, Adam) and not any(
        group["capturable"] or any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        for group in optimizer.param_groups
    )


class AdamRounds:
    """Dynamo's guards would cost a round as much as its arithmetic, so a round with the same tensors goes past them."""

    def __init__(self, call: CompiledCall) -> None:
        self._call = call
        self._shortcuts: dict[int, _Shortcut] = {}

    def step(self, rounds: Sequence[Round], groups: Sequence[Group], state: Mapping[Tensor, State]) -> None:
        tables: dict[object, Tensor] = {}
        for number, members in enumerate(rounds):
            weights = [weight for own in members.values() for weight in own]
            indices = [index for index, own in members.items() for _ in own]
            states = [state[weight] for weight in weights]
            optim.count_step(steps := [own["step"] for own in states])
            keys, first = tuple(zip(indices, map(Tensor.item, steps), strict=True)), weights[0]
            if (kind := (keys, first.device, first.dtype)) not in tables:
                tables[kind] = _table(keys, groups, first)
            means, squares = [own["exp_avg"] for own in states], [own["exp_avg_sq"] for own in states]
            pairs = zip(states, indices, strict=True)
            maxima = [own["max_exp_avg_sq"] if groups[index]["amsgrad"] else None for own, index in pairs]
            self._run(number, tables[kind], [weight.grad for weight in weights], weights, means, squares, maxima)

    def _run(self, number: int, table: Tensor, gradients: Sequence[Tensor | None], *lasting: Sequence[object]) -> None:
        call, others = self._call, [value for values in lasting for value in values]
        given = [table, *gradients, *others]
        layouts = [(g.shape, g.stride(), g.dtype, g.device) for g in gradients if g is not None]
        key, shortcut = (list(map(id, others)), layouts), self._shortcuts.get(number)
        if shortcut is not None and shortcut.key == key:
            return call.repeat(shortcut.graph, [given[place] for place in shortcut.places])
        if call.way is not Way.COMPILED:  # an earlier round has failed to compile
            return update(table, gradients, *lasting)  # type: ignore[arg-type]
        before = call.timing.graphs_run
        call.run(update, table, (gradients, *lasting), {}, f"a set of {len(gradients)} weights")
        ran = [graph for graph, runs in call.timing.graphs_run.items() if runs != before.get(graph)]
        places = {id(value): place for place, value in enumerate(given)}
        if len(ran) == 1 and not call.report.graph_breaks and places.keys() >= set(ran[0].last_inputs):
            self._shortcuts[number] = _Shortcut(key, ran[0], [places[identity] for identity in ran[0].last_inputs])


def update(
    table: Tensor,
    gradients: list[Tensor],
    weights: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    maxima: list[Tensor | None],
) -> None:
    for row, raw, weight, mean, square, maximum in zip(table, gradients, weights, means, squares, maxima, strict=True):
        sign, penalty, shrink, rest1, beta2, rest2, correction, eps, size = row.unbind()
        gradient = sign * raw + torch.where(penalty != 0, penalty * weight, 0)  # a weight may hold -inf
        mean.add_((gradient - mean) * rest1)
        square.copy_(square * beta2 + gradient * gradient * rest2)
        scale = square if maximum is None else maximum.copy_(torch.maximum(maximum, square))
        weight.copy_(weight * shrink - size * mean / (scale.sqrt() * correction + eps))


def _table(keys: Sequence[tuple[int, float]], groups: Sequence[Group], like: Tensor) -> Tensor:
    """A row for each pair of a group's index and a step."""
    rows = {key: _scalars(groups[key[0]], key[1]) for key in set(keys)}
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.tensor([rows[key] for key in keys], dtype=dtype, device="cpu").to(like.device, non_blocking=True)


def _scalars(group: Group, step: float) -> tuple[float, ...]:
    (beta1, beta2), rate, decay = group["betas"], group["lr"], group["weight_decay"]
    penalty, shrink = (0.0, 1 - rate * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    sign, correction, size = -1.0 if group["maximize"] else 1.0, (1 - beta2**step) ** -0.5, rate / (1 - beta1**step)
    return sign, penalty, shrink, 1 - beta1, beta2, 1 - beta2, correction, group["eps"], size
