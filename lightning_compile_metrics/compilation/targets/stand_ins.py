"""Replacements for modules' methods that come and go many times in a run."""

from collections.abc import Callable, Iterable

from torch import nn

from ..._patch import replacement_for

_ABSENT = object()


class StandIn:
    """Unlike a patch, it may come and go in any order with other changes to the same method."""

    def __init__(self, owner: nn.Module, method: str, wrapper: Callable[..., object]) -> None:
        self.owner, self._method, self._wrapper = owner, method, wrapper
        self._attributes = vars(owner)
        self._shadowed: object = None
        self._replacement: object = None

    def put(self) -> None:
        present = self._attributes.get(self._method, _ABSENT)
        if present is not self._replacement:
            if present is not self._shadowed:
                self._shadowed, self._replacement = present, replacement_for(self.owner, self._method, self._wrapper)
            self._attributes[self._method] = self._replacement

    def take(self) -> None:
        if self._attributes.get(self._method, _ABSENT) is self._replacement:
            if self._shadowed is _ABSENT:
                del self._attributes[self._method]
            else:
                self._attributes[self._method] = self._shadowed


class StandIns:
    """A group of them."""

    def __init__(self, members: Iterable[StandIn] = ()) -> None:
        self._members = list(members)
        self._within: dict[nn.Module, list[StandIn]] = {}
        self.are_in_place = False

    def add(self, members: Iterable[StandIn]) -> None:
        self.take()
        self._members += members
        self._within.clear()

    def put(self) -> None:
        if not self.are_in_place:
            self.are_in_place = True
            for member in self._members:
                member.put()

    def take(self) -> None:
        if self.are_in_place:
            self.are_in_place = False
            for member in reversed(self._members):
                member.take()

    def within(self, module: nn.Module) -> list[StandIn]:
        """Those of a module and of all its parts."""
        if module not in self._within:
            parts = set(module.modules())
            self._within[module] = [member for member in self._members if member.owner in parts]
        return self._within[module]
