"""What ranks send each other, at an epoch's end, and a rank that fails."""

from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from support import Bare, distributed, make_trainer, module, plugin_warnings, values
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LENGTH = 20_000
ONE_STATE = 8 * LENGTH


class Wide(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("counts", torch.zeros(LENGTH, dtype=torch.int64), "sum")

    def update(self, batch):
        self.counts += int(batch.sum())

    def compute(self):
        return self.counts[-1].float()


class Traffic(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "c10d" in operator.namespace:
            self.bytes += sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return operator(*args, **kwargs or {})


def step(self, batch, batch_idx):
    for metric in (self.total, self.second, self.by_hand, self.unused):
        metric.update(batch)
    self.log_dict({"total": self.total, "second": self.second}, on_step=False, on_epoch=True)


def model(**hooks):
    return module(total=Wide(), second=Wide(), by_hand=Wide(), unused=Wide(), **hooks)


def test_the_bytes_of_an_epochs_end_do_not_grow_with_the_ranks():
    def work(rank, ddp):
        own = model(validation_step=step, on_validation_epoch_end=lambda self: self.log("x", self.by_hand.compute()))
        with Traffic() as traffic:
            (result,) = make_trainer(**ddp).validate(own, values(*[1] * 4), verbose=False)
        assert result == {"total": 4, "x": 4, "second": 4}
        return traffic.bytes

    two, four = distributed(2, work)[0], distributed(4, work)[0]
    assert 3 * ONE_STATE < two <= four < 3.1 * ONE_STATE  # nothing of the metric that nobody asks for


def test_the_members_of_a_collection_that_is_computed_by_hand_share_one_round():
    def work(rank, ddp):
        def collectives(count):
            def feed(self, batch, batch_idx):
                self.sums.update(batch)

            def at_end(self):
                assert list(self.sums.compute().values()) == [3] * count

            sums = tm.MetricCollection({f"sum{index}": tm.SumMetric() for index in range(count)})
            own = module(validation_step=feed, on_validation_epoch_end=at_end, sums=sums)
            before = torch.distributed.group.WORLD._get_sequence_number_for_group()
            make_trainer(**ddp).validate(own, values(1, 2), verbose=False)
            return torch.distributed.group.WORLD._get_sequence_number_for_group() - before

        return collectives(1), collectives(9)

    few, many = distributed(2, work)[0]
    assert few == many


@pytest.mark.parametrize("failing", [(0,), (0, 1)])
def test_the_checkpoint_of_an_exception(failing):
    def train(self, batch, batch_idx):
        if batch_idx == self.fails_at:
            raise OSError("on purpose")
        self.metric.update(1)
        self.log("count", self.metric, on_step=False, on_epoch=True)

    def work(rank, ddp):
        own = module(Bare, training_step=train, metric=tm.SumMetric(), fails_at=2 if rank in failing else None)
        savers = [OnExceptionCheckpoint("saved", "crash")] * (rank in failing)
        trainer = make_trainer(*savers, enable_checkpointing=bool(savers), **ddp)
        # The other rank leaves without a word, and Lightning's barrier after the saving would wait for it.
        trainer.strategy.barrier = lambda name=None: None
        trainer.strategy.broadcast = lambda value, src=0: value
        own.on_train_batch_start = lambda batch, index: 1 // (index < 2 or rank in failing)
        with pytest.raises((OSError, ZeroDivisionError)):
            trainer.fit(own, values(*range(8)))

    distributed(2, work)
    assert Path("saved/crash.ckpt").exists()
    with plugin_warnings() as said:
        trainer = make_trainer(ModelCheckpoint("other"))
        own = module(Bare, training_step=train, metric=tm.SumMetric(), fails_at=None)
        trainer.fit(own, values(*range(4)), ckpt_path="saved/crash.ckpt")
    assert trainer.logger["count"] == [2 * len(failing) + 2]
    assert ["failed alone" in text for text in said] == [True] * (2 - len(failing))
