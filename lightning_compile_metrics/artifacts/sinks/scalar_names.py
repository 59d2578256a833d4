"""Names for scalars that a logger would reject or merge. Each class wraps a logger's `log_metrics`."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from ..._compat import lightning
from ..._messages import Messages
from .encoding import shortened

_DROPPED_BY_LIGHTNING = re.compile(r"[^a-zA-Z0-9_/. -]")
# MLflow uses keys as paths, and rejects those that a path would normalize.
_REJECTED = re.compile(rf"{_DROPPED_BY_LIGHTNING.pattern}|^/|/$|(?<=/)/|^\.(?=\.|/|$)|(?<=/)\.(?=\.?(/|$))")
_MAX_MLFLOW_KEY = 150  # an image's file name adds about 90 characters, and has at most 255
_LONGEST_MLFLOW_METRIC = 250
_MAX_COMET_KEY = 100
_KEPT_END = 40


def mlflow_key(key: str) -> str:
    """A key in MLflow's characters. Each other character becomes its code point: "é" is "_u00e9"."""
    return shortened(_REJECTED.sub(lambda match: f"_u{ord(match[0]):04x}", key), _MAX_MLFLOW_KEY)


def comet_key(key: str, prefix: str = "") -> str:
    """A key that Comet does not cut after the logger's `prefix`. It keeps its end, which tells similar keys apart."""
    if len(prefix + key) <= _MAX_COMET_KEY:
        return key
    return shortened(key[:-_KEPT_END], max(_MAX_COMET_KEY - _KEPT_END - len(prefix), 13)) + key[-_KEPT_END:]


class ScalarNames(ABC):
    """Gives each key a name of its own. A user's key keeps the name that it has on plain Lightning, where it can."""

    def __init__(self, logger: Any, is_derived: Callable[[str], bool], messages: Messages) -> None:
        """`is_derived` tells the keys that the callback has made up, such as those of classes."""
        self._logger, self._is_derived, self._messages = logger, is_derived, messages
        self._prefix = lightning.logger_prefix(logger)
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()

    def __call__(self, log_metrics: Callable[..., None], metrics: Mapping[str, float], step: int | None = None) -> None:
        for key in sorted(metrics.keys() - self._given.keys(), key=lambda key: (self._safe(str(key)) != key, str(key))):
            self._given[key] = self._choose(str(key))
        log_metrics({self._given[key]: value for key, value in metrics.items()}, step)

    @abstractmethod
    def _as_stored(self, key: str) -> str:
        """What the logger would make of this key."""

    @abstractmethod
    def _safe(self, key: str) -> str:
        """A name for the key that the logger stores as it is."""

    def _is_free(self, name: str) -> bool:
        return name not in self._taken

    def _choose(self, key: str) -> str:
        if not self._is_derived(key) and self._is_free(stored := self._as_stored(key)):
            self._taken.add(stored)
            return key
        name, repeat = self._safe(key), 0
        while not self._is_free(name):
            repeat += 1
            name = self._safe(key + "_" * repeat)
        self._taken.add(name)
        if name != key:
            logger = type(self._logger).__name__
            text = f"{logger} does not take the key {key!r} as it is, and stores it as {name!r}. Other keys may follow."
            self._messages.warn(text, topic=(logger, "scalar names"))
        return name


class CometNames(ScalarNames):
    """Comet cuts a name at 100 characters."""

    def _as_stored(self, key: str) -> str:
        return key[: _MAX_COMET_KEY - len(self._prefix)]

    def _safe(self, key: str) -> str:
        return comet_key(key, self._prefix)


class MLflowNames(ScalarNames):
    """Lightning drops characters from MLflow's keys. The file store keeps each in a file, so `a` rules out `a/b`."""

    def _as_stored(self, key: str) -> str:
        return _DROPPED_BY_LIGHTNING.sub("", key)

    def _safe(self, key: str) -> str:
        return self._outside_files(mlflow_key(key))

    def _is_free(self, name: str) -> bool:
        is_valid = 0 < len(name) <= _LONGEST_MLFLOW_METRIC and not _REJECTED.search(name)
        is_folder = any(file.startswith(f"{name}/") for file in self._files)
        return is_valid and not is_folder and self._outside_files(name) == name and super()._is_free(name)

    def _outside_files(self, key: str) -> str:
        """With `_` for each `/` that would make a folder of a file."""
        name, *parts = key.split("/")
        for part in parts:
            name += ("_" if name in self._files else "/") + part
        return name

    @property
    def _files(self) -> set[str]:
        """The run's metrics, if it is in a file store."""
        return set() if self._earlier is None else self._earlier | self._taken

    @cached_property
    def _earlier(self) -> set[str] | None:
        client = self._logger.experiment
        uri = str(getattr(client, "tracking_uri", ""))  # only rank 0 has a client
        if not (uri.startswith("file:") or os.path.isdir(uri)):
            return None
        return {name.removeprefix(self._prefix) for name in client.get_run(self._logger.run_id).data.metrics}
