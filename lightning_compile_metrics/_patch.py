"""The one way to change an object for the length of a Trainer call, and to change it back."""

import functools
import operator
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

_ABSENT = object()


class _Replacement(functools.partial):
    """A method replacement that never reaches a copy or a pickle of its owner."""

    plain_form: tuple[Callable[..., Any], tuple[Any, ...]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain_form


def replacement_for(owner: object, name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    original, shadowed = getattr(owner, name), vars(owner).get(name, _ABSENT)
    replacement = _Replacement(wrapper, original)
    # Signature checks must see the original. Its other attributes could mark it as compiled, so they stay behind.
    functools.update_wrapper(replacement, original, updated=())
    if shadowed is _ABSENT:
        replacement.plain_form = (getattr, (owner, name))
    else:
        replacement.plain_form = (operator.getitem, ((shadowed,), 0))
    return replacement


class Patches(ExitStack):
    """Changes to instances, undone in reverse order by `close`."""

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Make `owner.name(...)` call `wrapper(original, ...)`."""
        self.set(owner, name, replacement_for(owner, name, wrapper))

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an instance attribute, bypassing the owner's `__setattr__`."""
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = value
