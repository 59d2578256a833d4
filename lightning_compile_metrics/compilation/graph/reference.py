"""The eager run of a graph in higher precision, which shows how much of an eager result is rounding error."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ..._compat.inductor import Runnable
from ..._devices import widest_float
from ..autograd.traced import RANDOM, Traced, example_of, is_custom, is_in_place, operation
from ..tensors import ForwardSettings, RandomState, bytes_of

_SAVED_TOGETHER = 4
"""An operation asks for its saved tensors in the order in which it saved them."""


def wider_than(dtype: torch.dtype, devices: Sequence[torch.device]) -> torch.dtype:
    """`dtype` itself, if the devices have nothing wider."""
    has_float64 = all(widest_float(device) == torch.float64 for device in devices)
    return torch.float64 if dtype.itemsize > 2 and has_float64 else torch.float32


def run(traced: Traced, module: fx.GraphModule, dtype: torch.dtype, *inputs: Any) -> Sequence[object]:
    """`module(*inputs)` in `dtype` or better."""
    interpreter = _Widening(module, dtype)
    changed = {index: interpreter.widened(inputs[index]) for index in (*traced.written, *traced.statistics)}
    with ExitStack() as stack:
        for kind in {value.device.type for value in inputs if isinstance(value, Tensor)}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        outputs = interpreter.run(*(changed.get(index, value) for index, value in enumerate(inputs)))
    for index, value in changed.items():
        inputs[index].data.copy_(value.data)
    return outputs


class _Widening(fx.Interpreter):
    """Casts each input where it is used, so that the parameters never exist twice as a whole."""

    def __init__(self, module: fx.GraphModule, dtype: torch.dtype) -> None:
        super().__init__(module)
        self._dtype = dtype

    def widened(self, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):  # a checkpointed block
            return _Widening(value, self._dtype).run
        if isinstance(value, Tensor):
            return value.to(self.widened(value.dtype))
        if isinstance(value, torch.dtype) and value.to_real().is_floating_point:
            return torch.promote_types(value, self._dtype)
        return value

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        cast, traced = self.widened, example_of(node)
        first = traced[0] if isinstance(traced, tuple) and traced else traced
        if _keeps_its_type(node) and isinstance(first, Tensor) and first.is_floating_point():
            cast = partial(_narrowed, first.dtype)
        arguments: Any = fx.node.map_aggregate(self.fetch_args_kwargs_from_env(node), cast)
        return self.widened(getattr(self, node.op)(node.target, *arguments))


def _keeps_its_type(node: fx.Node) -> bool:
    """The kernel for another type would draw different random numbers, and a custom operator may have none."""
    if operation(node) == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p", any(node.args[4:5])))
    return (bool(RANDOM.search(operation(node))) or is_custom(node)) and not is_in_place(node)


def _narrowed(dtype: torch.dtype, value: Any) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


class Window:
    """A forward that holds only `budget` bytes of saved tensors at a time, since higher precision doubles them.

    When the backward pass needs earlier tensors, the forward runs again, on new `inputs()`.
    """

    def __init__(
        self, forward: Runnable, inputs: Callable[[], Sequence[object]], settings: ForwardSettings, budget: int
    ) -> None:
        self._forward, self._inputs, self._settings, self._budget = forward, inputs, settings, budget
        self._random_state = RandomState(settings.devices)
        self._needed = float("inf")

    def __call__(self, *inputs: object) -> Sequence[object]:
        self._kept: dict[int, Tensor] = {}
        self._count = self._bytes = 0
        with self._settings.again(self._random_state), torch.autograd.graph.saved_tensors_hooks(self._pack, self._get):
            return self._forward(*inputs)

    def _pack(self, tensor: Tensor) -> int:
        self._count += 1
        if self._count < self._needed + _SAVED_TOGETHER:
            self._kept[self._count] = tensor.detach()
            self._bytes += bytes_of(tensor)
        while self._bytes > self._budget and (oldest := next(iter(self._kept))) < self._needed:
            self._bytes -= bytes_of(self._kept.pop(oldest))
        return self._count

    def _get(self, number: int) -> Tensor:
        if number not in self._kept:
            self._needed = number
            self(*self._inputs())
        return self._kept[number]
