"""Files under the logger's directory: for CSVLogger, for any logger without a sink of its own, and for none."""

import json
import math
import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import fsspec
from fsspec.utils import get_protocol

from ..._messages import Messages
from ..item import Item
from .base import Sink
from .encoding import files_of, folder_of, stems


class FileSink(Sink):
    """Writes each artifact to `<log directory>/artifacts/<key>/`, and never replaces a file."""

    def __init__(self, logger: Any, default_root_dir: str, messages: Messages) -> None:
        super().__init__(logger, default_root_dir, messages)
        if not (root := getattr(logger, "log_dir", None)):
            root = getattr(logger, "save_dir", None) or default_root_dir
            if logger is None:
                messages.info(f"There is no logger, so artifacts go to {root}/artifacts.")
            else:  # where ModelCheckpoint puts this logger's checkpoints
                version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
                root = os.path.join(root, folder_of(str(logger.name)), folder_of(version))
        self.directory = os.path.join(root, "artifacts")
        self._filesystem, self._root = fsspec.core.url_to_fs(self.directory)
        self.background = self.background or get_protocol(self.directory) not in ("file", "local")

    def send(self, item: Item) -> None:
        folder = f"{self._root}/{folder_of(item.key)}"
        if folder in item.written_to:
            return  # by another logger with the same directory
        first = next(stems(item.step))
        endings = [name.removeprefix(first) for name in files_of(item, first)]
        # The first and the last tell whether a stem is taken, also by a batch of another size.
        telling = {*endings[:1], *endings[-1:]}
        stem = next(
            s for s in stems(item.step) if not any(self._filesystem.exists(f"{folder}/{s}{e}") for e in telling)
        )
        write_files(self._filesystem, folder, files_of(item, stem))
        item.written_to.add(folder)

    def summarize(self, values: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        write_files(self._filesystem, self._root, {"best.json": json.dumps(finite, indent=2).encode()})


def write_files(filesystem: fsspec.AbstractFileSystem, folder: str, files: Mapping[str, bytes]) -> None:
    """In order, and each whole or not at all. No call here reads a `[` or `*` in a path as a glob."""
    filesystem.makedirs(folder, exist_ok=True)
    # An object store shows a file only once it is whole. Its `mv` would be two more requests, and take globs.
    is_local = "file" in ([filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol)
    for name, content in files.items():
        unfinished = f"{folder}/.{uuid.uuid4().hex}.tmp" if is_local else f"{folder}/{name}"
        try:
            filesystem.pipe_file(unfinished, content)
            if is_local:
                filesystem.mv(unfinished, f"{folder}/{name}")
        except BaseException:
            with suppress(Exception):
                filesystem.rm_file(unfinished)
            raise
