"""What only a GPU can show."""

import pytest
import torch
import torch.nn.functional as F
from counting import classifier
from lightning.pytorch.callbacks import ModelCheckpoint
from support import floats, labelled, make_trainer
from torchmetrics import CatMetric
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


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
        trainer = make_trainer(plugin=plugin, accelerator="cuda", devices=1, max_epochs=2)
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
        trainer = make_trainer(saver := ModelCheckpoint(), plugin=plugin, accelerator="cuda", devices=1)
        trainer.fit(classifier(configure_optimizers=configure), labelled(32))
        saved.append(torch.load(saver.best_model_path, "cpu", weights_only=True)["optimizer_states"][0])
    assert saved[1]["param_groups"] == saved[0]["param_groups"] and not saved[1]["param_groups"][0]["capturable"]
    torch.testing.assert_close(saved[1]["state"], saved[0]["state"], atol=1e-4, rtol=1e-3)
