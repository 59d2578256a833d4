"""One contract for every sink, checked against what each real logger stored."""

import math
import wave
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import PIL.Image
import polars as pl
import pytest
import torch
import wandb
from sklearn.metrics import confusion_matrix, roc_curve
from stores import STORES
from support import columns, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

from lightning_compile_metrics import Histogram, Image

SCORES, LABELS = [0.125, 0.875, 0.75, 0.625, 0.25], [0, 0, 1, 1, 1]
AWKWARD = ["naïve, 猫", "two\nlines", "<b>*a*</b> | [x](y)", None]
STEP = 2


def run(name, plugin=None, **members):
    make, read = STORES[name]
    logger = make()
    with plugin_warnings() as said:
        trainer = make_trainer(logger=logger, plugin={"compile": False, **(plugin or {})}, num_sanity_val_steps=1)
        trainer.fit(module(**members), values(0, 0, 0), columns(SCORES, LABELS, batch_size=3))
    return read(logger), said


@pytest.mark.parametrize("name", STORES)
def test_every_kind_arrives_at_the_step_of_the_scalars(name):
    def step(self, batch, batch_idx):
        self.matrix.update(*batch)
        self.roc.update(*batch)
        self.log_dict({"val/matrix": self.matrix, "roc": self.roc, "score": 1.0})
        self.log("joined", wandb.Table(columns=["batch"], data=[[batch_idx]]))
        self.log_rows(
            "worst", {"score": batch[0], "picture": Image(torch.rand(len(batch[0]), 1, 4, 4))}, top_k=2, by="score"
        )

    def at_end(self):
        figure, axes = plt.subplots()
        axes.plot([0, 1])
        logged = {
            "pandas": pd.DataFrame({"text": pd.Series(AWKWARD, dtype=object), "number": [1.5, -2.5, 0.5, 3.5]}),
            "polars": pl.DataFrame({"a": [1, None]}),
            "empty": pd.DataFrame({"a": []}),
            "cube": np.arange(4).reshape(1, 2, 2),
            "note": "<i>plain</i> *text*",
            "floats": Image(torch.full((2, 3, 4, 6), 0.5)),
            "pil": PIL.Image.new("RGB", (3, 2), "red"),
            "native": wandb.Image(PIL.Image.new("RGB", (3, 2), "blue")),
            "figure": figure,
            "spread": Histogram(torch.tensor([1.0, 2, 2, math.nan])),
            "native_spread": wandb.Histogram([1, 2, 2]),
        }
        self.log_dict(logged)
        axes.clear()

    metrics = {"matrix": C.BinaryConfusionMatrix(), "roc": C.BinaryROC()}
    stored, said = run(
        name, {"class_names": ["no", "yes"]}, validation_step=step, on_validation_epoch_end=at_end, **metrics
    )

    assert not said and not plt.get_fignums()
    assert stored.scalars["score"] == {STEP: 1}
    kinds = (stored.tables, stored.pictures, stored.texts, stored.histograms, stored.charts)
    assert {step for kind in kinds for steps in kind.values() for step in steps} == {STEP}
    tables = {key: steps[STEP] for key, steps in stored.tables.items()}
    pictures = {key: steps[STEP] for key, steps in stored.pictures.items()}

    assert tables["joined"] == [["batch"], ["0"], ["1"]]
    assert [row[0] for row in tables["worst"]] == ["score", "0.875", "0.75"]
    assert tables["pandas"] == [["text", "number"], *map(list, zip([*AWKWARD[:3], ""], ["1.5", "-2.5", "0.5", "3.5"]))]
    assert (tables["polars"], tables["empty"]) == ([["a"], ["1"], [""]], [["a"]])
    assert tables["cube"][-1] == ["0", "1", "1", "3"]
    assert stored.texts["note"][STEP] == "<i>plain</i> *text*"
    assert [(picture.shape, picture.min()) for picture in pictures["floats"]] == [((4, 6, 3), 128)] * 2
    assert (pictures["pil"][0][0, 0].tolist(), pictures["native"][0][0, 0].tolist()) == ([255, 0, 0], [0, 0, 255])
    assert (pictures["figure"][0][..., 2] > pictures["figure"][0][..., 0].astype(int) + 50).any(), "the blue line"
    for key in ("spread", "native_spread"):
        total = stored.histograms[key][STEP] if key in stored.histograms else sum(float(r[2]) for r in tables[key][1:])
        assert total == 3

    counts, (fpr, tpr, _) = (
        confusion_matrix(LABELS, np.array(SCORES) > 0.5),
        roc_curve(LABELS, SCORES, drop_intermediate=False),
    )
    if name == "wandb":
        assert [int(row[2]) for row in stored.charts["val/matrix"][STEP][1:]] == counts.ravel().tolist()
        tables["roc"] = stored.charts["roc"][STEP]
    else:
        assert tables["val/matrix"][1:] == [[label, *map(str, row)] for label, row in zip(["no", "yes"], counts)]
        assert pictures["val/matrix"][0].shape[0] > 400 and pictures["roc"][0].shape[0] > 400
    assert np.array([row[1:] for row in tables["roc"][1:]], float) == pytest.approx(np.column_stack([fpr, tpr]))
    if name == "comet":
        assert stored.charts["val/matrix"][STEP]["matrix"] == counts.tolist()
    if name == "mlflow":
        assert stored.charts["pandas"][STEP]["data"][0] == [AWKWARD[0], 1.5]


@pytest.mark.parametrize("name", STORES)
def test_two_keys_never_collapse_and_none_leaves_the_directory(name, tmp_path):
    keys = ["猫", "犬", "a:b", "a?b", "../../../up", "/root", "a//b", "a/b", "x" * 300, "x" * 301]

    def at_end(self):
        self.log_dict({key: pd.DataFrame({"index": [index]}) for index, key in enumerate(keys)})
        self.log("recall", {"猫": 1.0, "犬": 2.0})

    neighbours = set(tmp_path.parent.iterdir())
    stored, said = run(name, validation_step=lambda *args: None, on_validation_epoch_end=at_end)
    assert not [text for text in said if "does not take" not in text]
    assert sorted(int(steps[STEP][1][0]) for steps in stored.tables.values()) == list(range(len(keys)))
    assert sorted(steps[STEP] for key, steps in stored.scalars.items() if key.startswith("recall")) == [1, 2]
    assert set(tmp_path.parent.iterdir()) == neighbours and not (tmp_path / "up").exists()
    assert bool(said) == (name in ("mlflow", "wandb"))


@pytest.mark.parametrize("name", STORES)
def test_wandb_media_reach_every_logger(name):
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(b"\x00\x10" * 80)
    PIL.Image.new("RGB", (4, 4)).save("clip.gif")

    def at_end(self):
        self.log_dict({"sound": wandb.Audio("sound.wav"), "clip": wandb.Video("clip.gif", format="gif"), "score": 1.0})
        self.log("page", wandb.Html("<p>hello</p>"))

    _, said = run(name, validation_step=lambda *args: None, on_validation_epoch_end=at_end)
    assert not said
    if name != "comet":
        folder = Path({"csv": "csv", "tensorboard": "board", "mlflow": "mlruns", "wandb": "wandb"}[name])
        assert {".wav", ".gif", ".html"} <= {path.suffix for path in folder.rglob("*")}


def test_tensorboard_shows_markup_as_text():
    from tensorboard.plugin_util import markdown_to_safe_html

    frame = pd.DataFrame({"*a*": ["<b>x</b> **y** | [l](http://z) `c` ![i](j)", "# h\n- i"]})
    stored, _ = run("tensorboard", validation_step=lambda self, *args: self.log("t", frame))
    page = markdown_to_safe_html(stored.charts["t"][STEP])
    assert page.count("<td>") == 2 * len(frame)
    assert not any(tag in page for tag in ("<b>", "<em>", "<strong>", "<a ", "<code>", "<img", "<h1>", "<li>"))


def test_wandbs_limits_are_met_with_one_warning_each():
    def at_end(self):
        self.log("rows", pd.DataFrame({"n": range(10_001)}))
        self.log("bins", Histogram(torch.rand(100), bins=1000))
        self.log("images", Image(torch.rand(110, 1, 2, 2)))
        self.matrix.update(torch.arange(101), torch.arange(101))
        self.log("matrix", self.matrix)

    hooks = {"validation_step": lambda *args: None, "on_validation_epoch_end": at_end}
    stored, said = run("wandb", matrix=C.MulticlassConfusionMatrix(101), **hooks)
    assert sorted(text.split("'")[1] for text in said) == ["bins", "images", "rows"]
    assert len(stored.tables["rows"][STEP]) == 10_001 and len(stored.pictures["images"][STEP]) == 108
    assert stored.histograms["bins"][STEP] == 100
    assert np.array_equal(np.array(stored.charts["matrix"][STEP][1:], int)[:, 1:], np.eye(101))


def test_wandb_shows_the_new_rows_of_a_growing_table_and_its_own_charts():
    table = wandb.Table(columns=["step"])

    def step(self, batch, batch_idx):
        table.add_data(batch_idx)
        self.log("grows", table, on_step=True, on_epoch=True)
        self.log("chart", wandb.plot.line(table, "step", "step"))

    stored, said = run("wandb", training_step=step)
    assert [len(rows) - 1 for rows in stored.tables["grows_step"].values()] == [1, 2, 3] and not said
    assert stored.tables["grows_epoch"] == {STEP: [["step"], ["0"], ["1"], ["2"]]}
    assert list(stored.charts["chart"]) == [0, 1, 2]
