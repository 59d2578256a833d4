"""Start-up with `compile=True`, each in a new process: from an empty cache, from torch's, and from `compile_cache`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .harness import Row, Settings, graphs_run
from .training import Classifier, Transformer, loader

SHORT_START = {"compile": True, "regional": True, "compile_optimizer": True, "strict_compile": True}


def seconds(settings: Settings, plugin: dict[str, Any] | None, machine: str | None = None) -> float:
    """Of `fit`. `machine` is a folder for all that torch keeps between processes; by default an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        folder = machine or empty
        env = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, "-m", __name__, settings.device, json.dumps(plugin)]
        return float(subprocess.run(command, env=env, capture_output=True, check=True).stdout.split()[-1])


def cold_start(settings: Settings) -> Iterator[Row]:
    plain, ours = (seconds(settings, plugin) for plugin in (None, SHORT_START))
    text = (
        "empty cache, 12 steps of the transformer with `regional` and `compile_optimizer`; over `torch.compile(model)`"
    )
    yield Row(text, f"{ours / plain:.2f} ({ours:.0f} s)", f"plain Lightning {plain:.0f} s", "at most 1.0")


def cache_file(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as first:
        carried = {**SHORT_START, "compile_cache": str(Path(first) / "code.cache")}
        cold = seconds(settings, carried, first)
        warm, ours = seconds(settings, SHORT_START, first), seconds(settings, carried)
    text = "the transformer on a new machine with only `compile_cache`; over torch's own warm cache"
    yield Row(text, f"{ours / warm:.2f} ({ours:.1f} s)", f"warm {warm:.1f} s, cold {cold:.0f} s", "at most 1.3")


def main(device: str, plugin: dict[str, Any] | None) -> None:
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    batches = [(torch.randn(32, 16, 64), torch.randint(10, (32,)))] * 12
    model, started = Classifier(Transformer(), 10, None), time.perf_counter()
    if plugin is None:
        model.net = torch.compile(model.net)
    (trainer := Settings(device, 1).trainer(plugin)).fit(model, loader(batches))
    print(time.perf_counter() - started)
    assert plugin is None or graphs_run(trainer), "no graph ran"


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
