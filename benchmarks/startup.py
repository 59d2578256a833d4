"""How long compiling takes in a first process, and in a second one that finds torch's cache."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

from .harness import Row, Settings, with_mixin
from .training import Classifier, Transformer, loader


def cold_and_warm(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        command, env = (
            [sys.executable, "-m", __name__, settings.device],
            {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache},
        )
        cold, warm = (float(subprocess.run(command, env=env, capture_output=True, check=True).stdout) for _ in range(2))
    yield Row("compiling the transformer and its optimizer; one process each", f"cold {cold:.0f} s, warm {warm:.0f} s")


if __name__ == "__main__":
    trainer = Settings(sys.argv[1], 1).trainer({"compile": True, "compile_optimizer": True, "strict_compile": True})
    batches = [(torch.randn(32, 16, 64), torch.randint(10, (32,)))] * 3
    trainer.fit(with_mixin(Classifier)(Transformer(), 10, None), loader(batches))
    print(sum(report.seconds for report in trainer.callbacks[0].compile_report.values()))
