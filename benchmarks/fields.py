"""Evaluation and logging in many fields: whole Trainer calls on ready-made model outputs, over plain Lightning.

Times are CPU time. Memory is the growth of the process's peak during the call, which only Linux reports.
"""

import csv
import ctypes
import importlib.util
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import lightning as L
import torch
import torchmetrics as tm
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import audio, image, retrieval, segmentation, text
from torchmetrics import classification as C
from torchmetrics.functional import classification as functional

from lightning_compile_metrics import EpochMetric, Grouped

from . import field_data as data
from . import field_peers as peers
from .harness import Settings, check_same, ratio

COLUMNS = ("name", "workload", "plain Lightning", "ratio", "target", "peak MB, plain / ours", "fastest peer")


class Program(L.LightningModule):
    """Gives each batch to `step`, and each validation's end to `end`. The base class does nothing with them."""

    trains = False

    def __init__(self, *makers: Callable[..., Any]) -> None:
        super().__init__()
        self.makers, self.weight = makers, nn.Parameter(torch.ones(()))

    def step(self, *batch: Any) -> None:
        pass

    def training_step(self, batch: Any) -> Tensor:
        self.step(*batch)
        return self.weight.square()

    def validation_step(self, batch: Any) -> None:
        self.step(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def log_all(self, values: Any, **options: Any) -> None:
        self.log_dict({str(index): value for index, value in enumerate(values)}, batch_size=1, **options)


class Idle(Program):
    trains = True


class Scalars(Program):
    trains = True

    def step(self, values: Tensor, _: Tensor) -> None:
        self.log_all(values)


class Updated(Program):
    def __init__(self, *makers: Callable[[], tm.Metric]) -> None:
        super().__init__()
        self.metrics = nn.ModuleList(make() for make in makers)

    def step(self, *batch: Any) -> None:
        for metric in self.metrics:
            metric.update(*batch)
        self.log_all(self.metrics)


class Called(Updated):
    def step(self, *batch: Any) -> None:
        for metric in self.metrics:
            metric(*batch)
        self.log_all(self.metrics)


class Computed(Updated):
    """For results that are dicts or vectors, which plain Lightning cannot log."""

    def step(self, *batch: Any) -> None:
        for metric in self.metrics:
            metric.update(*batch)

    def on_validation_epoch_end(self) -> None:
        for metric in self.metrics:
            result = metric.compute()
            self.log_all(part.float().mean() for part in (result.values() if isinstance(result, dict) else [result]))
            metric.reset()


class Functions(Program):
    def step(self, *batch: Any) -> None:
        self.log_all(function(*batch) for function in self.makers)


class Collected(Program):
    """Keeps the batches in a list, and logs what a function makes of that."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        super().__init__()
        self.function, self.batches = function, []

    def step(self, *batch: Any) -> None:
        self.batches.append(batch)

    def on_validation_epoch_end(self) -> None:
        self.log_all(map(float, self.function(self.batches)))


class Rows(Program):
    def step(self, predicted: Tensor, true: Tensor) -> None:
        self.log_rows("rows", {"predicted": predicted, "true": true})


class Frames(Program):
    def step(self, *batch: Any) -> None:
        self.log("table", _frame(batch))


class ByGroup(Program):
    def __init__(self) -> None:
        super().__init__()
        self.f1 = Grouped(C.MulticlassF1Score(10), range(20))

    def step(self, logits: Tensor, labels: Tensor) -> None:
        self.f1.update(logits, labels, groups=torch.arange(len(labels)) % 20)
        self.log("f1", self.f1, batch_size=1)


class ByMask(Updated):
    def __init__(self) -> None:
        super().__init__(*[partial(C.MulticlassF1Score, 10)] * 20)

    def step(self, logits: Tensor, labels: Tensor) -> None:
        groups = torch.arange(len(labels)) % 20
        for group, metric in enumerate(self.metrics):
            metric.update(logits[groups == group], labels[groups == group])
            self.log(f"f1/{group}", metric, batch_size=1)


def _frame(batch: Any) -> Any:
    import pandas as pd

    return pd.DataFrame(dict(zip(("predicted", "true"), batch)))


def _write_frames(batches: list[Any]) -> list[float]:
    import pandas as pd

    with tempfile.TemporaryFile("w") as file:
        pd.concat(map(_frame, batches)).to_csv(file, index=False)
    return []


def _write_rows(batches: list[Any]) -> list[float]:
    with tempfile.TemporaryFile("w") as file:
        for batch in batches:
            csv.writer(file).writerows(zip(*(column.tolist() for column in batch)))
    return []


def _median_error(predicted: Tensor, true: Tensor) -> Tensor:
    return (predicted - true).abs().median()


def _mean_average_precision(backend: str = "pycocotools") -> tm.Metric:
    """Boxes in COCO's format need nothing of torchvision, which PyPI does not have for every build of torch."""
    from torchmetrics.detection import mean_ap

    if "torchvision.ops" not in sys.modules and not importlib.util.find_spec("torchvision"):
        sys.modules["torchvision.ops"] = SimpleNamespace(box_convert=lambda boxes, **formats: boxes)
        mean_ap._TORCHVISION_AVAILABLE = True
    return mean_ap.MeanAveragePrecision("xywh", backend=backend)


@dataclass
class Workload:
    """`program` runs on plain Lightning, and with the callback unless there is an `ours`."""

    text: str
    program: Callable[[], Program]
    batches: int
    batch: Callable[[], Any]
    target: float | None = None
    peer: tuple[str, Callable[[], Program]] | None = None
    ours: Callable[[], Program] | None = None


def _multiclass(kind: Any, classes: int, **options: Any) -> Callable[..., Any]:
    return partial(kind, task="multiclass", num_classes=classes, **options)


def _peer(name: str, function: Callable[[list[Any]], Any]) -> tuple[str, Callable[[], Program]]:
    return name, partial(Collected, function)


SCORES_100 = partial(data.classified, 100, 256)
WORKLOADS = {
    "segment-jaccard": Workload(
        "Jaccard and accuracy, logits of 8 x 21 x 256 x 256",
        partial(Updated, *[_multiclass(kind, 21, ignore_index=255) for kind in (tm.JaccardIndex, tm.Accuracy)]),
        4,
        partial(data.classified, 21, 8, 256, 256, ignored=255),
        0.15,
    ),
    "segment-dice": Workload(
        "Dice, mean IoU and generalized Dice, label maps of 8 x 256 x 256",
        partial(
            Updated,
            *[
                partial(kind, 21, input_format="index")
                for kind in (segmentation.DiceScore, segmentation.MeanIoU, segmentation.GeneralizedDiceScore)
            ],
        ),
        1,
        partial(data.label_maps, 21, 8, 256, 256),
        0.08,
    ),
    "segment-binary": Workload(
        "Binary Jaccard and F1 by call, float masks of 8 x 256 x 256",
        partial(Called, C.BinaryJaccardIndex, C.BinaryF1Score),
        12,
        partial(data.flags, 0.3, torch.float32, 8, 1, 256, 256),
        0.3,
        _peer("torcheval", peers.torcheval_binary),
    ),
    "segment-hausdorff": Workload(
        "Hausdorff distance, masks of 128 x 128",
        partial(Updated, partial(segmentation.HausdorffDistance, 2, input_format="index")),
        2,
        partial(data.discs, 2, 128),
    ),
    "multilabel-f1": Workload(
        "F1 and precision, 10,000 labels with float targets",
        partial(Updated, partial(C.MultilabelF1Score, 10_000), partial(C.MultilabelPrecision, 10_000)),
        4,
        partial(data.flags, 0.002, torch.float32, 128, 10_000),
        0.3,
    ),
    "multilabel-ap": Workload(
        "Average precision, 527 labels",
        partial(Updated, partial(C.MultilabelAveragePrecision, 527)),
        16,
        partial(data.flags, 0.02, torch.int64, 256, 527),
        None,
        _peer("torcheval", peers.torcheval_average_precision),
    ),
    "detection": Workload(
        "mAP, 160 images of 80 classes",
        partial(Computed, _mean_average_precision),
        10,
        partial(data.detections, 16, 80),
        0.25,
        ("faster-coco-eval", partial(Computed, partial(_mean_average_precision, "faster_coco_eval"))),
    ),
    "retrieval-ndcg": Workload(
        "nDCG@10, 5,000 queries of 50 documents",
        partial(Updated, partial(retrieval.RetrievalNormalizedDCG, top_k=10)),
        20,
        partial(data.search_results, 250, 50),
        0.08,
        _peer("scikit-learn", peers.scikit_learn_ndcg),
    ),
    "retrieval-others": Workload(
        "Recall@10, MAP and MRR, the same queries",
        partial(Updated, partial(retrieval.RetrievalRecall, top_k=10), retrieval.RetrievalMAP, retrieval.RetrievalMRR),
        20,
        partial(data.search_results, 250, 50),
        0.08,
    ),
    "image-ssim": Workload(
        "SSIM, images of 8 x 3 x 256 x 256",
        partial(Updated, partial(image.StructuralSimilarityIndexMeasure, data_range=1.0)),
        4,
        partial(data.estimates, 8, 3, 256, 256),
        0.15,
        _peer("ignite", peers.ignite_ssim),
    ),
    "image-psnr": Workload(
        "PSNR, the same images",
        partial(Updated, partial(image.PeakSignalNoiseRatio, 1.0)),
        20,
        partial(data.estimates, 8, 3, 256, 256),
    ),
    "text-error-rates": Workload(
        "WER and CER, sentences of 20 words",
        partial(Updated, text.WordErrorRate, text.CharErrorRate),
        10,
        partial(data.transcripts, 32, 20),
        0.05,
        _peer("jiwer", peers.jiwer_error_rates),
    ),
    "text-bleu": Workload(
        "BLEU and SacreBLEU, sentences of 25 words",
        partial(Updated, text.BLEUScore, text.SacreBLEUScore),
        10,
        partial(data.translations, 32, 25),
        0.2,
        _peer("sacrebleu", peers.sacrebleu_bleu),
    ),
    "text-chrf": Workload(
        "chrF++, the same sentences",
        partial(Updated, text.CHRFScore),
        2,
        partial(data.translations, 32, 25),
        0.08,
        _peer("sacrebleu", peers.sacrebleu_chrf),
    ),
    "text-rouge": Workload(
        "ROUGE-1, -2 and -L, summaries of 50 words",
        partial(Computed, partial(text.ROUGEScore, rouge_keys=("rouge1", "rouge2", "rougeL"))),
        16,
        partial(data.transcripts, 32, 50),
        0.4,
    ),
    "tokens-accuracy": Workload(
        "Accuracy by call, 512 tokens of 32,000",
        partial(Called, _multiclass(tm.Accuracy, 32_000, ignore_index=-100)),
        4,
        partial(data.classified, 32_000, 512, ignored=-100),
    ),
    "tokens-perplexity": Workload(
        "Perplexity, the same tokens",
        partial(Updated, partial(text.Perplexity, ignore_index=-100)),
        4,
        partial(data.tokens, 32_000, 4, 128),
    ),
    "imagenet": Workload(
        "Top-1 and top-5 accuracy by call, 1,000 classes",
        partial(Called, _multiclass(tm.Accuracy, 1000), _multiclass(tm.Accuracy, 1000, top_k=5)),
        60,
        partial(data.classified, 1000, 256),
        None,
        _peer("torcheval", peers.torcheval_accuracy),
    ),
    "agreement": Workload(
        "Matthews correlation, Cohen's kappa and calibration error, 100 classes",
        partial(
            Updated, *[_multiclass(kind, 100) for kind in (tm.MatthewsCorrCoef, tm.CohenKappa, tm.CalibrationError)]
        ),
        150,
        SCORES_100,
    ),
    "functional": Workload(
        "`torchmetrics.functional`: top-5 accuracy and F1, 100 classes",
        partial(
            Functions,
            partial(functional.multiclass_accuracy, num_classes=100, top_k=5),
            partial(functional.multiclass_f1_score, num_classes=100),
        ),
        150,
        SCORES_100,
    ),
    "regression-kendall": Workload(
        "Kendall's tau, 10,240 samples",
        partial(Updated, tm.KendallRankCorrCoef),
        20,
        partial(data.estimates, 512),
        0.05,
        _peer("SciPy", peers.scipy_kendall),
    ),
    "regression-others": Workload(
        "Spearman, Pearson and R2, batches of 512",
        partial(Updated, tm.SpearmanCorrCoef, tm.PearsonCorrCoef, tm.R2Score),
        200,
        partial(data.estimates, 512),
    ),
    "audio": Workload(
        "SI-SDR, 8 x 64,000 samples",
        partial(Updated, audio.ScaleInvariantSignalDistortionRatio),
        40,
        partial(data.estimates, 8, 64_000),
    ),
    "wrapper-classwise": Workload(
        "`ClasswiseWrapper` of F1, 100 classes",
        partial(Computed, lambda: tm.ClasswiseWrapper(C.MulticlassF1Score(100, average=None))),
        150,
        SCORES_100,
        1.05,
    ),
    "wrapper-bootstrap": Workload(
        "`BootStrapper` of 20 accuracies",
        partial(Computed, lambda: tm.BootStrapper(C.MulticlassAccuracy(10), 20)),
        40,
        partial(data.classified, 10, 256),
        1.05,
    ),
    "wrapper-multioutput": Workload(
        "`MultioutputWrapper` of 12 R2 scores",
        partial(Computed, lambda: tm.MultioutputWrapper(tm.R2Score(), 12)),
        60,
        partial(data.estimates, 256, 12),
        1.05,
    ),
    "grouped": Workload(
        "`Grouped` F1 of 20 groups, over a metric and a mask for each",
        ByMask,
        40,
        partial(data.classified, 10, 256),
        ours=ByGroup,
    ),
    "epoch-metric": Workload(
        "`EpochMetric`, over a list",
        partial(Collected, lambda batches: [_median_error(*map(torch.cat, zip(*batches)))]),
        400,
        partial(data.estimates, 256),
        1.25,
        ours=partial(Updated, partial(EpochMetric, _median_error)),
    ),
    "log-rows": Workload(
        "`log_rows`, over a list and `csv`",
        partial(Collected, _write_rows),
        200,
        partial(data.estimates, 256),
        1.25,
        ours=Rows,
    ),
    "log-table": Workload(
        "A DataFrame in each step, over `pandas.concat`",
        partial(Collected, _write_frames),
        100,
        partial(data.transcripts, 64, 20),
        1.25,
        ours=Frames,
    ),
    "log-scalars": Workload("200 scalars in each training step", Scalars, 25, partial(data.estimates, 200)),
    "idle": Workload("Training steps that log nothing", Idle, 1000, tuple, 1.05),
}


def _peak_megabytes(starts_again: bool = False) -> float:
    with suppress(OSError, AttributeError):
        if starts_again:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return 0


def _measure(settings: Settings, workload: Workload) -> tuple[float, tuple[str, ...]]:
    """The ratio, and the table's cells from the baseline's time on."""
    random.seed(0)
    torch.manual_seed(0)
    batches = DataLoader([workload.batch() for _ in range(workload.batches)], None, collate_fn=lambda batch: batch)
    programs = {"plain": workload.program, "ours": workload.ours or workload.program}
    programs |= dict([workload.peer] if workload.peer else [])
    values, megabytes = {}, {name: [] for name in programs}

    def run(name: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            before, started = _peak_megabytes(starts_again=True), time.process_time()
            program = programs[name]()
            trainer = settings.trainer(
                {} if name == "ours" else None,
                logger=False,
                default_root_dir=folder,
                limit_val_batches=0 if program.trains else None,
            )
            if program.trains:
                trainer.fit(program, batches)
            else:
                trainer.validate(program, batches, verbose=False)
            settings.now()  # waits for the device
            seconds = time.process_time() - started
        megabytes[name].append(_peak_megabytes() - before)
        values[name] = {key: trainer.callback_metrics[key] for key in values.get("plain", trainer.callback_metrics)}
        return seconds

    times = settings.interleaved({name: partial(run, name) for name in programs})
    check_same(values, tolerance=1e-4)
    ours = ratio(times, "ours", "plain")
    memory = " / ".join(f"{max(0, statistics.median(megabytes[name][1:])):.0f}" for name in ("plain", "ours"))
    peer = f"{workload.peer[0]} {ratio(times, workload.peer[0], 'plain'):.2f}" if workload.peer else ""
    return ours, (f"{statistics.median(times['plain']):.2f} s", f"{ours:.2f}", str(workload.target or ""), memory, peer)


def fields(settings: Settings) -> Iterator[tuple[str, ...]]:
    ratios = []
    for name, workload in WORKLOADS.items():
        if not settings.only or any(word in name for word in settings.only):
            ours, cells = _measure(settings, workload)
            ratios.append(ours)
            yield name, workload.text, *cells
    yield "", "**Geometric mean**", "", f"**{statistics.geometric_mean(ratios):.2f}**", "", "", ""
