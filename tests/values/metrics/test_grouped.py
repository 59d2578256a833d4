"""A metric per group agrees with scikit-learn, and with the same metric on that group's samples alone."""

import csv
import random
import warnings
from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn import metrics as sk
from support import columns, distributed, make_trainer, module, plugin_warnings, take_the_accelerators_path, values
from torchmetrics import classification as C
from torchmetrics.text import Perplexity, WordErrorRate

from lightning_compile_metrics import EpochMetric, Grouped

pytestmark = pytest.mark.usefixtures("alternating_base")
NAMES = ["day", "night", "fog", "snow"]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_groups_agree_with_scikit_learn(ranks):
    labels, groups = torch.arange(41) % 2, torch.tensor([2, 2, *random.Random(0).choices([0, 1], k=39)])
    logits = torch.randn(41) * 3 + labels
    logits[:2] = torch.tensor([0.1, 0.3])  # alone, these would pass for probabilities

    def step(self, batch, batch_idx):
        self.metrics.update(batch[0], batch[1], groups=batch[2])
        self.log_dict(self.metrics)

    def work(rank, ddp):
        members = {"f1": C.BinaryF1Score(), "auroc": C.BinaryAUROC(), "own_path": C.BinaryF1Score(validate_args=False)}
        members |= {"ap": EpochMetric(lambda s, y: sk.average_precision_score(y, s))}
        metrics = tm.MetricCollection({name: Grouped(member, NAMES) for name, member in members.items()})
        data = columns(logits, labels, groups, batch_size=7)
        return make_trainer(**ddp).validate(module(validation_step=step, metrics=metrics), data, verbose=False)[0]

    f1 = lambda true, scores: sk.f1_score(true, scores > 0)  # noqa: E731
    expected = {}
    for key, oracle in {"f1": f1, "own_path": f1, "auroc": sk.roc_auc_score, "ap": sk.average_precision_score}.items():
        own = {NAMES[group]: oracle(labels[groups == group], logits[groups == group]) for group in range(3)}
        worst = {} if key == "ap" else {"worst": min(own.values())}
        expected |= {f"{key}/{name}": value for name, value in {**own, "all": oracle(labels, logits), **worst}.items()}
    assert distributed(ranks, work) == [pytest.approx(expected)] * ranks


def cases():
    scores, labels, flags = torch.randn(60, 4).softmax(1), torch.randint(4, (60,)), torch.randint(2, (60, 4))
    pixels, masks, real = torch.randn(60, 4, 3).softmax(1), torch.randint(4, (60, 3)), torch.randn(60, 2)
    return [
        *[(C.MulticlassF1Score(4, average=a), (scores, labels)) for a in ("micro", "macro", None)],
        *[(m, (scores, labels)) for m in (C.MulticlassAccuracy(4, 2), C.MulticlassRecall(4, ignore_index=1))],
        *[(m, (scores, labels)) for m in (C.MulticlassConfusionMatrix(4), C.MulticlassAUROC(4, thresholds=7))],
        *[
            (m, (pixels, masks))
            for m in (C.MulticlassAUROC(4), C.MulticlassAccuracy(4, average="micro", ignore_index=0))
        ],
        *[(m, (pixels, masks)) for m in (C.MulticlassJaccardIndex(4), C.MulticlassAUROC(4, ignore_index=9))],
        *[(m, (scores, flags)) for m in (C.MultilabelF1Score(4), C.BinaryAccuracy(), C.MultilabelConfusionMatrix(4))],
        *[(m, (scores, flags)) for m in (C.BinaryAUROC(thresholds=5), C.MultilabelAveragePrecision(4), C.BinaryROC())],
        *[(m, (real,)) for m in (tm.MeanMetric(), tm.SumMetric(), tm.MaxMetric(), tm.MinMetric())],
        *[(m, (real, real.flip(0))) for m in (tm.MeanSquaredError(), tm.MeanAbsoluteError(2), tm.R2Score())],
        (tm.MeanMetric(), (real, real.abs())),
        (tm.PearsonCorrCoef(), (real[:, 0], real[:, 1])),
        (Perplexity(ignore_index=0), (pixels.transpose(1, 2), masks)),
        (WordErrorRate(), ([f"a {n} c" for n in labels.tolist()], [f"a {n % 3}" for n in range(60)])),
    ]


@pytest.mark.parametrize("way", ["update", "call", "accelerator", "no kernels", "no trainer"])
def test_each_group_gets_the_metric_of_its_own_samples(way, monkeypatch):
    def cut(data, rows):
        return [part[rows] if isinstance(part, torch.Tensor) else [part[row] for row in rows] for part in data]

    def alone(metric, data, rows):
        (own := metric.clone()).update(*cut(data, rows))
        return own.compute()

    def check(*args):
        for grouped, (metric, data) in zip(everything, pairs):
            for rows in torch.arange(60).split(30):
                (grouped if way == "call" else grouped.update)(*cut(data, rows), groups=groups[rows])
            expected = {NAMES[group]: alone(metric, data, (groups == group).nonzero()[:, 0]) for group in (0, 1, 3)}
            found = grouped.compute()
            if metric.higher_is_better is not None and all(getattr(v, "ndim", 1) == 0 for v in expected.values()):
                assert found.pop("worst") == (min if metric.higher_is_better else max)(found[name] for name in expected)
            expected["all"] = alone(metric, data, torch.arange(60))
            torch.testing.assert_close(found, expected, msg=lambda text, metric=metric: f"{metric}: {text}")

    if way == "accelerator":
        take_the_accelerators_path(monkeypatch)
    pairs, groups = cases(), torch.tensor([0, 1, 3])[torch.arange(60) % 3]
    everything = [Grouped(metric, NAMES) for metric, _ in pairs]
    warnings.filterwarnings("ignore", "No (positive|negative) samples|.*counts `ignore_index")
    if way == "no trainer":
        return check()
    trainer = make_trainer(plugin={"compile": False, "fast_metrics": way != "no kernels"})
    trainer.validate(module(validation_step=lambda *args: check(), metrics=everything), values(0), verbose=False)


def test_collections_vectors_matrices_and_curves_inside():
    def step(self, batch, batch_idx):
        self.metric.update(torch.eye(2)[batch[0]], batch[1], groups=batch[2].tolist())
        self.log("m", self.metric)

    members = {"recall": C.MulticlassRecall(2, average=None), "acc": C.MulticlassAccuracy(2, average="micro")}
    members |= {"matrix": C.MulticlassConfusionMatrix(2), "roc": C.MulticlassROC(2)}
    model = module(validation_step=step, metric=Grouped(tm.MetricCollection(members), NAMES))
    trainer = make_trainer(plugin={"compile": False, "class_names": ["cat", "dog"]}, logger=False)
    (result,) = trainer.validate(model, columns([0, 1, 0, 0], [0, 1, 0, 1], [0, 0, 1, 1]))
    by_name = {"day": (1, 1, 1), "night": (1, 0, 0.5), "all": (1, 0.5, 0.75)}
    expected = {
        f"m/{g}/{key}": v for g, own in by_name.items() for key, v in zip(["recall/cat", "recall/dog", "acc"], own)
    }
    assert result == {**expected, "m/worst/acc": 0.5}
    (path,) = Path().rglob("m/night/matrix/*.csv")
    assert list(csv.reader(path.read_text().splitlines())) == [
        ["true \\ predicted", "cat", "dog"],
        ["cat", "1", "0"],
        ["dog", "1", "0"],
    ]
    assert "False positive rate" in next(Path().rglob("m/all/roc/*.csv")).read_text()


@pytest.mark.parametrize("make", [tm.MeanAbsoluteError, tm.MeanSquaredLogError])
def test_the_worst_group_can_be_monitored_while_groups_come_and_go(make):
    def step(self, batch, batch_idx):
        errors = torch.tensor([[3.0, 1.0], [2.0, 2.0], [0.0, 9.0]][self.current_epoch])
        self.metric.update(errors, torch.zeros(2), groups=[0, 1 + self.current_epoch])
        self.log("error", self.metric, on_step=self.training, on_epoch=True)

    trainer = make_trainer(saver := ModelCheckpoint(monitor="error/worst"), max_epochs=3, num_sanity_val_steps=1)
    with plugin_warnings() as said:
        trainer.fit(module(validation_step=step, metric=Grouped(make(), NAMES)), values(0, 0), values(0))
    assert "epoch=1" in saver.best_model_path and not said
    assert [len(trainer.logger[f"error/{name}"]) for name in NAMES] == [3, 1, 1, 1]


def test_the_wrong_mode_for_the_worst_group():
    def step(self, batch, batch_idx):
        self.metric.update(*batch, groups=[0])
        self.log("acc", self.metric)

    with plugin_warnings() as said:
        model = module(validation_step=step, metric=Grouped(C.BinaryAccuracy(), NAMES))
        make_trainer(ModelCheckpoint(monitor="acc/worst")).fit(model, values(0), columns([1], [1]))
    assert len(said) == 1 and "mode='max'" in said[0]


@pytest.mark.parametrize("on_accelerator", [False, True])
@pytest.mark.parametrize("make", [tm.MeanSquaredError, tm.R2Score])
@pytest.mark.parametrize(
    ("groups", "words"), [([0, 4], "outside 0 to 3"), ([-1, 0], "outside"), ([0], "1 entries"), ([0.0, 1.0], "whole")]
)
def test_bad_groups_name_the_key(groups, words, make, on_accelerator, monkeypatch):
    def step(self, batch, batch_idx):
        self.metric.update(batch, batch, groups=torch.tensor(groups))
        self.log("the_key", self.metric)

    if on_accelerator:
        take_the_accelerators_path(monkeypatch)
    with pytest.raises(ValueError, match=f"'the_key'.*{words}"):
        make_trainer().validate(module(validation_step=step, metric=Grouped(make(), NAMES)), values(1, 2, batch_size=2))


@pytest.mark.parametrize("names", ["ab", [], ["a", "a"], ["all"], ["worst", "b"], 3])
def test_bad_names(names):
    with pytest.raises((TypeError, ValueError), match="Grouped"):
        Grouped(tm.MeanMetric(), names)


class OwnAccuracy(C.MulticlassAccuracy):
    pass


@pytest.mark.parametrize("kind", [C.MulticlassAccuracy, C.MulticlassAUROC, OwnAccuracy])
def test_a_group_whose_samples_are_all_ignored_has_none(kind):
    def step(self, batch, batch_idx):
        self.metric.update(batch[0], batch[1], groups=batch[2])
        self.log("x", self.metric)

    model = module(validation_step=step, metric=Grouped(kind(2, ignore_index=-1), NAMES))
    data = columns([[0.9, 0.1], [0.2, 0.8]] * 2, [0, 1, -1, -1], [0, 0, 1, 1])
    assert make_trainer().validate(model, data) == [{"x/day": 1, "x/all": 1, "x/worst": 1}]


def test_a_group_that_is_too_small_for_its_metric_is_left_out():
    metric = Grouped(tm.R2Score(), NAMES)
    metric.update(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([1.0, 2.0, 3.0]), groups=[0, 0, 1])
    with plugin_warnings() as said:
        assert metric.compute() == {"day": 1, "all": 1, "worst": 1}
    assert len(said) == 1 and "'night'" in said[0]


@pytest.mark.parametrize("names", [{1: "night", 0: "day"}, {"night": 1, "day": 0}])
def test_names_from_a_dict_follow_their_indices(names):
    (metric := Grouped(tm.SumMetric(), names)).update(torch.tensor([1.0, 2.0]), groups=[0, 1])
    assert metric.compute() == {"day": 1, "night": 2, "all": 3}
