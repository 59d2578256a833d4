"""`python -m lightning_compile_metrics` prints what a bug report needs: versions, C++ compiler and gates."""

import logging
import os
import platform
import shutil
from importlib.metadata import version

import lightning.pytorch as pl
import torch

from . import __version__, gates
from ._compat import torchmetrics as compat
from ._compat.lightning_names import loops_problem
from .compilation import gate


def main() -> None:
    print(f"lightning-compile-metrics {__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for name in ("torch", "lightning", "torchmetrics"):
        print(name, version(name))
    print("accelerator:", torch.accelerator.current_accelerator(check_available=True) or "none")
    compiler = os.environ.get("CXX", {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++"))
    print("C++ compiler:", shutil.which(compiler) or f"{compiler} was not found. torch needs it to compile for the CPU")

    logging.disable(logging.INFO)  # the Trainer's greeting
    trainer = pl.Trainer(accelerator="cpu", logger=False)
    trainer.strategy.connect(pl.LightningModule())
    problems = {
        gates.COMPILING: gate.problem(),
        gates.FAST_METRICS: compat.fast_metrics_problem(),
        gates.TRACKING: compat.tracking_problem(),
        gates.LOOPS: loops_problem(trainer),  # type: ignore[arg-type]
    }
    for part, problem in problems.items():
        print(f"{part.name}:", "on" if problem is None else f"off, because of {part.dependency}: {problem}")


if __name__ == "__main__":
    main()
