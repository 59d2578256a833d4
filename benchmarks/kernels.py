"""Metric arithmetic on its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
import torchmetrics as tm
from torch import Tensor
from torch.utils.data import DataLoader
from torchmetrics import classification as C

from lightning_compile_metrics import Grouped

from .harness import Row, Settings, check_same, five_metrics, ratio, with_mixin


class Scorer(L.LightningModule):
    def __init__(self, metrics: tm.MetricCollection) -> None:
        super().__init__()
        self.metrics = metrics

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self.metrics.update(*batch)
        self.log_dict(self.metrics)


def scored_batches(count: int, size: int, classes: int, device: str) -> list[tuple[Tensor, Tensor]]:
    """Every class occurs, since the libraries average over absent ones differently."""
    torch.manual_seed(0)
    labels = torch.randperm(count * size, device=device) % classes
    logits = torch.randn(count * size, classes, device=device).scatter_add_(
        1, labels[:, None], torch.full((len(labels), 1), 2.0, device=device)
    )
    return list(zip(logits.split(size), labels.split(size), strict=True))


def exact_auroc(settings: Settings) -> Iterator[Row]:
    data, results = DataLoader(scored_batches(100, 500, 100, settings.device), batch_size=None), {}

    def validate(name: str) -> float:
        model = (with_mixin(Scorer) if name == "ours" else Scorer)(tm.MetricCollection([C.MulticlassAUROC(100)]))
        trainer = settings.trainer({} if name == "ours" else None)
        return settings.timed(lambda: results.update({name: trainer.validate(model, data, verbose=False)}))

    times = settings.interleaved({name: partial(validate, name) for name in ("plain", "ours")})
    check_same(results)
    text = "`validate()` with exact AUROC on 50,000 x 100 scores; over plain Lightning"
    yield Row(text, f"{ratio(times, 'ours', 'plain'):.2f}", "", "at most 0.1")


def within_a_step(settings: Settings, metrics: object, work: Callable[[], Any]) -> Any:
    """Kernels serve the metrics of a running Trainer only."""

    class Host(L.LightningModule):
        def on_validation_epoch_start(self) -> None:
            self.result = work()

        def validation_step(self, batch: Any) -> None:
            pass

    host = with_mixin(Host)()
    host.metrics = metrics
    settings.trainer({}, inference_mode=False).validate(host, DataLoader([0]), verbose=False)
    return host.result


def peer_metrics(classes: int, device: str) -> dict[str, tuple[dict[str, Any], Callable[..., None]]]:
    from ignite import metrics as ignite
    from torcheval import metrics as torcheval

    macro = {"num_classes": classes, "average": "macro", "device": device}
    by_torcheval = {
        "accuracy": torcheval.MulticlassAccuracy(device=device),
        "top5": torcheval.MulticlassAccuracy(k=5, device=device),
        "f1": torcheval.MulticlassF1Score(**macro),
        "precision": torcheval.MulticlassPrecision(**macro),
        "recall": torcheval.MulticlassRecall(**macro),
    }
    precision, recall = ignite.Precision(average=False, device=device), ignite.Recall(average=False, device=device)
    fed = {"accuracy": ignite.Accuracy(device=device), "top5": ignite.TopKCategoricalAccuracy(5, device=device)}
    # ignite derives the three macro values from two states, as its documentation advises.
    derived = {
        "f1": ignite.Fbeta(1, precision=precision, recall=recall),
        "precision": precision.mean(),
        "recall": recall.mean(),
    }
    return {
        "torcheval": (by_torcheval, lambda *batch: [metric.update(*batch) for metric in by_torcheval.values()]),
        "ignite": (
            fed | derived,
            lambda *batch: [metric.update(batch) for metric in (*fed.values(), precision, recall)],
        ),
    }


def five_metric_updates(settings: Settings) -> Iterator[Row]:
    for classes, size in ((10, 64), (100, 128), (1000, 256)):
        batches, results = scored_batches(100, size, classes, settings.device), {}
        ours = five_metrics(classes)
        contenders = {"ours": (ours, lambda *batch, metrics=ours: metrics.update(*batch))}
        contenders |= peer_metrics(classes, settings.device)

        def run(
            name: str, metrics: Any, update: Callable[..., None], batches: list = batches, results: dict = results
        ) -> float:
            for metric in metrics.values():
                metric.reset()
            start = settings.now()
            for batch in batches:
                update(*batch)
            results[name] = {key: float(metric.compute()) for key, metric in metrics.items()}
            return settings.now() - start

        rounds = partial(settings.interleaved, {name: partial(run, name, *pair) for name, pair in contenders.items()})
        times = within_a_step(settings, ours, rounds)
        check_same(results)
        best = min(("torcheval", "ignite"), key=lambda peer, times=times: ratio(times, peer, "ours"))
        text = f"five-metric update, {classes} classes, batch {size}; over the faster of torcheval and ignite"
        yield Row(
            text,
            f"{ratio(times, 'ours', best):.2f} ({best})",
            "",
            "at most 0.67",
        )


def groups(settings: Settings) -> Iterator[Row]:
    """100 updates with 128 samples of 100 classes, until they are counted."""
    batches = scored_batches(100, 128, 100, settings.device)
    cases = {
        "five metrics": partial(five_metrics, 100),
        "confusion matrix": partial(C.MulticlassConfusionMatrix, 100),
        "exact AUROC": partial(C.MulticlassAUROC, 100),
    }
    for name, make in cases.items():
        metrics = {"twenty": Grouped(make(), range(20)), "one": Grouped(make(), range(1)), "ungrouped": make()}

        def run(metric: tm.Metric) -> float:
            metric.reset()
            indices = torch.arange(128, device=settings.device) % len(getattr(metric, "names", "a"))
            keywords = {"groups": indices} if isinstance(metric, Grouped) else {}
            start = settings.now()
            for batch in batches:
                metric.update(*batch, **keywords)
            assert max(part.update_count for part in metric.modules() if isinstance(part, tm.Metric)) == len(batches)
            return settings.now() - start

        rounds = partial(settings.interleaved, {who: partial(run, metric) for who, metric in metrics.items()})
        times = within_a_step(settings, torch.nn.ModuleDict(metrics), rounds)
        text, ungrouped = f"{name} for 20 groups, `update`; over one group", ratio(times, "twenty", "ungrouped")
        yield Row(text, f"{ratio(times, 'twenty', 'one'):.2f}", f"over no groups {ungrouped:.2f}", "at most 2")
