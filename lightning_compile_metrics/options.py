"""The callback's arguments, checked."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

import torch

from ._messages import quoted


@dataclass(frozen=True)
class Options:
    """See `CompileMetricsCallback` for what each one means."""

    compile: bool | str | Sequence[str]
    compile_kwargs: Mapping[str, Any] | None
    compile_optimizer: bool
    regional: bool
    strict_compile: bool
    max_recompiles: int | None
    verify: bool
    only_if_faster: bool
    compile_stages: Sequence[str]
    compile_cache: str | None
    name_dataloaders: bool
    log_best: bool
    fast_metrics: bool
    drop_padding: bool
    class_names: Sequence[str] | Mapping[str, Sequence[str]] | None
    max_vector_length: int
    max_rows: int
    artifacts_every_n_epochs: int

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool and not isinstance(getattr(self, field.name), bool):
                self._refuse(field.name, "True or False")
        for name, least in {"max_vector_length": 0, "max_rows": 1, "artifacts_every_n_epochs": 1}.items():
            self._check_count(name, least)
        if self.max_recompiles is not None:
            self._check_count("max_recompiles", 0)
        patterns = [self.compile] if isinstance(self.compile, str) else self.compile
        if not isinstance(patterns, bool) and not _are_names(patterns):
            self._refuse("compile", 'True, False, a name such as "net", or a list of names')
        self._check_compile_kwargs()
        if self.class_names is not None:
            lists = self.class_names.values() if isinstance(self.class_names, Mapping) else [self.class_names]
            if not all(_are_names(names) and len(set(names)) == len(names) for names in lists):
                self._refuse("class_names", "a list of different strings, or a dict from logged keys to such lists")

    def class_names_for(self, key: str, count: int | None, is_per_class: bool) -> Sequence[str] | None:
        """Names for `count` entries logged as `key`. A single list only labels what is known to be per class."""
        if isinstance(self.class_names, Mapping):
            found = [names for glob, names in self.class_names.items() if glob == key or fnmatchcase(key, glob)]
        else:
            found = [self.class_names] if self.class_names and is_per_class else []
        return next((names for names in found if count in (None, len(names))), None)

    def _check_compile_kwargs(self) -> None:
        if self.compile_kwargs is None:
            return
        if not isinstance(self.compile_kwargs, Mapping):
            self._refuse("compile_kwargs", 'a dict such as {"mode": "max-autotune"}')
        known = [name for name in inspect.signature(torch.compile).parameters if name != "model"]
        if unknown := [name for name in self.compile_kwargs if name not in known]:
            raise ValueError(f"`compile_kwargs` has {quoted(unknown)}, but torch.compile takes {quoted(known, 12)}.")

    def _check_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, int):
            self._refuse(name, f"a whole number of at least {least}")
        if value < least:
            self._refuse(name, f"at least {least}", ValueError)

    def _refuse(self, name: str, expected: str, kind: type[Exception] = TypeError) -> None:
        given = " ".join(repr(getattr(self, name)).split())[:60]
        raise kind(f"CompileMetricsCallback({name}={given}): `{name}` must be {expected}.")


def _are_names(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str) and all(isinstance(v, str) and v for v in value)
