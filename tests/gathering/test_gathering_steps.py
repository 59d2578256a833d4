"""Evaluation steps that gather their batch, when the sampler pads it."""

import csv
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.loggers import CSVLogger
from support import distributed, make_trainer, module, plugin_warnings
from torch.utils.data import DataLoader

SIZE = 7
TOTAL = 2**SIZE - 1  # each sample has a bit of its own, so that a sum tells which were counted


def gathered(tensor):
    dist.all_gather(parts := [torch.empty_like(tensor) for _ in range(dist.get_world_size())], tensor)
    return torch.cat(parts)


def into_one_tensor(tensor):
    dist.all_gather_into_tensor(whole := tensor.new_empty(dist.get_world_size() * len(tensor)), tensor)
    return whole


def validated(step, batch_size, options, loader=(), **members):
    data = DataLoader(2.0 ** torch.arange(SIZE), batch_size, **dict(loader))
    model = module(validation_step=step, **{"total": tm.SumMetric(), **members})
    with plugin_warnings() as said:
        (result,) = make_trainer(**options).validate(model, data, verbose=False)
    return result, said


@pytest.mark.filterwarnings("ignore:.*all_gather_into_tensor.* deprecated")
@pytest.mark.parametrize("ranks", [2, 3])
def test_metrics_before_and_after_the_gather_count_each_sample_once(ranks):
    def work(rank, ddp):
        found = []
        workers = {"num_workers": 1, "multiprocessing_context": "fork"}
        cases = [(gathered, 1, {}), (gathered, 2, workers), (into_one_tensor, 3, {}), (gathered, 8, {})]
        for gather, batch_size, loader in cases:

            def step(self, batch, batch_idx, gather=gather):
                self.before(batch)
                self.sizes.append(len(batch))
                assert len(gather(batch)) == ranks * len(batch)
                self.total.update(batch)
                self.log_dict({"before": self.before, "after": self.total})

            sizes = []
            result = validated(step, batch_size, ddp, loader, before=tm.SumMetric(), sizes=sizes)
            found.append((*result, sum(sizes)))
        return found

    assert distributed(ranks, work) == [[({"before": TOTAL, "after": TOTAL}, [], -(-SIZE // ranks))] * 4] * ranks


def test_a_metric_of_the_gathered_batch_and_the_rows_leave_the_repeat_out():
    def step(self, batch, batch_idx):
        self.total.update(self.all_gather(batch).flatten())
        self.log("mean", self.total)
        self.log_rows("rows", {"value": batch, "text": [f"{number:.0f}" for number in batch]})

    def work(rank, ddp):
        return validated(step, 2, ddp | {"logger": CSVLogger("logs", version=0)}, total=tm.MeanMetric())

    assert distributed(2, work) == [({"mean": pytest.approx(TOTAL / SIZE)}, [])] * 2
    (file,) = Path("logs").rglob("rows/*.csv")
    assert [int(row["text"]) for row in csv.DictReader(file.read_text().splitlines())] == [2**n for n in range(SIZE)]


def test_a_value_in_which_the_repeat_cannot_be_identified_is_named_and_is_plain_lightnings():
    class Gathers(tm.SumMetric):
        def update(self, values):
            super().update(gathered(values))

    def step(self, batch, batch_idx):
        self.log("loss", gathered(batch).mean(), sync_dist=True)
        self.views.update(torch.cat([batch, batch]))  # as long as the gathered batch
        self.gathers.update(batch)
        self.total.update(batch)
        self.log_dict({"two_views": self.views, "inner": self.gathers, "exact": self.total})

    def work(rank, ddp):
        ways = (ddp, ddp | {"plugin": False})
        return [validated(step, 2, options, views=tm.SumMetric(), gathers=Gathers()) for options in ways]

    ((ours, (warning,)), (plain, _)), _ = distributed(2, work)
    assert ours == plain | {"exact": TOTAL}
    assert "'loss', 'two_views', 'inner' includes" in warning


def test_gathers_that_take_any_size_leave_scalars_exact():
    def step(self, batch, batch_idx):
        dist.all_gather_object([None, None], batch.tolist())
        self.all_gather(batch.sum())
        self.total.update(batch)
        self.total.compute()
        self.log("sum", batch.sum(), reduce_fx="sum", sync_dist=True)

    assert distributed(2, lambda rank, ddp: validated(step, 2, ddp)) == [({"sum": TOTAL}, [])] * 2
