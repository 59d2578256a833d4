"""Files under the logger's directory: for CSVLogger, for any logger without a sink of its own, and for none."""

import os
import uuid
from contextlib import suppress

import fsspec

from ..item import Item
from .base import Sink
from .encoding import files_of, folder_of, stems


class FileSink(Sink):
    @property
    def directory(self) -> str:
        logger = self.logger
        if not (root := getattr(logger, "log_dir", None)):
            root = getattr(logger, "save_dir", None) or self._default_root_dir
            if logger is not None:  # where ModelCheckpoint puts this logger's checkpoints
                version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
                root = os.path.join(root, folder_of(str(logger.name)), folder_of(version))
        return os.path.join(root, "artifacts")

    def send(self, item: Item) -> None:
        filesystem, root = fsspec.core.url_to_fs(self.directory)
        folder = f"{root}/{folder_of(item.key)}"
        if folder in item.written_to:
            return  # by another logger with the same directory
        filesystem.makedirs(folder, exist_ok=True)
        first = next(stems(item.step))
        endings = [name.removeprefix(first) for name in files_of(item, first)][-1:]
        stem = next(s for s in stems(item.step) if not any(filesystem.exists(f"{folder}/{s}{end}") for end in endings))
        for name, content in files_of(item, stem).items():
            unfinished = f"{folder}/.{uuid.uuid4().hex}.tmp"
            try:
                filesystem.pipe_file(unfinished, content)
                filesystem.mv(unfinished, f"{folder}/{name}")
            except BaseException:
                with suppress(OSError):
                    filesystem.rm_file(unfinished)
                raise
        item.written_to.add(folder)
