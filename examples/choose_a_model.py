"""Chooses the model that is best for its worst-served patients, then a decision threshold, and tests both.

The data are scikit-learn's copy of the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004): 442 patients,
and how far their disease had progressed a year later. The model predicts who progresses more than the median.
Writes to ./outputs/choose_a_model. Pass Lightning loggers to `main` to see the results in them.
Give an MLFlowLogger a `run_name`, since the fixed seed also fixes the name that MLflow draws.
"""

from collections.abc import Sequence

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger
from scipy.stats import bootstrap
from sklearn.datasets import load_diabetes
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryConfusionMatrix, BinaryROC, MulticlassRecall

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin, EpochMetric, Grouped

BMI = 2
WEIGHT_CLASSES = ["normal", "overweight", "obese"]


def auroc_with_interval(risk: Tensor, label: Tensor) -> dict[str, float]:
    data = (label.numpy(), risk.numpy())
    resampled = bootstrap(data, roc_auc_score, paired=True, n_resamples=200, method="percentile", random_state=0)
    low, high = resampled.confidence_interval
    return {"value": roc_auc_score(*data), "low": low, "high": high}


class Classifier(CompileMetricsMixin, L.LightningModule):
    threshold: Tensor

    def __init__(self, width: int = 64, lr: float = 2e-2) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(10, width), nn.GELU(), nn.Linear(width, 1), nn.Flatten(0))
        self.register_buffer("threshold", torch.tensor(0.5))  # a buffer is restored with the weights
        self.brier = Grouped(MeanSquaredError(), WEIGHT_CLASSES)
        self.recall = MulticlassRecall(2, average=None)
        self.roc, self.confusion = BinaryROC(), BinaryConfusionMatrix()
        self.auroc = EpochMetric(auroc_with_interval)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        features, label, _ = batch
        logits = self.net(features)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, label.float())
        self.recall.update((logits > 0).long(), label)
        self.log_dict({"train_loss": loss, "train_recall": self.recall}, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        features, label, weight_class = batch
        risk = self.net(features).sigmoid()
        losses = nn.functional.binary_cross_entropy(risk, label.float(), reduction="none")
        self.brier.update(risk, label.float(), groups=weight_class)  # val_brier/obese, val_brier/worst, ...
        self.recall.update((risk > 0.5).long(), label)
        self.roc.update(risk, label)
        self.confusion.update(risk, label)
        self.log_dict({"val_loss": losses.mean(), "val_brier": self.brier, "val_recall": self.recall})
        self.log_dict({"val_roc": self.roc, "val_confusion": self.confusion})
        self.log_rows("val_mistakes", {"risk": risk, "label": label, "loss": losses}, top_k=10, by="loss")

    def on_validation_epoch_end(self) -> None:
        _, true_positive_rate, thresholds = self.roc.compute()
        self.threshold.copy_(thresholds[true_positive_rate >= 0.9][0])  # the highest that finds 90 % of the cases

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        features, label, _ = batch
        risk = self.net(features).sigmoid()
        self.recall.update((risk >= self.threshold).long(), label)
        self.auroc.update(risk, label)
        self.log_dict({"test_recall": self.recall, "test_auroc": self.auroc})

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])


def main(loggers: Sequence[Logger] = (), width: int = 64, lr: float = 2e-2) -> None:
    L.seed_everything(0)
    raw, progression = (torch.tensor(part).float() for part in load_diabetes(return_X_y=True, scaled=False))
    weight_class = torch.bucketize(raw[:, BMI].contiguous(), torch.tensor([25.0, 30.0]), right=True)
    patients = TensorDataset(
        (raw - raw.mean(0)) / raw.std(0), (progression > progression.median()).long(), weight_class
    )
    part = torch.arange(len(raw)) % 4

    def loader(is_chosen: Tensor, shuffle: bool = False) -> DataLoader:
        return DataLoader(TensorDataset(*patients[is_chosen]), batch_size=32, shuffle=shuffle)

    callback = CompileMetricsCallback(class_names=["slow", "fast"], restore_best=True, log_best=True, log_history=True)
    trainer = L.Trainer(
        max_epochs=40,
        logger=list(loggers) or CSVLogger("outputs", name="choose_a_model"),
        log_every_n_steps=7,
        enable_progress_bar=False,
        callbacks=[callback, ModelCheckpoint(monitor="val_brier/worst"), EarlyStopping("val_brier/worst", patience=8)],
    )
    model = Classifier(width, lr)
    trainer.fit(model, loader(part >= 2, shuffle=True), loader(part == 0))

    best = callback.best["val_brier/worst"]
    print(f"\nThe worst group did best in epoch {best['epoch']} of {len(callback.history)}. Brier scores then:")
    for group in (*WEIGHT_CLASSES, "all"):
        print(f"{group:12}{best[f'val_brier/{group}']:.3f}")
    print(f"The model holds that epoch's weights, and its threshold of {model.threshold:.2f}.")
    trainer.test(model, loader(part == 1))


if __name__ == "__main__":
    main()
