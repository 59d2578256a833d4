"""The plugin among the rest of Lightning."""

import os
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LearningRateFinder, RichProgressBar, TQDMProgressBar
from lightning.pytorch.tuner import Tuner
from support import ROOT, Recorder, labelled, make_trainer, plugin_warnings
from torchmetrics import MetricCollection, SumMetric
from torchmetrics import classification as C

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin

EAGER_BACKEND = {"compile": True, "compile_kwargs": {"backend": "eager"}}


class Steps:
    def __init__(self, lr=0.1, batch_size=4):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.count = torch.nn.Linear(5, 4), SumMetric()
        self.metrics = MetricCollection(
            {"recall": C.MulticlassRecall(4, average=None), "matrix": C.MulticlassConfusionMatrix(4)}
        )

    def training_step(self, batch, batch_idx):
        self.count.update(len(batch[0]))
        self.log("count", self.count, on_step=False, on_epoch=True, prog_bar=True)
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.metrics.update(batch[1], batch[1])
        self.log_dict(self.metrics, prog_bar=True)

    def train_dataloader(self):
        return labelled(24, self.hparams.batch_size)

    def val_dataloader(self):
        return labelled(24, 24)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


class Model(CompileMetricsMixin, Steps, L.LightningModule):
    pass


class OldNameModel(CompileMetricsMixin, Steps, pl.LightningModule):
    pass


def test_pytorch_lightning_from_the_same_import():
    plugin, saver = CompileMetricsCallback(**EAGER_BACKEND), pl.callbacks.ModelCheckpoint(monitor="recall/1")
    loggers = [pl.loggers.CSVLogger("files"), pl.loggers.TensorBoardLogger("board")]
    with plugin_warnings() as said:
        pl.Trainer(callbacks=[saver, plugin], logger=loggers, max_epochs=1, accelerator="cpu").fit(OldNameModel(lr=0.5))
    assert saver.best_model_score == 1 and plugin.compile_report["net"].graphs == 1
    assert len(said) == 1 and "mode='max'" in said[0]
    assert len(list(Path().rglob("matrix/*.png"))) == 2
    assert OldNameModel.load_from_checkpoint(saver.best_model_path).hparams == {"lr": 0.5, "batch_size": 4}
    with pytest.raises(TypeError, match="first"):
        type("Backwards", (pl.LightningModule, CompileMetricsMixin), {})


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_progress_bars(bar, capsys):
    trainer = make_trainer(bar(), enable_progress_bar=True, max_epochs=2, num_sanity_val_steps=1)
    trainer.fit(Model())
    assert trainer.progress_bar_metrics == {"count": 24, **{f"recall/{index}": 1 for index in range(4)}}
    assert "recall/3" in capsys.readouterr().out


def test_the_tuner_leaves_no_trace():
    trainer, model = make_trainer(plugin=EAGER_BACKEND, max_epochs=4), Model()
    assert Tuner(trainer).lr_find(model, num_training=20, early_stop_threshold=None).suggestion()
    assert Tuner(trainer).scale_batch_size(model, max_trials=2, steps_per_trial=2) > 2
    trainer.fit(model)
    assert trainer.logger["count"] == [24] * 4 and trainer.logger["recall/0"] == [1] * 4
    assert len(list(Path().rglob("matrix/*.png"))) == 4


def test_the_learning_rate_finder_within_fit():
    trainer = make_trainer(LearningRateFinder(num_training_steps=30), plugin=EAGER_BACKEND, max_epochs=5)
    trainer.fit(Model())
    assert trainer.logger["count"] == [24] * 5 and len(list(Path().rglob("matrix/*.png"))) == 5


@pytest.mark.parametrize(
    ("options", "count"),
    [({"fast_dev_run": 2}, 8), ({"overfit_batches": 3}, 12), ({"max_steps": 1}, 4), ({"limit_val_batches": 0}, 24)],
)
def test_shortened_runs(options, count):
    trainer = make_trainer(plugin=EAGER_BACKEND, **options)
    with plugin_warnings() as said:
        trainer.fit(Model())
    assert trainer.callback_metrics["count"] == count and not said


@pytest.mark.filterwarnings("ignore:.*barebones=True")
def test_barebones():
    trainer = L.Trainer(
        barebones=True, max_epochs=1, accelerator="cpu", callbacks=[CompileMetricsCallback(**EAGER_BACKEND)]
    )
    trainer.fit(Model())
    assert trainer.global_step == 6 and not trainer.callback_metrics


def test_repeated_fit_calls():
    trainer, model = make_trainer(plugin=EAGER_BACKEND), Model()
    for epochs in (1, 3):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(model)
    assert trainer.logger["count"] == [24] * 3
    assert (trainer.callbacks[0].compile_report["net"].calls, trainer.callbacks[0].compile_report["net"].graphs) == (
        12,
        0,
    )


def test_the_callback_from_configure_callbacks():
    class Configured(Model):
        def configure_callbacks(self):
            return CompileMetricsCallback(compile=False)

    trainer = make_trainer(plugin=False, logger=Recorder())
    trainer.fit(model := Configured())
    assert trainer.validate(model)[0]["recall/2"] == 1


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.mark.slow
def test_importing_has_no_side_effects():
    script = """
import os, sys, warnings
import lightning.pytorch, pytorch_lightning, torch, torch._dynamo, torchmetrics
def world():
    classes = (torchmetrics.Metric, torchmetrics.classification.MulticlassStatScores, lightning.LightningModule)
    settings = dict(os.environ), list(warnings.filters), torch._dynamo.config.get_config_copy()
    return settings, [dict(vars(c)) for c in classes]
before, loaded = world(), set(sys.modules)
import lightning_compile_metrics
assert world() == before and not os.listdir()
new = {name.partition(".")[0] for name in set(sys.modules) - loaded}
assert not new & {"wandb", "mlflow", "comet_ml", "tensorboard", "pandas", "polars", "sklearn"}, new
assert not {"wandb", "mlflow", "comet_ml", "tensorboard"} & set(sys.modules)
"""
    assert python("-c", script) == ""


@pytest.mark.slow
def test_the_cli_example():
    output = python(ROOT / "examples/cli.py", "fit", "--config", ROOT / "examples/cli.yaml")
    (checkpoint,) = Path("outputs/cli").rglob("*.ckpt")
    (saver,) = torch.load(checkpoint, weights_only=True)["callbacks"].values()
    assert saver["monitor"] == "val_recall/eight" and saver["best_model_score"] > 0.5
    assert "optimizer AdamW" in output


@pytest.mark.slow
def test_the_four_loggers_example():
    output = python(ROOT / "examples/four_loggers.py")
    assert "could not" not in output
    for folder in ("csv", "tensorboard", "mlflow"):
        assert {path.parent.name for path in Path("outputs/four_loggers", folder).rglob("step_*.csv")} == {
            "confusion",
            "roc",
            "worst",
        }
    assert len(list(Path("outputs/four_loggers/wandb").glob("offline*/files/media/table/*.json"))) == 6


@pytest.mark.filterwarnings("ignore:No step called 'net'")
def test_a_second_trainer_from_a_hook():
    class Validates(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            results.extend(make_trainer(plugin=EAGER_BACKEND).validate(model))
            model.trainer = trainer

    results = []
    trainer = make_trainer(Validates(), plugin=EAGER_BACKEND, max_epochs=2)
    trainer.fit(Model())
    assert trainer.logger["count"] == [24, 24] and [result["recall/0"] for result in results] == [1, 1]
