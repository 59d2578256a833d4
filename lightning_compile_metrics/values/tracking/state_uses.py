"""Observes whether an `update` only adds to its states. If so, a batch's part of them can be had from a single run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from ..._compat import torchmetrics as compat

_MOVES = {"to", "detach", "clone", "float", "double", "long", "__getitem__"}
_ACCUMULATING: dict[compat.Reduction, set[str]] = {
    "sum": {"add", "add_", "__radd__", "index_add_", "scatter_add_", "addmm_", *_MOVES},
    "max": {"max", "maximum", *_MOVES},
    "min": {"min", "minimum", *_MOVES},
}
_DESCRIBING = {"__get__", "size", "dim", "numel", "__len__", "zeros_like", "new_zeros"}


class _ObservedList(list[object]):
    """A list state that notes whether `update` asks how much it holds."""

    was_read = False

    def __len__(self) -> int:
        self.was_read = True
        return super().__len__()


class StateUses(TorchFunctionMode):
    """Follows the sums, extremes and lists of some metrics through one update."""

    def __init__(self, accumulators: Sequence[tuple[Metric, Mapping[str, compat.Reduction]]]) -> None:
        super().__init__()
        self._accumulators = accumulators
        self._followed: dict[int, tuple[object, compat.Reduction]] = {}
        """Each state, and each tensor made by accumulating onto it. They are kept so that their ids stay taken."""
        self.only_accumulates = True

    def observe(self, stack: ExitStack) -> None:
        """From now until `stack` closes."""
        for node, reductions in self._accumulators:
            attributes = vars(node)
            for name in compat.defaults(node):
                state = attributes[name]
                if isinstance(state, list):
                    attributes[name] = _ObservedList(state)
                self._followed[id(attributes[name])] = (attributes[name], reductions.get(name))
                stack.callback(self._conclude, attributes, name, state)
        stack.enter_context(self)

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        operands = [part for arg in args for part in (arg if type(arg) in (list, tuple) else [arg])]  # type: ignore[attr-defined]
        for operand in operands:
            if id(operand) not in self._followed or name in _DESCRIBING:
                continue
            reduction = self._followed[id(operand)][1]
            if name == "__setitem__":  # the end of `state[index] += x`
                self.only_accumulates &= id(args[0]) in self._followed and id(args[2]) in self._followed
            elif name in _ACCUMULATING.get(reduction, ()) and isinstance(result, Tensor):
                self._followed[id(result)] = (result, reduction)
            else:
                self.only_accumulates = False
        return result

    def _conclude(self, attributes: dict[str, Any], name: str, earlier: Any) -> None:
        state = attributes[name]
        self.only_accumulates &= id(state) in self._followed and not getattr(state, "was_read", False)
        if isinstance(state, _ObservedList):
            earlier[:] = state
            attributes[name] = earlier
