"""`callback.artifacts`, `to_pandas()` and what a notebook shows."""

import base64
import copy
import pickle
import re

import matplotlib.figure
import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from sklearn.metrics import roc_curve
from support import make_trainer, module, plugin_warnings, values
from torchmetrics.classification import BinaryROC

from lightning_compile_metrics import Audio, Histogram, Image, Mask, Video
from lightning_compile_metrics.artifacts import Curve, Matrix, Media, Table, Text

MARKUP = "<b>$x$</b>"


def test_the_latest_artifacts_can_be_pickled_and_hold_no_graph_and_no_foreign_object():
    class Note(Text):
        pass

    class Label:
        def __str__(self):
            return "label"

    def step(self, batch, batch_idx):
        output, figure = self.net(torch.ones(64, 5)), matplotlib.figure.Figure((1, 1))
        figure.add_subplot().xaxis.set_major_formatter(lambda *args: "")
        self.log_dict({"matrix": Matrix(output[:1] * 0 + batch, [Label()]), "note": Note("a"), "figure": figure})
        self.log_dict({"page": wandb.Html("<p>a</p>"), "chart": wandb.plot.line(wandb.Table(["a"], [[1]]), "a", "a")})
        self.log("cells", [{"label": Label(), "image": wandb.Image(np.zeros((4, 4, 3), np.uint8))}])
        self.log_rows("rows", {"image": Image(output.view(64, 2, 2))})

    trainer = make_trainer()
    trainer.fit(module(training_step=step), values(1, 2))
    kept = trainer.callbacks[0].artifacts
    for artifacts in (kept, pickle.loads(pickle.dumps(kept)), copy.deepcopy(trainer.callbacks[0]).artifacts):
        assert len(artifacts) == 7 and all(artifact.native is None for artifact in artifacts.values())
        assert artifacts["matrix"].to_pandas().loc["label"].tolist() == [2] * 4 and artifacts["note"].text == "a"
    assert not kept["matrix"].values.requires_grad
    assert kept["rows"].rows[0][0].data.untyped_storage().nbytes() == 16, "a cell does not hold its whole batch"


def test_a_curves_frame_has_every_point_with_its_threshold():
    scores, labels = torch.rand(900), torch.randint(2, (900,))

    def step(self, batch, batch_idx):
        self.roc.update(scores, labels)
        self.log("roc", self.roc)

    (trainer := make_trainer()).validate(module(validation_step=step, roc=BinaryROC()), values(0), verbose=False)
    frame = trainer.callbacks[0].artifacts["roc"].to_pandas()
    expected = np.column_stack(roc_curve(labels, scores, drop_intermediate=False))
    assert frame[["False positive rate", "True positive rate", "threshold"]][1:].to_numpy() == pytest.approx(
        expected[1:]
    )


def test_frames_have_labels_or_numbers_and_repeated_columns():
    frame = Matrix(torch.eye(2).bfloat16(), ["a", "b"], row_title="true").to_pandas()
    assert frame.loc["b", 1] == 1 and frame.index.name == "true"
    assert Table(["a", "a"], [[1, "x"]]).to_pandas().to_numpy().tolist() == [[1, "x"]]
    assert list(Table(["a"], []).to_pandas()) == ["a"]


@pytest.mark.parametrize(
    ("artifact", "start"),
    [
        (Matrix(torch.eye(1), [MARKUP]), b"\x89PNG"),
        (Curve({MARKUP: ([0, 1], [0, 1])}), b"\x89PNG"),
        (Histogram([1, 2]), b"\x89PNG"),
        (Image(torch.ones(500, 3, 8, 8)), b"\x89PNG"),
        (Mask(torch.eye(2).long(), class_names=[MARKUP]), b"\x89PNG"),
        (Audio(torch.zeros(8), 8000), b"RIFF"),
        (Video(torch.rand(2, 5, 5), 4), b"GIF"),
        (Table([MARKUP] * 500, [[Mask(torch.eye(2).long()), MARKUP * 10_000, *[0.5] * 498]] * 10_000), b"\x89PNG"),
        (Text(MARKUP * 100_000), None),
        (Media(MARKUP.encode(), MARKUP), None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_artifact_shows_itself_briefly_and_text_stays_text(artifact, start):
    page = artifact._repr_html_()
    assert "<b>" not in page and "$x$" not in page and len(page) < 100_000 and len(repr(artifact)) < 1000
    if start:
        assert base64.b64decode(re.search('base64,(.*?)"', page)[1]).startswith(start)
    else:
        assert "&lt;b&gt;" in page


def test_a_finished_wandb_run_costs_one_warning_and_no_new_run(tmp_path):
    def finish(self):
        self.loggers[0].experiment.finish()
        self.log_dict({"first": "a", "second": torch.eye(2)})

    trainer = make_trainer(logger=[WandbLogger(offline=True), CSVLogger("files")])
    with plugin_warnings() as said:
        trainer.fit(module(on_fit_end=finish), values(0))
    assert len(said) == 1 and "finished" in said[0] and wandb.run is None
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == len(list(tmp_path.rglob("second/*.png"))) == 1
    wandb.teardown()
