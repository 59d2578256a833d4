"""What is right on plain Lightning stays the same."""

import dataclasses
import random

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import TQDMProgressBar
from support import Bare, Mixed, distributed, floats, labelled, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C


class Steps:
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max", sync_dist=True)
        self.log("index", batch_idx * 1.0, logger=False)
        self.train_metrics(logits, batch[1])
        self.log_dict(self.train_metrics, on_epoch=True)
        self.mean(loss.detach())
        if batch_idx % 2 == 0:
            self.log("mean", self.mean, prog_bar=True)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), sync_dist=True)
        self.accuracies[dataloader_idx](logits, batch[1])
        self.log("val_acc", self.accuracies[dataloader_idx], on_step=True, on_epoch=True, prog_bar=True)
        self.by_hand.update(logits.softmax(1), batch[1])
        self.late.update(logits, batch[1])

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.log("auroc", self.by_hand.compute())
        self.by_hand.reset()
        self.log("late", self.late)

    on_test_epoch_end = on_validation_epoch_end


class Observer(L.Callback):
    """Notes what other code can see, at each point where it may look."""

    def __init__(self, every_batch):
        self.seen, self.every_batch = [], every_batch

    def look(self, trainer, *args, **kwargs):
        views = (trainer.callback_metrics, trainer.progress_bar_metrics, trainer.logged_metrics)
        if not trainer.sanity_checking:
            self.seen += map(floats, views)

    def look_if_asked(self, trainer, *args, **kwargs):
        if self.every_batch:
            self.look(trainer)

    on_validation_epoch_end = on_validation_end = on_train_epoch_end = on_train_end = on_validation_start = look
    on_train_batch_start = on_train_batch_end = on_validation_batch_start = look_if_asked


def outcome(seed, plugin, **options):
    draw = random.Random(seed)
    manual, loaders = draw.random() < 0.3, draw.choice([1, 2])
    model = type("Model", (Steps, Mixed if plugin and seed % 2 else Bare), {})(
        train_metrics=tm.MetricCollection([C.MulticlassF1Score(4), C.MulticlassAccuracy(4, top_k=2)], prefix="t_"),
        mean=tm.MeanMetric(),
        accuracies=torch.nn.ModuleList(C.MulticlassAccuracy(4) for _ in range(loaders)),
        by_hand=C.MulticlassAUROC(4),
        late=C.MulticlassMatthewsCorrCoef(4),
        automatic_optimization=not manual,
    )
    observer, has_bar = Observer(draw.random() < 0.5 and not options.get("devices")), draw.random() < 0.5
    trainer = make_trainer(
        *([TQDMProgressBar()] if has_bar else []),
        observer,
        plugin=plugin,
        enable_progress_bar=has_bar,
        max_epochs=3,
        accumulate_grad_batches=1 if manual else draw.choice([1, 2, 4]),
        val_check_interval=draw.choice([1.0, 0.5, 2]),
        check_val_every_n_epoch=draw.choice([1, 2]),
        log_every_n_steps=draw.choice([1, 2, 5]),
        num_sanity_val_steps=draw.choice([0, 2]),
        **options,
    )
    data = [labelled(16 + 8 * index) for index in range(loaders)]
    trainer.fit(model, labelled(26), data)
    after_fit = {name: value.clone() for name, value in trainer.callback_metrics.items()}
    results = trainer.validate(model, data, verbose=False) + trainer.test(model, data, verbose=False)
    return trainer.logger.rows, observer.seen, results, after_fit, model.state_dict()


def assert_same(ours, plain, tolerance=1e-6):
    assert ours[0] == [(step, pytest.approx(row, abs=tolerance)) for step, row in plain[0]]
    for mine, theirs in zip(ours[1:3], plain[1:3], strict=True):
        assert mine == [pytest.approx(view, abs=tolerance) for view in theirs]
    torch.testing.assert_close(ours[3:], plain[3:], atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_same_as_plain_lightning(seed):
    assert_same(outcome(seed, {"compile": False, "fast_metrics": seed % 4 > 0}), outcome(seed, False))


@pytest.mark.parametrize("seed", range(3))
def test_same_as_plain_lightning_on_two_ranks(seed):
    for ours, plain in distributed(2, lambda rank, ddp: (outcome(seed, True, **ddp), outcome(seed, False, **ddp))):
        assert_same(ours, plain)


def test_same_as_plain_lightning_on_inductor():
    assert_same(outcome(0, {"strict_compile": True}), outcome(0, False), tolerance=1e-4)


def keep_the_dict(self):
    self.kept = self.trainer.callback_metrics


def look_into_the_dict(self, batch, batch_idx):
    self.seen.append(floats(self.kept))
    self.total(batch)
    self.log_dict({"x": batch.sum(), "total": self.total})


def change_the_batch_size(self, batch, batch_idx):
    self.log("x", batch.sum(), on_step=False, on_epoch=True, batch_size=self.size)
    self.size += 1


def log_the_total(self, batch, batch_idx):
    self.total(batch)
    self.log("x", self.total, on_epoch=True)


def run_a_test(self):
    self.seen.append(self.trainer.test(self, values(5, 7), verbose=False))


ODD_PROGRAMS = {
    "a kept dict": {"on_train_start": keep_the_dict, "training_step": look_into_the_dict},
    "a batch size that changes in place": {"training_step": change_the_batch_size},
    "one name in two hooks": {
        "training_step": log_the_total,
        "on_train_batch_end": lambda self, *args: self.log("x", 9.0, on_epoch=True),
    },
    "a scalar that is called classes": {
        "training_step": lambda self, batch, _: self.log_dict({"classes": torch.tensor(7), "per_class": batch})
    },
    "a test at the end of fit": {"training_step": log_the_total, "on_train_end": run_a_test},
    "a test after fit": {"training_step": log_the_total, "on_fit_end": run_a_test},
}


@pytest.mark.parametrize("name", ODD_PROGRAMS)
@pytest.mark.filterwarnings("ignore:You called `self.log.*Converting it to")
def test_odd_programs(name, either_base):
    def run(plugin):
        hooks = {"test_step": lambda self, batch, index: self.log("tested", batch.sum()), **ODD_PROGRAMS[name]}
        model = module(seen=[], size=torch.tensor(1), total=tm.SumMetric(), **hooks)
        (trainer := make_trainer(plugin=plugin, max_epochs=2)).fit(model, values(1, 2, 4))
        return model.seen, trainer.logger.rows, floats(trainer.callback_metrics)

    assert run(True) == run(False)


def test_without_tracking_lightning_itself_logs_the_metrics():
    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.both.update(batch)
        self.log("total", self.total)
        self.log_dict(self.both)
        self.log("parts", {"first": batch[0]})
        assert "forward" not in vars(self.total)

    trainer = make_trainer()
    callback = trainer.callbacks[0]
    callback._options = dataclasses.replace(callback._options, tracks_metrics=False)
    both = tm.MetricCollection({"max": tm.MaxMetric(), "min": tm.MinMetric()})
    with plugin_warnings() as said:
        (result,) = trainer.validate(module(validation_step=step, total=tm.SumMetric(), both=both), values(1, 3))
    assert result == {"total": 4, "max": 3, "min": 1, "parts/first": 2} and not said
