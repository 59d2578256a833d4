"""`compile_cache`: one file that carries compiled code to other machines and processes."""

import hashlib
import pickle
import platform
import re
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import fsspec
import torch

from .._compat import code_cache
from .._messages import Messages, summary

_MAGIC = b"lightning_compile_metrics compile cache 1\n"
_BUNDLES_PER_RANK = 8
_LOCK_SECONDS = 120


class _Bundle(NamedTuple):
    """What one process has compiled. A file holds several: each rank has its own, and so have `fit` and `test`."""

    keys: set[str]
    graphs: bytes
    processor: str
    libraries: dict[str, bytes]

    def holds(self, other: "_Bundle") -> bool:
        return other.keys <= self.keys and other.processor == self.processor


class CacheFile:
    """The file that `compile_cache` names. Reading and writing it takes no collective, so it cannot hang a run.

    torch's cache key holds a device's index, so every rank of the first node is a writer and adds its own code.
    """

    def __init__(self, path: str | None, is_writer: bool, messages: Messages, local_ranks: int = 1) -> None:
        self._path, self._is_writer, self._messages = path, is_writer, messages
        self._most_bundles = _BUNDLES_PER_RANK * local_ranks
        self._graphs_saved = 0

    def load(self) -> None:
        """Put the file's code into torch's own caches."""
        if self._path is None:
            return
        try:
            for bundle in _read(self._path):
                if torch.compiler.load_cache_artifacts(bundle.graphs) is None:
                    raise ValueError("torch cannot read it")
                if bundle.processor == _processor():
                    _install(bundle.libraries)
        except Exception as error:
            self._messages.warn(f"compile_cache={self._path!r} is not used, and will be rewritten. {summary(error)}")

    def save(self, graphs: int) -> None:
        """Add this process's code, if the run's number of graphs has changed and the file lacks any of them."""
        if self._path is None or not self._is_writer or graphs == self._graphs_saved:
            return
        self._graphs_saved = graphs
        try:
            if (saved := torch.compiler.save_cache_artifacts()) is None:
                return
            libraries = {name: path.read_bytes() for name, path in code_cache.libraries().items()}
            keys = {*saved[1].inductor_artifacts, *saved[1].aot_autograd_artifacts, *libraries}
            with filelock.FileLock(code_cache.lock_file(), _LOCK_SECONDS):
                self._add(self._path, _Bundle(keys, saved[0], _processor(), libraries))
        except Exception as error:
            self._messages.warn(f"compile_cache={self._path!r} could not be written. {summary(error)}", topic=self)

    def _add(self, url: str, new: _Bundle) -> None:
        try:
            bundles = _read(url)  # again, since another rank may have written it
        except ValueError:
            bundles = []
        if not any(bundle.holds(new) for bundle in bundles):
            others = [bundle for bundle in bundles if not new.holds(bundle)]
            _write(url, _pack([*others, new][-self._most_bundles :]))


def _install(libraries: dict[str, bytes]) -> None:
    for name, content in libraries.items():
        if not (path := code_cache.folder() / name).exists():
            _write(str(path), content)


def _processor() -> str:
    """Kernels are built for the very instructions of the machine that compiles them."""
    with suppress(OSError, IndexError):
        return re.findall(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    return f"{platform.platform()} {platform.processor()}"


def _pack(bundles: list[_Bundle]) -> bytes:
    body = f"{torch.__version__}\n".encode() + zlib.compress(pickle.dumps(list(map(tuple, bundles))), 1)
    return _MAGIC + hashlib.sha256(body).digest() + body


def _read(url: str) -> list[_Bundle]:
    files, path = fsspec.core.url_to_fs(url)
    if not files.exists(path):
        return []
    content = files.cat_file(path)
    body = content[len(_MAGIC) + hashlib.sha256().digest_size :]
    if content != _MAGIC + hashlib.sha256(body).digest() + body:
        raise ValueError("it is corrupted, or is not a compile cache")
    version, _, packed = body.partition(b"\n")
    if version.decode() != str(torch.__version__):
        raise ValueError(f"it is from torch {version.decode()}, and this is {torch.__version__}")
    return [_Bundle(*fields) for fields in pickle.loads(zlib.decompress(packed))]


def _write(url: str, content: bytes) -> None:
    """Whole or not at all: a transaction writes a temporary file, or an upload that shows only at its end."""
    files, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    with files.transaction, files.open(path, "wb") as file:
        file.write(content)
