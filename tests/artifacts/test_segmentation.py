"""Per-class values without the background, and masks."""

import json
import runpy
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import torchmetrics as tm
import wandb
from inbox import logged
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import WandbLogger
from stores import read_wandb
from support import ROOT, columns, distributed, floats, make_trainer, module, plugin_warnings, values
from torchmetrics import wrappers
from torchmetrics.segmentation import DiceScore, GeneralizedDiceScore, MeanIoU

from lightning_compile_metrics import Grouped, Mask
from lightning_compile_metrics.artifacts import Item

NAMES = ["background", "liver", "tumour"]
TRUE = torch.tensor([[[0, 0, 1, 1], [2, 2, 2, 2]]])
PREDICTED = torch.tensor([[[0, 0, 1, 1], [2, 0, 0, 0]]])  # Dice is 1 for the liver, and 2 / 5 for the tumour
WITHOUT_BACKGROUND = {"include_background": False, "input_format": "index"}


def dice():
    return DiceScore(3, average="none", **WITHOUT_BACKGROUND)


def fitted(metric, step, class_names, *callbacks):
    trainer = make_trainer(*callbacks, plugin={"compile": False, "class_names": class_names})
    with plugin_warnings() as said:
        trainer.fit(module(training_step=step, metric=metric), columns(PREDICTED, TRUE))
    assert not said
    return floats(trainer.callback_metrics)


@pytest.mark.parametrize("how", ["update", "call", "result"])
@pytest.mark.parametrize(
    ("make", "prefix", "tumour"),
    [
        (dice, "x", 0.4),
        (lambda: MeanIoU(3, per_class=True, **WITHOUT_BACKGROUND), "x", 0.25),
        (lambda: GeneralizedDiceScore(3, per_class=True, **WITHOUT_BACKGROUND), "x", 0.4),
        (lambda: tm.MetricCollection({"dice": dice()}), "x/dice", 0.4),
        (lambda: wrappers.Running(MeanIoU(3, per_class=True, **WITHOUT_BACKGROUND)), "x", 0.25),
        (lambda: wrappers.LambdaInputTransformer(dice()), "x", 0.4),
        (lambda: wrappers.BootStrapper(dice(), 2, sampling_strategy="multinomial"), "x/mean", 0.4),
        (lambda: wrappers.MultitaskWrapper({"a": dice(), "b": tm.MeanSquaredError()}), "x/a", 0.4),
        (lambda: Grouped(dice(), ["ct"]), "x/ct", 0.4),
        (
            lambda: Grouped(tm.MetricCollection({"dice": dice(), "mse": tm.MeanSquaredError()}), ["ct"]),
            "x/ct/dice",
            0.4,
        ),
    ],
)
def test_values_without_the_background_carry_their_true_class(make, prefix, tumour, how):
    def step(self, batch, batch_idx):
        options = {"groups": [0]} if isinstance(self.metric, Grouped) else {}
        if isinstance(self.metric, wrappers.MultitaskWrapper):
            batch = [dict.fromkeys("ab", part) for part in batch]
        (self.metric if how == "call" else self.metric.update)(*batch, **options)
        self.log("x", self.metric.compute() if how == "result" else self.metric, on_step=how == "call", on_epoch=True)

    found = fitted(make(), step, NAMES)
    for suffix in ["_step", "_epoch"] if how == "call" else [""]:
        assert (found[f"{prefix}/liver{suffix}"], found[f"{prefix}/tumour{suffix}"]) == pytest.approx((1, tumour))


@pytest.mark.parametrize(
    ("names", "monitor", "expected"),
    [
        (None, "x/2", {"x/1": 1, "x/2": 0.4}),
        (NAMES, "x/2", {"x/liver": 1, "x/tumour": 0.4, "x/2": 0.4}),
        ({"x": NAMES}, "x/liver", {"x/liver": 1, "x/tumour": 0.4}),
        ({"x": NAMES[1:]}, "x/1", {"x/liver": 1, "x/tumour": 0.4, "x/1": 1}),
    ],
)
def test_a_monitors_number_is_the_class_and_not_the_position(names, monitor, expected):
    def step(self, batch, batch_idx):
        self.metric.update(*batch)
        self.log("x", self.metric, on_step=False, on_epoch=True)

    assert fitted(dice() * 1, step, names, EarlyStopping(monitor, mode="max")) == pytest.approx(expected)


def pixels(artifact):
    return [np.asarray(picture) for picture in Item("x", 0, artifact).pictures]


def test_each_class_has_a_colour_of_its_own_whatever_else_is_in_the_mask():
    (colours,) = pixels(Mask(torch.arange(-1, 1000)[None]))
    by_class = dict(enumerate(map(tuple, colours[0].tolist()), -1))
    assert len(set(by_class.values())) == 1000 and by_class[-1] == by_class[255] == (255, 255, 255)
    assert [by_class[0], by_class[1], by_class[2]] == [(0, 0, 0), (25, 92, 255), (159, 255, 25)], "in every release"
    for labels in (np.uint8([[7, 1]]), torch.tensor([[False, True]]), torch.tensor([[[900, 1]]])):
        assert tuple(pixels(Mask(labels))[0][0, 1]) == by_class[1]


@pytest.mark.parametrize(
    ("shape", "image", "count"),
    [
        ((5, 6), PIL.Image.new("L", (6, 5), 100), 1),
        ((1, 5, 6), torch.full((3, 5, 6), 100), 1),
        ((1, 5, 6), torch.full((1, 3, 5, 6), 100), 1),
        ((1, 5, 6), [PIL.Image.new("L", (6, 5), 100)], 1),
        ((3, 5, 6), torch.full((3, 5, 6), 100), 3),
        ((2, 1, 5, 6), np.full((2, 5, 6, 3), 100), 2),
        ((2, 5, 6), [torch.full((5, 6), 100)] * 2, 2),
    ],
)
def test_an_overlay_blends_each_class_into_its_image_and_leaves_class_0_alone(shape, image, count):
    labels = torch.zeros(shape, dtype=torch.long)
    labels[..., 0, 0] = 1
    _, (item,) = logged(Mask(labels, image))
    corners = [picture[0, :2].tolist() for picture in pixels(item.artifact)]
    assert np.array(corners) == pytest.approx(np.array([[[62, 96, 178], [100] * 3]] * count), abs=1)


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (Mask(torch.rand(4, 4)), "argmax"),
        (Mask(torch.ones(2, 3, 4, 4).long()), "NHW"),
        (Mask(torch.ones(4).long()), "NHW"),
        (Mask("mask.png"), "Path"),
        (Mask(torch.ones(2, 4, 4).long(), torch.ones(3, 4, 4)), "each of its 2"),
        (Mask(torch.ones(4, 4).long(), torch.ones(3, 8, 8)), "height and width"),
        (Mask(torch.ones(4, 4).long(), torch.ones(2, 3, 4, 4)), "one image"),
    ],
)
def test_a_wrong_mask_names_the_key_and_the_fix(mask, words):
    with pytest.raises(ValueError, match=f"'x'.*{words}"):
        logged(mask)


def test_the_rows_that_stay_keep_each_mask_with_its_image():
    def step(self, batch, batch_idx):
        labels = batch.long().view(-1, 1, 1).expand(-1, 5, 6)
        self.log_rows("worst", {"mask": Mask(labels, labels[:, None] / 9), "id": batch}, top_k=2, by="id")

    trainer = make_trainer()
    trainer.validate(module(validation_step=step), values(1, 9, 2, 3, 8, batch_size=4), verbose=False)
    rows = trainer.callbacks[0].artifacts["worst"].rows
    assert [(mask.labels.unique().item(), round(9 * mask.image.max().item())) for mask, _ in rows] == [(9, 9), (8, 8)]


def test_the_masks_of_all_ranks_arrive_in_order_without_padding():
    def step(self, batch, batch_idx):
        labels = batch.long().view(-1, 1, 1).expand(-1, 5, 6)
        self.log_rows("all", {"mask": Mask(labels, [PIL.Image.new("L", (6, 5), int(own)) for own in batch])})

    def work(rank, ddp):
        trainer = make_trainer(**ddp)
        trainer.validate(module(validation_step=step), values(*range(5), batch_size=3), verbose=False)
        rows = [row for table in trainer.callbacks[0].artifacts.values() for row in table.rows]
        return [(int(mask.labels.max()), int(mask.image.max())) for (mask,) in rows]

    assert distributed(2, work) == [[(index, index) for index in range(5)], []]


def test_wandb_gets_its_own_overlay_with_the_class_names_and_ignore_labels():
    labels = torch.tensor([[[0, 1, 2, -1, 255]] * 5] * 2)
    mask = Mask(labels, torch.rand(2, 3, 5, 5))

    def step(self, batch, batch_idx):
        self.log("scan", mask.part(0), on_step=True, on_epoch=True)
        self.log("many", Mask(labels * 300, mask.image))
        self.log_rows("rows", {"mask": mask})

    logger, names = WandbLogger(offline=True), {"scan": NAMES, "rows": ["air", "bone"]}
    with plugin_warnings() as said:
        trainer = make_trainer(logger=logger, plugin={"compile": False, "class_names": names})
        trainer.validate(module(validation_step=step), values(0), verbose=False)
    folder, stored = Path(logger.experiment.dir), read_wandb(logger)
    assert not said and len(stored.pictures["many"][0]) == 2 and len(stored.tables["rows"][0]) == 3
    sent = [np.asarray(PIL.Image.open(path))[0].tolist() for path in folder.rglob("scan_*.mask.png")]
    assert sent == [[0, 1, 2, 255, 255]] * 2
    assert b"tumour" in next(folder.parent.glob("*.wandb")).read_bytes()
    contents = [path.read_bytes() for path in Path("artifacts").rglob("*") if path.is_file()]
    table = next(json.loads(content) for content in contents if b'"column_types"' in content)
    assert "masks" in table["data"][0][0] and "bone" in json.dumps(table["column_types"])


def test_the_file_copy_of_a_wandb_image_has_its_masks_and_boxes():
    masks = {
        name: {"mask_data": np.eye(20, dtype=int) * label} for label, name in enumerate(["predicted", "true"], 200)
    }
    boxes = [
        {"position": {"minX": 2, "maxX": 6, "minY": 10, "maxY": 14}, "domain": "pixel", "class_id": 0},
        {"position": {"middle": [0.75, 0.25], "width": 0.2, "height": 0.2}, "class_id": 1},
    ]
    image = wandb.Image(PIL.Image.new("RGB", (20, 20)), masks=masks, boxes={"found": {"box_data": boxes}})
    _, (item,) = logged(image)
    colours = pixels(Mask(np.array([[200, 201, 1, 2]])))[0][0]
    for picture, colour in zip(pixels(item.artifact), colours[:2], strict=True):
        assert picture[0, 0] == pytest.approx(colour / 2, abs=1) and not picture[12, 4].any()
        assert (picture[12, 2] == colours[2]).all() and (picture[3, 15] == colours[3]).all()


@pytest.mark.slow
def test_the_example_learns_both_shapes():
    artifacts = runpy.run_path(ROOT / "examples/segmentation.py")["main"]()
    assert artifacts["test/confusion"].to_pandas().loc["disc", "disc"] > 0.6
    assert artifacts["test_worst"].rows[0][0].class_names == ["background", "disc", "square"]
