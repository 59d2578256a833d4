"""Replacements of methods that are installed and removed many times in a run."""

from collections.abc import Callable

from torch import nn

from .._patch import ABSENT, assign, replacement_for


class MethodPatch:
    """Makes `owner.method(...)` call `wrapper(original, ...)` while it is installed.

    The user may replace the same method at any time, and removing the patch does not undo that.
    """

    def __init__(self, owner: object, method: str, wrapper: Callable[..., object]) -> None:
        self.owner, self._method, self._wrapper = owner, method, wrapper
        self._attributes = vars(owner)
        self._shadowed: object = None
        self._replacement: object = None

    def install(self) -> None:
        present = self._attributes.get(self._method, ABSENT)
        if present is not self._replacement:
            if present is not self._shadowed:
                self._shadowed, self._replacement = present, replacement_for(self.owner, self._method, self._wrapper)
            self._attributes[self._method] = self._replacement

    def remove(self) -> None:
        if self._attributes.get(self._method, ABSENT) is self._replacement:
            assign(self._attributes, self._method, self._shadowed)


class PatchGroup(list[MethodPatch]):
    """Patches that are installed and removed together."""

    def install(self) -> None:
        for patch in self:
            patch.install()

    def remove_all(self) -> None:
        for patch in reversed(self):
            patch.remove()

    def within(self, module: nn.Module) -> "PatchGroup":
        """The patches of a module and of all its submodules."""
        parts = set(module.modules())
        return PatchGroup(patch for patch in self if patch.owner in parts)
