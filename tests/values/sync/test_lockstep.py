"""Ranks whose training epochs end at different steps meet in no collective."""

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from support import distributed, make_trainer, module, plugin_warnings, values
from torch.utils.data import DataLoader, IterableDataset


class Shard(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.ones(self.length, 5))


def train(self, batch, batch_idx):
    self.log("loss", loss := self.net(batch).square().mean(), on_epoch=True)
    return loss


@pytest.mark.parametrize("kind", ["stream", "sized", "validated", "monitored", "sampled"])
def test_uneven_shards_train_as_on_plain_lightning(kind):
    def work(rank, ddp):
        found = []
        for plugin in (False, True):
            monitor = "loss_step" if kind == "monitored" else None
            saver = ModelCheckpoint(f"saved{plugin}", monitor=monitor, every_n_train_steps=6)
            options = {"max_epochs": -1, "max_steps": 12, **ddp}
            options["use_distributed_sampler"] = kind == "sampled"  # over a dataset that differs between the ranks
            model = module(training_step=train, validation_step=lambda self, batch, index: self.log("x", 1.0))
            sized = {"sized": torch.ones(4 + rank, 5), "sampled": torch.ones(8 + 2 * rank, 5)}
            data = DataLoader(sized.get(kind, Shard(4 + rank)))
            trainer = make_trainer(saver, plugin=plugin, **options)
            trainer.fit(model, data, values(1) if kind == "validated" else None)
            found.append(([weight.tolist() for weight in model.parameters()], trainer.logger.rows))
        return found

    for plain, ours in distributed(2, work, timeout=40):
        assert ours == plain


@pytest.mark.parametrize(("lengths", "expected"), [((4, 4), [8, 8]), ((4, 5), [4, 4])])
def test_an_epoch_value_covers_all_ranks_or_a_warning_names_it(lengths, expected):
    def step(self, batch, batch_idx):
        self.count.update(1)
        self.log("count", self.count, on_step=False, on_epoch=True)
        self.log_rows("rows", {"index": [batch_idx]})

    def work(rank, ddp):
        trainer = make_trainer(max_epochs=-1, max_steps=10, **ddp)
        with plugin_warnings() as said:
            trainer.fit(module(training_step=step, count=tm.SumMetric()), DataLoader(Shard(lengths[rank])))
        return trainer.logger["count"][:2], said

    (found, said), _ = distributed(2, work, timeout=40)
    assert found == expected
    assert ["'count', 'rows'" in text for text in said] == ([] if lengths == (4, 4) else [True])
