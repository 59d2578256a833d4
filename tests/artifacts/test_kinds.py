"""What each kind of value becomes: sound, film, plots, records, and results that bring their classes."""

import io
import wave
from collections import namedtuple
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import pytest
import torch
import torchmetrics as tm
from inbox import Inbox, logged
from lightning.pytorch.callbacks import EarlyStopping
from support import floats, make_trainer, module, values
from torchmetrics import classification as C

from lightning_compile_metrics import Audio, Image, Mask, Video
from lightning_compile_metrics.artifacts import Curve, Histogram, Item, Matrix, Media, Table, Text, register_type
from lightning_compile_metrics.artifacts.sinks.encoding import files_of
from lightning_compile_metrics.artifacts.tables import plain


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (torch.tensor([0, 0.5, -1], requires_grad=True), [[[0, 16384, -32767]]]),
        (torch.tensor([0, 2, -4, torch.nan]).bfloat16(), [[[0, 16384, -32767, 0]]]),
        (np.array([[1, 2], [3, 4], [5, 6]], np.int16), [[[1, 3, 5], [2, 4, 6]]]),
        (torch.tensor([[1, 3, 5], [2, 4, 6]]), [[[1, 3, 5], [2, 4, 6]]]),
        (np.array([128, 0], np.uint8), [[[0, -32768]]]),
        (torch.eye(3, dtype=torch.int16), [[[1, 0, 0]], [[0, 1, 0]], [[0, 0, 1]]]),
        ([torch.zeros(1), torch.zeros(2)], [[[0]], [[0, 0]]]),
    ],
)
def test_sound_keeps_its_clips_channels_and_samples(samples, expected):
    found = []
    for media in Item("x", 0, Audio(samples, 8000)).media:
        with wave.open(io.BytesIO(media.content)) as sound:
            found.append(np.frombuffer(sound.readframes(9), "<i2").reshape(-1, sound.getnchannels()).T.tolist())
    assert found == expected


@pytest.mark.parametrize("shape", [(3, 6, 8), (3, 1, 6, 8), (3, 6, 8, 3), (3, 4, 6, 8), (2, 3, 3, 6, 8)])
def test_a_film_keeps_its_frames_and_its_length(shape):
    films = [PIL.Image.open(io.BytesIO(own.content)) for own in Item("x", 0, Video(torch.rand(shape), 25)).media]
    assert [(film.n_frames, film.size) for film in films] == [(3, (8, 6))] * (2 if len(shape) == 5 else 1)
    assert sum(films[0].seek(frame) or films[0].info["duration"] for frame in range(3)) == 120


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Audio(torch.ones(5), 0), "rate"),
        (Audio(torch.ones(2, 2, 2, 5), 8000), "NCT"),
        (Audio("sound.wav", 8000), "Path"),
        (Video(torch.ones(5, 5), 4), "TCHW"),
        (Video([torch.ones(3, 5, 5)] * 2, 4), "Stack"),
        (Video(torch.ones(5, 5, 5), None), "fps"),
        (Video(torch.ones(5, 5, 5), 4, "avi"), "mp4"),
        (Media("text", ".txt"), "bytes"),
    ],
)
def test_wrong_media_name_the_key_and_the_fix(value, words):
    with pytest.raises(ValueError, match=f"'x'.*{words}"):
        logged(value)


def test_a_medias_extension_cannot_leave_the_folder():
    model = module(validation_step=lambda self, *args: self.log("x", Media(b"a", "/../../../up")))
    make_trainer(logger=False, default_root_dir="a/b").validate(model, values(0))
    assert [path.parent for path in Path().rglob("*up")] == [Path("a/b/artifacts/x")]


def updated(metric):
    metric.update(torch.tensor([[0, 1], [1, 1]]), torch.tensor([[0, 1], [1, 0]]))
    return metric


@pytest.mark.parametrize(
    ("plot", "count"),
    [
        (lambda: updated(C.MultilabelConfusionMatrix(2)).plot(), 1),
        (lambda: updated(C.BinaryAccuracy()).plot(ax=plt.subplots()[1]), 1),
        (lambda: updated(tm.MetricCollection([C.BinaryAccuracy(), C.BinaryRecall()])).plot(), 2),
        (lambda: plt.figure().subfigures(1, 2)[0].subplots(), 1),
    ],
)
def test_every_form_of_plot_is_a_picture_and_is_closed(plot, count):
    _, (item,) = logged(plot())
    assert len(item.pictures) == count and not plt.get_fignums()


@dataclass(slots=True)
class Point:
    x: float
    picture: object = None


Pair = namedtuple("Pair", ["word", "count"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Point(1.0), [["x", "picture"], [1.0, None]]),
        ((Point(1.0), Point(torch.tensor(2.0))), [["x", "picture"], [1.0, None], [2.0, None]]),
        ([{"a": 1}, {"b": "text", "a": 2}], [["a", "b"], [1, None], [2, "text"]]),
        ([{"file": Path("a.png")}], [["file"], ["a.png"]]),
        ([Pair("bee", 2)], [["word", "count"], ["bee", 2]]),
    ],
)
def test_records_are_a_table(value, expected):
    scalars, (item,) = logged(value)
    assert [item.table.columns, *item.table.rows] == expected and not scalars


def test_a_picture_in_a_record_stays_a_picture():
    _, (item,) = logged([Point(1.0, Image(torch.rand(3, 4, 4)))])
    assert isinstance(item.table.rows[0][1], Image)


def test_records_of_numbers_and_registered_types_keep_their_scalar_names():
    @dataclass
    class Registered:
        value: float

    register_type(Registered, lambda own: own.value)
    assert logged([{"a": 1, "b": {"c": torch.ones(2)}}]) == ({"x/0/a": 1, "x/0/b/c/0": 1, "x/0/b/c/1": 1}, [])
    assert logged([Pair(1.0, 2.0)]) == ({"x/0/0": 1, "x/0/1": 2}, [])
    assert logged([Registered(3.0)]) == ({"x/0": 3}, [])


def test_names_come_from_the_string_value_of_a_key():
    mixed, plain = Enum("Mixed", {"A": "a"}, type=str), Enum("Plain", {"B": "b"})
    scalars, (item,) = logged({mixed.A: 1.0, plain.B: 2.0, np.str_("c"): [{mixed.A: mixed.A}]})
    assert scalars == {"x/a": 1, "x/b": 2} and (item.key, item.table.columns, item.table.rows) == (
        "x/c",
        ["a"],
        [["a"]],
    )
    assert {type(name) for name in (*scalars, item.key, *item.table.columns)} == {str}


class Detections(tm.Metric):
    """Laid out as MeanAveragePrecision's result. torchmetrics squeezes what has one entry."""

    def __init__(self, classes, class_metrics=True):
        super().__init__()
        self.classes, self.class_metrics = torch.tensor(classes), class_metrics

    def update(self):
        pass

    def compute(self):
        per_class = self.classes / 4 if self.class_metrics else torch.tensor([-1.0])
        ious = {(0, 2): torch.full((1, 2), 0.5), (1, 2): []}
        return {"map": torch.ones(1), "map_per_class": per_class, "classes": self.classes, "ious": ious}


@pytest.mark.parametrize("how", ["metric", "result", "log_dict"])
@pytest.mark.parametrize(
    ("metric", "names", "expected"),
    [
        (lambda: Detections([0, 2]), None, {"/0": 0, "/2": 0.5}),
        (lambda: Detections([2]), None, {"/2": 0.5}),
        (lambda: Detections([1, 2, 4]), ["ant", "bee", "cat"], {"/bee": 0.25, "/cat": 0.5, "/4": 1}),
        (lambda: Detections([2]), {"*map_per_class": ["ant", "bee", "cat"]}, {"/cat": 0.5}),
        (lambda: Detections([2], class_metrics=False), None, {"": -1}),
    ],
)
def test_per_class_values_are_named_by_the_classes_that_come_with_them(how, metric, names, expected):
    def at_end(self):
        self.metric.update()
        value = self.metric if how == "metric" else self.metric.compute()
        self.log_dict(value) if how == "log_dict" else self.log("x", value)

    trainer = make_trainer(logger=Inbox(), plugin={"compile": False, "class_names": names})
    trainer.fit(module(on_train_epoch_end=at_end, metric=metric()), values(0))
    found = {name.removeprefix("x/"): value for name, value in floats(trainer.callback_metrics).items()}
    per_class = {f"map_per_class{name}": value for name, value in expected.items()}
    assert {name: value for name, value in found.items() if not name.startswith("classes")} == {"map": 1, **per_class}
    assert [item.table.rows for item in trainer.logger.items] == [[[[0, 2], [[0.5, 0.5]]], [[1, 2], []]]]


def test_of_a_long_vector_only_what_monitors_name_becomes_a_scalar():
    def step(self, batch, batch_idx):
        self.log_dict({"short": torch.tensor([3.0, 5.0]), "long": np.arange(9.0)})

    trainer = make_trainer(EarlyStopping("long/7"), plugin={"compile": False, "max_vector_length": 3})
    trainer.fit(module(validation_step=step), values(0), values(0))
    assert floats(trainer.callback_metrics) == {"short/0": 3, "short/1": 5, "long/7": 7}


def test_a_monitor_names_a_class_by_its_id_and_never_by_its_position():
    result = {"ap": torch.tensor([0.25, 0.5, 0.75]), "classes": torch.tensor([2, 5, 7])}
    monitors = [EarlyStopping("x/ap/2", mode="max")]
    trainer = make_trainer(
        *monitors, plugin={"compile": False, "max_vector_length": 2, "class_names": list("abcdefgh")}
    )
    trainer.fit(module(on_train_epoch_end=lambda self: self.log("x", result)), values(0))
    assert floats(trainer.callback_metrics) == {"x/ap/2": 0.25}


def test_records_keep_their_scalars_where_a_monitor_names_one():
    trainer = make_trainer(EarlyStopping("r/0/score"))
    trainer.fit(module(on_train_epoch_end=lambda self: self.log("r", [{"text": "a", "score": 0.5}])), values(0))
    assert floats(trainer.callback_metrics) == {"r/0/score": 0.5}


@pytest.mark.parametrize(
    "artifact",
    [
        Table(("a", "b"), [(1.5, Image(PIL.Image.new("RGB", (5, 3), "red")))]),
        Matrix(np.eye(2, dtype=">f4"), tuple(np.array(["x", "y"])), range(2), is_confusion=True),
        Curve({0: ([0, 1], np.array([0.5, 1]))}, "a", "b", {0: torch.tensor([0.25])}),
        Histogram(torch.arange(9.0).bfloat16(), np.array([0, 4, 9])),
        Mask(np.eye(2, dtype=np.uint8), PIL.Image.new("RGB", (2, 2), "red"), ["a", "b"]),
        Text("a"),
        Media(bytearray(b"a"), ".txt"),
    ],
    ids=lambda artifact: type(artifact).__name__,
)
def test_every_kind_gives_the_same_files_after_a_checkpoint(artifact):
    torch.save(plain.encoded(artifact), "saved")
    loaded = plain.decoded(torch.load("saved", weights_only=True))
    assert files_of(Item("x", 0, loaded), "file") == files_of(Item("x", 0, artifact), "file")
