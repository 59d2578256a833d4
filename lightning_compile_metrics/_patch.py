"""Changes an object or a class for the length of a Trainer call, and changes it back."""

import functools
import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import SupportsIndex

from ._compat.tracing import is_dynamo_at_work

ABSENT = object()
_SHARED: dict[tuple[type, str], tuple[int, object]] = {}
"""For each replaced class attribute: how many runs use it, and the original."""
_SHARING = threading.Lock()


class _Replacement(functools.partial):
    """A method's replacement. It looks like the original to `inspect`, and a deep copy or pickle gets the original."""

    original: object = None
    owner: object
    shadowed: object
    plain_form: tuple[Callable[..., object], tuple[object, ...]]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` falls back on. Dynamo would take it at its word, and trace the original."""
        return _Replacement if is_dynamo_at_work() else self.original.__class__

    def __getattr__(self, name: str) -> object:
        if name.startswith("_torchdynamo"):  # it would pass for compiled, and be unwrapped
            raise AttributeError(name)
        return getattr(self.original, name)

    def __eq__(self, other: object) -> bool:
        return self.original == other

    def __hash__(self) -> int:
        return hash(self.original)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.plain_form


def replacement_for(owner: object, name: str, wrapper: Callable[..., object]) -> Callable[..., object]:
    original, shadowed = getattr(owner, name), vars(owner).get(name, ABSENT)
    replacement = _Replacement(wrapper, original)
    functools.update_wrapper(replacement, original, updated=())
    if hasattr(original, "__wrapped__"):  # callers get past a decorator such as `torch.no_grad` with it
        del vars(replacement)["__wrapped__"]
    replacement.original, replacement.owner, replacement.shadowed = original, owner, shadowed
    if shadowed is ABSENT:
        replacement.plain_form = (getattr, (owner, name))
    else:
        replacement.plain_form = (operator.getitem, ((shadowed,), 0))
    return replacement


def remove_inherited_replacements(copy: object) -> None:
    """Take off a shallow copy the replacements that came with its original's `__dict__`, and are bound to that."""
    attributes = vars(copy)
    for name, value in list(attributes.items()):
        if type(value) is _Replacement and value.owner is not copy and type(value.owner) is type(copy):
            assign(attributes, name, value.shadowed)


class Patches(ExitStack):
    """Changes that are undone in reverse order by `close`."""

    def __init__(self) -> None:
        super().__init__()
        self._replaced: list[tuple[dict[str, object], str, object]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """Make `owner.name(...)` call `wrapper(original, ...)`."""
        self.set(owner, name, replacement_for(owner, name, wrapper))

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an instance attribute, bypassing the owner's `__setattr__`."""
        self._put(vars(owner), name, value)

    def lift(self, other: "Patches") -> None:
        """Undo the instance attributes that `other` has set."""
        for replaced in reversed(other._replaced):  # noqa: SLF001
            self._put(*replaced)

    def share(self, cls: type, name: str, replace: Callable[..., object]) -> None:
        """Set a class attribute to `replace(original)` for as long as a run in any thread needs it."""
        with _SHARING:
            users, original = _SHARED.get((cls, name), (0, vars(cls).get(name, ABSENT)))
            if not users:
                setattr(cls, name, replace(getattr(cls, name, None)))
            _SHARED[cls, name] = (users + 1, original)
        self.callback(_unshare, cls, name)

    def _put(self, attributes: dict[str, object], name: str, value: object) -> None:
        self._replaced.append((attributes, name, attributes.get(name, ABSENT)))
        self.callback(lambda: assign(*self._replaced.pop()))
        assign(attributes, name, value)


def assign(attributes: dict[str, object], name: str, value: object) -> None:
    if value is ABSENT:
        attributes.pop(name, None)
    else:
        attributes[name] = value


def _unshare(cls: type, name: str) -> None:
    with _SHARING:
        users, original = _SHARED.pop((cls, name))
        if users > 1:
            _SHARED[cls, name] = (users - 1, original)
        elif original is ABSENT:
            delattr(cls, name)
        else:
            setattr(cls, name, original)
