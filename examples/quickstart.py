"""A compiled classifier for scikit-learn's digits, with metrics of every shape, logged to an offline W&B run.

Needs no account and no network. Writes to ./outputs/quickstart.
"""

import os
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
import wandb
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics import classification as metrics

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin


class RadialBasis(nn.Module):
    """Describes each pixel by its closeness to learnt levels. The compiler fuses such chains of elementwise work."""

    def __init__(self, pixels: int, levels: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.linspace(0, 1, levels).repeat(pixels, 1))
        self.sharpness = nn.Parameter(torch.full((pixels, levels), 2.0))

    def forward(self, pixels: Tensor) -> Tensor:
        distances = (pixels.unsqueeze(-1) - self.centres) * self.sharpness
        return ((1 - distances.square()) / (1 + distances.square())).flatten(1)


class DigitClassifier(CompileMetricsMixin, L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(RadialBasis(64, 32), nn.Linear(64 * 32, 10))
        members = {
            "accuracy": metrics.MulticlassAccuracy(10, average="micro"),
            "f1": metrics.MulticlassF1Score(10, average="macro"),
            "recall": metrics.MulticlassRecall(10, average=None),
            "auroc": metrics.MulticlassAUROC(10),
            "confusion": metrics.MulticlassConfusionMatrix(10),
        }
        self.metrics = MetricCollection(members, prefix="val_")

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        pixels, digits = batch
        loss = F.cross_entropy(self.net(pixels), digits)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        pixels, digits = batch
        logits = self.net(pixels)
        self.metrics.update(logits.softmax(1), digits)
        self.log_dict(self.metrics)
        pairs = torch.stack([digits, logits.argmax(1)], 1)
        self.log("val_mistakes", wandb.Table(["true", "predicted"], pairs[pairs[:, 0] != pairs[:, 1]].tolist()))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    L.seed_everything(0)
    outputs = Path("outputs/quickstart").resolve()
    outputs.mkdir(parents=True, exist_ok=True)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    train_x, val_x, train_y, val_y = train_test_split(pixels.float() / 16, digits, test_size=360, stratify=digits)

    files = CSVLogger(outputs, name="files")
    best = ModelCheckpoint(monitor="val_f1", mode="max", filename="{epoch}-{val_f1:.3f}")
    trainer = L.Trainer(
        max_epochs=20,
        devices=1,
        log_every_n_steps=10,
        logger=[files, WandbLogger(save_dir=outputs, offline=True)],
        # By default a job this short is not compiled. `compile=True` shows what a long job gets.
        callbacks=[CompileMetricsCallback(compile=True), EarlyStopping("val_f1", mode="max", patience=4), best],
    )
    trainer.fit(
        DigitClassifier(),
        DataLoader(TensorDataset(train_x, train_y), batch_size=64, shuffle=True, drop_last=True),
        DataLoader(TensorDataset(val_x, val_y), batch_size=120),
    )
    wandb.finish()

    uncompiled = DigitClassifier.load_from_checkpoint(best.best_model_path, map_location="cpu")
    accuracy = (uncompiled.net(val_x).argmax(1) == val_y).float().mean()
    print(f"\nValidation accuracy of the best checkpoint: {accuracy:.1%}")
    print(f"Checkpoint:          {best.best_model_path}")
    print(f"Tables and images:   {Path(files.log_dir, 'artifacts')}")
    print(f"Offline W&B run:     {outputs / 'wandb'}")


if __name__ == "__main__":
    main()
