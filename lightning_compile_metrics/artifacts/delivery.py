"""Hands artifacts to the sinks of a Trainer's loggers. Whatever goes wrong costs one artifact, and never the run."""

import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import chain

from .._compat import lightning
from .._messages import Messages, quoted, summary
from .._patch import Patches
from .background import Background
from .item import Item
from .limits import size_of
from .sinks import FileSink, Sink, sink_class
from .tables.plain import decoded, encoded
from .types import PLAIN, Artifact, Mask, Table, copied

_CATCH_UP_SECONDS = 60
STALL_SECONDS = 5
"""After Ctrl-C: how long one upload may take before the remaining ones are given up."""


class _HeldWarnings(Messages):
    """The sinks' warnings, from either thread. The user's filters must act on the training thread."""

    def __init__(self, messages: Messages) -> None:
        super().__init__()
        self._messages = messages
        self._held: deque[Callable[[], None]] = deque()

    def warn(self, text: str, *, topic: Hashable = None, any_rank: bool = False) -> None:
        self._held.append(partial(self._messages.warn, text, topic=topic, any_rank=any_rank))

    def release(self) -> None:
        while self._held:
            self._held.popleft()()


class Delivery:
    """Sends each artifact to every logger's sink, on the training thread or in the background as the sink asks."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        messages: Messages,
        latest: dict[str, Artifact],
        class_names: Callable[[str], Sequence[str] | None],
    ) -> None:
        """`latest` gets the latest artifact of each key. `class_names` gives the names for the masks of a key."""
        self._latest, self._class_names = latest, class_names
        self._trainer, self._messages, self._held = trainer, messages, _HeldWarnings(messages)
        self._background: Background | None = Background()
        self._caught_up_at: float | None = None
        """None until something has been sent."""

    def protect_scalar_keys(self, is_generated: Callable[[str], bool], patches: Patches) -> None:
        for logger in self._trainer.loggers:
            if names := sink_class(logger).scalar_names:
                patches.wrap(logger, "log_metrics", names(logger, is_generated, self._messages))

    def send(self, key: str, make: Callable[[], Artifact], step: int) -> None:
        if not self._trainer.loggers:
            self._messages.info(f"There is no logger, so artifacts go to {self._trainer.default_root_dir}/artifacts.")
        try:
            item = Item(key, step, self._keep(key, make()))
        except Exception as error:
            self._messages.warn(f"{key!r} could not be converted: {summary(error)}", topic=(key, "conversion"))
            return
        sinks = self._open_sinks()
        later = [sink for sink in sinks if sink.background and self._background]
        # The others come first, so that two threads never make the item's forms at once.
        self._write(item, [sink for sink in sinks if sink not in later])
        if later and self._background:
            job = partial(self._write, item, later, BaseException)
            self._background.submit(job, f"{key} at step {step}", size_of(item.artifact))
            if not _follows_ctrl_c():  # Lightning ignores any further Ctrl-C, so only `close` may wait
                self._background.wait_for_room()
        self._caught_up_at = self._caught_up_at or time.monotonic()
        self.attend()

    def summarize(self, values: Mapping[str, float], step: int) -> None:
        """Log `best/<monitor>/<name>` as scalars at `step`, and put them in the loggers' run summaries."""
        for sink in self._open_sinks():
            try:
                if sink.logger is not None:
                    sink.logger.log_metrics(values, step)
                sink.summarize(values)
            except Exception as error:
                self._held.warn(f"The best values could not be written to {_target(sink)}: {summary(error)}")
        self._held.release()

    def attend(self) -> None:
        """The training thread's share of background sending. It costs nothing when nothing is due."""
        is_due = self._caught_up_at and time.monotonic() > self._caught_up_at + _CATCH_UP_SECONDS
        if self._caught_up_at and (not self._background or (is_due and not _follows_ctrl_c())):
            for sink in self._sinks:
                try:
                    sink.catch_up()
                except Exception as error:
                    text = f"{_target(sink)} could not be brought up to date: {summary(error)}"
                    self._held.warn(text, topic=(id(sink), "catch up"))
            self._caught_up_at = time.monotonic()
        self._held.release()

    def folders(self) -> list[str]:
        """The local or fsspec folders that artifacts have been sent to."""
        if not self._caught_up_at:
            return []
        return list(dict.fromkeys(sink.directory for sink in self._sinks if isinstance(sink, FileSink)))

    def close(self) -> None:
        """Returns when all is written, unless Ctrl-C ends the wait. Whatever is sent afterwards is written at once."""
        if (background := self._background) is None:
            return
        self._background, is_interrupted = None, _follows_ctrl_c()
        with ExitStack() as stack:
            stack.callback(self._give_up, background)
            if is_interrupted and threading.current_thread() is threading.main_thread():
                # Lightning has switched Ctrl-C off. Here it ends the wait, and Lightning's shutdown goes on.
                stack.enter_context(suppress(KeyboardInterrupt))
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
            if background.finish(STALL_SECONDS if is_interrupted else None):
                self.attend()

    def _keep(self, key: str, artifact: Artifact) -> Artifact:
        """Put a copy in `latest` that can be pickled. Returns the artifact on the host, with its masks' names."""
        if isinstance(artifact, Table) and PLAIN.issuperset(map(type, chain.from_iterable(artifact.rows))):
            self._latest[key] = Table(artifact.columns, artifact.rows)  # a copy would cost as much as its file
            return artifact
        artifact = copied(artifact, "cpu")
        for part in chain.from_iterable(artifact.rows) if isinstance(artifact, Table) else [artifact]:
            if isinstance(part, Mask) and part.class_names is None:
                part.class_names = self._class_names(key)
        self._latest[key] = decoded(encoded(artifact))
        return artifact

    def _open_sinks(self) -> list[Sink]:
        finished = [sink for sink in self._sinks if sink.has_finished]
        for sink in finished:
            self._held.warn(
                f"{_target(sink)}'s run has been finished, so it gets no more artifacts or best values. Finish the run "
                "after the Trainer has returned."
            )
        return [sink for sink in self._sinks if sink not in finished]

    def _give_up(self, background: Background) -> None:
        if unwritten := background.cancel():
            targets = " and ".join(_target(sink) for sink in self._sinks if sink.background)
            self._sinks = [sink for sink in self._sinks if not sink.background]
            self._held.warn(
                f"Ctrl-C ended the run before {len(unwritten)} artifact(s) were written to {targets}: "
                f"{quoted(unwritten, limit=20)}."
            )
        self._held.release()

    def _write(self, item: Item, sinks: list[Sink], caught: type[BaseException] = Exception) -> None:
        for sink in sinks:
            try:
                sink.send(item)
            except caught as error:
                text = f"{item.key!r} could not be written to {_target(sink)} at step {item.step}: {summary(error)}."
                self._held.warn(f"{text} Training goes on.", topic=(item.key, id(sink)))

    @cached_property
    def _sinks(self) -> list[Sink]:
        trainer = self._trainer
        sinks = []
        for logger in [*trainer.loggers] if trainer.loggers else (None,):
            try:
                sinks.append(sink_class(logger)(logger, trainer.default_root_dir, self._held))
            except Exception as error:
                self._held.warn(f"{type(logger).__name__} gets no artifacts: its sink raised {summary(error)}")
        return sinks


def _target(sink: Sink) -> str:
    return "its file" if sink.logger is None else type(sink.logger).__name__


def _follows_ctrl_c() -> bool:
    return isinstance(sys.exception(), KeyboardInterrupt)
