"""Compares a compiled call with the user's own Python, which shows a trace that is wrong or has gone stale."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..._messages import summary
from ..session import Step
from . import comparison, memory
from .comparison import Digest
from .record import CallRecord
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
        self.first_unchecked: int | None = None
        """The number of the first step since the last comparison."""

    def is_due(self, step: Step | None) -> bool:
        if step is not None and step is not self._step:
            self._step = step
            self._steps += 1
            if self.first_unchecked is None:
                self.first_unchecked = step.number
            has_budget = self._checks < _FREE_CHECKS + self._steps // _STEPS_PER_EXTRA_CHECK
            has_doubled = self._steps >= max(2, 2 * self._last_checked) and (step.may_sync or self._steps <= _EARLY)
            if not self._steps or has_doubled or (step.is_first_of_epoch and has_budget):
                self._checks += 1
                self._last_checked = self._steps
        return self._last_checked == self._steps


def difference_from_python(call: CallRecord, result: object, python: Callable[[], object]) -> str | None:
    """How `result` differs from what `python` returns in the state before the call. That run leaves no trace."""
    settings = call.runs[0].settings
    written = {name: tensor for run in call.runs for name, tensor in run.written.items()}
    devices = tuple({device for run in call.runs for device in run.settings.devices})
    after = Undo([tensor for run in call.runs for tensor in run.undo.copies], devices)
    try:
        compiled = _digests(result, written)
        call.undo()
        # No backward pass follows, so it keeps no activations.
        with settings.again(), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            try:
                expected = python()
            except Exception as error:
                return None if memory.ran_out(error) else f"the Python code raises {summary(error)}"
        eager = {name: value for name, value in _digests(expected, written).items() if name in compiled}
        verifiers = [run.verifier for run in call.runs if run.verifier]
        found = comparison.differences(eager, compiled, comparison.coarsest(entry.dtype for entry in verifiers))
        if found:
            call.undo()
            share = sum(verifier.sensitivity() for verifier in verifiers)
            found = {name: entry for name, entry in found.items() if not entry.is_rounding(share * entry.size)}
        return comparison.described(found) if found else None
    except (RuntimeError, MemoryError):  # memory ran out, or a tensor subclass lacks an operation
        return None
    finally:
        after.restore()


def _digests(result: object, written: Mapping[str, Tensor]) -> dict[str, Digest]:
    return {name: comparison.digest(value) for name, value in (*_leaves("the result", result), *written.items())}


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
