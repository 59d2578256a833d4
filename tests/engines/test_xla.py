"""On torch_xla's CPU device. Run by `scripts/test-versions xla`, which keeps torch_xla off the network."""

import os

import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import roc_auc_score
from support import columns, make_trainer, module
from torchmetrics.classification import BinaryAUROC, BinaryF1Score

from lightning_compile_metrics import EpochMetric

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_XLA"), reason="opt in with scripts/test-versions xla")


def test_right_values_and_no_compilation_per_batch():
    from lightning.pytorch.accelerators import XLAAccelerator
    from torch_xla.debug import metrics as xla_metrics

    class OnTheCpu(XLAAccelerator):
        is_available = staticmethod(lambda: True)
        auto_device_count = staticmethod(lambda: 1)

    def step(self, batch, batch_idx):
        assert batch[0].device.type == "xla"
        compilations.append((xla_metrics.metric_data("CompileTime") or [0])[0])
        self.metrics.update(*batch)
        self.log_dict(self.metrics)

    labels, compilations = torch.arange(320) % 2, []
    scores = (torch.randn(320) + labels).sigmoid()
    members = {"auroc": BinaryAUROC(), "sklearn": EpochMetric(lambda s, y: roc_auc_score(y, s)), "f1": BinaryF1Score()}
    model = module(validation_step=step, metrics=tm.MetricCollection(members))
    (result,) = make_trainer(accelerator=OnTheCpu(), devices=1).validate(model, columns(scores, labels, batch_size=8))
    assert (result["auroc"], result["sklearn"]) == pytest.approx([roc_auc_score(labels, scores)] * 2)
    assert len(compilations) == 40 and compilations[4] == compilations[-1], compilations
