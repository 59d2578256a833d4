"""A confusion matrix, ROC curves, the worst predictions and a film, in W&B, TensorBoard, MLflow and CSV at once.

Needs scikit-learn, wandb, tensorboard and mlflow, but no account and no network. Writes to ./outputs/four_loggers.
"""

import os
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassROC

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin, Image, Video

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


class Classifier(CompileMetricsMixin, L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
        self.metrics = MetricCollection({"confusion": MulticlassConfusionMatrix(10), "roc": MulticlassROC(10)})
        self.templates: list[Tensor] = []

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        # Each class's weights as an 8 x 8 picture, side by side.
        self.templates.append(self.net[1].weight.detach().view(10, 8, 8).transpose(0, 1).reshape(8, 80).clone())
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        logits = self.net(images)
        losses = F.cross_entropy(logits, labels, reduction="none")
        self.metrics.update(logits.softmax(1), labels)
        self.log_dict(self.metrics)
        self.log("loss", losses.mean())
        rows = {"image": Image(images), "true": labels, "predicted": logits.argmax(1), "loss": losses}
        self.log_rows("worst", rows, top_k=8, by="loss")

    def on_train_epoch_end(self) -> None:
        frames = F.interpolate(torch.stack(self.templates)[:, None], scale_factor=8)
        self.log("templates", Video(frames, fps=10))
        self.templates.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    L.seed_everything(0)
    outputs = Path("outputs/four_loggers").resolve()
    outputs.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images).float() / 16, torch.tensor(digits.target))
    train, validation = random_split(data, [0.7, 0.3])

    loggers = [
        WandbLogger(save_dir=outputs, offline=True),
        TensorBoardLogger(outputs, name="tensorboard"),
        MLFlowLogger(tracking_uri=f"sqlite:///{outputs}/mlflow.db", artifact_location=str(outputs / "mlflow")),
        CSVLogger(outputs, name="csv"),
    ]
    callback = CompileMetricsCallback(compile=False, class_names=NAMES)
    trainer = L.Trainer(max_epochs=2, devices=1, logger=loggers, callbacks=[callback], enable_checkpointing=False)
    trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 128))
    print(f"\nAll four logs are in {outputs}")


if __name__ == "__main__":
    main()
