"""The account of a compiled call's graph breaks and recompiles. The cause of a recompile is torch's failed guard."""

import re
from itertools import islice
from typing import Literal, NamedTuple

import torch

from ..._compat.compiling import FailedGuards
from ..._compat.dynamo import GraphBreak
from ...options import Options
from ..inputs import tensors_in, users_line
from .report import TargetReport

_OTHER_MODE = re.compile(r"GLOBAL_STATE|requires_grad|dispatch key|\.training\b")
_OTHER_SHAPE = re.compile(r"(size|stride)( mismatch|\(\))|_dynamo_\w*dynamic|dim_marking")


class Cause(NamedTuple):
    """Why a call needed a new graph."""

    kind: Literal["mode", "shape", "argument", "state"]
    text: str


class CompileHistory:
    """Writes a report's `graph_breaks` and `recompiles`, and enforces `max_recompiles`."""

    def __init__(self, report: TargetReport, options: Options, sharers: int) -> None:
        self._report, self._max_recompiles = report, options.max_recompiles
        # Under "auto", eager steps have done whatever a module sets up in its first calls, and each graph must pay.
        self._most_in_a_row = sharers - 1 if options.only_if_faster else 2 * sharers
        self._guards = FailedGuards()
        self._modes: set[str] = set()
        self._breaks: dict[str, str] = {}
        self._unexpected = self._in_a_row = self._last_compile = 0

    def add_breaks(self, breaks: list[GraphBreak]) -> None:
        """Dynamo meets a break again in each frame on the way to it, and the last of those are not the user's."""
        placed = [entry for entry in breaks if entry.place]
        if not placed and not self._breaks:
            placed = breaks[:1]
        for place, reason in placed:
            self._breaks.setdefault(place or users_line(), reason)
        self._report.graph_breaks = [f"{place}: {reason}" for place, reason in self._breaks.items()]

    def cause(self, owner: object, inputs: object) -> Cause:
        """Of the call that has just compiled."""
        mode = "training" if getattr(owner, "training", True) else "evaluation"
        if not torch.is_grad_enabled():
            mode += " in inference mode" if torch.is_inference_mode_enabled() else " without gradients"
        guard = next((guard for guard in self._guards.take() if not _OTHER_MODE.search(guard)), "")
        condition, called_at = guard.partition("  #")[0], f"(called at {users_line()})"
        if mode not in self._modes:
            self._modes.add(mode)
            return Cause("mode", f"first call in {mode} {called_at}")
        if not guard:
            return Cause("mode", f"different parameters or inputs require gradients, or a mode has changed {called_at}")
        if _OTHER_SHAPE.search(condition):
            shapes = ", ".join(str(tuple(tensor.shape)) for _, tensor in islice(tensors_in(inputs), 4))
            return Cause("shape", f"its inputs changed shape, to {shapes} {called_at}")
        return Cause("argument" if re.search(r"args\W", condition) else "state", f"{_reworded(guard)} {called_at}")

    def add_graphs(self, cause: Cause, is_warm_up: bool) -> bool:
        """Record a call that has compiled. True if a Python value seems to change with every call."""
        report = self._report
        if self._last_compile:
            report.recompiles.append(cause.text)
        self._unexpected += not (report.steps == 1 or cause.kind == "mode" or (cause.kind == "shape" and is_warm_up))
        if self._max_recompiles is not None and self._unexpected > self._max_recompiles:
            raise RuntimeError(
                f"{report.name!r} was recompiled after warm-up more often than max_recompiles={self._max_recompiles} "
                f"allows: {cause.text}. Keep that the same from step to step, pass it as a tensor, or raise "
                "`max_recompiles`."
            )
        self._in_a_row = self._in_a_row + 1 if cause.kind == "state" and report.calls == self._last_compile + 1 else 0
        self._last_compile = report.calls
        return self._in_a_row > self._most_in_a_row


def _reworded(guard: str) -> str:
    """From the likes of "0/1: self._modules['a'].n == 3  # x * self.n  # model.py:9 in forward"."""
    condition, _, comments = re.sub(r"^\W*\d+/\d+: ", "", guard).partition("  #")
    condition = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", condition.strip())
    text = f"this no longer holds: {condition[:160]}"
    if place := re.search(r"[^\s/]+\.py:\d+", comments):
        text += f", read at {place[0]}"
    return text
