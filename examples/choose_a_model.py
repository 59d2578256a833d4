"""Keeps the model that is best for its worst-served patients, and reports all values of that epoch.

The data are scikit-learn's copy of the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004): 442 patients,
and how far their disease had progressed a year later. Writes to ./outputs/choose_a_model.
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

from lightning_compile_metrics import CompileMetricsCallback, Grouped

AGE, BMI = 0, 2
WEIGHT_CLASSES = ["normal", "overweight", "obese"]


class Regressor(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 64), nn.GELU(), nn.Linear(64, 1), nn.Flatten(0))
        self.error = Grouped(MeanAbsoluteError(), WEIGHT_CLASSES)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.l1_loss(self.predicted(batch[0]), batch[1])
        self.log("train_error", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int, dataloader_idx: int) -> None:
        features, progression, weight_class = batch
        self.error.update(self.predicted(features), progression, groups=weight_class)
        self.log("error", self.error)  # error/obese/younger, error/all/older, error/worst, ...

    def predicted(self, features: Tensor) -> Tensor:
        return 150 + 75 * self.net(features)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main() -> None:
    L.seed_everything(0)
    raw, progression = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True, scaled=False))
    weight_class = torch.bucketize(raw[:, BMI].contiguous(), torch.tensor([25.0, 30.0]), right=True)
    patients = TensorDataset((raw - raw.mean(0)) / raw.std(0), progression, weight_class)
    is_held_out, is_older = torch.arange(len(raw)) % 3 == 0, raw[:, AGE] >= 50

    def loader(is_chosen: Tensor, shuffle: bool = False) -> DataLoader:
        return DataLoader(TensorDataset(*patients[is_chosen]), batch_size=32, shuffle=shuffle)

    plugin = CompileMetricsCallback(compile=False, name_dataloaders=True, log_best=True)
    trainer = L.Trainer(
        max_epochs=60,
        logger=CSVLogger("outputs", name="choose_a_model"),
        log_every_n_steps=10,
        enable_progress_bar=False,
        callbacks=[plugin, ModelCheckpoint(monitor="error/worst"), EarlyStopping("error/all", patience=10)],
    )
    sets = {"younger": loader(is_held_out & ~is_older), "older": loader(is_held_out & is_older)}
    trainer.fit(Regressor(), loader(~is_held_out, shuffle=True), sets)

    best = plugin.best["error/worst"]
    print(f"\nThe worst group did best in epoch {best['epoch']} of {trainer.current_epoch}. Mean absolute errors then:")
    print(f"{'':12}{'younger':>9}{'older':>9}{'both':>9}")
    for group in (*WEIGHT_CLASSES, "all", "worst"):
        print(f"{group:12}" + "".join(f"{best[f'error/{group}{name}']:9.1f}" for name in ("/younger", "/older", "")))


if __name__ == "__main__":
    main()
