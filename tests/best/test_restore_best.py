"""With `restore_best`, the module leaves `fit` with the weights of its best validation, or a warning says why not."""

import argparse
import copy
import math
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from support import WEIGHTS_ONLY, distributed, free_port, make_trainer, plugin_warnings, values
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from lightning_compile_metrics import CompileMetricsCallback

RESTORING = {"compile": False, "restore_best": True}
PROBE = torch.linspace(-1, 1, 12).view(3, 4)


class Scripted(L.LightningModule):
    """Has the given score after each second step, and remembers its weights and outputs at each validation."""

    def __init__(self, scores=(5, 1, 3, 4), plateau=False):
        super().__init__()
        torch.manual_seed(0)
        self.save_hyperparameters({"arguments": argparse.Namespace()}, logger=False)  # needs `weights_only=False`
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.scores, self.plateau, self.weights, self.outputs = scores, plateau, {}, {}

    def training_step(self, batch, batch_idx):
        self.log("train", float(self.scores[self.current_epoch]), on_step=False, on_epoch=True)
        return (self.net(PROBE) - 1).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("x", float(self.scores[self.global_step // 2 - 1]))
        self.outputs[self.global_step] = self.net(PROBE)
        if self.trainer.world_size == 1:
            self.weights[self.global_step] = copy.deepcopy(self.state_dict())

    def predict_step(self, batch):
        return self.net(PROBE)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "x"}
        return [optimizer], [scheduler] * self.plateau


def fit(*monitors, model=None, plugin=RESTORING, ckpt_path=None, steps=2, **options):
    model, trainer = model or Scripted(), make_trainer(*monitors, plugin=plugin, **{"max_epochs": 4, **options})
    with plugin_warnings() as said, torch.serialization.safe_globals([argparse.Namespace] if ckpt_path else []):
        trainer.fit(model, values(*[0] * steps * trainer.world_size), values(0, 0), ckpt_path=ckpt_path)
    return model, said


def assert_holds(model, weights):
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("monitor", "options"),
    [
        (lambda: EarlyStopping("x", patience=2), {}),
        (lambda: EarlyStopping("train"), {}),
        (lambda: EarlyStopping("x"), {"steps": 8, "max_epochs": 1, "val_check_interval": 2}),
        (lambda: EarlyStopping("x", check_finite=False), {"scores": (math.nan, 1, math.nan, 2)}),
        (lambda: ModelCheckpoint(monitor="x", save_top_k=0), {}),
        (lambda: ModelCheckpoint(monitor="x", save_top_k=2), {"scores": (5, 1, 1, 2)}),
        (lambda: ModelCheckpoint(monitor="x", save_weights_only=True), {"scores": (math.nan, 1, math.nan, 2)}),
        (lambda: ModelCheckpoint(monitor="x", every_n_train_steps=2), {}),
        (lambda: ModelCheckpoint(monitor="x"), {"plugins": [AsyncCheckpointIO()]}),
        (L.Callback, {"plateau": True}),
    ],
)
def test_parameters_and_buffers_are_those_of_the_best_validation(monitor, options):
    options = dict(options)
    model = Scripted(options.pop("scores", (5, 1, 3, 4)), options.pop("plateau", False))
    model.net[2].weight = tied = model.net[0].weight
    _, said = fit(monitor(), model=model, **options)
    assert_holds(model, model.weights[4])
    assert max(model.weights) == 8 and model.net[2].weight is tied and model.net[0].weight is tied
    assert all("NaN" in text for text in said)


def test_the_last_checkpoint_keeps_the_last_weights():
    model, _ = fit(EarlyStopping("x"), saver := ModelCheckpoint(save_last=True, every_n_epochs=9))
    saved = torch.load(saver.last_model_path, weights_only=False)
    torch.testing.assert_close(saved["state_dict"], model.weights[8])


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="new in Lightning 2.6")
def test_averaged_weights_are_those_that_were_validated():
    model, _ = fit(EarlyStopping("x"), callbacks.WeightAveraging())
    assert_holds(model, model.weights[4])


@pytest.mark.parametrize(("choice", "names"), [(True, []), (True, ["x", "train"]), ("y", ["x"])])
def test_a_choice_that_is_not_one_monitored_name_fails_before_the_first_step(choice, names):
    model = Scripted()
    with pytest.raises(ValueError, match="restore_best"):
        fit(*map(EarlyStopping, names), model=model, plugin={"compile": False, "restore_best": choice})
    assert_holds(model, Scripted().state_dict())


def test_a_name_chooses_among_several():
    monitors = EarlyStopping("x"), ModelCheckpoint(monitor="train", mode="max")
    model, _ = fit(*monitors, plugin={"compile": False, "restore_best": "train"})
    assert_holds(model, model.weights[2])


@pytest.mark.parametrize(
    ("monitors", "resumed_at", "folder"),
    [
        (lambda folder: [ModelCheckpoint(folder, "{epoch}", "x", save_top_k=-1)], 2, "saved"),
        (lambda folder: [ModelCheckpoint(folder, "{epoch}", "x", save_top_k=-1)], 2, "elsewhere"),
        (lambda folder: [ModelCheckpoint(folder, "{epoch}", "x", save_top_k=-1)], 3, "saved"),
        (lambda folder: [EarlyStopping("x"), ModelCheckpoint(folder, "{epoch}", save_top_k=-1)], 2, "saved"),
    ],
)
@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_resumed_run_restores_from_the_earlier_runs_file(monitors, resumed_at, folder):
    first, _ = fit(*monitors("saved"))
    second, said = fit(*monitors(folder), ckpt_path=f"saved/epoch={resumed_at}.ckpt")
    assert_holds(second, first.weights[4])
    assert not said


@pytest.mark.parametrize("epochs", [2, 3])
def test_early_stopping_alone_after_a_resume(epochs):
    first, _ = fit(EarlyStopping("x"), ModelCheckpoint("saved", "last"), max_epochs=epochs)
    second, said = fit(EarlyStopping("x"), ModelCheckpoint("saved", "last"), ckpt_path="saved/last.ckpt")
    assert_holds(second, first.weights[4] if epochs == 2 else second.weights[8])
    assert len(said) == epochs - 2 and all("before this `fit`" in text for text in said)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(path.with_name("last.ckpt").read_bytes())]
)
def test_a_lost_or_replaced_file_gets_a_warning(damage):
    class Damages(L.Callback):
        def on_train_end(self, trainer, module):
            damage(Path("saved/best.ckpt"))

    model, said = fit(ModelCheckpoint("saved", "best", "x"), ModelCheckpoint("saved", "last"), Damages())
    assert_holds(model, model.weights[8])
    assert len(said) == 1 and "best.ckpt" in said[0]


def test_a_module_whose_parameters_have_been_renamed_is_left_whole():
    model, said = fit(
        EarlyStopping("x"), callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1)
    )
    assert torch.equal(model.net[2].bias, model.weights[8]["net.2.bias"])
    assert len(said) == 1 and "different parameters" in said[0]


def test_a_second_fit_that_does_not_improve_returns_to_the_first_ones_best_but_not_with_another_model():
    monitors = EarlyStopping("x", patience=99), CompileMetricsCallback(**RESTORING)
    model, _ = fit(*monitors, plugin=False)
    best, model.scores = model.weights[4], (7, 7, 7, 7)
    assert not fit(*monitors, model=model, plugin=False)[1]
    assert_holds(model, best)
    other, said = fit(*monitors, model=Scripted(model.scores), plugin=False)
    assert_holds(other, other.weights[8])
    assert len(said) == 1


class FSDPOnCPU(FSDPStrategy):
    """Lightning's check for a GPU passes over subclasses."""

    def lightning_module_state_dict(self):
        """torch crashes when it offloads full parameters from the CPU to the CPU."""
        if self._state_dict_type == "sharded":
            return super().lightning_module_state_dict()
        return self.model.state_dict()


class Sharded(Scripted):
    def configure_model(self):
        if type(self.net) is nn.Sequential:
            fully_shard(self.net[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.filterwarnings("ignore")
def test_every_rank_ends_with_the_best_weights():
    def on_cpu(self, *args, init=FullyShardedDataParallel.__init__, **kwargs):
        init(self, *args, **{**kwargs, "device_id": torch.device("cpu")})

    class Probes(L.Callback):
        def on_fit_end(self, trainer, module):
            with torch.no_grad():
                self.output = (
                    trainer.strategy.predict_step(None)
                    if trainer.strategy.restore_checkpoint_after_setup
                    else module.net(PROBE)
                )

    def work(rank, ddp):
        FullyShardedDataParallel.__init__ = on_cpu
        if not WEIGHTS_ONLY:  # Lightning 2.5 reads a sharded checkpoint's metadata with torch's default
            torch.serialization.add_safe_globals([argparse.Namespace])
        strategies = {
            "ddp": lambda: "ddp",
            "fsdp": lambda: FSDPOnCPU(auto_wrap_policy={nn.Linear}),
            "fsdp, sharded files": lambda: FSDPOnCPU(auto_wrap_policy={nn.Linear}, state_dict_type="sharded"),
            "fsdp2": lambda: ModelParallelStrategy(2, 1),
        }
        found = {}
        for name, strategy in strategies.items():
            for monitor in (EarlyStopping("x"), ModelCheckpoint(name, monitor="x", save_weights_only=True)):
                model, probes = Sharded() if name == "fsdp2" else Scripted(), Probes()
                model.on_train_end = model.eval
                _, said = fit(monitor, probes, model=model, devices=2, strategy=strategy())
                found[name, type(monitor).__name__] = said or torch.equal(probes.output, model.outputs[4])
        return found

    for found in distributed(2, work):
        assert found == dict.fromkeys(found, True)


def test_the_launching_process_gets_the_weights_and_the_history(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    callback = CompileMetricsCallback(**RESTORING, log_history=True, log_best=True)
    model = Scripted()
    model.on_validation_end = lambda: model.log("matrix", torch.eye(2))  # no tensor can leave a process that has ended
    fit(EarlyStopping("x"), callback, model=model, plugin=False, devices=2, strategy="ddp_fork")
    alone, _ = fit(plugin=False, max_epochs=2)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert [record["x"] for record in callback.history] == [5, 1, 3, 4]
    assert list(Path().rglob("best/x/matrix/*.csv"))
