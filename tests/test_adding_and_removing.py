"""The callback may join or leave a Trainer at any time, and the run still completes."""

import lightning as L
import pytest
import torch
import torchmetrics as tm
from support import Bare, make_trainer, module, plugin_warnings, values

from lightning_compile_metrics import CompileMetricsCallback


def total(self, batch, batch_idx):
    self.total.update(batch)
    self.log("total", self.total, on_step=False, on_epoch=True)


@pytest.mark.parametrize("hook", ["setup", "on_train_start", "on_train_batch_end"])
def test_one_that_the_module_appends_warns_once_and_works_from_the_next_call(hook):
    def append(self, *args, **kwargs):
        self.trainer.callbacks.append(CompileMetricsCallback(compile=False))

    def pair(self, batch, batch_idx):
        self.log("pair", torch.tensor([3.0, 4.0]))

    model = module(Bare, **{hook: append}, training_step=total, test_step=pair, total=tm.SumMetric())
    trainer = make_trainer(plugin=False, max_epochs=2)
    with plugin_warnings() as said:
        trainer.fit(model, values(1, 2))
        results = [trainer.test(model, values(0), verbose=False) for _ in range(2)]
    assert trainer.logger["total"] == [3, 3]
    assert results == [[{"pair/0": 3, "pair/1": 4}]] * 2
    assert len(said) == 1 and "configure_callbacks" in said[0]


@pytest.mark.parametrize("hook", ["setup", "on_train_batch_start", "on_train_epoch_end"])
def test_one_that_is_removed_during_the_run_lets_go_of_the_module(hook):
    def remove(self, *args, **kwargs):
        self.trainer.callbacks = [c for c in self.trainer.callbacks if not isinstance(c, CompileMetricsCallback)]

    model = module(Bare, **{hook: remove}, training_step=total, total=tm.SumMetric())
    (trainer := make_trainer(max_epochs=2)).fit(model, values(1, 2))
    assert trainer.logger["total"] == [3, 3]
    assert "teardown" not in vars(model) and not hasattr(L.LightningModule, "log_rows")
