"""Interleaved timing, and the pieces that several benchmarks share."""

import gc
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import lightning as L
import torch
from torchmetrics import MetricCollection
from torchmetrics import classification as C

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin

Times = dict[str, list[float]]


class Row(NamedTuple):
    workload: str
    ours: str
    peers: str = ""
    target: str = ""


@dataclass
class Settings:
    device: str
    rounds: int
    job_seconds: float = 0
    only: Sequence[str] = ()
    """Parts of the names of the workloads in `fields` to run. Empty for all."""

    def now(self) -> float:
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def timed(self, work: Callable[[], object]) -> float:
        start = self.now()
        work()
        return self.now() - start

    def interleaved(self, contenders: Mapping[str, Callable[[], float]]) -> Times:
        """Each contender returns its own seconds. The order rotates, and a first round warms up."""
        names = list(contenders)
        times: Times = {name: [] for name in names}
        gc.freeze()  # keeps the collections below short
        for index in range(self.rounds + 1):
            for name in names[index % len(names) :] + names[: index % len(names)]:
                gc.collect()
                times[name].append(contenders[name]())
        return {name: seconds[1:] for name, seconds in times.items()}

    def trainer(self, plugin: dict[str, Any] | None, *callbacks: L.Callback, **options: Any) -> L.Trainer:
        """`plugin` holds the callback's arguments, which compile nothing unless they say so. None leaves it out."""
        ours = [] if plugin is None else [CompileMetricsCallback(**{"compile": False, **plugin})]
        quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        basics = {"accelerator": self.device, "devices": 1, "max_epochs": 1, "logger": MemoryLogger()}
        return L.Trainer(callbacks=[*ours, *callbacks], **{**quiet, **basics, **options})


class MemoryLogger(L.pytorch.loggers.Logger):
    """Keeps disks out of the timings."""

    name, version = "memory", 0

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[dict[str, float]] = []

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        self.rows.append(metrics)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass


def prepare_process() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or a contender that has trained for longer is slowed by its tiny gradients
    warnings.simplefilter("ignore")
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)


def graphs_run(trainer: L.Trainer) -> int:
    """How many graphs the last Trainer call ran, in the modules that stayed compiled to its end."""
    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, CompileMetricsCallback)]
    reports = [report for callback in callbacks for report in callback.compile_report.values() if not report.fallback]
    return sum(max(report.graphs, report.checked + len(report.unchecked)) for report in reports)


def with_mixin(module: type) -> type:
    return type(module.__name__, (CompileMetricsMixin, module), {})


def ratio(times: Times, above: str, below: str) -> float:
    """The median of the rounds' own ratios."""
    return statistics.median(a / b for a, b in zip(times[above], times[below], strict=True))


def five_metrics(classes: int) -> MetricCollection:
    members = {
        "accuracy": C.MulticlassAccuracy(classes, average="micro"),
        "top5": C.MulticlassAccuracy(classes, top_k=5, average="micro"),
        "f1": C.MulticlassF1Score(classes),
        "precision": C.MulticlassPrecision(classes),
        "recall": C.MulticlassRecall(classes),
    }
    return MetricCollection(members)


def check_same(results: Mapping[str, Any], tolerance: float = 1e-5) -> None:
    (first, expected), *others = results.items()
    for name, found in others:
        torch.testing.assert_close(
            found,
            expected,
            atol=tolerance,
            rtol=tolerance,
            check_dtype=False,
            msg=f"{name} differs from {first}: {found} and {expected}",
        )
