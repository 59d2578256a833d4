"""The first rule on a CUDA GPU, and what a step may cost there.

scripts/test-simulated-device runs what can run without one, with `DEVICE=sim`.
"""

import contextlib
import os
import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from counting import classifier, classify
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy
from support import floats, labelled, make_trainer, module, plugin_warnings
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric, MetricCollection
from torchmetrics import classification as C
from torchmetrics.text import Perplexity

from lightning_compile_metrics import EpochMetric

DEVICE = os.environ.get("DEVICE", "cuda")
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA GPU")
cuda_only = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")
ON_DEVICE = {"accelerator": DEVICE, "devices": 1}
MODES = {"default": {}} | ({"graphs": {"compile_kwargs": {"mode": "reduce-overhead"}}} if DEVICE == "cuda" else {})


@pytest.fixture(autouse=True)
def _no_process_group_or_determinism_left():
    yield
    torch.use_deterministic_algorithms(False)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def batches(sizes=(16,) * 8):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(size, 8, generator=generator) for size in sizes]
    return DataLoader([(x.to(DEVICE), x[:, :5].argmax(1).to(DEVICE)) for x in inputs], batch_size=None)


def train(self, batch, batch_idx):
    self.log("loss", loss := classify(self, batch, batch_idx), on_epoch=True)
    return loss


def validate(self, batch, batch_idx):
    self.auroc.update(self.net(batch[0]).float().softmax(1), batch[1])
    self.log("auroc", self.auroc)


def program(**members):
    torch.manual_seed(0)
    usual = {
        "net": nn.Sequential(nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, 5)),
        "critic": nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)) if members.pop("has_critic", 0) else None,
        "auroc": C.MulticlassAUROC(5),
        "kept": [],
        "training_step": train,
        "validation_step": validate,
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9),
    }
    return module(**{**usual, **members})


def keep_output(self, batch, batch_idx):
    self.kept.append(self.net(batch[0]))


def log_kept(self):
    self.log("spread", torch.cat(self.kept).square().mean())
    self.kept.clear()


def two_views(self, batch, batch_idx):
    first, second = self.net(batch[0]), self.net(batch[0] * 0.9)
    return F.cross_entropy(first, batch[1]) + F.mse_loss(first, second)


def carry_state(self, batch, batch_idx):
    logits = self.net(batch[0])
    loss = F.cross_entropy(logits, batch[1]) + sum(0.1 * F.mse_loss(logits, old) for old in self.kept)
    self.kept = [logits.detach()]
    return loss


def adversarial(self, batch, batch_idx):
    fake, real = self.net(batch[0]), batch[0][:, :5]
    losses = lambda: self.critic(fake.detach()).mean() - self.critic(real).mean(), lambda: -self.critic(fake).mean()
    for optimizer, loss in zip(self.optimizers(), losses):
        optimizer.zero_grad()
        self.manual_backward(loss())
        optimizer.step()


def two_optimizers(self):
    return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.critic, self.net)]


def one_cycle(self):
    optimizer = torch.optim.AdamW(self.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=24)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


GAN = {"has_critic": True, "automatic_optimization": False, "configure_optimizers": two_optimizers}
OPTIMIZER = {"plugin": {"compile_optimizer": True}}
PROGRAMS = {
    "usual": ({}, {}),
    "accumulation": ({}, {"accumulate_grad_batches": 4}),
    "clipping": ({}, {"gradient_clip_val": 0.1}),
    "bf16": ({}, {"precision": "bf16-mixed"}),
    "fp16": ({}, {"precision": "16-mixed"}),
    "short last batch": ({}, {"sizes": (16, 16, 16, 16, 16, 7)}),
    "validation within the epoch": ({}, {"val_check_interval": 3}),
    "ddp": ({}, {"strategy": "ddp"}),
    "kept outputs": ({"validation_step": keep_output, "on_validation_epoch_end": log_kept}, {}),
    "two views": ({"training_step": two_views}, {}),
    "state from the last step": ({"training_step": carry_state}, {}),
    "two optimizers": ({"training_step": adversarial, **GAN}, {}),
    "compiled optimizer": ({"configure_optimizers": one_cycle}, OPTIMIZER),
    "compiled optimizer, fp16": ({"configure_optimizers": one_cycle}, {**OPTIMIZER, "precision": "16-mixed"}),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_training_gives_the_weights_and_values_of_plain_lightning(name, mode):
    members, options = PROGRAMS[name][0], dict(PROGRAMS[name][1])
    ours, loader = {**MODES[mode], **options.pop("plugin", {})}, batches(options.pop("sizes", (16,) * 8))
    found, tolerance = [], 3e-2 if "precision" in options else 2e-3
    for plugin in (False, ours):
        trainer = make_trainer(plugin=plugin, max_epochs=3, **ON_DEVICE, **options)
        with plugin_warnings() as said:
            trainer.fit(model := program(**members), loader, loader)
        found.append((model.state_dict(), floats(trainer.callback_metrics)))
    torch.testing.assert_close(found[1], found[0], atol=tolerance, rtol=tolerance)
    assert not said and trainer.callbacks[0].compile_report["net"].checked


METRICS = {
    "f1": lambda: C.MulticlassF1Score(5),
    "top2": lambda: C.MulticlassAccuracy(5, top_k=2),
    "ignored": lambda: C.MulticlassRecall(5, ignore_index=1),
    "matthews": lambda: C.MulticlassMatthewsCorrCoef(5),
    "binned": lambda: C.MulticlassAUROC(5, thresholds=50),
    "exact": lambda: C.MulticlassAveragePrecision(5),
}


def scores_of(features, scale=1.0):
    return ((features[:, :5] + features[:, 3:]) * scale).softmax(1)


def reference(metric, loader, scale=1.0):
    for features, labels in loader:
        metric.update(scores_of(features, scale).cpu(), labels.cpu())
    return float(metric.compute())


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", METRICS)
@pytest.mark.filterwarnings("ignore:.*macro average counts")  # the value is to be torchmetrics' all the same
def test_a_metric_gives_the_value_of_torchmetrics(name, deterministic):
    def step(self, batch, batch_idx):
        self.metric.update(scores_of(batch[0]), batch[1])
        self.log("value", self.metric)

    expected = reference(METRICS[name](), loader := batches((100,) * 6))
    trainer = make_trainer(deterministic=deterministic, **ON_DEVICE)
    [result] = trainer.validate(program(metric=METRICS[name](), validation_step=step), loader, verbose=False)
    assert result["value"] == pytest.approx(expected, abs=1e-5)


@contextlib.contextmanager
def cuda_waits():
    places = set()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        yield places
        torch.cuda.set_sync_debug_mode("default")
    places.update(f"{w.filename}:{w.lineno}" for w in caught if "a synchronizing" in str(w.message))


@contextlib.contextmanager
def simulated_waits():
    import simulator

    places = set()
    with simulator.watch() as seen:
        yield places
    places.update(seen.places())


class Waits(L.Callback):
    """The places where the host waits for the GPU, in the steps from `first` to before `end`."""

    def __init__(self, first=10, end=30):
        self.first, self.end = first, end

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        if batch_idx == self.first:
            self.recording = contextlib.ExitStack()
            self.places = self.recording.enter_context(simulated_waits() if DEVICE == "sim" else cuda_waits())
        if batch_idx == self.end:
            self.recording.close()


PER_EPOCH = {"on_step": False, "on_epoch": True}
LOGS = {
    "metrics by update": lambda m, logits, y, loss: (m.metrics.update(logits, y), m.log_dict(m.metrics, **PER_EPOCH)),
    "metrics by call": lambda m, logits, y, loss: (m.metrics(logits, y), m.log_dict(m.metrics, on_epoch=True)),
    "loss": lambda m, logits, y, loss: m.log("loss", loss, on_epoch=True),
    "loss on the bar": lambda m, logits, y, loss: m.log("loss", loss, prog_bar=True),
    "a metric's value": lambda m, logits, y, loss: m.log("f1", m.metrics["f1"](logits, y)),
    "float": lambda m, logits, y, loss: m.log("lr", 0.05),
    "mean": lambda m, logits, y, loss: (m.mean(loss), m.log("mean", m.mean, **PER_EPOCH)),
    "rows": lambda m, logits, y, loss: m.log_rows(
        "worst", {"y": y, "score": logits.detach()[:, 0]}, top_k=5, by="score"
    ),
}


@pytest.mark.parametrize(("name", "plugin"), [*((name, True) for name in LOGS), *(("loss", m) for m in MODES.values())])
def test_a_step_that_no_logger_records_never_waits_for_the_gpu(name, plugin):
    def step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self.net(batch[0]), batch[1])
        LOGS[name](self, logits, batch[1], loss)
        return loss

    metrics = MetricCollection({key: METRICS[key]() for key in ("f1", "top2", "binned")})
    options = {"log_every_n_steps": 50, "enable_progress_bar": True, "limit_val_batches": 0}
    trainer = make_trainer(waits := Waits(), plugin=plugin, **ON_DEVICE, **options)
    trainer.fit(program(metrics=metrics, mean=MeanMetric(), training_step=step), batches((16,) * 32))
    assert not waits.places


def test_compile_true_does_not_wait_in_order_to_time_its_steps():
    """The steps 4 and 8 are compared with the Python code."""
    trainer = make_trainer(waits := Waits(5, 8), plugin={}, log_every_n_steps=50, limit_val_batches=0, **ON_DEVICE)
    trainer.fit(program(), batches((16,) * 9))
    assert not waits.places


@cuda_only
def test_perplexity_needs_little_memory_beside_the_logits():
    def step(self, batch, batch_idx):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.metric.update(logits, target)
        self.extra = torch.cuda.max_memory_allocated() - before
        self.log("value", self.metric)

    logits = torch.randn(4, 512, 50000, device="cuda", dtype=torch.bfloat16)
    target = torch.randint(50000, (4, 512), device="cuda")
    model = program(metric=Perplexity(), validation_step=step)
    [result] = make_trainer(**ON_DEVICE).validate(model, batches(), verbose=False)
    expected = F.cross_entropy(logits.flatten(0, 1).float(), target.flatten()).exp()
    assert result["value"] == pytest.approx(float(expected), rel=1e-3) and model.extra < logits.nbytes / 2


@cuda_only
@pytest.mark.parametrize("choice", [True, "net.1"])
def test_fsdp_compiles_its_targets_and_leaves_thresholds_alone(choice):
    def step(self, batch, batch_idx):
        self.metric.update(scores[batch_idx], batch[1])
        self.log("value", self.metric)

    loader = batches((100,) * 4)
    scores = [scores_of(features, 0.01) for features, _ in loader]
    net = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), nn.GELU()), nn.Linear(8, 5))
    strategy = FSDPStrategy(auto_wrap_policy={nn.Sequential})
    trainer = make_trainer(plugin={"compile": choice}, strategy=strategy, precision="bf16-true", **ON_DEVICE)
    trainer.fit(program(net=net, metric=C.MulticlassAUROC(5, thresholds=2000), validation_step=step), loader, loader)
    expected = reference(C.MulticlassAUROC(5, thresholds=2000), loader, 0.01)
    assert sum(report.graphs for report in trainer.callbacks[0].compile_report.values())
    assert float(trainer.callback_metrics["value"]) == pytest.approx(expected, abs=1e-4)


def test_stored_outputs_survive_cuda_graphs():
    def step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.auroc.update(logits, batch[1])
        self.largest.update(logits)
        self.joined.update(logits[:, 0])
        self.log_dict(
            {"auroc": self.auroc, "largest": self.largest, "joined": self.joined}, on_step=False, on_epoch=True
        )
        return F.cross_entropy(logits, batch[1])

    results = []
    for plugin in ({"compile": False}, {"compile_kwargs": {"mode": "reduce-overhead"}, "strict_compile": True}):
        metrics = {"auroc": C.MulticlassAUROC(4), "largest": EpochMetric(torch.max), "joined": CatMetric()}
        trainer = make_trainer(plugin=plugin, accelerator=DEVICE, devices=1, max_epochs=2)
        trainer.fit(classifier(training_step=step, validation_step=step, **metrics), labelled(32), labelled(32))
        results.append(floats(trainer.callback_metrics))
    assert results[1] == pytest.approx(results[0], abs=1e-3)


def test_capturable_does_not_reach_checkpoints():
    def configure(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 20), "interval": "step"}
        ]

    saved = []
    for compiled in (False, True):
        plugin = {"compile": False, "compile_optimizer": compiled, "strict_compile": True}
        trainer = make_trainer(saver := ModelCheckpoint(), plugin=plugin, accelerator=DEVICE, devices=1)
        trainer.fit(classifier(configure_optimizers=configure), labelled(32))
        saved.append(torch.load(saver.best_model_path, "cpu", weights_only=True)["optimizer_states"][0])
    assert saved[1]["param_groups"] == saved[0]["param_groups"] and not saved[1]["param_groups"][0]["capturable"]
    torch.testing.assert_close(saved[1]["state"], saved[0]["state"], atol=1e-4, rtol=1e-3)


class Pooled(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.pooler, self.finish = nn.Linear(8, 5), nn.Linear(5, 5), finish

    def forward(self, x):
        hidden = self.body(x)
        return hidden, self.finish(self.pooler(hidden[:1]))


def first_output(self, batch, batch_idx):
    return F.cross_entropy(self.net(batch[0])[0], batch[1])


def test_an_unused_output_costs_no_wait():
    trainer = make_trainer(waits := Waits(), plugin={}, log_every_n_steps=50, limit_val_batches=0, **ON_DEVICE)
    trainer.fit(model := program(net=Pooled(torch.tanh), training_step=first_output), batches((16,) * 32))
    assert not waits.places and model.net.pooler.weight.grad is None
    assert trainer.callbacks[0].compile_report["net"].checked


def test_an_unused_output_with_an_infinite_derivative_spoils_no_gradient():
    found = []
    for plugin in (False, {}):
        torch.manual_seed(0)
        model = program(net=Pooled(lambda x: (0 * x).sqrt()), training_step=first_output)
        make_trainer(plugin=plugin, limit_val_batches=0, **ON_DEVICE).fit(model, batches((16,) * 2))
        found.append(model.state_dict())
    torch.testing.assert_close(found[1], found[0])
