"""Compares a compiled call with the user's own Python, which shows a trace that is wrong or has gone stale."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._compat import autograd
from ..._devices import ran_out
from ..._messages import summary
from ..autograd.traced import Traced
from ..session import Step
from ..tensors import RandomState
from . import comparison, reference
from .comparison import Digest
from .record import CallRecord, StandIn
from .undo import Undo

# These keep all comparisons under 1% of a job of 1,000 steps, however short its epochs are.
_FREE_CHECKS, _STEPS_PER_EXTRA_CHECK = 16, 200
_EARLY = 8
"""After this step, a comparison on an accelerator waits for a step that syncs with the host anyway."""
_DEPTH = 5


class Schedule:
    """The steps in which a target is compared in one mode: its steps 0, 2, 4, 8 and so on, and each epoch's first."""

    def __init__(self) -> None:
        self._step: Step | None = None
        self._steps, self._checks, self._last_checked = -1, 0, 0

    def enter(self, step: Step | None) -> bool:
        """Count the step if it is new, and say whether its calls are compared."""
        if step is not None and step is not self._step:
            self._step = step
            self._steps += 1
            has_budget = self._checks < _FREE_CHECKS + self._steps // _STEPS_PER_EXTRA_CHECK
            has_doubled = self._steps >= max(2, 2 * self._last_checked) and (step.may_sync or self._steps <= _EARLY)
            if not self._steps or has_doubled or (step.is_first_of_epoch and has_budget):
                self._checks += 1
                self._last_checked = self._steps
        return self._last_checked == self._steps


def difference_from_python(
    call: CallRecord, result: object, run: Callable[[CallRecord], object], python: Callable[[], object]
) -> str | None:
    """How `result` differs from what `python` returns in the state before the call. No run here leaves a trace.

    Args:
        run: Makes the compiled call again.
    """
    settings = call.runs[0].settings
    written = {name: tensor for run in call.runs for name, tensor in run.written.items()}
    devices = tuple({device for run in call.runs for device in run.settings.devices})
    dtype = comparison.coarsest(run.dtype for run in call.runs)
    after = Undo([tensor for run in call.runs for tensor in run.undo.copies], devices)

    def repeated(stand_in: StandIn) -> dict[str, Digest]:
        call.undo()
        with autograd.dropping_saved_tensors():
            return _digests(run(CallRecord(stand_in=stand_in)), written)

    def in_python(mode: AbstractContextManager[object]) -> dict[str, Digest]:
        call.undo()
        with settings.again(), autograd.dropping_saved_tensors(), mode:
            expected = python()
        return _digests(expected, written)

    def as_traced(mode: AbstractContextManager[object], traced: Traced, inputs: Sequence[object]) -> Sequence[object]:
        with mode:
            return traced.original(*inputs)

    def in_higher_precision(traced: Traced, inputs: Sequence[object]) -> Sequence[object]:
        return reference.run(traced, traced.original, reference.wider_than(dtype, devices), *inputs)

    try:
        compiled = _digests(result, written)
        if not comparison.differences(compiled, in_python(nullcontext()), dtype, {}):
            return None
        # Rounding or different random numbers may be the cause. The traced graph can be compared with both sides.
        traced = repeated(partial(as_traced, nullcontext()))
        rounding = comparison.rounding_errors(traced, repeated(in_higher_precision))
        mode = _WithoutDropout(devices)
        found = comparison.differences(repeated(partial(as_traced, mode)), in_python(mode), dtype, rounding)
        found |= comparison.differences(compiled, traced, dtype, rounding)
        certain = {name: difference for name, difference in found.items() if not difference.may_be_chance}
        return comparison.described(certain) if certain else None
    except Exception as error:
        return None if ran_out(error) else f"running that code raises {summary(error)}"
    finally:
        after.restore()


class _WithoutDropout(TorchFunctionMode):
    """Dropout scales by its rate instead of drawing a mask, and other operations all draw from one random state.

    transformers leaves out an attention mask of ones, except when traced. CUDA then picks another kernel, which draws
    different numbers, and a different amount of them.
    """

    def __init__(self, devices: tuple[torch.device, ...]) -> None:
        self._random_state = RandomState(devices)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and "training" in kwargs:
            return args[0] * (1 - kwargs["p"]) if kwargs["training"] else args[0]
        if name == "scaled_dot_product_attention":
            kwargs.update(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
            rate = kwargs.pop("dropout_p", 0)
            return func(*args[:3], **kwargs) * (1 - rate)
        self._random_state.restore()
        return func(*args, **kwargs)


def _digests(result: object, written: Mapping[str, Tensor]) -> dict[str, Digest]:
    leaves = (*_leaves("the result", result), *written.items())
    return {name: comparison.digest_output(value) for name, value in leaves}


def _leaves(name: str, value: object, depth: int = _DEPTH) -> Iterator[tuple[str, object]]:
    """The tensors and numbers in containers, and in objects such as a distribution or a cache."""
    if isinstance(value, float):
        yield name, torch.tensor(value, dtype=torch.float64, device="cpu")
    elif isinstance(value, Tensor | int):
        yield name, value
    elif depth and isinstance(value, Mapping | list | tuple):
        yield f"the length of {name}", len(value)
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}[{key!r}]", item, depth - 1)
    elif depth and not isinstance(value, nn.Module):
        for key, item in getattr(value, "__dict__", {}).items():
            if not isinstance(item, int):  # a flag may well say whether it was made in compiled code
                yield from _leaves(f"{name}.{key}", item, depth - 1)
