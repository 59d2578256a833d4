"""When artifacts are made and sent, and what a failure costs."""

import csv
import math
import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from inbox import Inbox, sent
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from sklearn.metrics import average_precision_score, roc_auc_score
from support import columns, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

from lightning_compile_metrics import Image
from lightning_compile_metrics.artifacts import Curve, Item, Matrix
from lightning_compile_metrics.artifacts.media import plots


class Watched(Figure):
    made = 0

    def savefig(self, *args, **kwargs):
        Watched.made += 1
        super().savefig(*args, **kwargs)


def test_nothing_is_made_for_steps_that_are_not_recorded():
    def step(self, batch, batch_idx):
        self.log("train" if self.training else "val", Watched((1, 1)))
        self.log("hidden", Watched((1, 1)), logger=False)

    Watched.made, model = 0, module(training_step=step, validation_step=step)
    options = {"max_epochs": 2, "log_every_n_steps": 2, "accumulate_grad_batches": 2, "num_sanity_val_steps": 1}
    items = sent(model, values(*range(8)), values(0), plugin={"artifacts_every_n_epochs": 2}, **options)
    assert [(item.key, item.step) for item in items] == [("train", 5), ("train", 7), ("val", 7)] and Watched.made == 3


def test_a_metrics_matrix_goes_with_its_step_and_its_epoch():
    def step(self, batch, batch_idx):
        self.matrix.update(*batch)
        self.log("m", self.matrix, on_step=True, on_epoch=True)

    data = columns([0, 1, 1], [0, 1, 0], batch_size=1)
    items = sent(module(training_step=step, matrix=C.BinaryConfusionMatrix()), data, log_every_n_steps=2)
    found = [(item.key, item.step, item.artifact.values.tolist()) for item in items]
    assert found == [("m_step", 1, [[0, 0], [0, 1]]), ("m_epoch", 2, [[1, 1], [0, 1]])]


def test_a_logged_step_value_moves_artifacts_with_the_scalars():
    model = module(on_train_epoch_end=lambda self: self.log_dict({"step": 40.0, "note": "a"}))
    assert [item.step for item in sent(model, values(0))] == [40]


def test_what_is_logged_is_a_snapshot():
    def step(self, batch, batch_idx):
        matrix, frame = torch.ones(2, 2), pd.DataFrame({f"column{batch_idx}": [1]})
        self.log_dict({"matrix": matrix, "frame": frame})
        matrix.zero_()
        frame.iloc[0, 0] = 9

    matrix, frame = sent(module(validation_step=step), values(0), values(0, 0))
    assert matrix.artifact.values.sum() == 4
    assert (frame.table.columns, frame.table.rows) == (["column0", "column1"], [[1, None], [None, 1]])


@pytest.mark.parametrize("task", ["Binary", "Multiclass", "Multilabel"])
@pytest.mark.parametrize("thresholds", [None, 2000])
@pytest.mark.parametrize(
    ("kind", "oracle"), [("ROC", roc_auc_score), ("PrecisionRecallCurve", average_precision_score)]
)
def test_curves_are_recognised_and_thinned(task, thresholds, kind, oracle):
    labels = torch.randint(3, (3000,))
    truth = torch.nn.functional.one_hot(labels)
    scores = (torch.randn(3000, 3) + truth).softmax(1)
    batch = {"Binary": (scores[:, 0], truth[:, 0]), "Multiclass": (scores, labels), "Multilabel": (scores, truth)}[task]
    metric = getattr(C, task + kind)(*[3] * (task != "Binary"), thresholds=thresholds)

    def at_end(self):
        metric.update(*batch)
        self.log("by_hand", self.metric.compute())
        self.log("curve", metric)

    items = sent(module(metric=metric, on_train_epoch_end=at_end), values(0))
    assert [len(item.lines) for item in items] == [1 if task == "Binary" else 3] * 2
    for index, line in enumerate(items[1].lines):
        assert line.area == pytest.approx(oracle(truth[:, index], scores[:, index]), abs=5e-3)
        assert 100 < len(line.x) <= 200 and {line.x[0], line.x[-1]} == {0, 1}


@pytest.mark.parametrize(
    ("data", "count", "shape"),
    [
        (torch.rand(5, 6), 1, (5, 6)),
        (torch.rand(3, 5, 6).bfloat16(), 1, (5, 6, 3)),
        (np.random.default_rng(0).integers(0, 255, (5, 6, 4), dtype=np.uint8), 1, (5, 6, 4)),
        (torch.randn(2, 1, 5, 6, requires_grad=True), 2, (5, 6)),
        (torch.rand(2, 5, 6, 3) * 255, 2, (5, 6, 3)),
        (torch.rand(7, 5, 6) / 1000, 7, (5, 6)),
        (torch.eye(5, 6, dtype=torch.bool), 1, (5, 6)),
        (torch.eye(5, 6).log().nan_to_num(neginf=math.nan) + 1, 1, (5, 6)),
    ],
)
def test_no_image_comes_out_black(data, count, shape):
    pictures = [np.asarray(picture) for picture in Item("key", 0, Image(data)).pictures]
    assert [picture.shape for picture in pictures] == [shape] * count
    assert all(picture.max() > 128 > picture.min() for picture in pictures)


def test_a_wrong_image_names_its_key():
    with pytest.raises(ValueError, match=r"'cat'.*channels"):
        sent(module(training_step=lambda self, *args: self.log("cat", Image(torch.ones(2, 5, 5, 5)))), values(0))


def test_one_error_among_a_thousand_classes_stays_visible():
    counts = torch.eye(1000)
    counts[701, 103] = 1
    plain, with_error = (np.asarray(Item("m", 0, Matrix(m)).pictures[0]) for m in (torch.eye(1000), counts))
    assert (plain != with_error).any()


@pytest.mark.filterwarnings("error")
def test_labels_are_drawn_as_typed_and_matplotlibs_state_is_left_alone():
    labels, settings = ["$\\oops{$", "猫", "_hidden", "a" * 200], plt.rcParams.copy()
    matrix = Matrix(torch.full((4, 4), math.nan), labels, labels, "$^$", "$^$")
    for artifact in (matrix, Curve(dict.fromkeys(labels, ([0, 1], [0, 1])))):
        (picture,) = Item("$x^$", 0, artifact).pictures
        assert picture.width < 1000
    assert not plt.get_fignums() and repr(plt.rcParams.copy()) == repr(settings)


def test_a_picture_is_drawn_once_for_all_loggers(monkeypatch):
    draw, calls = plots.draw_matrix, []
    monkeypatch.setattr(plots, "draw_matrix", lambda *args: calls.append(1) or draw(*args))
    model = module(on_train_epoch_end=lambda self: self.log("m", torch.eye(2)))
    make_trainer(logger=[CSVLogger("a"), CSVLogger("b")]).fit(model, values(0))
    assert len(calls) == 1 and len(list(Path().rglob("m/*.png"))) == 2


def test_a_failing_sink_costs_one_warning_and_leaves_no_partial_file(monkeypatch):
    def full_disk(source, target):
        raise OSError("No space left on device")

    monkeypatch.setattr("fsspec.implementations.local.LocalFileSystem.mv", lambda self, *paths: full_disk(*paths))
    inbox, model = Inbox(), module(training_step=lambda self, *args: self.log_dict({"note": "a", "loss": 1.0}))
    with plugin_warnings() as said:
        make_trainer(logger=[CSVLogger("files"), inbox]).fit(model, values(0, 0))
    assert len(said) == 1 and "'note'" in said[0] and "No space" in said[0]
    assert len(inbox.items) == 2 and inbox["loss"] == [1, 1]
    assert not os.listdir("files/lightning_logs/version_0/artifacts/note")


def test_without_a_logger_files_go_to_the_root_directory_and_are_never_replaced():
    cells = ["=1+1", "+x", "-x", "@x", " =x", "\tx", "a=b", -1.5, math.nan]
    model = module(validation_step=lambda self, *args: self.log("t", pd.DataFrame({"=head": cells})))
    trainer = make_trainer(logger=False, default_root_dir="root")
    for _ in range(2):
        trainer.validate(model, values(0))
    assert sorted(os.listdir("root/artifacts/t")) == ["step_000000-v2.csv", "step_000000.csv"]
    written = [row[0] for row in csv.reader(Path("root/artifacts/t/step_000000.csv").read_text().splitlines())]
    assert written == ["'=head", "'=1+1", "'+x", "'-x", "'@x", "' =x", "'\tx", "a=b", "-1.5", "nan"]


def test_a_key_that_misses_every_recorded_step_gets_a_warning():
    def step(self, batch, batch_idx):
        self.log("always", "a")
        if batch_idx == 0:
            self.log("first", "b")

    with plugin_warnings() as said:
        items = sent(module(training_step=step), values(0, 0, 0), log_every_n_steps=3, max_epochs=2)
    assert [item.key for item in items] == ["always"] * 2 and len(said) == 1 and "'first'" in said[0]


def test_a_refilled_frame_is_joined_and_a_series_keeps_its_index():
    def step(self, batch, batch_idx):
        self.log_dict({"frame": frame, "series": pd.Series({3: 0.5})})

    frame = pd.DataFrame({"a": [1]})
    items = sent(module(validation_step=step), values(0), values(0, 0))
    assert [item.table.rows for item in items] == [[[1], [1]], [[3, 0.5], [3, 0.5]]]
