"""Warnings and log messages for the user."""

import inspect
import logging
import warnings
from collections.abc import Hashable, Iterable

from ._compat.packages import loaded_packages

_LIBRARIES = {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"),
    *("contextlib", "functools", "threading", __name__.partition(".")[0]),
}


class CompileMetricsWarning(UserWarning):
    """The category of all of the callback's warnings.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.filterwarnings("error", category=CompileMetricsWarning)
    """


def warn(text: str) -> None:
    """Warn at the nearest line of the user's code."""
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, CompileMetricsWarning, stacklevel=level)


class Messages:
    """Emits each warning and message once per Trainer call, on rank 0."""

    def __init__(self, is_rank_zero: bool = True) -> None:
        self._is_rank_zero = is_rank_zero
        self._said: set[Hashable] = set()

    def warn(self, text: str, *, topic: Hashable = None, any_rank: bool = False) -> None:
        """Warn, unless `topic` (by default the text itself) has had its warning."""
        if self._is_new(topic or text) and (self._is_rank_zero or any_rank):
            warn(text)

    def info(self, text: str) -> None:
        if self._is_new(text) and self._is_rank_zero:
            # A child of Lightning's logger, so that one setting shows or silences both.
            logging.getLogger(f"{loaded_packages()[0]}.compile_metrics").info(text)

    def has_said(self, topic: Hashable) -> bool:
        return topic in self._said

    def _is_new(self, topic: Hashable) -> bool:
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new


def quoted(names: Iterable[object], limit: int = 6) -> str:
    """The first few names, for a message."""
    listed = [repr(name) for name in names]
    return ", ".join(listed[:limit]) + (", ..." if len(listed) > limit else "")


def summary(error: BaseException, limit: int = 240) -> str:
    """An exception's type and the start of its text, on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}"


def add_context(error: BaseException, context: str) -> None:
    """Put `context` in front of an exception's text. The exception keeps its type and traceback."""
    if error.args and isinstance(error.args[0], str):
        error.args = (f"{context}: {error.args[0]}", *error.args[1:])
    else:
        error.add_note(context)
