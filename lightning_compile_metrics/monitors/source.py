"""What the user's code mentions, read from its bytecode. Good enough for a hint, and it needs no source file."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = ("torch.", "lightning.", "pytorch_lightning.", f"{__name__.partition('.')[0]}.")


def reachable_code(owner: object, methods: Iterable[str]) -> list[CodeType]:
    """The user's definitions of these methods, and of the methods and same-package functions that they name."""
    waiting = [function for method in methods for function in _definitions(owner, method)]
    found: dict[CodeType, None] = {}
    while waiting:
        function = waiting.pop()
        for code in _with_inner(function.__code__):
            if code not in found:
                found[code] = None
                waiting += [other for name in code.co_names for other in _definitions(owner, name)]
                named = [*(function.__globals__.get(name) for name in code.co_names), *_enclosed(function)]
                waiting += [other for other in named if isinstance(other, FunctionType) and _is_helper(other, function)]
    return list(found)


def strings_in(codes: Iterable[CodeType]) -> set[str]:
    """String constants. The names of keyword arguments are among them."""

    def strings(constants: Iterable[Any]) -> Iterator[str]:
        for constant in constants:
            if isinstance(constant, str):
                yield constant
            elif isinstance(constant, tuple | frozenset):
                yield from strings(constant)

    return {text for code in codes for text in strings(code.co_consts)}


def fragments_in(codes: Iterable[CodeType]) -> set[str]:
    """The string constants that are a part of an f-string or a concatenation."""
    found = set()
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("LOAD_ATTR", "CONVERT_VALUE")]
        joins = [step.opname.startswith("FORMAT_") or step.argrepr == "+" for step in steps]
        for index, step in enumerate(steps):
            follows_value = index > 0 and steps[index - 1].opname.startswith("FORMAT_")
            if (
                step.opname == "LOAD_CONST"
                and isinstance(step.argval, str)
                and (follows_value or any(joins[index + 1 : index + 3]))
            ):
                found.add(step.argval)
    return found


def _definitions(owner: object, method: str) -> Iterator[FunctionType]:
    for cls in type(owner).__mro__:
        function = vars(cls).get(method)
        function = inspect.unwrap(function) if isinstance(function, FunctionType | staticmethod) else None
        if isinstance(function, FunctionType) and not cls.__module__.startswith((*_LIBRARIES, "torchmetrics.metric")):
            yield function


def _enclosed(function: FunctionType) -> Iterator[object]:
    """Such as the function that a decorator wraps."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            yield cell.cell_contents


def _is_helper(function: FunctionType, caller: FunctionType) -> bool:
    module = function.__module__ or ""
    return module == caller.__module__ or (
        "site-packages" not in function.__code__.co_filename and not module.startswith(_LIBRARIES)
    )


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)
