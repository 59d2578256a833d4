"""`class_names` in the forms that programs hold them in."""

import enum
import pickle

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar
from support import Mixed, columns, make_trainer, plugin_warnings
from torchmetrics.classification import MulticlassRecall

from lightning_compile_metrics import CompileMetricsCallback

NAMES = ["ant", "bee", "cat"]
RECALLS = [0.5, 0.25, 1.0]
PREDICTED, TRUE = [0, 1, 1, 0, 0, 2, 2], [0, 0, 1, 1, 1, 1, 2]


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.folders = dict.fromkeys(NAMES).keys()

    def val_dataloader(self):
        return columns(PREDICTED, TRUE)

    train_dataloader = predict_dataloader = val_dataloader


class Model(Mixed):
    folders = None

    def __init__(self, lr=0.1):
        super().__init__(recall=MulticlassRecall(3, average=None), lr=lr)

    def setup(self, stage):
        self.hparams.id2label = dict(enumerate(NAMES))
        self.by_key = {"rec*": NAMES}

    def get_names(self):
        return NAMES

    def validation_step(self, batch, batch_idx):
        self.recall.update(*batch)
        self.log("recall", self.recall, prog_bar=True)

    def predict_step(self, batch):
        return batch


def trainer_with(names, *callbacks, **options):
    return make_trainer(*callbacks, plugin={"compile": False, "class_names": names}, **options)


def validated(names):
    with plugin_warnings() as said:
        (result,) = trainer_with(names).validate(Model(), Data(), verbose=False)
    return result, said


def labelled_by(labels):
    return {f"recall/{label}": value for label, value in zip(labels, RECALLS)}


FORMS = {
    "array": (np.array(NAMES), NAMES),
    "float array": (np.array([0.1, 0.2, 1], np.float32), ["0.1", "0.2", "1.0"]),
    "bytes": (np.array(NAMES, "S"), NAMES),
    "index": (pd.Index(NAMES), NAMES),
    "tensor": (torch.tensor([3, 5, 8]), [3, 5, 8]),
    "float tensor": (torch.tensor([0.1, 0.2, 1]), ["0.1", "0.2", "1.0"]),
    "numbers": ([3, np.int64(5), torch.tensor(8)], [3, 5, 8]),
    "range": (range(1, 4), [1, 2, 3]),
    "keys": (dict.fromkeys(NAMES).keys(), NAMES),
    "id2label": ({2: "cat", 0: "ant", 1: "bee"}, NAMES),
    "id2label from JSON": ({"2": "cat", "0": "ant", "1": "bee"}, NAMES),
    "id2label without the background": ({1: "bee", 2: "cat"}, [0, "bee", "cat"]),
    "label2id": ({"cat": 2, "ant": 0, "bee": 1}, NAMES),
    "enum": (enum.Enum("Kind", NAMES), NAMES),
    "string enum": (list(enum.Enum("Kind", {name.upper(): name for name in NAMES}, type=str)), NAMES),
    "function": (lambda: NAMES, NAMES),
    "function of the module": (lambda model: model.hparams.id2label, NAMES),
    "function of the trainer": (lambda trainer: trainer.datamodule.folders, NAMES),
    "function as a hook": (lambda t, m: t.datamodule.folders if isinstance(m, Model) else None, NAMES),
    "built-in method": (dict.fromkeys(NAMES).keys, NAMES),
    "module's attribute": ("hparams.id2label", NAMES),
    "module's method": ("get_names", NAMES),
    "datamodule's attribute": ("folders", NAMES),
}


@pytest.mark.parametrize("per_key", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_labels_the_values(form, per_key):
    names, labels = FORMS[form]
    assert validated({"rec*": names} if per_key else names) == (labelled_by(labels), [])


def test_an_attribute_may_hold_the_names_by_key():
    assert validated("by_key") == (labelled_by(NAMES), [])


def test_a_list_may_be_filled_after_the_callback_is_made():
    trainer = trainer_with(names := [])
    names += NAMES
    assert trainer.validate(Model(), Data(), verbose=False) == [labelled_by(NAMES)]


@pytest.mark.parametrize("form", ["array", "keys"])
def test_the_callback_pickles_and_its_checkpoint_loads(form):
    plugin = pickle.loads(pickle.dumps(CompileMetricsCallback(compile=False, class_names=FORMS[form][0])))
    make_trainer(plugin, saver := ModelCheckpoint(monitor="recall/bee", mode="max"), plugin=False).fit(Model(), Data())
    (state,) = torch.load(saver.best_model_path, weights_only=True)["callbacks"].values()
    assert state["best_model_score"] == 0.25


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (NAMES[:2], "'recall' has 3 entries"),
        ({1: "ant", 2: "bee", 3: "cat"}, "'recall' has 3 entries"),
        ("clases", "neither the module nor the datamodule"),
        (lambda: None, "is None"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        ({"recall": lambda: ["a", "a", "b"]}, "'a' more than once"),
    ],
)
def test_names_that_cannot_be_used_cost_one_warning(names, text):
    result, (said,) = validated(names)
    assert result == labelled_by(range(3)) and "class_names" in said and text in said


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        ({"ant", "bee"}, "sorted"),
        ([1, "1"], "more than once"),
        ({-100: "ignored", 0: "ant"}, "counted from 0"),
        ({"ant": 0, "bee": 0}, "each class id once"),
        ({0: "ant", "recall": NAMES}, "only logged keys"),
        ({"recall": {"inner": NAMES}}, "each class id once"),
        (np.eye(2), "must be names"),
        (3, "must be names"),
        (["ant", ""], "a string or a number"),
        ("ant, bee", "as a list"),
    ],
)
def test_wrong_names_are_refused_with_advice(names, advice):
    with pytest.raises(ValueError, match=f"class_names.*{advice}"):
        CompileMetricsCallback(class_names=names)


def test_rich_shows_names_that_look_like_markup(capsys):
    names = ["[/b]", "[red]", "[PAD]"]
    trainer = trainer_with(names, RichProgressBar(), enable_progress_bar=True, max_epochs=2)
    trainer.fit(Model(), Data())
    assert trainer.progress_bar_metrics == labelled_by(names)
    capsys.readouterr()
    assert trainer.validate(Model(), Data()) == [labelled_by(names)]
    table = capsys.readouterr().out
    assert all(f" recall/{name} " in table for name in names)
