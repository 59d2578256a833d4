"""Hands artifacts to the sinks of a Trainer's loggers. Whatever goes wrong costs one artifact, and never the run."""

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from operator import methodcaller

from .._compat import lightning, loggers
from .._messages import CompileMetricsWarning, Messages, quoted, summary
from .._patch import Patches
from .background import Background
from .item import Item
from .sinks import FileSink, Sink, sink_class
from .tables.plain import decoded, encoded
from .types import PLAIN, Artifact, Mask, Table, copied

STALL_SECONDS = 5
"""After Ctrl-C: how long one upload may take before the remaining ones are given up."""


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
        self._trainer, self._messages = trainer, messages
        self._background: Background | None = Background()
        self._sinks: list[Sink] = []
        self._has_made_sinks = False
        self._failures: deque[tuple[str, Hashable]] = deque()
        """Warnings and their topics, from either thread. The user's filters must act on the training thread."""

    def protect_scalar_keys(self, is_generated: Callable[[str], bool], patches: Patches) -> None:
        for logger in self._trainer.loggers:
            if names := sink_class(logger).scalar_names:
                patches.wrap(logger, "log_metrics", names(logger, is_generated, self._messages))

    @contextmanager
    def converting(self, key: str) -> Iterator[None]:
        """An artifact that cannot be converted never fails the run."""
        try:
            yield
        except CompileMetricsWarning:  # the user has turned warnings into errors
            raise
        except Exception as error:
            self._messages.warn(f"{key!r} is not sent: {summary(error)}", topic=(key, "conversion"), any_rank=True)

    def send(self, key: str, artifact: Artifact, step: int) -> None:
        with self.converting(key):
            write = methodcaller("send", Item(key, step, self._keep(key, artifact)))
            sinks = self._open_sinks()
            later = [sink for sink in sinks if sink.background and self._background]
            # The others come first, so that two threads never make the item's forms at once.
            self._try(write, [sink for sink in sinks if sink not in later], repr(key))
            if later and self._background:
                self._background.submit(
                    partial(self._try, write, later, repr(key), BaseException), f"{key} at step {step}"
                )
        if self._background and not _follows_ctrl_c():  # Lightning ignores any further Ctrl-C, so only `close` may wait
            self._background.wait_for_room()
        self.attend()

    def summarize(self, values: Mapping[str, float], step: int) -> None:
        """Log `best/<monitor>/<name>` as scalars at `step`, and put them in the loggers' run summaries."""

        def write(sink: Sink) -> None:
            if sink.logger is not None:
                sink.logger.log_metrics(values, step)
            sink.summarize(values)

        self._try(write, self._open_sinks(), "The best values")
        self.attend()

    def attend(self) -> None:
        """The training thread's share of background sending. It costs nothing when nothing is due."""
        if not (self._background and _follows_ctrl_c()):
            self._try(methodcaller("catch_up"), self._sinks, "The list of tables")
        while self._failures:
            text, topic = self._failures.popleft()
            self._messages.warn(text, topic=topic)

    def folders(self) -> list[str]:
        """The local or fsspec folders that artifacts have been sent to."""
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
        if not self._has_made_sinks:
            self._has_made_sinks = True
            for logger in [*self._trainer.loggers] or [None]:  # type: ignore[list-item]
                try:
                    self._sinks.append(sink_class(logger)(logger, self._trainer.default_root_dir, self._messages))
                except Exception as error:
                    self._messages.warn(f"{type(logger).__name__} gets no artifacts: its sink raised {summary(error)}")
        finished = [sink for sink in self._sinks if loggers.has_finished(sink.logger)]
        for sink in finished:
            self._messages.warn(
                f"{_target(sink)}'s run has been finished, so it gets no more artifacts or best values. Finish the run "
                "after the Trainer has returned."
            )
        return [sink for sink in self._sinks if sink not in finished]

    def _give_up(self, background: Background) -> None:
        if unwritten := background.cancel():
            targets = " and ".join(_target(sink) for sink in self._sinks if sink.background)
            self._sinks = [sink for sink in self._sinks if not sink.background]
            self._messages.warn(
                f"Ctrl-C ended the run before {len(unwritten)} artifact(s) were written to {targets}: "
                f"{quoted(unwritten, limit=20)}."
            )

    def _try(
        self, write: Callable[[Sink], None], sinks: list[Sink], what: str, caught: type[BaseException] = Exception
    ) -> None:
        for sink in sinks:
            try:
                write(sink)
            except caught as error:
                text = f"{what} could not be written to {_target(sink)}: {summary(error)}. Training goes on."
                self._failures.append((text, (what, id(sink))))


def _target(sink: Sink) -> str:
    return "its file" if sink.logger is None else type(sink.logger).__name__


def _follows_ctrl_c() -> bool:
    return isinstance(sys.exception(), KeyboardInterrupt)
