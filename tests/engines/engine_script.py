"""One compiled fit on a real launcher. Run by test_engines.py as `engine_script.py STRATEGY DEVICES NODES`."""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from sklearn.metrics import roc_auc_score
from support import Mixed, floats, labelled, make_trainer
from torch import nn
from torchmetrics.classification import MulticlassAUROC

from lightning_compile_metrics import EpochMetric

SAMPLES = 25  # on 2 ranks in batches of 4, the second rank's last batch is padding only


def scikit_learn_auroc(scores, labels):
    return roc_auc_score(labels, scores, multi_class="ovr")


class Model(Mixed):
    def __init__(self, strategy):
        metrics = tm.MetricCollection({"auroc": MulticlassAUROC(4), "sklearn": EpochMetric(scikit_learn_auroc)})
        super().__init__(kind=strategy, metrics=metrics, count=tm.SumMetric())

    def configure_model(self):
        if self.kind == "fsdp2":
            first, _, second = self.net
            self.net = nn.Sequential(nn.Sequential(first, nn.Tanh()), nn.Sequential(second, nn.Tanh()))
            for part in (*self.net, self.net):
                torch.distributed.fsdp.fully_shard(part, mesh=self.device_mesh["data_parallel"])
        elif self.kind == "tensor":
            from torch.distributed.tensor import parallel

            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        self.count.update(len(batch[0]))
        self.log("trained", self.count, on_step=False, on_epoch=True)
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.metrics.update(self.net(batch[0]).softmax(1), batch[1])
        self.count.update(len(batch[0]))
        self.log_dict({**self.metrics, "count": self.count})
        self.log("summed", float(len(batch[0])), reduce_fx="sum", sync_dist=True)

    def on_train_end(self):
        features, labels = labelled(SAMPLES).dataset.tensors
        with torch.no_grad():
            right = scikit_learn_auroc(self.net(features).softmax(1), labels)
        graphs = sum(report.graphs for report in self.trainer.callbacks[0].compile_report.values())
        found = {**floats(self.trainer.callback_metrics), "right": right, "graphs": graphs}
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(found))


def fit(name, devices, nodes):
    meshes = {"fsdp2": (2, 1), "tensor": (1, 2)}
    strategy = ModelParallelStrategy(*meshes[name]) if name in meshes else name
    plugin = {"compile_kwargs": {"backend": "aot_eager"}, "compile_optimizer": True, "strict_compile": True}
    savers = ModelCheckpoint(monitor="auroc", mode="max"), ModelCheckpoint(every_n_train_steps=3)
    options = {"strategy": strategy, "devices": devices, "num_nodes": nodes, "max_epochs": 2, "num_sanity_val_steps": 1}
    (trainer := make_trainer(*savers, plugin=plugin, **options)).fit(Model(name), labelled(16), labelled(SAMPLES))
    ours = next(callback for callback in trainer.callbacks if hasattr(callback, "best"))  # also in a launching process
    assert ours.best["auroc"]["count"] == SAMPLES
    assert any(report.graphs for name, report in ours.compile_report.items() if name.startswith("net"))


if __name__ == "__main__":
    fit(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
