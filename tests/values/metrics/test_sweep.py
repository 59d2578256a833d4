"""torchmetrics' classes from all its main domains, on two ranks, against the same class in one plain process."""

import functools
import warnings

import pytest
import torch
import torchmetrics as tm
from support import distributed, make_trainer, module
from torch.utils.data import DataLoader
from torchmetrics import audio, clustering, detection, image, nominal, retrieval, segmentation, text, wrappers
from torchmetrics import classification as C
from torchmetrics import regression as R

SIZE = 23
random = torch.Generator().manual_seed(0)


def rand(*shape):
    return torch.rand(SIZE, *shape, generator=random)


def randint(high, *shape):
    return torch.randint(high, (SIZE, *shape), generator=random)


def sentences():
    return [" ".join("abcde"[word] for word in row) for row in randint(5, 7).tolist()]


BINARY, MULTICLASS = (rand(), randint(2)), (rand(4).softmax(1), randint(4))
MULTILABEL, REAL, LABELS = (rand(3), randint(2, 3)), (rand() + 0.5, rand() + 0.5), (randint(3), randint(3))
IMAGES, SOUND, WORDS = (rand(3, 16, 16), rand(3, 16, 16)), (rand(50), rand(50)), (sentences(), sentences())
REFERENCES, MASKS = (WORDS[0], [[line] for line in WORDS[1]]), (randint(2, 3, 6, 6), randint(2, 3, 6, 6))
QUERIES = (*BINARY, randint(3))

CASES = [
    (BINARY, lambda: [C.BinaryAccuracy(), C.BinaryAUROC(), C.BinaryCalibrationError(), C.BinaryHingeLoss()]),
    (BINARY, lambda: [C.BinaryCohenKappa(), C.BinaryRecallAtFixedPrecision(0.4), C.BinaryStatScores()]),
    (BINARY, lambda: [C.BinaryPrecision() + C.BinaryRecall(), wrappers.MinMaxMetric(C.BinarySpecificity())]),
    (MULTICLASS, lambda: [C.MulticlassF1Score(4, average=None), C.MulticlassJaccardIndex(4), C.MulticlassEER(4)]),
    (MULTICLASS, lambda: [C.MulticlassAveragePrecision(4, thresholds=9), C.MulticlassMatthewsCorrCoef(4)]),
    (MULTICLASS, lambda: [wrappers.ClasswiseWrapper(C.MulticlassRecall(4, average=None))]),
    (MULTILABEL, lambda: [C.MultilabelExactMatch(3), C.MultilabelRankingLoss(3), C.MultilabelHammingDistance(3)]),
    (REAL, lambda: [R.MeanSquaredError(), R.MeanAbsoluteError(), R.R2Score(), R.PearsonCorrCoef(), R.LogCoshError()]),
    (REAL, lambda: [R.SpearmanCorrCoef(), R.KendallRankCorrCoef(), R.ConcordanceCorrCoef(), R.ExplainedVariance()]),
    (REAL, lambda: [R.TweedieDevianceScore(), R.MinkowskiDistance(3), R.NormalizedRootMeanSquaredError("std")]),
    (REAL[:1], lambda: [tm.MeanMetric(), tm.SumMetric(), tm.MaxMetric(), tm.MinMetric()]),
    (SOUND, lambda: [R.CosineSimilarity("mean"), R.KLDivergence(), wrappers.MultioutputWrapper(R.R2Score(), 50)]),
    (SOUND, lambda: [audio.SignalNoiseRatio(), audio.ScaleInvariantSignalDistortionRatio()]),
    (IMAGES, lambda: [image.PeakSignalNoiseRatio(1.0), image.StructuralSimilarityIndexMeasure(data_range=1.0)]),
    (IMAGES, lambda: [image.SpectralAngleMapper(), image.UniversalImageQualityIndex()]),
    (IMAGES[:1], lambda: [image.TotalVariation()]),
    (WORDS, lambda: [text.WordErrorRate(), text.CharErrorRate(), text.WordInfoLost(), text.EditDistance()]),
    (REFERENCES, lambda: [text.BLEUScore(2), text.CHRFScore(), text.TranslationEditRate()]),
    ((rand(5, 6), randint(6, 5)), lambda: [text.Perplexity(ignore_index=0)]),
    (QUERIES, lambda: [retrieval.RetrievalMAP(), retrieval.RetrievalNormalizedDCG(), retrieval.RetrievalMRR()]),
    (LABELS, lambda: [clustering.AdjustedRandScore(), clustering.MutualInfoScore()]),
    (LABELS, lambda: [nominal.CramersV(3, bias_correction=False), nominal.TheilsU(3)]),
    (MASKS, lambda: [segmentation.DiceScore(3), segmentation.MeanIoU(3), segmentation.GeneralizedDiceScore(3)]),
    ((MASKS[0][..., :2] * 0 + torch.tensor([1, 0]),) * 2, lambda: [detection.PanopticQuality({1}, {0})]),
]


def flattened(name, value):
    if isinstance(value, dict):
        return {key: v for inner, part in value.items() for key, v in flattened(f"{name}/{inner}", part).items()}
    if isinstance(value, tuple) or value.ndim:
        return flattened(name, dict(enumerate(value)))
    return {name: value.item()}


def build():
    return [(metric, data) for data, make in CASES for metric in make()]


def cut(data, rows):
    return [part[rows] if isinstance(part, torch.Tensor) else [part[row] for row in rows] for part in data]


def expected_values():
    expected = {}
    for metric, data in build():
        metric.update(*data)
        expected |= flattened(type(metric).__name__, metric.compute())
    return expected


def validated(calls, **options):
    def step(self, rows, batch_idx, dataloader_idx):
        for metric, data in self.cases:
            getattr(metric, calls)(*cut(data, rows.tolist()))
            self.log(type(metric).__name__, metric)

    model = module(validation_step=step, cases=build())
    results = make_trainer(**options).validate(
        model, [DataLoader(range(8), 4), DataLoader(range(SIZE), 4)], verbose=False
    )
    return {name.removesuffix("/dataloader_idx_1"): value for name, value in results[1].items()}


def test_the_sweep_is_wide():
    assert len({type(metric) for metric, _ in build()}) >= 55


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("calls", ["update", "forward"])
def test_one_process(calls, fast):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = validated(calls, plugin={"compile": False, "fast_metrics": fast})
    expected = {name: value for name, value in expected_values().items() if calls == "update" or "MinMax" not in name}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-4, abs=1e-6)


def test_two_ranks():
    expected = pytest.approx(expected_values(), rel=2e-4, abs=1e-6)
    assert distributed(2, lambda rank, ddp: validated("update", **ddp)) == [expected] * 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("labels", [(0, 1), (1, 4)], ids=["all_classes", "absent_classes"])
@pytest.mark.parametrize("extended", [False, True])
def test_mean_average_precision(ranks, labels, extended):
    pytest.importorskip("torchvision", reason="run by .ci/check-detection")
    corners = rand(2, 2) * 4
    truth = [{"boxes": torch.cat([own, own + 10], 1), "labels": torch.tensor(labels)} for own in corners]
    found = [
        {**own, "boxes": own["boxes"] + shift, "scores": s} for own, shift, s in zip(truth, rand(2, 1) * 3, rand(2))
    ]

    make = functools.partial(detection.MeanAveragePrecision, class_metrics=True)

    def step(self, rows, batch_idx):
        self.metric.update(*cut((found, truth), rows.tolist()))
        self.log("map", self.metric)

    def work(rank, ddp):
        model = module(validation_step=step, metric=make(extended_summary=extended))
        return make_trainer(**ddp).validate(model, DataLoader(range(SIZE), 4), verbose=False)[0]

    result = make()(found, truth)
    by_class = {name: dict(zip(labels, own, strict=True)) for name, own in result.items() if "per_class" in name}
    expected = flattened("map", result | by_class)
    assert distributed(ranks, work) == [pytest.approx(expected)] * ranks
