"""Runs uploads on one other thread, in order, with a bounded backlog."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

MAX_WAITING = 32


class _Upload(NamedTuple):
    run: Callable[[], None]
    label: str


class Background:
    """A queue of uploads. Its thread is a daemon, so an upload that hangs cannot keep the process from exiting."""

    def __init__(self) -> None:
        self._thread = threading.Thread(target=self._work, name="lightning-compile-metrics", daemon=True)
        self._waiting: deque[_Upload] = deque()
        """The first one is running."""
        self._changed = threading.Condition()
        self._is_closed = False

    def submit(self, run: Callable[[], None], label: str) -> None:
        with self._changed:
            self._waiting.append(_Upload(run, label))
            self._changed.notify_all()
        if self._thread.ident is None:
            self._thread.start()

    def wait_for_room(self) -> None:
        """Slow storage slows training down once the backlog is full, and nothing is dropped."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) <= MAX_WAITING)

    def finish(self, stall_seconds: float | None) -> bool:
        """Wait until every upload has run. Returns False if one takes longer than `stall_seconds`."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            while self._waiting:
                if not self._changed.wait(stall_seconds):
                    return False
        if self._thread.ident is not None:
            self._thread.join()
        return True

    def cancel(self) -> list[str]:
        """Start no further upload. Returns the labels of those that have not finished."""
        with self._changed:
            unfinished, self._waiting = self._waiting, deque()
            return [upload.label for upload in unfinished]

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                if not (waiting := self._waiting):
                    return
            waiting[0].run()
            with self._changed:
                waiting.popleft()
                self._changed.notify_all()
