"""Segments discs and squares in noisy images that it makes, and looks at the results in Python.

Shows masks, per-class names, `restore_best` and `callback.artifacts`. Writes to ./outputs/segmentation. Needs pandas.
In a notebook, `artifacts = main()` and then `artifacts["test_worst"]` shows that table with its overlays.
"""

from collections.abc import Mapping

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassConfusionMatrix
from torchmetrics.segmentation import DiceScore, MeanIoU

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin, Mask

CLASSES = ["background", "disc", "square"]
SIDE = 32


def shapes(count: int, shuffle: bool = False) -> DataLoader:
    """Each image has a bright square and a dark disc, which may cover it."""
    grid = torch.stack(torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij"))
    to_square, to_disc = grid - torch.randint(4, SIDE - 4, (2, count, 2, 1, 1)).float()
    square_radius, disc_radius = torch.randint(3, 9, (2, count, 1, 1))
    labels = torch.zeros(count, SIDE, SIDE, dtype=torch.long)
    labels[to_square.abs().amax(1) < square_radius] = CLASSES.index("square")
    labels[to_disc.norm(dim=1) < disc_radius] = CLASSES.index("disc")
    images = torch.tensor([0.5, 0.3, 0.7])[labels] + 0.12 * torch.randn(labels.shape)
    return DataLoader(TensorDataset(images[:, None].clamp(0, 1), labels), batch_size=16, shuffle=shuffle)


class Segmenter(CompileMetricsMixin, L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1),
            nn.GroupNorm(1, 8),
            nn.ReLU(),
            nn.Conv2d(8, len(CLASSES), 5, padding=2),
        )
        self.metrics = MetricCollection(
            {
                "dice": DiceScore(len(CLASSES), include_background=False, average="none", input_format="index"),
                "miou": MeanIoU(len(CLASSES), include_background=False, input_format="index"),
                "confusion": MulticlassConfusionMatrix(len(CLASSES), normalize="true"),
            }
        )

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        predicted = self.net(images).argmax(1)
        self.metrics.update(predicted, labels)
        self.log("val", self.metrics)  # val/dice/disc, val/dice/square, val/miou, val/confusion
        if batch_idx == 0:
            self.log("val/predicted", Mask(predicted[:4], image=images[:4]))

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        images, labels = batch
        predicted = self.net(images).argmax(1)
        self.metrics.update(predicted, labels)
        self.log("test", self.metrics)
        wrong = (predicted != labels).sum((1, 2))
        rows = {"true": Mask(labels, image=images), "predicted": Mask(predicted, image=images), "wrong pixels": wrong}
        self.log_rows("test_worst", rows, top_k=3, by="wrong pixels")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def main() -> Mapping[str, object]:
    L.seed_everything(0)
    callback = CompileMetricsCallback(class_names=CLASSES, restore_best=True)
    trainer = L.Trainer(
        max_epochs=8,
        devices=1,
        logger=CSVLogger("outputs", name="segmentation"),
        log_every_n_steps=8,
        enable_progress_bar=False,
        callbacks=[callback, ModelCheckpoint(monitor="val/miou", mode="max")],
    )
    model = Segmenter()
    trainer.fit(model, shapes(128, shuffle=True), shapes(32))
    best = callback.best["val/miou"]
    print(f"Epoch {best['epoch']} was best: Dice {best['val/dice/disc']:.2f} for discs.")

    trainer.test(model, shapes(64))  # the model holds that epoch's weights
    print(callback.artifacts["test/confusion"].to_pandas().round(2))
    return callback.artifacts


if __name__ == "__main__":
    main()
