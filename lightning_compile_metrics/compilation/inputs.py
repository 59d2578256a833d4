"""The inputs of compiled calls: which sizes vary, and what made a call need a new graph."""

import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._compat import dynamo


def leaves(
    values: Mapping[str, object] | list[object] | tuple[object, ...], prefix: str = "", depth: int = 3
) -> Iterator[tuple[str, object]]:
    for key, value in values.items() if isinstance(values, Mapping) else enumerate(values):
        name = f"{prefix}[{key!r}]" if prefix else str(key)
        if depth and not isinstance(value, Tensor) and isinstance(value, Mapping | list | tuple):
            yield from leaves(value, name, depth - 1)
        else:
            yield name, value


class VaryingSizes:
    """Makes the second graph general enough to be the last.

    torch generalises only the sizes that it has seen change, so varying lengths followed by a short last batch would
    take three graphs. Here the batch size is generalised along with the first size that changes.
    """

    def __init__(self) -> None:
        self._first: dict[str, torch.Size] = {}
        self._varying: dict[str, set[int]] = {}
        self._seen: set[tuple[object, ...]] = set()

    def mark(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        tensors = [(n, v) for n, v in (*leaves(args), *leaves(kwargs)) if type(v) is Tensor and v.ndim]
        kind = (torch.is_grad_enabled(), *[tensor.shape for _, tensor in tensors])
        if kind in self._seen:
            return
        self._seen.add(kind)
        for name, tensor in tensors:
            first = self._first.setdefault(name, tensor.shape)
            if len(first) == tensor.ndim and first != tensor.shape:
                self._varying.setdefault(name, set()).update(
                    d for d, size in enumerate(first) if size != tensor.shape[d]
                )
        if not self._varying:
            return
        for name, tensor in tensors:
            for dim in {0, *self._varying.get(name, ())}:
                if dim < tensor.ndim and tensor.shape[dim] > 1:
                    dynamo.maybe_mark_dynamic(tensor, dim)


class CompileSignature(NamedTuple):
    """What a graph was compiled for."""

    mode: str
    trainable: tuple[bool, ...]
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, str]

    @classmethod
    def of(
        cls, owner: nn.Module | None, args: tuple[object, ...], kwargs: dict[str, object], mode: str
    ) -> "CompileSignature":
        gradients = (
            "inference mode"
            if torch.is_inference_mode_enabled()
            else "gradients"
            if torch.is_grad_enabled()
            else "no gradients"
        )
        mode = mode or f"{'training' if owner is None or owner.training else 'evaluation'} with {gradients}"
        inputs = dict((*leaves(args), *leaves(kwargs)))
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        trainable = [*(owner.parameters() if owner is not None else ()), *tensors.values()]
        values = {name: _described(value) for name, value in inputs.items()}
        return cls(
            mode, tuple(t.requires_grad for t in trainable), {n: tuple(t.shape) for n, t in tensors.items()}, values
        )


class Cause(NamedTuple):
    """Why a call needed a new graph."""

    text: str
    kind: Literal["mode", "shape", "argument", "state"]


def cause_of_recompile(now: CompileSignature, earlier: list[CompileSignature], failed_guard: str) -> Cause:
    same_mode = [signature for signature in earlier if signature.mode == now.mode]
    if not same_mode:
        return Cause(f"first call in {now.mode}", "mode")
    last = same_mode[-1]
    for name in {**last.values, **now.values}:
        if all(signature.values.get(name) != now.values.get(name) for signature in same_mode):
            before, after = last.values.get(name, "nothing"), now.values.get(name, "nothing")
            return Cause(f"argument {name} changed from {before} to {after}", "argument")
    if all(signature.trainable != now.trainable for signature in same_mode):
        return Cause("different parameters or inputs require gradients", "mode")
    is_about_sizes = not failed_guard or bool(re.search("size|stride|shape|dynamic|dim_marking", failed_guard))
    resized = [name for name, shape in now.shapes.items() if last.shapes.get(name, shape) != shape]
    if is_about_sizes and resized and all(signature.shapes != now.shapes for signature in same_mode):
        name = resized[0]
        note = (
            ", and torch compiles a size of 1 separately" if 1 in set(now.shapes[name]) - set(last.shapes[name]) else ""
        )
        return Cause(f"argument {name} changed shape from {last.shapes[name]} to {now.shapes[name]}{note}", "shape")
    return Cause(_in_plain_words(failed_guard), "state")


def users_line(within_step: bool = False) -> str:
    """The nearest on the stack. With `within_step`, an empty text rather than the line that started the Trainer."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if within_step and ".loops." in frame.f_globals.get("__name__", ""):
            break
        if not dynamo.is_library_file(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "threading":
            return f"{frame.f_code.co_filename}:{line}"
    return "" if within_step else "unknown line"


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.ndim}-dimensional {str(value.dtype).removeprefix('torch.')} tensor"
    return repr(value)[:40] if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"


def _in_plain_words(guard: str) -> str:
    """From the likes of "0/1: self._modules['a'].n == 3  # x * self.n  # model.py:9 in forward"."""
    if not guard:
        return "a Python value or a size that the graph depends on has changed"
    condition, *comments = re.sub(r"^\W*\d+/\d+: ", "", guard.strip().splitlines()[0]).split("  #")
    condition = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", condition)
    place = next((match[0] for comment in comments if (match := re.search(r"[^\s/]+\.py:\d+", comment))), None)
    match = re.fullmatch(r"([\w.\[\]']+) == (.+)", condition.strip())
    text = f"`{match[1]}` is no longer {match[2]}" if match else f"this no longer holds: {condition.strip()[:160]}"
    return text + (f", read at {place}" if place else "")
