"""Makes a torchmetrics function run different code for the length of a Trainer call.

The function object stays the same and gets a different `__code__`. That reaches every module that has imported it or
will, and the methods that metrics have bound in their constructors. It leaves nothing behind in any of them.
"""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

from torch.compiler import is_compiling

from ...._compat import torchmetrics_functions as compat
from ...._patch import Patches
from ..batch import is_large

_Function = TypeVar("_Function", bound=Callable[..., object])
_LOCK = threading.Lock()
_FOR_LARGE_INPUT: set[object] = set()


def for_large_input(replacement: _Function) -> _Function:
    """Use it only where the first argument `is_large`. Other calls reach torchmetrics without the cost of a try."""
    _FOR_LARGE_INPUT.add(replacement)
    return replacement


def _stand_in(*args: object, swap: "Swap", **kwargs: object) -> object:
    # It runs with the globals of torchmetrics' module.
    return swap.version_for(args)(*args, **kwargs)


class Swap:
    """One torchmetrics function, and the version that stands in for it while a run in any thread needs that."""

    def __init__(self, function: FunctionType, replacement: Callable[..., object]) -> None:
        self._function, self._replacement, self._users = function, replacement, 0
        self.original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        self.original.__kwdefaults__ = function.__kwdefaults__
        # Dynamo keeps its graphs by code object, so each function gets its own.
        self._code = _stand_in.__code__.replace(co_name=function.__name__)
        compat.ORIGINAL_CODE[function] = function.__code__

    def enter(self, is_checked: bool) -> None:
        self._users += 1
        self._is_usable = None if is_checked else True  # None until the first call, which may never come
        vars(self._function)["__wrapped__"] = self.original  # metrics look at the signature of `update`
        self._function.__kwdefaults__ = {"swap": self}
        self._function.__code__ = self._code

    def leave(self) -> None:
        with _LOCK:
            self._users -= 1
            if not self._users:
                self._function.__code__ = self.original.__code__
                self._function.__kwdefaults__ = self.original.__kwdefaults__
                del vars(self._function)["__wrapped__"]

    def version_for(self, args: tuple[object, ...]) -> Callable[..., object]:
        """A graph gets torchmetrics' own operations, and no guard on the input's size."""
        if is_compiling() or (self._replacement in _FOR_LARGE_INPUT and not (args and is_large(args[0]))):
            return self.original
        return self.original if compat.is_traced() else self._run

    def _run(self, *args: Any, **kwargs: Any) -> object:
        if self._is_usable is None:
            self._is_usable = compat.is_as_tested(self._function)
        if self._is_usable:
            try:
                return self._replacement(self.original, *args, **kwargs)
            except Exception:
                pass
        return self.original(*args, **kwargs)


_swap_of = cache(Swap)


def swap_in(replacements: Iterable[Callable[..., object]], patches: Patches, is_checked: bool = True) -> None:
    """Put each replacement in its places. With `is_checked`, only where torchmetrics' code is as it was tested."""
    for replacement in replacements:
        for place in compat.REPLACED[replacement.__name__].split():
            function = compat.find(place)
            if compat.is_own_function(function) and not function.__closure__:
                with _LOCK:
                    swap = _swap_of(function, replacement)
                    swap.enter(is_checked)
                patches.callback(swap.leave)
