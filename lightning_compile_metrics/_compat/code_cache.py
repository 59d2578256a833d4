"""Inductor's machine code for the CPU, which `torch.compiler.save_cache_artifacts` leaves out."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import cache_dir


def libraries() -> dict[str, Path]:
    """The kernels that this process has loaded, and the probes for the processor's instructions."""
    folder = Path(cache_dir())
    modules = [module for name, module in list(sys.modules.items()) if name.endswith(".kernel")]
    kernels = [Path(path) for module in modules if (path := vars(module).get("__file__"))]
    probes = [path for path in folder.glob("??/*.so") if len(path.suffixes) == 1]
    found = [path for path in (*kernels, *probes) if path.is_relative_to(folder) and path.exists()]
    return {path.relative_to(folder).as_posix(): path for path in found}


def install_library(name: str, content: bytes) -> None:
    """Other ranks on this machine may be doing the same."""
    path = Path(cache_dir()) / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        (temporary := path.with_name(f".{os.getpid()}.partial")).write_bytes(content)
        temporary.replace(path)


@contextmanager
def headers_only_after_a_miss() -> Iterator[None]:
    """Inductor spends seconds on precompiling its C++ headers before it looks whether there is anything to build."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    cache: Any = CppPythonBindingsCodeCache
    original, misses = vars(cache).get("_get_uncompiled_header"), counters["inductor"]["fxgraph_cache_miss"]
    if original is None:
        yield
        return

    def header(cls: type, device: str) -> str | None:
        return original.__func__(cls, device) if counters["inductor"]["fxgraph_cache_miss"] > misses else None

    cache._get_uncompiled_header = classmethod(header)
    try:
        yield
    finally:
        cache._get_uncompiled_header = original
