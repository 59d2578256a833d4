"""Notices Python state that grows with each eager call of a module. Dynamo would compile a graph for every value."""

from collections import deque

from torch import nn

from .tree import walk

_WATCHED_CALLS = 3


class GrowthCheck:
    """Compares a module's counters and the lengths of its containers, before and after each of its first calls."""

    def __init__(self) -> None:
        self._sizes: dict[str, list[int]] = {}
        self._looks = 0

    def look(self, module: nn.Module) -> None:
        self._looks += 1
        for path, part in walk("self", module) if self._looks <= 2 * _WATCHED_CALLS else ():
            for name, value in vars(part).items():
                if isinstance(value, int | list | dict | set | deque):
                    self._sizes.setdefault(f"{path}.{name}", []).append(value if isinstance(value, int) else len(value))

    def growing(self) -> str | None:
        """What has grown evenly and was never cleared. A cache that grows with the longest input so far has not."""
        for name, sizes in self._sizes.items() if self._looks == 2 * _WATCHED_CALLS else ():
            gains = {after - before for before, after in zip(sizes[::2], sizes[1::2], strict=False)}
            if len(sizes) == self._looks and sizes == sorted(sizes) and len(gains) == 1 and gains != {0}:
                return name
        return None
