"""`compile_cache`: one file that carries compiled code to other machines and processes."""

import hashlib
import pickle
import platform
import re
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from .._compat import code_cache
from .._messages import Messages, summary

_MAGIC = b"lightning_compile_metrics compile cache 1\n"
_MOST_BUNDLES = 8


class _Bundle(NamedTuple):
    """What one process has compiled. A file holds several, so that `test` does not throw out what `fit` needs."""

    keys: set[str]
    graphs: bytes
    processor: str
    libraries: dict[str, bytes]

    def holds(self, keys: set[str], processor: str) -> bool:
        return keys <= self.keys and processor == self.processor


class CacheFile:
    def __init__(self, path: str | None, is_writer: bool, messages: Messages) -> None:
        self._path, self._is_writer, self._messages = path, is_writer, messages
        self._bundles: list[_Bundle] = []
        self._graphs_saved = 0

    @property
    def has_code(self) -> bool:
        return bool(self._bundles)

    def load(self) -> None:
        """Each rank reads for itself, so that none waits for another."""
        if self._path is None:
            return
        try:
            files, path = fsspec.core.url_to_fs(self._path)
            bundles = _unpack(files.cat_file(path)) if files.exists(path) else []
            for bundle in bundles:
                if torch.compiler.load_cache_artifacts(bundle.graphs) is None:
                    raise ValueError("torch cannot read it")
                for name, content in bundle.libraries.items() if bundle.processor == _processor() else ():
                    code_cache.install_library(name, content)
            self._bundles = bundles
        except Exception as error:
            self._messages.warn(f"compile_cache={self._path!r} is not used, and will be written anew. {summary(error)}")

    def save(self, graphs: int) -> None:
        """Writes if the run's number of graphs has changed, and the file lacks any."""
        if self._path is None or not self._is_writer or graphs == self._graphs_saved:
            return
        self._graphs_saved = graphs
        try:
            if (saved := torch.compiler.save_cache_artifacts()) is None:
                return
            libraries, processor = code_cache.libraries(), _processor()
            keys = {*saved[1].inductor_artifacts, *saved[1].aot_autograd_artifacts, *libraries}
            if not any(bundle.holds(keys, processor) for bundle in self._bundles):
                new = _Bundle(keys, saved[0], processor, {name: path.read_bytes() for name, path in libraries.items()})
                others = [bundle for bundle in self._bundles if not new.holds(bundle.keys, bundle.processor)]
                self._bundles = [*others, new][-_MOST_BUNDLES:]
                _write(self._path, _pack(self._bundles))
        except Exception as error:
            self._messages.warn(f"compile_cache={self._path!r} could not be written. {summary(error)}", topic=self)


def _processor() -> str:
    """Kernels are built for the very instructions of the machine that compiles them."""
    with suppress(OSError, IndexError):
        return re.findall(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    return f"{platform.platform()} {platform.processor()}"


def _pack(bundles: list[_Bundle]) -> bytes:
    body = f"{torch.__version__}\n".encode() + zlib.compress(pickle.dumps(list(map(tuple, bundles))), 1)
    return _MAGIC + hashlib.sha256(body).digest() + body


def _unpack(content: bytes) -> list[_Bundle]:
    body = content[len(_MAGIC) + hashlib.sha256().digest_size :]
    if content != _MAGIC + hashlib.sha256(body).digest() + body:
        raise ValueError("it is damaged, or is no such cache")
    version, _, packed = body.partition(b"\n")
    if version.decode() != str(torch.__version__):
        raise ValueError(f"it is from torch {version.decode()}")
    return [_Bundle(*fields) for fields in pickle.loads(zlib.decompress(packed))]


def _write(url: str, content: bytes) -> None:
    files, path = fsspec.core.url_to_fs(url)
    if not isinstance(files, LocalFileSystem):
        return files.pipe_file(path, content)  # an object store shows a file only when it is whole
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    temporary = Path(f"{path}.{uuid.uuid4().hex}.partial")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
