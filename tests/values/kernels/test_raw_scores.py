"""Exact AUROC and average precision rank raw scores of any size as they are."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from scipy.special import logsumexp
from sklearn.metrics import average_precision_score, roc_auc_score
from support import columns, distributed, make_trainer, module, plugin_warnings
from torchmetrics import classification as C

from lightning_compile_metrics import Grouped

either_arithmetic = pytest.mark.parametrize("fast", [True, False])


def samples(size, scale, shift, *shape):
    labels = torch.randint(2, (size, *shape))
    return (torch.randn(labels.shape) + labels) * scale + shift, labels


def validated(metrics, *data, fast=True, **options):
    def step(self, batch, batch_idx):
        self.metrics.update(*batch)
        self.log_dict(self.metrics)

    model = module(validation_step=step, metrics=tm.MetricCollection(metrics))
    trainer = make_trainer(plugin={"compile": False, "fast_metrics": fast}, **options)
    return trainer.validate(model, columns(*data, batch_size=20), verbose=False)[0]


@either_arithmetic
@pytest.mark.parametrize(
    ("size", "scale", "shift", "dtype"),
    [
        (40, 10, 70, torch.float32),
        (400, 100, -900, torch.float32),
        (400, 60, 0, torch.float32),
        (40, 1e-3, 12, torch.float32),
        (40, 10, 70, torch.float64),
        (400, 1, 5, torch.bfloat16),
    ],
)
def test_binary_scores(size, scale, shift, dtype, fast):
    scores, labels = samples(size, scale, shift)
    metrics = {
        "auroc": C.BinaryAUROC(),
        "partial": C.BinaryAUROC(max_fpr=0.3),
        "precision": C.BinaryAveragePrecision(ignore_index=-1),
    }
    found, scores = validated(metrics, scores.to(dtype), labels, fast=fast), scores.to(dtype).double()
    expected = {
        "auroc": roc_auc_score(labels, scores),
        "partial": roc_auc_score(labels, scores, max_fpr=0.3),
        "precision": average_precision_score(labels, scores),
    }
    assert found == pytest.approx(expected, rel=1e-5)


@either_arithmetic
def test_labels_and_wrappers(fast):
    scores, labels = samples(40, 10, 70, 2)
    metrics = {
        "micro": C.MultilabelAveragePrecision(2, "micro"),
        "each": tm.ClasswiseWrapper(C.MultilabelAUROC(2, None), ["a", "b"], "of_"),
        "flat": tm.MinMaxMetric(C.BinaryAUROC()),
    }
    found = {name.rpartition("/")[2]: value for name, value in validated(metrics, scores, labels, fast=fast).items()}
    assert found["micro"] == pytest.approx(average_precision_score(labels, scores, average="micro"))
    assert [found["of_a"], found["of_b"]] == pytest.approx(roc_auc_score(labels, scores, average=None))
    assert found["raw"] == pytest.approx(roc_auc_score(labels.flatten(), scores.flatten()))


@either_arithmetic
def test_ignored_samples_and_infinite_scores(fast):
    scores, labels = samples(40, 10, 70)
    labels[:20], scores[20:23], labels[20:23] = -1, 1e30, torch.tensor([0, 1, 0])
    found = validated({"x": C.BinaryAUROC(ignore_index=-1)}, scores * 1e20, labels, fast=fast)
    assert found["x"] == pytest.approx(roc_auc_score(labels[20:], scores[20:]))


@either_arithmetic
def test_classes_are_ranked_by_their_exact_softmax(fast):
    labels = torch.randint(3, (300,))
    logits = (torch.randn(300, 3) + F.one_hot(labels)) * 200
    exact = logits.double().numpy()
    log_odds = np.stack([exact[:, c] - logsumexp(np.delete(exact, c, 1), 1) for c in range(3)], 1)
    found = validated({"x": C.MulticlassAUROC(3)}, logits, labels, fast=fast)
    assert found["x"] == pytest.approx(roc_auc_score(F.one_hot(labels), log_odds))


@either_arithmetic
@pytest.mark.parametrize("make", [C.BinaryAUROC, lambda: C.BinaryAUROC(ignore_index=-1) * 1])
def test_groups(make, fast):
    (scores, labels), groups = samples(80, 10, 70), torch.arange(80) % 2
    scores[0], scores[2] = 0.4, 0.6  # logits, although their group has no others in that batch

    def step(self, batch, batch_idx):
        self.metric.update(batch[0], batch[1], groups=batch[2])
        self.log("x", self.metric)

    model = module(validation_step=step, metric=Grouped(make(), ["a", "b"]))
    trainer = make_trainer(plugin={"compile": False, "fast_metrics": fast})
    (found,) = trainer.validate(model, columns(scores, labels, groups), verbose=False)
    assert found["x/a"] == pytest.approx(roc_auc_score(labels[::2], scores[::2]))
    assert found["x/b"] == pytest.approx(roc_auc_score(labels[1::2], scores[1::2]))
    assert found["x/all"] == pytest.approx(roc_auc_score(labels, scores))


@either_arithmetic
def test_a_steps_value(fast):
    def step(self, batch, batch_idx):
        found.append(float(self.metric(*batch)))

    found, (scores, labels) = [], samples(40, 10, 70)
    trainer = make_trainer(plugin={"compile": False, "fast_metrics": fast})
    trainer.validate(module(validation_step=step, metric=C.BinaryAUROC()), columns(scores, labels, batch_size=20))
    assert found == pytest.approx([roc_auc_score(y, x) for x, y in zip(scores.split(20), labels.split(20))])


def test_two_ranks_of_which_one_has_ordinary_logits():
    scores, labels = samples(40, 1, -3)
    scores[::2] += 50
    found = distributed(2, lambda rank, ddp: validated({"x": C.BinaryAUROC()}, scores, labels, **ddp))
    assert found == [{"x": pytest.approx(roc_auc_score(labels, scores))}] * 2


@either_arithmetic
@pytest.mark.parametrize("make", [C.BinaryROC, lambda: C.BinaryAUROC(thresholds=20)])
def test_thresholds_that_cannot_separate_the_scores_get_a_warning(make, fast):
    scores, labels = samples(40, 10, 70)
    with plugin_warnings() as said:
        found = validated({"exact": C.BinaryAUROC(), "by_thresholds": make()}, scores, labels, fast=fast)
    assert ["'by_thresholds'" in text for text in said if "scores reach" in text] == [True]
    assert found["exact"] == pytest.approx(roc_auc_score(labels, scores))
