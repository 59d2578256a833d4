"""With `restore_best`, the module leaves `fit` with the weights of its best validation, or a warning says why not."""

import argparse
import copy
import math
import signal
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
from torch.utils.data import DataLoader, IterableDataset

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
    assert ["reads NaN" in text for text in said] == ([True] if math.nan in model.scores else [])


def test_the_last_checkpoint_keeps_the_last_weights():
    model, _ = fit(EarlyStopping("x"), saver := ModelCheckpoint(save_last=True, every_n_epochs=9))
    saved = torch.load(saver.last_model_path, weights_only=False)
    torch.testing.assert_close(saved["state_dict"], model.weights[8])


class MovingAverage(L.Callback):
    """Swaps its own weights in for validation, and keeps them in checkpoints."""

    def on_fit_start(self, trainer, module):
        self.other = copy.deepcopy(module.state_dict())

    def on_train_batch_end(self, trainer, module, *_):
        for name, value in module.named_parameters():
            self.other[name].lerp_(value.detach(), 0.2)

    def swap(self, trainer, module):
        present = copy.deepcopy(module.state_dict())
        module.load_state_dict(self.other)
        self.other = present

    on_validation_start = on_validation_end = swap

    def state_dict(self):
        return {"other": self.other}

    def load_state_dict(self, state):
        self.other = state["other"]


@pytest.mark.parametrize("average", [MovingAverage, getattr(callbacks, "WeightAveraging", MovingAverage)])
@pytest.mark.parametrize(
    "monitor",
    [
        lambda: EarlyStopping("x", check_on_train_epoch_end=False),  # it acts while the average is swapped in
        lambda: ModelCheckpoint(monitor="x"),
        lambda: ModelCheckpoint(monitor="x", save_weights_only=True),
    ],
)
def test_under_weight_averaging_a_later_validation_sees_what_the_best_one_saw(average, monitor):
    model, _ = fit(monitor(), average())
    best, last = model.outputs[4], model.outputs[8]
    if average is not MovingAverage:
        assert_holds(model, model.weights[4])
        model.trainer.save_checkpoint("after.ckpt")
        torch.testing.assert_close(torch.load("after.ckpt", weights_only=False)["state_dict"], model.weights[4])
    model.trainer.validate(model, values(0), verbose=False)
    assert torch.equal(model.outputs[8], best) and not torch.equal(best, last)


def test_the_monitors_stay_as_the_run_has_left_them():
    stopper, saver = EarlyStopping("x", patience=2), ModelCheckpoint(monitor="x", save_last=True, save_top_k=-1)
    fit(stopper, saver)
    assert (stopper.stopped_epoch, stopper.wait_count, len(saver.best_k_models)) == (3, 2, 4)
    assert not Path("restore_best").exists()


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


def test_a_schedulers_name_does_not_count_beside_a_callbacks():
    model, _ = fit(ModelCheckpoint(monitor="train", mode="max"), model=Scripted(plateau=True))
    assert_holds(model, model.weights[2])


def test_the_first_checkpoint_of_a_name_decides():
    model, _ = fit(ModelCheckpoint("a", monitor="x"), ModelCheckpoint("b", monitor="x", every_n_epochs=3))
    assert_holds(model, model.weights[4])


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
    assert_holds(second, first.weights[4])
    assert not said


def test_a_run_with_no_epoch_left_restores_the_weights_and_keeps_its_history():
    plugin = RESTORING | {"log_history": True}
    first, _ = fit(EarlyStopping("x"), ModelCheckpoint("saved", "last"), plugin=plugin)
    second, _ = fit(EarlyStopping("x"), ModelCheckpoint("saved", "last"), plugin=plugin, ckpt_path="saved/last.ckpt")
    assert_holds(second, first.weights[4])
    assert [record["x"] for record in second.trainer.callbacks[0].history] == [5, 1, 3, 4]


def test_a_checkpoint_of_the_best_moment_needs_no_other_file():
    first, _ = fit(EarlyStopping("x"), ModelCheckpoint("saved", "last"), max_epochs=2, plugin=True)
    second, said = fit(EarlyStopping("x"), ModelCheckpoint("saved", "last"), ckpt_path="saved/last.ckpt")
    assert_holds(second, first.weights[4])
    assert not said


def test_a_run_of_plain_lightning_is_resumed_with_its_best_file():
    first, _ = fit(ModelCheckpoint("saved", "{epoch}", "x", save_top_k=-1), max_epochs=3, plugin=False)
    second, said = fit(ModelCheckpoint("saved", "{epoch}", "x", save_top_k=-1), ckpt_path="saved/epoch=2.ckpt")
    assert_holds(second, first.weights[4])
    assert not said


def test_the_best_weights_survive_ctrl_c_until_fit_is_called_again():
    def interrupt(batch, batch_idx):
        if model.global_step == 7:
            del model.on_train_batch_start
            raise KeyboardInterrupt

    model, trainer = Scripted(), make_trainer(EarlyStopping("x"), plugin=RESTORING, max_epochs=4)
    model.on_train_batch_start, handler = interrupt, signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        trainer.fit(model, values(0, 0), values(0))
    signal.signal(signal.SIGINT, handler)
    trainer.fit(model, values(0, 0), values(0))
    assert_holds(model, model.weights[4])


def replace_by_the_last(module):
    Path("saved/best.ckpt").write_bytes(Path("saved/last.ckpt").read_bytes())


def resize_a_layer(module):
    module.net[2].bias = nn.Parameter(torch.zeros(1))


def fail_in_a_callback(module):
    module.trainer.callbacks[1].on_load_checkpoint = lambda *args: 1 / 0


@pytest.mark.parametrize(
    "damage", [lambda module: Path("saved/best.ckpt").unlink(), replace_by_the_last, resize_a_layer, fail_in_a_callback]
)
def test_a_load_that_fails_leaves_the_module_untouched(damage):
    class Damages(L.Callback):
        def on_train_end(self, trainer, module):
            damage(module)
            self.weights = copy.deepcopy(module.state_dict())

    model, said = fit(ModelCheckpoint("saved", "best", "x"), ModelCheckpoint("saved", "last"), damages := Damages())
    assert_holds(model, damages.weights)
    assert len(said) == 1 and "best.ckpt" in said[0]


def test_a_file_that_cannot_be_written_costs_a_warning():
    Path("restore_best").touch()
    for said in distributed(2, lambda rank, ddp: fit(EarlyStopping("x"), **ddp)[1])[:1]:
        assert len(said) == 1 and "default_root_dir" in said[0]


@pytest.mark.parametrize("monitor", [ModelCheckpoint, EarlyStopping])
@pytest.mark.parametrize("scores", [(9, 6, 7, 8), (9, 0, 7, 8), (9, 1, 7, 8)])
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_callbacks_that_are_used_again_give_each_fit_its_own_best(monitor, scores):
    options = {"patience": 99} if monitor is EarlyStopping else {}
    reused = monitor(monitor="x", **options), CompileMetricsCallback(**RESTORING)
    fit(*reused, plugin=False)
    second = Scripted(scores)
    nn.init.normal_(second.net[0].weight)
    assert not fit(*reused, model=second, plugin=False)[1]
    assert_holds(second, second.weights[4])
    assert reused[1].best == {"x": {"epoch": 1, "step": 4, "x": scores[1], "train": scores[1]}}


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
    model.on_validation_end = lambda: model.log("matrix", torch.eye(150))  # more than a pipe holds
    fit(EarlyStopping("x"), callback, model=model, plugin=False, devices=2, strategy="ddp_fork")
    alone, _ = fit(plugin=False, max_epochs=2)
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert [record["x"] for record in callback.history] == [5, 1, 3, 4]
    assert list(Path().rglob("best/x/matrix/*.csv")) and callback.artifacts["matrix"].to_pandas().shape == (150, 150)


def test_ranks_whose_epochs_differ_in_length_meet_in_no_collective_alone():
    class Shard(IterableDataset):
        def __iter__(self):
            return iter(torch.ones(2 + torch.distributed.get_rank()))

    class Streams(Scripted):
        def training_step(self, batch, batch_idx):
            self.log("x", abs(self.global_step - 3.0))
            return (self.net(PROBE) - 1).square().mean()

        def on_train_batch_end(self, *args):
            self.weights[self.global_step] = copy.deepcopy(dict(self.named_parameters()))

    def work(rank, ddp):
        saver = ModelCheckpoint(monitor="x", every_n_train_steps=2)
        plugin = RESTORING | {"log_history": True}
        trainer = make_trainer(saver, plugin=plugin, max_epochs=-1, max_steps=12, limit_val_batches=0, **ddp)
        with plugin_warnings():
            trainer.fit(model := Streams(plateau=True), DataLoader(Shard()))
        torch.testing.assert_close(dict(model.named_parameters()), model.weights[4])
        return [record["step"] for record in trainer.callbacks[0].history]

    assert distributed(2, work, timeout=60) == [[2, 4, 6, 8, 10, 12], [3, 6, 9, 12]]
