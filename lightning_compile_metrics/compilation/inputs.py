"""The inputs of compiled calls: their tensors, which sizes vary, and the line that makes the call."""

import inspect
import traceback
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._compat import dynamo


def tensors_in(value: object, name: str = "", depth: int = 5) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors within containers, each with its path."""
    if type(value) is Tensor and not value.is_nested:
        yield name, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{name}[{key!r}]", depth - 1)


class VaryingSizes:
    """Makes the second graph general enough to be the last, or the first if eager steps have shown what varies.

    torch generalises only the sizes that it has seen change, so varying lengths followed by a short last batch would
    take three graphs. Here the batch size is generalised along with the first size that changes.
    """

    def __init__(self) -> None:
        self.varying: dict[str, list[int]] = {}
        """The dimensions, by input."""
        self._first: dict[str, torch.Size] = {}
        self._marked: set[tuple[object, ...]] = set()

    def note(self, inputs: object) -> None:
        for name, tensor in tensors_in(inputs):
            first = self._first.setdefault(name, tensor.shape)
            if len(first) == tensor.ndim and first != tensor.shape:
                changed = [dim for dim, size in enumerate(first) if size != tensor.shape[dim]]
                self.varying[name] = sorted({*self.varying.get(name, ()), *changed})

    def mark(self, inputs: object) -> None:
        tensors = list(tensors_in(inputs))
        kind = (torch.is_grad_enabled(), *[tensor.shape for _, tensor in tensors])
        if kind in self._marked:
            return
        self._marked.add(kind)
        self.note(inputs)
        for name, tensor in tensors if self.varying else ():
            for dim in {0, *self.varying.get(name, ())}:
                if dim < tensor.ndim and tensor.shape[dim] > 1:
                    dynamo.maybe_mark_dynamic(tensor, dim)


def users_line(within_step: bool = False) -> str:
    """The nearest on the stack. With `within_step`, an empty text rather than the line that started the Trainer."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if within_step and ".loops." in frame.f_globals.get("__name__", ""):
            break
        if not dynamo.is_library_file(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "threading":
            return f"{frame.f_code.co_filename}:{line}"
    return "" if within_step else "unknown line"
