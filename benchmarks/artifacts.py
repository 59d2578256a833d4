"""What two figures cost per epoch, in four real loggers."""

import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import torchmetrics as tm
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.data import DataLoader
from torchmetrics import classification as C

from .harness import Row, Settings, with_mixin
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
    yield Row(text, f"{statistics.median(seconds[1:]):.2f} s", "", "under 0.3 s")
