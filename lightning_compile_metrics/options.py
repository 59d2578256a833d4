"""The callback's arguments, checked and brought into one form."""

import inspect
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

import torch

from ._messages import quoted
from .labels import GivenNames, LabelError, is_known_later, is_per_key, read_labels

STAGES = ("train", "validate", "test", "predict")
_LEAST = {"max_vector_length": 0, "max_rows": 1, "artifacts_every_n_epochs": 1, "max_recompiles": 0}


@dataclass(frozen=True)
class Options:
    """The callback's checked arguments. See `CompileMetricsCallback` for what each one means.

    `compile="auto"` arrives here as `compile=True` with `only_if_faster=True`. Names that all start with "!" set
    `only_if_faster` too.
    """

    compile: bool | str | Sequence[str]
    compile_kwargs: Mapping[str, Any]
    compile_optimizer: bool
    regional: bool
    strict_compile: bool
    max_recompiles: int | None
    verify: bool
    only_if_faster: bool
    compile_stages: tuple[str, ...]
    compile_cache: str | None
    name_dataloaders: bool
    log_best: bool
    restore_best: bool | str
    log_history: bool
    fast_metrics: bool
    drop_padding: bool | str
    class_names: GivenNames
    max_vector_length: int
    max_rows: int
    artifacts_every_n_epochs: int
    is_auto: bool = False
    """Whether `compile` has set `only_if_faster`, so that advice must name `compile=True`."""
    is_from_environment: bool = False
    """Whether LIGHTNING_COMPILE_METRICS added the callback, so that one of the user's takes its place."""
    tracks_metrics: bool = True
    """False where the gate is closed: metrics then go to Lightning's own `log`."""

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        """The options from the arguments as a user wrote them, in Python, YAML or JSON."""
        readers = {
            **{field.name: _switch for field in fields(cls) if field.type is bool},
            **dict.fromkeys(_LEAST, _count),
            "compile": _targets,
            "compile_kwargs": _compile_kwargs,
            "compile_stages": _stages,
            "compile_cache": _file,
            "class_names": _class_names,
            "restore_best": _monitor,
            "drop_padding": _padding,
        }
        read: dict[str, Any] = {name: readers[name](name, value) for name, value in given.items()}
        if _leaves_it_open(read["compile"]):
            read.update(is_auto=True, only_if_faster=True)
        if read["compile"] == "auto":
            read["compile"] = True
        return cls(**read)


def _leaves_it_open(choice: bool | str | Sequence[str]) -> bool:
    """Whether `compile` is "auto", or only names what to leave out."""
    if isinstance(choice, bool) or not choice:
        return False
    return choice == "auto" or all(name.startswith("!") for name in ([choice] if isinstance(choice, str) else choice))


def _switch(name: str, value: object) -> object:
    return value if isinstance(value, bool) else _reject(name, value, "must be True or False")


def _count(name: str, value: object) -> object:
    if value is None and name == "max_recompiles":
        return None
    number = value
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\d+", value):  # PyYAML takes 1e5 for a string
        number = float(value)
    is_whole = isinstance(number, numbers.Integral) or (isinstance(number, float) and number.is_integer())
    if not is_whole or isinstance(number, bool):
        _reject(name, value, f"must be a whole number of at least {_LEAST[name]}")
    count = int(number)  # type: ignore[call-overload]
    return count if count >= _LEAST[name] else _reject(name, value, f"must be at least {_LEAST[name]}", ValueError)


def _targets(name: str, value: object) -> object:
    names = [value] if isinstance(value, str) else value
    are_names = isinstance(names, Sequence) and all(isinstance(entry, str) and entry for entry in names)
    if not (isinstance(value, bool) or are_names):
        _reject(name, value, 'must be "auto", True, False (to compile nothing), a name, or a list of names')
    return value


def _monitor(name: str, value: object) -> object:
    if not isinstance(value, bool | str) or value == "":
        _reject(name, value, 'must be True, False, or a monitored name such as "val_loss"')
    return value


def _padding(name: str, value: object) -> object:
    if not isinstance(value, bool) and value != "shorten":
        _reject(name, value, 'must be True, False or "shorten"')
    return value


def _compile_kwargs(name: str, value: object) -> object:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        _reject(name, value, 'must be a dict such as {"mode": "max-autotune"}')
    known = [argument for argument in inspect.signature(torch.compile).parameters if argument != "model"]
    if unknown := [argument for argument in value if argument not in known]:
        raise ValueError(f"`{name}` has {quoted(unknown)}, but torch.compile takes {quoted(known, 12)}.")
    return value


def _stages(name: str, value: object) -> object:
    stages = [value] if isinstance(value, str) else value
    expected = f"must be one of {quoted(STAGES)}, or a list of them"
    if not isinstance(stages, Sequence | set | frozenset):
        _reject(name, value, expected)
    if not all(stage in STAGES for stage in stages):
        _reject(name, value, expected, ValueError)
    return tuple(stage for stage in STAGES if stage in stages)


def _file(name: str, value: object) -> object:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike) or value == "":
        _reject(name, value, "must be the path or the URL of a file, or None")
    return os.fsdecode(value)


def _class_names(name: str, value: object) -> object:
    try:
        if not is_per_key(value):
            return None if value is None else _source(value)
        if not all(isinstance(key, str) for key in value):
            raise LabelError('must have only class ids as keys, as in {0: "cat"}, or only logged keys, as strings')
        return {key: _source(source) for key, source in value.items()}
    except LabelError as error:
        _reject(name, value, str(error), _WrongNames)


def _source(value: object) -> object:
    if isinstance(value, str) and not all(part.isidentifier() or part.isdecimal() for part in value.split(".")):
        raise LabelError('as a string is the name of an attribute. Write the names as a list: ["cat", "dog"]')
    if is_known_later(value):
        return value
    names = [*value, *value.values()] if isinstance(value, Mapping) else value
    if isinstance(names, Sequence) and any(isinstance(name, bool) for name in names):
        raise LabelError('has a boolean, which YAML makes of no, yes, off and on. Use quotes: ["no", "yes"]')
    labels = read_labels(value)
    return value if isinstance(value, list) else labels  # a list may yet be filled in `setup`


class _WrongNames(TypeError, ValueError):
    """Both, since a wrong form and a wrong entry are not worth telling apart."""


def _reject(name: str, value: object, problem: str, kind: type[Exception] = TypeError) -> NoReturn:
    given = " ".join(repr(value).split())[:60]
    raise kind(f"CompileMetricsCallback({name}={given}): `{name}` {problem}.") from None
