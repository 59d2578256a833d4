"""Notices Python state that grows with each call of a module. Dynamo would compile a graph for every value."""

from collections import deque

from torch import nn

from ..call import CompiledCall
from ..inputs import users_line
from .tree import walk

_WATCHED_STEPS = 3


class GrowthCheck:
    """Compares a module's counters and containers around its first call in each of the first steps."""

    def __init__(self, call: CompiledCall) -> None:
        self._call = call
        self._earlier: dict[str, int] = {}
        self._earlier_graphs = 0

    def before_call(self, module: nn.Module) -> dict[str, int] | None:
        """What `after_call` needs, if this call is watched."""
        workload = self._call.workload
        is_watched = workload.steps < _WATCHED_STEPS and not workload.seconds and not self._call.has_fallen_back
        return _python_state(module) if is_watched else None

    def after_call(self, module: nn.Module, before: dict[str, int]) -> None:
        """Make the call fall back if something has grown since the last step, and again in this call."""
        call, after, graphs = self._call, _python_state(module), len(self._call.compiled.backend.graphs)
        if graphs > self._earlier_graphs or not call.workload.is_compiled:
            for name, earlier in self._earlier.items():
                size = before.get(name, earlier)
                per_step, per_call = size - earlier, after.get(name, size) - size
                # A cache that grows with the longest input so far does not grow evenly.
                if per_step > 0 and per_call > 0 and per_step % per_call == 0:
                    call.fail(f"`{name}` grows with every call, so each would need a new graph (at {users_line()})")
        self._earlier, self._earlier_graphs = before, graphs


def _python_state(module: nn.Module) -> dict[str, int]:
    """The values of the whole numbers, and the lengths of the containers, that a module and its submodules hold."""
    found = {}
    for path, part in walk("self", module):
        for name, value in vars(part).items():
            if isinstance(value, int | list | dict | set | deque):
                found[f"{path}.{name}"] = value if isinstance(value, int) else len(value)
    return found
