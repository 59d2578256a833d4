"""Splits an optimizer's parameters into equal rounds and a rest, so that two small graphs serve a deep model."""

from torch import Tensor

from ..._compat.optim import Group
from ..tensors import bytes_of, is_large

Round = dict[int, list[Tensor]]
"""Parameters by the index of their group."""
_CONSTANTS = ("weight_decay", "eps", "amsgrad", "maximize", "nesterov")
"""What commonly differs between groups and is compiled in."""


def dominant_parameter(weights: list[list[Tensor]]) -> Tensor | None:
    """A large parameter that is most of the model. Verifying its graph would multiply the job's memory."""
    everything = [weight for members in weights for weight in members]
    largest = max(everything, key=bytes_of, default=None)
    return largest if is_large(largest) and 2 * bytes_of(largest) > sum(map(bytes_of, everything)) else None


def rounds_of(weights: list[list[Tensor]], groups: list[Group], left_out: Tensor | None = None) -> list[Round]:
    """Deal out the parameters of each kind evenly, and put what is left over into a last round."""
    kinds: dict[object, list[tuple[int, Tensor]]] = {}
    for index, group in enumerate(groups):
        constants = repr([group.get(key) for key in _CONSTANTS])
        for weight in weights[index]:
            kind = constants, weight.shape, weight.stride(), weight.dtype, weight.device
            if weight is not left_out:
                kinds.setdefault(kind, []).append((index, weight))
    counts = [len(members) for members in kinds.values()]
    if not counts:
        return []
    # The number of rounds that leaves the fewest parameters in the two graphs: for a transformer, its depth.
    number = min(range(1, max(counts) + 1), key=lambda n: sum(sum(divmod(count, n)) for count in counts))
    rounds: list[Round] = [{} for _ in range(number + 1)]
    for members in kinds.values():
        size = len(members) // number
        for place, (index, weight) in enumerate(members):
            rounds[place // size if place < size * number else number].setdefault(index, []).append(weight)
    return [members for members in rounds if members]
