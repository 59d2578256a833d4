"""Epoch values across real gloo ranks."""

import random

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn import metrics as sk
from support import (
    columns,
    distributed,
    floats,
    make_trainer,
    module,
    plugin_warnings,
    values,
)
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric
from lightning_compile_metrics._compat.distributed import collectives_so_far

pytestmark = pytest.mark.usefixtures("alternating_base")


@pytest.mark.parametrize("seed", range(12))
def test_any_size_batch_and_logging_order_agrees_with_scikit_learn(seed):
    draw = random.Random(seed)
    ranks, size, batch_size = 1 + seed % 3, draw.choice([2, *range(5, 40)]), draw.randint(1, 7)
    labels = torch.arange(size) % 2
    scores = (torch.randn(size) + labels).sigmoid()

    def step(self, batch, batch_idx):
        self.auroc.update(*batch)
        self.f1(*batch)
        self.order.update(batch[0])
        self.tokens.update(batch[0].repeat_interleave(3))
        self.by_hand.update(*batch)
        logged = {"auroc": self.auroc, "f1": self.f1, "order": self.order, "tokens": self.tokens}
        logged |= {"mean": batch[0].mean(), "square": batch[0].square().mean()}
        for name in random.Random(self.global_rank + batch_idx).sample(sorted(logged), len(logged)):
            self.log(name, logged[name], sync_dist=True)

    def at_end(self):
        self.log("precision", self.by_hand.compute(), sync_dist=True)

    def work(rank, ddp):
        metrics = {"auroc": C.BinaryAUROC(), "f1": C.BinaryF1Score(), "by_hand": C.BinaryAveragePrecision()}
        metrics |= {"tokens": tm.SumMetric(), "order": EpochMetric(lambda x: float(torch.equal(x, scores)))}
        data = TensorDataset(scores, labels)
        own_sampler = DistributedSampler(data, shuffle=True) if seed % 2 else None
        loader = DataLoader(data, batch_size, sampler=own_sampler)
        model = module(test_step=step, on_test_epoch_end=at_end, **metrics)
        trainer = make_trainer(plugin={"compile": False, "drop_padding": "shorten"}, **ddp)
        return trainer.test(model, loader, verbose=False)[0]

    expected = {
        "auroc": sk.roc_auc_score(labels, scores),
        "f1": sk.f1_score(labels, scores > 0.5),
        "precision": sk.average_precision_score(labels, scores),
        "order": 1,
        "tokens": 3 * scores.sum().item(),
        "mean": scores.mean().item(),
        "square": scores.square().mean().item(),
    }
    assert distributed(ranks, work) == [pytest.approx(expected, rel=1e-5)] * ranks


def total(self, batch, batch_idx, dataloader_idx=0):
    self.metric.update(batch)
    self.log("x", self.metric, on_step=False, on_epoch=True)


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


DATA = torch.tensor([1.0, 10, 100, 1000, 10000])
LOADERS = {
    "unbatched": lambda: DataLoader(DATA, batch_size=None),
    "own sampler": lambda: DataLoader(DATA, 2, sampler=[4, 3, 2, 1, 0]),
    "own batch sampler": lambda: DataLoader(DATA, batch_sampler=Backwards(DistributedSampler(DATA), 2, False)),
    "drop last": lambda: DataLoader(DATA, 3, drop_last=True),
    "persistent workers": lambda: DataLoader(DATA, 3, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_padding_counts_in_training_only(kind):
    def train(self, batch, batch_idx):
        self.metric.update(torch.ones(len(batch)))
        self.log("trained", self.metric, on_step=False, on_epoch=True)

    def work(rank, ddp):
        trainer = make_trainer(max_epochs=2, num_sanity_val_steps=1, **ddp)
        trainer.fit(
            module(metric=tm.SumMetric(), training_step=train, validation_step=total), values(*DATA), LOADERS[kind]()
        )
        return trainer.logger["x"], trainer.logger["trained"]

    assert distributed(2, work)[0] == ([11111, 11111], [6, 6])


def test_padding_that_cannot_be_told_apart_gets_one_warning():
    class Own(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def work(rank, ddp):
        with plugin_warnings() as said:
            model = module(metric=tm.SumMetric(), validation_step=total)
            make_trainer(max_epochs=2, **ddp).fit(model, values(0, 0), DataLoader(DATA, sampler=Own(DATA)))
        return said

    (warning,), others = distributed(2, work)
    assert "padding" in warning and not others


class Stream(IterableDataset):
    def __init__(self, *numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(torch.tensor(self.numbers))


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("idle", [0, 1])
def test_a_rank_without_batches_gets_the_others_value(sized, idle):
    def work(rank, ddp):
        def loader(*numbers):
            own = () if rank == idle else numbers
            return values(*own) if sized else DataLoader(Stream(*own))

        model = module(
            metric=tm.CatMetric(), validation_step=total, allow_zero_length_dataloader_with_multiple_devices=True
        )
        saver = ModelCheckpoint("saved", monitor="x/dataloader_idx_1", save_on_train_epoch_end=False)
        trainer = make_trainer(saver, max_epochs=2, use_distributed_sampler=False, **ddp)
        trainer.fit(model, values(0), [loader(1.0, 2.0), loader(5.0)])
        return float(saver.best_model_score), trainer.validate(model, [loader(1.0), loader(5.0)])

    assert distributed(2, work) == [(5, [{"x/dataloader_idx_0": 1}, {"x/dataloader_idx_1": 5}])] * 2


def test_a_metric_that_only_one_rank_has():
    def step(self, batch, batch_idx):
        group = f"group{self.global_rank}"
        self.groups.setdefault(group, tm.SumMetric()).update(batch)
        self.log(group, self.groups[group])

    def work(rank, ddp):
        return make_trainer(**ddp).validate(module(validation_step=step, groups={}), values(1, 2, 3, 4))

    assert distributed(2, work) == [[{"group0": 4, "group1": 6}]] * 2


class Reductions(tm.Metric):
    def __init__(self):
        super().__init__()
        for name, fx in {"sum": "sum", "mean": "mean", "max": "max", "min": "min", "stack": None}.items():
            self.add_state(f"by_{name}", torch.tensor(0.0), fx)
        self.add_state("by_product", torch.tensor(0.0), lambda stacked: stacked.prod(0))
        self.add_state("joined", [], "cat")
        self.add_state("ragged", [], None)

    def update(self, value, dtype):
        for name in ("sum", "mean", "max", "min", "stack", "product"):
            setattr(self, f"by_{name}", torch.tensor(float(value)))
        self.joined.append(torch.full((value,), value, dtype=dtype))
        self.ragged += [torch.ones(value, value)] * value

    def compute(self):
        lists = {"joined": self.joined.sum(), "ragged": sum(part.sum() for part in self.ragged)}
        return {name[3:]: value for name, value in self.metric_state.items() if name.startswith("by_")} | lists


def test_every_reduction_with_mixed_dtypes_and_a_rank_that_never_updates():
    def step(self, batch, batch_idx):
        if self.global_rank:
            self.metric.update(self.global_rank + 1, [None, torch.int64, torch.bfloat16][self.global_rank])
        self.log("x", self.metric)

    def work(rank, ddp):
        return make_trainer(**ddp).validate(module(validation_step=step, metric=Reductions()), values(0, 0, 0))[0]

    expected = {
        "sum": 5,
        "mean": 2.5,
        "max": 3,
        "min": 2,
        "stack/0": 2,
        "stack/1": 3,
        "product": 6,
        "joined": 13,
        "ragged": 35,
    }
    assert distributed(3, work) == [{f"x/{name}": value for name, value in expected.items()}] * 3


def test_metrics_that_keep_to_their_rank_or_group():
    def step(self, batch, batch_idx):
        for metric in (self.local, self.first, self.grouped, self.own_sync):
            metric.update(batch)
        self.log_dict({"local": self.local, "grouped": self.grouped, "own_sync": self.own_sync})
        if self.global_rank == 0:
            self.log("first", self.first, rank_zero_only=True)

    def work(rank, ddp):
        groups = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [2])]
        metrics = {
            "local": tm.SumMetric(sync_on_compute=False),
            "first": tm.SumMetric(),
            "grouped": tm.SumMetric(process_group=groups[rank // 2]),
            "own_sync": tm.SumMetric(dist_sync_fn=lambda state, group: [state, state]),
        }
        return make_trainer(**ddp).validate(module(validation_step=step, **metrics), values(1, 10, 100))[0]

    assert distributed(3, work) == [
        {"local": 1, "first": 1, "grouped": 11, "own_sync": 2},
        {"local": 10, "grouped": 11, "own_sync": 20},
        {"local": 100, "grouped": 100, "own_sync": 200},
    ]


@pytest.mark.parametrize("readers", [(), (0,)])
def test_updates_in_an_epoch_end_hook_on_one_rank(readers):
    def at_end(self):
        if self.global_rank == 0:
            self.metric.update(100)
        self.log("x", self.metric)
        self.read = float(self.trainer.callback_metrics["x"]) if self.global_rank in readers else None

    def work(rank, ddp):
        step = {"training_step": lambda self, batch, index: self.metric.update(batch)}
        stopper = EarlyStopping("x", check_on_train_epoch_end=True)
        trainer, model = (
            make_trainer(stopper, max_epochs=2, **ddp),
            module(metric=tm.SumMetric(), on_train_epoch_end=at_end, **step),
        )
        trainer.fit(model, values(1, 2))
        return float(stopper.best_score), model.read

    assert distributed(2, work) == [(103, 103 if readers else None), (103, None)]


@pytest.mark.parametrize("fault", ["classes", "shape"])
def test_a_fault_on_one_rank_is_an_error_on_all(fault):
    def work(rank, ddp):
        def step(self, batch, batch_idx):
            labels = torch.tensor([0, 1])
            self.metric.update(*([torch.ones(2, 2 + rank)] if fault == "shape" else [torch.tensor([0, 1]), labels]))
            self.log("the_key", self.metric)

        metric = EpochMetric(torch.sum) if fault == "shape" else C.MulticlassRecall(3 + rank * (fault == "classes"))
        with pytest.raises(ValueError, match="the_key") as caught:
            make_trainer(**ddp).validate(module(validation_step=step, metric=metric), values(0, 0))
        return len(str(caught.value))

    assert max(distributed(2, work)) < 300


def test_the_collectives_of_an_epoch_depend_on_neither_metrics_nor_steps():
    def step(self, batch, batch_idx):
        self.metrics(*batch)
        self.log_dict(self.metrics)
        self.log_dict({f"scalar{index}": 1.0 for index in range(len(self.metrics))}, sync_dist=True)
        self.log_rows("rows", {"score": batch[0]})

    def count(model, batches, **options):
        before = collectives_so_far()
        data = columns(torch.rand(400 * batches), torch.arange(400 * batches) % 2, batch_size=200)
        make_trainer(**options).validate(model, data, verbose=False)
        return collectives_so_far() - before

    def work(rank, ddp):
        baseline = count(module(validation_step=lambda *args: None), 1, plugin=False, **ddp)
        extra = []
        for metrics, batches in ((1, 1), (10, 3)):
            members = tm.MetricCollection({f"m{index}": C.BinaryAUROC() for index in range(metrics)})
            model = module(
                validation_step=step, metrics=members, on_validation_epoch_end=lambda self: self.metrics.compute()
            )
            extra.append(count(model, batches, **ddp) - baseline)
        return extra

    (few, many), other_rank = distributed(2, work)
    assert 0 < few == many <= 20 and other_rank == [few, many]


def test_rank_zeros_progress_bar_and_an_early_callback_start_no_collective():
    class Reader(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            model.read = floats(trainer.callback_metrics) if trainer.is_global_zero else None

    def work(rank, ddp):
        model = module(training_step=total, metric=tm.SumMetric())
        make_trainer(Reader(), enable_progress_bar=True, **ddp).fit(model, values(1, 2, 3, 4))
        return model.read

    assert distributed(2, work) == [{"x": 10}, None]


def test_the_users_compute_after_an_update_on_one_rank_and_a_log_on_the_other():
    def step(self, batch, batch_idx):
        self.metric.update(batch)
        if self.global_rank == 0:
            self.log("x", self.metric)

    def at_end(self):
        if self.global_rank == 1:
            self.metric.update(100)
        self.log("by_hand", self.metric.compute(), sync_dist=True)

    def work(rank, ddp):
        trainer = make_trainer(max_epochs=2, **ddp)
        trainer.fit(
            module(validation_step=step, on_validation_epoch_end=at_end, metric=tm.SumMetric()),
            values(0, 0),
            values(1, 2, 4),
        )
        return floats(trainer.callback_metrics)

    assert distributed(2, work) == [{"x": 7, "by_hand": 107}] * 2


def test_padding_is_left_out_of_a_metric_that_a_start_hook_makes():
    hooks = {
        "on_validation_epoch_start": lambda self: setattr(self, "metric", tm.SumMetric()),
        "validation_step": lambda self, batch, index: self.metric.update(batch),
        "on_validation_epoch_end": lambda self: self.log("x", self.metric),
    }
    assert (
        distributed(2, lambda rank, ddp: make_trainer(**ddp).validate(module(**hooks), values(1, 2, 4)))
        == [[{"x": 7}]] * 2
    )
