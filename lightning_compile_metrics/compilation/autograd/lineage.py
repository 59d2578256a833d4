"""What each output of a graph depends on. Eager autograd knows, and a compiled graph's single node does not."""

import re
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ..._compat import autograd

Edge = tuple[Node, int]
# The operations whose derivative is finite wherever their inputs are.
_SMOOTH = re.compile(
    r"(Add|R?[Ss]ub|Neg|Mul|(Add|Badd)?[BbMm]*m|Linear|Convolution|Embedding|Sum|Mean|Max|Min|Amax|Clamp\w*|Abs|Where"
    r"|MaskedFill|Cat|Stack|Split\w*|Unbind|(Unsafe)?View|Reshape\w*|T|Transpose|Permute|Expand|Repeat|(Uns|S)queeze"
    r"|Select|Slice|AsStrided|Index\w*|Gather|Clone|ToCopy|Alias|ConstantPadNd|Tanh|Sigmoid|(Leaky)?Relu|Gelu|Silu|Elu"
    r"|Softplus|(Log|Safe)?Softmax|NllLoss\w*|MseLoss|\w+(Layer|Batch|Group|Rms)Norm|\w*Dropout|\w*Pool\w*|Upsample\w*"
    r"|ScaledDotProduct\w+)Backward\d"
)


class Lineage:
    """Which inputs and other outputs each output of a graph is computed from.

    Sets are bit masks: first the inputs, then the outputs, then the operations that may have a pole.
    """

    def __init__(self, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        self._inputs, self._first_pole = len(inputs), len(inputs) + len(outputs)
        sources, results = _differentiable(inputs), _differentiable(outputs)
        memories = {autograd.memory_id(tensor) for tensor in sources.values()}
        self.computed = [place for place, out in results.items() if autograd.memory_id(out) not in memories]
        """The outputs that have a gradient and are no view of an input."""
        self.function_names = autograd.function_names(results[place] for place in self.computed)
        self._masks = _masks(sources, {place: results[place] for place in self.computed}, len(inputs), self._first_pole)
        self.bases = {
            place: other
            for place in self.computed
            for other in self.computed
            if results[other] is not results[place] and results[other] is autograd.base(results[place])
        }
        """The outputs that are views of another."""
        self.ancestors = {
            place: [other for other in self.computed if other != place and mask >> (len(inputs) + other) & 1]
            for place, mask in sorted(self._masks.items(), key=lambda item: (item[1].bit_count(), item[0]))
        }
        """For each output, the others that it is computed from. Those come earlier in this dict."""
        self.inner = {other for place, found in self.ancestors.items() for other in found if place not in self.bases}

    def reached_inputs(self, used: Iterable[int]) -> list[bool]:
        mask = self._of(used)
        return [bool(mask >> index & 1) for index in range(self._inputs)]

    def leaves_out(self, used: Iterable[int]) -> bool:
        """Whether a backward pass from these outputs passes some output by."""
        return self._of(used) != self._of(self.computed)

    def leaves_out_a_pole(self, used: Iterable[int]) -> bool:
        """Whether it passes by an operation, such as a root or a division, whose derivative can be infinite."""
        return self._of(used) >> self._first_pole != self._of(self.computed) >> self._first_pole

    def _of(self, places: Iterable[int]) -> int:
        return reduce(or_, (self._masks.get(place, 0) for place in places), 0)


def _differentiable(values: Sequence[object]) -> dict[int, Tensor]:
    return {place: value for place, value in enumerate(values) if isinstance(value, Tensor) and value.requires_grad}


def _edge(tensor: Tensor) -> Edge:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else get_gradient_edge(tensor)[:2]


def _masks(inputs: dict[int, Tensor], outputs: dict[int, Tensor], first_output: int, first_pole: int) -> dict[int, int]:
    ends = {_edge(tensor): 1 << index for index, tensor in inputs.items() if outputs}
    marks = {_edge(tensor): 1 << (first_output + place) for place, tensor in outputs.items()}
    below: dict[Node, int] = {}
    poles: dict[Edge, int] = {}

    def mask(edge: Edge) -> int:
        if edge in ends:
            return ends[edge]
        pole = 0 if _SMOOTH.fullmatch(edge[0].name()) else 1 << poles.setdefault(edge, first_pole + len(poles))
        return marks.get(edge, 0) | pole | below[edge[0]]

    waiting = [edge[0] for edge in marks]
    while waiting:
        node = waiting[-1]
        edges = [(child, number) for child, number in node.next_functions if child is not None]
        if missing := [edge[0] for edge in edges if edge not in ends and edge[0] not in below]:
            waiting += missing
        elif waiting.pop() not in below:
            below[node] = reduce(or_, map(mask, edges), 0)
    return {place: mask(_edge(tensor)) for place, tensor in outputs.items()}
