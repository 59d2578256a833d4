"""Runs uploads on one other thread, in order, with a bounded backlog."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

MAX_WAITING = 64
MAX_WAITING_VALUES = 250_000_000


class Background:
    """Only the training thread calls this. The other thread starts with the first job."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="lightning-compile-metrics")
        self._waiting: deque[tuple[Future[None], int]] = deque()

    def submit(self, job: Callable[[], None], size: int) -> None:
        """Waits while the backlog is full: a slow store then slows training, but nothing is dropped."""
        while self._waiting and (self._waiting[0][0].done() or self._is_full(size)):
            wait([self._waiting.popleft()[0]])
        self._waiting.append((self._executor.submit(job), size))

    def close(self) -> None:
        """Returns when every job has run and the thread has ended."""
        self._executor.shutdown()

    def _is_full(self, size: int) -> bool:
        return len(self._waiting) >= MAX_WAITING or size + sum(own for _, own in self._waiting) > MAX_WAITING_VALUES
