"""Inductor's machine code for the CPU, which `torch.compiler.save_cache_artifacts` leaves out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

NEEDED = (
    "_dynamo.utils.counters",
    "_inductor.runtime.cache_dir_utils.cache_dir",
    "_inductor.runtime.cache_dir_utils.default_cache_dir",
)


def folder() -> Path:
    """Where this process keeps inductor's code."""
    return Path(torch._inductor.runtime.cache_dir_utils.cache_dir())


def lock_file() -> Path:
    """A path that this user's processes on one machine agree on, even if each has its own cache folder."""
    return Path(torch._inductor.runtime.cache_dir_utils.default_cache_dir(), "compile_cache.lock")


def libraries() -> dict[str, Path]:
    """The kernels that this process has loaded, and the probes for the processor's instructions."""
    root = folder()
    modules = [module for name, module in list(sys.modules.items()) if name.endswith(".kernel")]
    kernels = [Path(path) for module in modules if (path := vars(module).get("__file__"))]
    probes = [path for path in root.glob("??/*.so") if len(path.suffixes) == 1]
    found = [path for path in (*kernels, *probes) if path.is_relative_to(root) and path.exists()]
    return {path.relative_to(root).as_posix(): path for path in found}


@contextmanager
def headers_only_after_a_miss() -> Iterator[None]:
    """Inductor spends seconds on precompiling its C++ headers before it looks whether there is anything to build."""
    from torch._inductor import codecache

    cache: Any = getattr(codecache, "CppPythonBindingsCodeCache", object)
    if (original := vars(cache).get("_get_uncompiled_header")) is None:  # it is only slower then
        yield
        return
    counters = torch._dynamo.utils.counters["inductor"]
    misses = counters["fxgraph_cache_miss"]

    def header(cls: type, device: str) -> str | None:
        return original.__func__(cls, device) if counters["fxgraph_cache_miss"] > misses else None

    cache._get_uncompiled_header = classmethod(header)
    try:
        yield
    finally:
        cache._get_uncompiled_header = original
