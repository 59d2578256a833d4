"""What two figures cost per epoch in four real loggers, and what a slow store costs training."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import fsspec
import lightning as L
import torch
import torchmetrics as tm
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.data import DataLoader
from torchmetrics import classification as C

from lightning_compile_metrics import Image

from .harness import MemoryLogger, Row, Settings, ratio, with_mixin
from .kernels import Scorer, scored_batches


def four_loggers(settings: Settings) -> Iterator[Row]:
    import wandb

    class Timed(Scorer):
        def training_step(self, batch: Any) -> None:
            pass

        def configure_optimizers(self) -> None:
            pass

        def on_validation_epoch_end(self) -> None:
            self.started = settings.now()

        def on_validation_end(self, *args: Any) -> None:
            seconds.append(settings.now() - self.started)

    seconds: list[float] = []
    data = DataLoader(scored_batches(4, 250, 10, settings.device), batch_size=None)
    metrics = tm.MetricCollection({"confusion": C.MulticlassConfusionMatrix(10), "roc": C.MulticlassROC(10)})
    with tempfile.TemporaryDirectory() as folder:
        loggers = [
            WandbLogger(save_dir=folder, offline=True),
            TensorBoardLogger(folder, name="board"),
            MLFlowLogger(tracking_uri=f"sqlite:///{folder}/mlflow.db", artifact_location=f"{folder}/mlflow"),
            CSVLogger(folder),
        ]
        trainer = settings.trainer({}, logger=loggers, max_epochs=settings.rounds + 1, num_sanity_val_steps=0)
        trainer.fit(with_mixin(Timed)(metrics), data, data)
        wandb.finish()
    text = "a confusion matrix and ROC curves of 10 classes, to W&B, TensorBoard, MLflow and CSV; per epoch"
    yield Row(text, f"{statistics.median(seconds[1:]):.2f} s", "", "under 0.5 s")


class SlowStore(MemoryFileSystem):
    """Each request takes `latency` seconds."""

    protocol = "slow"
    latency, requests = 0.0, 0

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path.removeprefix("slow://"))

    def _request(self) -> None:
        SlowStore.requests += 1
        time.sleep(SlowStore.latency)

    def exists(self, path: str, **options: Any) -> bool:
        self._request()
        return path in self.store

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self._request()

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        self._request()
        super().pipe_file(path, value, **options)


class StoreLogger(MemoryLogger):
    log_dir = "slow://logs"


class Illustrated(L.LightningModule):
    """Logs a matrix, a table of four pictures and a text at each epoch's end."""

    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 512))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def on_train_epoch_end(self) -> None:
        self.log_dict({"matrix": torch.rand(10, 10), "note": f"epoch {self.current_epoch}"})
        self.log_rows("samples", {"picture": Image(torch.rand(4, 3, 32, 32)), "loss": torch.rand(4)})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-3)


def slow_store(settings: Settings) -> Iterator[Row]:
    def fit(latency: float) -> float:
        SlowStore.latency, SlowStore.requests = latency, 0
        SlowStore.store.clear()
        marks: list[float] = []
        clock = L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda *args: marks.append(settings.now()))
        trainer = settings.trainer({}, clock, logger=StoreLogger(), max_epochs=epochs)
        ends[latency].append(settings.timed(partial(trainer.fit, with_mixin(Illustrated)(), data)))
        assert len(SlowStore.store) == 8 * epochs, "a file is missing"
        return marks[-1] - marks[1]  # whole epochs, each with the uploads of the one before

    fsspec.register_implementation("slow", SlowStore, clobber=True)
    epochs, data = 4, DataLoader([torch.randn(256, 512, device=settings.device)] * 80, batch_size=None)
    ends: dict[float, list[float]] = {0.1: [], 0.0: []}
    times = settings.interleaved({"slow": partial(fit, 0.1), "instant": partial(fit, 0.0)})
    epoch, requests = statistics.median(times["instant"]) / (epochs - 2), SlowStore.requests // epochs
    text = f"a store that takes 100 ms for each of {requests} requests per {epoch:.1f} s epoch, over an instant one"
    yield Row(f"{text}; time per epoch", f"{ratio(times, 'slow', 'instant'):.3f}", "", "under 1.02")
    wait = statistics.median(slow - instant for slow, instant in zip(ends[0.1], ends[0.0], strict=True))
    yield Row("the same; how much longer `fit` takes, which waits for the last epoch's uploads", f"{wait:.1f} s")
