"""Keeps signal handlers and torch's own warnings out of compiling."""

import re
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_IGNORE = ("ignore", None, Warning, re.compile(r"(torch|triton|sympy|importlib|lightning_compile_metrics)\b"), 0)


@contextmanager
def held_back() -> Iterator[None]:
    """Signals are delivered after this block: in tracing, a handler sees fake tensors, and dynamo drops its error.

    Ctrl-C passes at once. torch's warnings are dropped, since under `-W error` they would fail the compile.
    """
    with ExitStack() as stack, ExitStack() as handlers:

        def hold(number: int, _: object) -> None:
            stack.callback(signal.raise_signal, number)

        filters: Any = warnings.filters  # `catch_warnings` is not safe beside another thread's Trainer
        filters.insert(0, _IGNORE)
        handlers.callback(filters.remove, _IGNORE)
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if callable(handler := signal.getsignal(number)) and handler is not signal.default_int_handler:
                    handlers.callback(signal.signal, number, signal.signal(number, hold))
        yield
