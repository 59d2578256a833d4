"""One contract for every sink, checked against what each real logger stored."""

import io
import math
import wave
from dataclasses import dataclass
from pathlib import Path

import av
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

from lightning_compile_metrics import Audio, Histogram, Image, Mask, Video
from lightning_compile_metrics._messages import Messages
from lightning_compile_metrics.artifacts import Media
from lightning_compile_metrics.artifacts.delivery import Delivery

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
            "mask": Mask(torch.eye(5).long(), torch.zeros(3, 5, 5)),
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
    assert (pictures["mask"][0][0, 0, 2] > 100) == (name != "wandb"), "W&B gets the image and the mask apart"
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
    assert np.array([row[1:3] for row in tables["roc"][1:]], float) == pytest.approx(np.column_stack([fpr, tpr]))
    assert [float(row[3]) for row in tables["roc"][2:]] == sorted(SCORES, reverse=True)
    if name == "comet":
        assert stored.charts["val/matrix"][STEP]["matrix"] == counts.tolist()
    if name == "mlflow":
        assert stored.charts["pandas"][STEP]["data"][0] == [1, AWKWARD[0], 1.5]


@pytest.mark.parametrize("name", STORES)
def test_two_keys_never_collapse_and_none_leaves_the_directory(name, tmp_path):
    keys = [
        "猫",
        "犬",
        "a:b",
        "a?b",
        "../../../up",
        "/root",
        "a//b",
        "a/b",
        "x" * 300,
        "x" * 301,
        "part/" * 1000 + "a",
        "a[0]",
    ]

    def at_end(self):
        self.log_dict({key: pd.DataFrame({"index": [index]}) for index, key in enumerate(keys)})
        self.log("recall", {"猫": 1.0, "犬": 2.0})

    neighbours = set(tmp_path.parent.iterdir())
    stored, said = run(name, validation_step=lambda *args: None, on_validation_epoch_end=at_end)
    assert not [text for text in said if "does not take the key 'recall" not in text]
    assert sorted(int(steps[STEP][1][0]) for steps in stored.tables.values()) == list(range(len(keys)))
    assert sorted(steps[STEP] for key, steps in stored.scalars.items() if key.startswith("recall")) == [1, 2]
    assert set(tmp_path.parent.iterdir()) == neighbours and not (tmp_path / "up").exists()


@dataclass
class Reply:
    text: str
    score: float


def sound_of(content):
    with wave.open(io.BytesIO(content)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
        return sound.getframerate(), samples.reshape(-1, sound.getnchannels()).T / 32767


def film_of(content):
    with av.open(io.BytesIO(content)) as film:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in film.decode(video=0)]), film.duration / 1e6


@pytest.mark.parametrize("name", STORES)
def test_sound_film_files_plots_and_records_arrive(name):
    tone = torch.stack([torch.sin(torch.arange(800) * 0.3), torch.zeros(800)])
    frames = torch.linspace(0, 1, 6).view(6, 1, 1, 1).repeat(1, 3, 15, 21)
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(b"\x00\x10" * 80)
    PIL.Image.new("RGB", (4, 4)).save("clip.gif")
    PIL.Image.new("RGB", (4, 4), "red").save("red.png")

    def step(self, batch, batch_idx):
        self.matrix.update(*batch)
        self.log("records", [{"text": f"batch {batch_idx}", "score": batch[0][0]}])
        heard = Audio(tone[:1].repeat(len(batch[0]), 1), 8000)
        seen = Video(frames.expand(len(batch[0]), -1, -1, -1, -1), 3)
        self.log_rows("clips", {"score": batch[0], "heard": heard, "seen": seen}, top_k=1, by="score")

    def at_end(self):
        Path("report.pdf").write_bytes(b"%PDF first")
        self.log_dict({"score": 1.0, "tone": Audio(tone, 8000), "tones": Audio(tone[:1].repeat(3, 1), 8000)})
        self.log_dict({"gif": Video(frames, 3), "mp4": Video(frames, 3, "mp4"), "page": Media(b"<p>a</p>", ".html")})
        self.log_dict({"report[1]": Path("report.pdf"), "red": Path("red.png"), "file": Path("sound.wav")})
        self.log_dict({"plot": self.matrix.plot(), "reply": Reply("a", 1.5), "replies": [Reply("a", 1), Reply("b", 2)]})
        self.log_dict({"sound": wandb.Audio("sound.wav"), "clip": wandb.Video("clip.gif", format="gif")})
        self.log("html", wandb.Html("<p>hello</p>"))
        Path("report.pdf").write_bytes(b"%PDF second")

    stored, said = run(name, validation_step=step, on_validation_epoch_end=at_end, matrix=C.BinaryConfusionMatrix())
    assert not said and not plt.get_fignums()
    media = {key.partition("_u005b")[0].removesuffix("[1]"): steps[STEP] for key, steps in stored.media.items()}

    rate, samples = sound_of(*media["tone"])
    assert rate == 8000 and samples == pytest.approx(tone.numpy(), abs=1e-4)
    assert [sound_of(content)[1].shape for content in media["tones"]] == [(1, 800)] * 3
    for key, sides in {"gif": (15, 21), "mp4": (16, 22)}.items():
        film, seconds = film_of(*media[key])
        assert film.shape == (6, *sides, 3) and seconds == pytest.approx(2, abs=0.03)
        assert film[:, 4, 4, 0] == pytest.approx(np.linspace(0, 255, 6), abs=4)
    assert media["report"] == [b"%PDF first"] and media["page"] == [b"<p>a</p>"] and b"hello" in media["html"][0]
    assert media["file"] == media["sound"] == [Path("sound.wav").read_bytes()]
    assert media["clip"] == [Path("clip.gif").read_bytes()]
    red = (
        stored.pictures["red"][STEP][0] if name != "mlflow" else np.asarray(PIL.Image.open(*Path().rglob("red/*.png")))
    )
    assert red[0, 0].tolist() == [255, 0, 0] and stored.pictures["plot"][STEP][0].shape[0] > 400
    assert stored.tables["reply"][STEP] == [["text", "score"], ["a", "1.5"]]
    assert stored.tables["replies"][STEP][1:] == [["a", "1"], ["b", "2"]]
    assert stored.tables["records"][STEP][1:] == [["batch 0", "0.125"], ["batch 1", "0.625"]]
    ((score, heard, seen),) = stored.tables["clips"][STEP][1:]
    assert score == "0.875" and ((heard, seen) == ("Audio", "Video") or (heard[-4:], seen[-4:]) == (".wav", ".gif"))


@pytest.mark.parametrize("name", STORES)
def test_the_best_values_reach_the_runs_summary(name):
    flat = {"best/val/loss/epoch": 1.0, "best/val/loss/f1": 0.5}

    def at_end(self):
        Delivery(self.trainer, Messages(), {}, {}.get).summarize(flat, STEP)

    def at_start(self):
        self.logger.log_hyperparams({"rate": 0.25})

    stored, said = run(name, validation_step=lambda *args: None, on_fit_start=at_start, on_train_end=at_end)
    assert stored.summary.items() >= flat.items() and not said
    if name == "tensorboard":
        assert stored.summary == {**flat, "rate": 0.25, "hp_metric": -1}


def test_tensorboard_shows_markup_as_text():
    from tensorboard.plugin_util import markdown_to_safe_html

    frame = pd.DataFrame({"*a*": ["<b>x</b> **y** | [l](http://z) `c` ![i](j)", "# h\n- i"]})
    stored, _ = run("tensorboard", validation_step=lambda self, *args: self.log("t", frame))
    page = markdown_to_safe_html(stored.charts["t"][STEP])
    assert page.count("<td>") == 2 * len(frame)
    assert not any(tag in page for tag in ("<b>", "<em>", "<strong>", "<a ", "<code>", "<img", "<h1>", "<li>"))
