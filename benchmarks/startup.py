"""Whole short jobs, each in a process of its own: from an empty cache, from torch's, and from `compile_cache`."""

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
from torch import nn

from .harness import Row, Settings, with_mixin
from .training import Classifier, Transformer, loader

SHORT_START = {"compile": True, "regional": True, "compile_optimizer": True, "strict_compile": True}


def seconds(settings: Settings, job: str, plugin: dict[str, Any] | None, machine: str | None = None) -> float:
    """Of `fit`. `machine` is a folder for all that torch keeps between processes; by default an empty one."""
    with tempfile.TemporaryDirectory() as empty:
        folder = machine or empty
        env = {**os.environ, "TMPDIR": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, "-m", __name__, settings.device, job, json.dumps(plugin)]
        return float(subprocess.run(command, env=env, capture_output=True, check=True).stdout.split()[-1])


def cold_start(settings: Settings) -> Iterator[Row]:
    plain, ours = (seconds(settings, "transformer", plugin) for plugin in (None, SHORT_START))
    text = (
        "empty cache, 12 steps of the transformer with `regional` and `compile_optimizer`; over `torch.compile(model)`"
    )
    yield Row(text, f"{ours / plain:.2f} ({ours:.0f} s)", f"plain Lightning {plain:.0f} s", "at most 1.0")


def cold_check(settings: Settings) -> Iterator[Row]:
    without, checked = (seconds(settings, "transformer", {**SHORT_START, "verify": on}) for on in (False, True))
    yield Row("the same cold start; over `verify=False`", f"{checked / without:.2f}", "", "at most 1.1")


def short_job(settings: Settings) -> Iterator[Row]:
    plain, ours = (seconds(settings, "mlp", plugin) for plugin in (None, {"compile": True, "only_if_faster": True}))
    text = "empty cache, 2,000 steps of the MLP with five metrics and `only_if_faster`; over plain Lightning"
    yield Row(text, f"{ours / plain:.2f} ({ours:.1f} s)", f"plain Lightning {plain:.1f} s", "at most 0.75")


def cache_file(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as first:
        carried = {**SHORT_START, "compile_cache": str(Path(first) / "code.cache")}
        cold = seconds(settings, "transformer", carried, first)
        warm, ours = seconds(settings, "transformer", SHORT_START, first), seconds(settings, "transformer", carried)
    text = "the transformer on a new machine with only `compile_cache`; over torch's own warm cache"
    yield Row(text, f"{ours / warm:.2f} ({ours:.1f} s)", f"warm {warm:.1f} s, cold {cold:.0f} s", "at most 1.3")


def main(device: str, job: str, plugin: dict[str, Any] | None) -> None:
    torch.manual_seed(0)
    if job == "mlp":
        net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 100))
        classes, logs, batches = 100, "update", [(torch.randn(128, 64), torch.randint(100, (128,)))] * 2000
    else:
        net = Transformer()
        classes, logs, batches = 10, None, [(torch.randn(32, 16, 64), torch.randint(10, (32,)))] * 12
    torch.set_flush_denormal(True)
    model, started = (Classifier if plugin is None else with_mixin(Classifier))(net, classes, logs), time.perf_counter()
    if plugin is None and job == "transformer":
        model.net = torch.compile(model.net)
    Settings(device, 1).trainer(plugin).fit(model, loader(batches))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
