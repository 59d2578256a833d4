"""A rank whose last validation batch, or whole validation, is only the sampler's padding."""

import multiprocessing

import kinds
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.strategies import FSDPStrategy
from sklearn.metrics import average_precision_score, roc_auc_score
from support import columns, distributed, floats, make_trainer, module, plugin_warnings, values
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, Dataset
from torchmetrics import classification as C
from torchmetrics.retrieval import RetrievalMAP

SCORES, LABELS = torch.tensor([0.1, 0.9, 0.4, 0.3, 0.8, 0.6, 0.2]), torch.tensor([0, 1, 1, 0, 0, 1, 1])
ERRORS = (SCORES - LABELS).abs()


def loader(size, batch_size=1):
    return columns(SCORES[:size], LABELS[:size], batch_size=batch_size)


def validated(model, loaders, **options):
    return make_trainer(**options).validate(model, loaders, verbose=False)[0]


class OneQuery(RetrievalMAP):
    def update(self, preds, target):
        super().update(preds, target, torch.zeros_like(target))


@pytest.mark.filterwarnings("ignore:.*was called before the ``update``")
def test_compute_outside_the_epoch_end_hooks_covers_the_real_samples():
    cases = {
        kinds.Sums: lambda n: ERRORS[:n].mean(),
        kinds.Joined: lambda n: ERRORS[:n].median(),
        C.BinaryAUROC: lambda n: roc_auc_score(LABELS[:n], SCORES[:n]),
        OneQuery: lambda n: average_precision_score(LABELS[:n], SCORES[:n]),
        lambda: C.BinaryAUROC() * 2: lambda n: 2 * roc_auc_score(LABELS[:n], SCORES[:n]),
    }

    def step(self, batch, batch_idx):
        for metric in self.metrics:
            metric.update(*batch)
        self.in_step = [metric.compute() for metric in self.metrics]

    def work(rank, ddp):
        found = []
        for size in (2, 7):
            model = module(validation_step=step, metrics=[make() for make in cases])
            validated(model, loader(size), **ddp)
            found.append(list(map(float, model.in_step)))
        return found

    expected = [pytest.approx([float(value(size)) for value in cases.values()]) for size in (2, 7)]
    assert distributed(3, work) == [expected] * 3


def test_called_wrappers_and_metrics_that_sync_each_step_do_not_hang():
    def step(self, batch, batch_idx):
        for name, metric in self.metrics.items():
            metric(*batch)
            self.log(name, metric, on_step=True, on_epoch=True)

    def work(rank, ddp):
        metrics = {
            "extremes": tm.MinMaxMetric(tm.MeanAbsoluteError()),
            "outputs": tm.MultioutputWrapper(tm.MeanAbsoluteError(), 1, remove_nans=False, squeeze_outputs=False),
            "synced": tm.MeanAbsoluteError(dist_sync_on_step=True),
            "nested": kinds.Nested(),
            "bootstrap": tm.BootStrapper(tm.MeanAbsoluteError(), 2, sampling_strategy="multinomial", std=False),
        }
        return validated(module(validation_step=step, metrics=metrics), loader(7), **ddp)

    names = ["extremes/raw", "outputs", "synced", "nested/error", "bootstrap/mean"]
    for found in distributed(3, work):
        assert [found[f"{name}_epoch"] for name in names] == pytest.approx([float(ERRORS.mean())] * 5)


@pytest.mark.parametrize("from_update", [1, 5])
def test_an_update_that_talks_to_other_ranks_is_made_once_on_each(from_update):
    class Talks(kinds.Sums):
        def update(self, preds, target):
            if self.update_count >= from_update:
                dist.all_reduce(torch.ones(1))
            super().update(preds, target)

    def step(self, batch, batch_idx, dataloader_idx):
        self.metric.update(*batch)
        self.log("error", self.metric)

    def work(rank, ddp):
        with plugin_warnings() as said:
            found = validated(module(validation_step=step, metric=Talks()), [loader(6), loader(7)], **ddp)
        return found, said

    (found, said), (other, _) = distributed(2, work)
    assert found == other == {"error/dataloader_idx_0": pytest.approx(ERRORS[:6].mean())}
    assert any("'error'" in text and "padding" in text for text in said)


def test_a_value_of_one_ranks_own_does_not_fail_where_that_has_only_padding():
    def step(self, batch, batch_idx):
        for name, metric in self.metrics.items():
            metric.update(*batch)
            self.log(name, metric)

    def work(rank, ddp):
        joined = kinds.Joined()
        joined.sync_on_compute = joined._to_sync = False
        metrics = {"joined": joined, "evaluated": kinds.Evaluated(kinds.Listed())}
        with plugin_warnings() as said:
            return validated(module(validation_step=step, metrics=metrics), loader(1), **ddp), said

    for found, (text,) in distributed(2, work):
        assert found == pytest.approx({"joined": 0.1, "evaluated": 0.1})
        assert "'evaluated'" in text


@pytest.mark.parametrize("by_hand", [False, True])
def test_ranks_with_only_padding_keep_their_training_samples_of_a_shared_metric(by_hand):
    class Total(tm.SumMetric):
        pass

    def step(self, batch, batch_idx):
        for metric in self.metrics:
            metric.update(batch)

    def end(self):
        for index, metric in enumerate(self.metrics):
            self.log(f"{'train' if self.trainer.training else 'val'}{index}", metric.compute() if by_hand else metric)
            if by_hand:
                metric.reset()

    def work(rank, ddp):
        hooks = {"training_step": step, "validation_step": step, "on_train_epoch_end": end}
        model = module(**hooks, on_validation_epoch_end=end, metrics=[tm.SumMetric(), Total()])
        trainer = make_trainer(max_epochs=2, val_check_interval=1, num_sanity_val_steps=1, **ddp)
        trainer.fit(model, values(1, 2, 4, 8, 16, 32), values(100))
        return floats(trainer.callback_metrics)

    assert distributed(3, work) == [{"train0": 63, "train1": 63, "val0": 100, "val1": 100}] * 3


@pytest.mark.parametrize(("size", "batch_size", "persistent"), [(5, 2, False), (7, 3, True)])
def test_batches_that_may_arrive_out_of_order_count_once(size, batch_size, persistent):
    padding_is_loaded = multiprocessing.get_context("fork").Event()

    class Slow(Dataset):
        def __len__(self):
            return size

        def __getitem__(self, index):
            if index == 0 and dist.get_rank() == 1:
                padding_is_loaded.set()
            if index == 1:
                padding_is_loaded.wait(20)
            return torch.tensor(2.0**index)

    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.log("total", self.total)

    def work(rank, ddp):
        workers = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": persistent}
        data = DataLoader(Slow(), batch_size, in_order=False, **workers)
        return validated(module(validation_step=step, total=tm.SumMetric()), data, **ddp), data.in_order

    assert distributed(2, work) == [({"total": 2**size - 1}, False)] * 2


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_fsdp_rounds_no_thresholds_in_any_stage(precision):
    scores, labels = torch.tensor([0.7001, 0.7001, 0.7003, 0.7003]), torch.tensor([0, 0, 1, 1])

    def step(self, rows, batch_idx):
        for name, metric in self.metrics.items():
            metric.update(scores[rows], labels[rows])
            self.log(f"{name}_{self.trainer.training}", metric, on_step=False, on_epoch=True)

    def work(rank, ddp):
        class OnCPU(FSDPStrategy):
            """Lightning refuses its own class without a GPU."""

        def on_cpu(self, *args, init=FullyShardedDataParallel.__init__, **kwargs):
            init(self, *args, **kwargs | {"device_id": torch.device("cpu")})

        FullyShardedDataParallel.__init__ = on_cpu
        thresholds = [0.0, 0.7002, 1.0]
        metrics = {"a": C.BinaryAveragePrecision(thresholds), "b": C.BinaryAUROC(thresholds=thresholds) + 0}
        model = module(training_step=step, validation_step=step, metrics=torch.nn.ModuleDict(metrics))
        type(model).dummy_loss = lambda self: self.net(self.net[0].weight.new_ones(5)).sum()
        trainer = make_trainer(precision=precision, max_epochs=2, **ddp | {"strategy": OnCPU()})
        trainer.fit(model, DataLoader(range(4)), DataLoader(range(4)))
        return list(floats(trainer.callback_metrics).values())

    assert distributed(2, work) == [[1.0] * 4] * 2
