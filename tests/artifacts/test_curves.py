"""A curve's thresholds, and classes without samples."""

import math

import numpy as np
import pytest
import torch
from inbox import sent
from sklearn.metrics import precision_score, recall_score
from support import module, values
from torchmetrics import classification as C

from lightning_compile_metrics.artifacts.media import plots


def item_of(metric, scores, labels):
    def at_end(self):
        self.metric.update(scores, labels)
        self.log("curve", self.metric)

    (item,) = sent(module(metric=metric, on_train_epoch_end=at_end), values(0))
    return item


@pytest.mark.parametrize("thresholds", [None, 300])
@pytest.mark.parametrize("kind", ["ROC", "PrecisionRecallCurve"])
@pytest.mark.parametrize("task", ["Binary", "Multiclass"])
def test_each_point_of_a_thinned_curve_is_what_its_threshold_gives(task, kind, thresholds):
    labels = torch.randint(3, (900,))
    truth = torch.nn.functional.one_hot(labels)
    scores = (torch.randn(900, 3) + truth).softmax(1)
    batch = (scores[:, 0], truth[:, 0]) if task == "Binary" else (scores, labels)
    table = item_of(getattr(C, task + kind)(*[3] * (task != "Binary"), thresholds=thresholds), *batch).table
    assert table.columns[3] == "threshold"
    assert [row[3] for row in table.rows].count(None) == (kind != "ROC") * (1 if task == "Binary" else 3)
    for name, x, y, threshold in [row for row in table.rows if row[3] is not None][5::40]:
        index = 0 if task == "Binary" else int(name)
        actual, chosen = truth[:, index], scores[:, index] >= threshold
        recall = recall_score(actual, chosen)
        precision = precision_score(actual, chosen, zero_division=1)
        assert (x, y) == pytest.approx(
            (recall_score(1 - actual, chosen), recall) if kind == "ROC" else (recall, precision)
        )


def test_a_macro_average_claims_no_thresholds():
    item = item_of(C.MulticlassROC(3, average="macro"), torch.rand(9, 3).softmax(1), torch.arange(9) % 3)
    assert "threshold" not in item.table.columns


@pytest.mark.filterwarnings("ignore:No .* samples")
@pytest.mark.parametrize("thresholds", [None, 11])
@pytest.mark.parametrize(
    ("kind", "empty"), [("ROC", [False, True, True]), ("PrecisionRecallCurve", [False, True, False])]
)
def test_a_class_without_samples_is_named_and_one_that_is_always_wrong_keeps_its_area(
    kind, empty, thresholds, monkeypatch
):
    scores, labels = torch.tensor([[0.9, 0.2, 0.3], [0.1, 0.6, 0.8]]), torch.tensor([[0, 0, 1], [1, 0, 1]])
    item = item_of(getattr(C, f"Multilabel{kind}")(3, thresholds=thresholds), scores, labels)
    assert [math.isnan(line.area) for line in item.lines] == empty
    texts = []
    monkeypatch.setattr(plots, "add_legend", lambda axes, labels, **options: texts.extend(labels))
    assert np.asarray(item.pictures[0]).any()
    assert "1 (no samples)" in texts and ("0 (AUC 0.000)" if kind == "ROC" else "0 (AP 0.500)") in texts


def test_a_curve_of_one_sample_has_its_threshold():
    item = item_of(C.BinaryPrecisionRecallCurve(), torch.tensor([0.25]), torch.tensor([1]))
    assert [row[1:] for row in item.table.rows] == [[1, 1, 0.25], [0, 1, None]]
