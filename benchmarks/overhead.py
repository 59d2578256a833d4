"""The programs that gain least, with `compile=False`: custom and unoptimized metrics, and short epochs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import lightning as L
import torch
import torchmetrics as tm
from torch import Tensor, nn
from torchmetrics.image import PeakSignalNoiseRatio
from torchmetrics.retrieval import RetrievalMRR
from torchmetrics.segmentation import MeanIoU

from .harness import Row, Settings, check_same, ratio
from .training import loader


class Dice(tm.Metric):
    full_state_update = False

    def __init__(self) -> None:
        super().__init__()
        for name in ("intersection", "total"):
            self.add_state(name, torch.zeros(()), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        self.intersection += torch.sum(preds * target)
        self.total += torch.sum(preds + target)

    def compute(self) -> Tensor:
        return 2 * self.intersection / self.total


@dataclass
class Workload:
    """A whole `validate`, or a whole `fit` if it has epochs. With several dataloaders, each has one metric."""

    metric: Callable[[], tm.Metric]
    batch: tuple[Tensor, ...]
    batches: int = 100
    loaders: int = 1
    epochs: int = 0
    method: str = "update"
    target: str = "at most 1.05"


class Evaluator(L.LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.workload, self.net = workload, nn.Linear(4, 4)
        self.metrics = nn.ModuleList(workload.metric() for _ in range(max(4, workload.loaders)))

    def training_step(self, batch: object) -> Tensor:
        return self.net(torch.ones(4, device=self.device)).square().mean()

    def validation_step(self, batch: tuple[Tensor, ...], batch_idx: int, dataloader_idx: int = 0) -> None:
        for index in [dataloader_idx] if self.workload.loaders > 1 else range(len(self.metrics)):
            metric = self.metrics[index]
            if self.workload.method == "update":
                metric.update(*batch)
            else:
                metric(*batch)
            self.log(f"metric{index}", metric, batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


def workloads() -> dict[str, Workload]:
    torch.manual_seed(0)
    numbers, masks, images = (tuple(torch.rand(2, *shape)) for shape in [(64,), (8, 224, 224), (2, 3, 224, 224)])
    labels, label_maps = tuple(torch.randint(5, (2, 64))), tuple(torch.randint(5, (2, 4, 32, 32)))
    queries = torch.rand(64), torch.rand(64) < 0.3, torch.arange(64) // 8
    return {
        "a custom metric on 64 values": Workload(Dice, numbers),
        "the same by `metric(...)`": Workload(Dice, numbers, method="forward"),
        "a custom metric on masks of 8 x 224 x 224": Workload(Dice, masks, batches=60),
        "PSNR": Workload(partial(PeakSignalNoiseRatio, 1.0), images, batches=60),
        "R2": Workload(tm.R2Score, numbers),
        "Pearson correlation": Workload(tm.PearsonCorrCoef, numbers),
        "mean IoU": Workload(partial(MeanIoU, 5, input_format="index"), label_maps, batches=60),
        "retrieval MRR": Workload(RetrievalMRR, queries),
        "100 epochs of one batch": Workload(partial(tm.F1Score, "multiclass", num_classes=5), labels, 1, epochs=100),
        "60 dataloaders of two batches": Workload(tm.MeanSquaredError, numbers, batches=2, loaders=60),
        "a single batch": Workload(tm.MeanSquaredError, numbers, batches=1, target=""),
    }


def never_slower(settings: Settings) -> Iterator[Row]:
    def run(workload: Workload, name: str, results: dict) -> float:
        model, data = Evaluator(workload), loader([workload.batch] * workload.batches)
        started = settings.now()
        options = {"max_epochs": workload.epochs, "num_sanity_val_steps": 0, "logger": False}
        trainer = settings.trainer({} if name == "ours" else None, **options)
        if workload.epochs:
            trainer.fit(model, data, data)
        else:
            trainer.validate(model, [data] * workload.loaders, verbose=False)
        results[name] = dict(trainer.callback_metrics)
        return settings.now() - started

    for text, workload in workloads().items():
        results: dict = {}
        times = settings.interleaved({name: partial(run, workload, name, results) for name in ("plain", "ours")})
        check_same(results, tolerance=1e-4)
        plain = f"plain Lightning {1000 * min(times['plain']):.0f} ms"
        yield Row(f"{text}; over plain Lightning", f"{ratio(times, 'ours', 'plain'):.2f}", plain, workload.target)
