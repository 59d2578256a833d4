"""The callback serves classes that the user cannot edit, beneath any `log` that they define."""

import copy
import enum
import pickle
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from support import Bare, distributed, make_trainer, module, plugin_warnings, stored_parts, values
from torch.utils.data import DataLoader
from torchmetrics import MetricCollection, SumMetric

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin
from lightning_compile_metrics.artifacts import Table


class Library(Bare):
    """With defaults and arguments of its own."""

    def log(self, name, value, on_epoch=True, scale=1, **options):
        self.calls.append((name, on_epoch, scale, options))
        super().log(name, value * scale if scale != 1 else value, on_epoch=on_epoch, **options)

    def log_dict(self, dictionary, *, prefix="task/", **options):
        super().log_dict({prefix + name: value for name, value in dictionary.items()}, **options)

    def training_step(self, batch, batch_idx):
        self.total(batch)
        self.log("percent", batch.mean(), scale=100)
        self.log_dict(MetricCollection({"total": self.total}), on_epoch=True)
        return self.dummy_loss()


class Ported(CompileMetricsMixin, Library):
    pass


@pytest.mark.parametrize("cls", [Library, Ported])
def test_a_users_log_sees_every_call_as_it_was_made(cls):
    def outcome(cls, plugin):
        (trainer := make_trainer(plugin=plugin)).fit(model := cls(calls=[], total=SumMetric()), values(1, 2, 6))
        return model.calls, trainer.logger.rows

    calls, rows = outcome(cls, True)
    assert (calls, rows) == outcome(Library, False)
    assert [row["percent_step"] for _, row in rows[:3]] == [100, 200, 600] and rows[3][1]["task/total_epoch"] == 9


def test_classes_copies_and_other_modules_are_untouched():
    class Looks(L.Callback):
        def on_validation_batch_end(self, trainer, model, *args):
            self.log("vector", torch.ones(2))
            self.twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
            with pytest.raises(ValueError, match="cannot be logged"):
                self.twins[0].log("text", "not routed")

    classes = [dict(vars(cls)) for cls in (L.LightningModule, Validates)]
    assert make_trainer(looks := Looks()).validate(model := Validates(), values(0)) == [{"vector/0": 1, "vector/1": 1}]
    assert [dict(vars(cls)) for cls in (L.LightningModule, Validates)] == classes
    assert [type(twin) for twin in looks.twins] == [Validates] * 2 and not hasattr(model, "log_rows")
    assert looks.log == model.log


class Validates(Bare):
    def validation_step(self, batch, batch_idx):
        pass


def test_pytorch_lightning_without_the_mixin():
    class Model(pl.LightningModule):
        def validation_step(self, batch, batch_idx):
            self.log("v", batch)
            self.log_rows("rows", {"x": batch})

    trainer = pl.Trainer(callbacks=[CompileMetricsCallback(compile=False)], accelerator="cpu", logger=False)
    assert trainer.validate(Model(), values(1, 2, batch_size=2)) == [{"v/0": 1, "v/1": 2}]
    assert next(Path().rglob("rows/*.csv")).read_text().split() == ["x", "1.0", "2.0"]


class Key(str, enum.Enum):  # noqa: UP042  (its `str()` is not its value)
    LOSS = "val_loss"


@pytest.mark.parametrize("key", [np.str_("val_loss"), Key.LOSS])
def test_keys_that_are_subclasses_of_str(key):
    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.log_dict({key: self.total}, on_step=False, on_epoch=True)
        self.log("inner", {key: 1.0}, on_epoch=True)
        self.log_rows(key, {key: batch}, top_k=1, by=key)
        self.trainer.callback_metrics[np.str_("by_hand")] = torch.tensor(1.0)

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    (trainer := make_trainer(saver)).fit(module(Bare, training_step=step, total=SumMetric()), values(1, 2))
    assert trainer.logger["val_loss"] == [3] and trainer.logger["inner/val_loss_epoch"] == [1]
    assert stored_parts("saved/step=1.ckpt")["unfinished_epoch"]


def texts(key):
    return [path.read_text() for path in sorted(Path().rglob(f"artifacts/{key}/*.txt"))]


@pytest.mark.parametrize(
    ("hook", "count"),
    [
        *[(hook, 1) for hook in ("setup", "on_fit_start", "on_train_end", "on_fit_end", "teardown")],
        ("on_validation_end", 2),
        ("on_sanity_check_end", 0),
    ],
)
def test_artifacts_and_rows_from_hooks_that_take_no_scalars(hook, count):
    def log(self, *args, **kwargs):
        self.log("note", "some text")
        self.log_rows("rows", {"x": [1]})
        self.log_rows("rows", {"x": [2]})
        with pytest.raises(MisconfigurationException):
            self.log("number", 1.0)

    plugin = {"compile": False, "artifacts_every_n_epochs": 2}
    trainer = make_trainer(plugin=plugin, logger=CSVLogger("logs"), max_epochs=5, num_sanity_val_steps=1)
    trainer.fit(module(Validates, **{hook: log}), values(0), values(0))
    assert texts("note") == ["some text"] * count
    assert [path.read_text().split() for path in Path().rglob("rows/*.csv")] == [["x", "1", "2"]] * count


def test_an_artifact_from_the_hook_of_an_exception():
    class Explains(L.Callback):
        def on_exception(self, trainer, model, exception):
            self.log("cause", str(exception))

    with pytest.raises(ZeroDivisionError):
        make_trainer(Explains(), logger=CSVLogger("logs")).fit(module(training_step=lambda *args: 1 // 0), values(0))
    assert texts("cause") == ["integer division or modulo by zero"]


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 2), (3, 2), (2, None)])
def test_predictions_of_all_ranks_in_the_datasets_order(ranks, batch_size):
    def step(self, batch, batch_idx):
        self.log_rows("rows", {"x": batch.view(-1)})
        self.log("table", Table(["x"], batch.view(-1, 1).tolist()))
        with pytest.raises(MisconfigurationException):
            self.log("number", 1.0)
        return batch

    def work(rank, ddp):
        trainer = make_trainer(logger=CSVLogger("logs", version=0), **ddp)
        trainer.predict(module(Bare, predict_step=step), DataLoader(torch.arange(11), batch_size))

    distributed(ranks, work)
    for key in ("rows", "table"):
        (path,) = Path().rglob(f"{key}/*.csv")
        assert path.read_text().split() == ["x", *map(str, range(11))]


def test_a_metric_that_bypasses_the_plugin_gets_a_warning():
    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.early_log("total", self.total)

    model = module(Bare, validation_step=step, total=tm.SumMetric())
    model.early_log = model.log
    with plugin_warnings() as said:
        assert make_trainer().validate(model, values(1, 2)) == [{"total": 3}]
    assert len(said) == 1 and "'total'" in said[0]
