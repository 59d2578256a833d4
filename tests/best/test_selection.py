"""All ranks decide alike, named sets have their own values and a pooled one, and `best` is the monitor's own choice."""

import math
import warnings
from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.metrics import roc_auc_score
from support import columns, distributed, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

from lightning_compile_metrics._compat.distributed import collectives_so_far

pytestmark = pytest.mark.usefixtures("alternating_base")
NAMED = {"compile": False, "name_dataloaders": True}


def with_plateau(self):
    optimizer = torch.optim.SGD(self.parameters(), 0.1)
    return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "x"}]


def own_value(self):
    return [1.0, 5.0][self.global_rank] - self.current_epoch


def write_by_hand(self):
    self.trainer.callback_metrics["x"] = own_value(self)


def local_metric(self, batch, batch_idx):
    self.local.update(own_value(self))
    self.log("x", self.local)


WAYS = {
    "uneven batches": ({"validation_step": lambda self, batch, index: self.log("x", own_value(self))}, 7 / 3),
    "largest": ({"validation_step": lambda self, batch, index: self.log("x", own_value(self), reduce_fx="max")}, 5),
    "step value": ({"training_step": lambda self, batch, index: self.log("x", own_value(self))}, 3),
    "in a hook": ({"on_train_epoch_end": lambda self: self.log("x", own_value(self))}, 1),
    "rank zero only": (
        {"on_validation_epoch_end": lambda self: self.log("x", own_value(self), rank_zero_only=True)},
        1,
    ),
    "rank zero alone": (
        {"on_validation_epoch_end": lambda self: self.global_rank or self.log("x", own_value(self))},
        1,
    ),
    "step of rank zero": ({"training_step": lambda self, *args: self.global_rank or self.log("x", own_value(self))}, 1),
    "float": ({"on_validation_end": write_by_hand}, 1),
    "float of rank zero": ({"on_validation_end": lambda self: self.global_rank or write_by_hand(self)}, 1),
    "local metric": ({"validation_step": local_metric}, 1),
}


@pytest.mark.filterwarnings("ignore:The monitored .x. differs between ranks")
def test_all_ranks_read_one_value():
    def read(hooks, ddp):
        hooks = {"validation_step": lambda *args: None, "configure_optimizers": with_plateau, **hooks}
        record = lambda self, scheduler, value: self.seen.append(float(value))  # noqa: E731
        model = module(seen=[], local=tm.MeanMetric(sync_on_compute=False), lr_scheduler_step=record, **hooks)
        saver, stopper = ModelCheckpoint("saved", monitor="x"), EarlyStopping("x")
        (trainer := make_trainer(saver, stopper, max_epochs=2, **ddp)).fit(model, values(0, 0), values(0, 0, 0))
        return [
            *model.seen,
            float(saver.best_model_score),
            float(stopper.best_score),
            trainer.callbacks[0].best["x"]["x"],
        ]

    found = distributed(2, lambda rank, ddp: {way: read(hooks, ddp) for way, (hooks, _) in WAYS.items()})
    assert found == [{way: pytest.approx([first, *[first - 1] * 4]) for way, (_, first) in WAYS.items()}] * 2


def test_a_step_that_no_monitor_reads_has_no_collective():
    def work(rank, ddp):
        def count(*callbacks):
            counts = []
            hooks = {"on_train_batch_start": lambda self, *args: counts.append(collectives_so_far())}
            model = module(training_step=lambda self, batch, index: self.log("x", own_value(self) - index), **hooks)
            make_trainer(*callbacks, **ddp).fit(model, values(*range(16)))
            return torch.tensor(counts).diff().tolist()

        saver = ModelCheckpoint("saved", monitor="x", every_n_train_steps=4)
        return [a - b for a, b in zip(count(saver), count())], float(saver.best_model_score)

    for extra, score in distributed(2, work):
        assert [index for index, count in enumerate(extra) if count] == [3] and score == 3 - 7


SCORES, LABELS = torch.rand(18, generator=torch.Generator().manual_seed(0)), torch.arange(18) % 2
SETS = {"news": slice(0, 11), "chat": slice(11, 18)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_named_sets_and_their_whole(ranks):
    def step(self, batch, batch_idx, dataloader_idx):
        self.auroc.update(*batch)
        self.own[dataloader_idx].update(*batch)
        self.matrix.update(*batch)
        self.log_dict({"auroc": self.auroc, "own": self.own[dataloader_idx], "matrix": self.matrix})
        self.log("means", torch.stack([batch[0].mean(), batch[1].float().mean()]), sync_dist=True, on_step=ranks == 1)
        self.log_rows("rows", {"label": batch[1]})

    def work(rank, ddp):
        own = [C.BinaryAUROC(), C.BinaryAUROC()]
        model = module(validation_step=step, auroc=C.BinaryAUROC(), own=own, matrix=C.BinaryConfusionMatrix())
        savers = [ModelCheckpoint(f"saved/{name}", monitor=name, mode="max") for name in ("auroc", "auroc/chat")]
        trainer, loaders = (
            make_trainer(*savers, plugin=NAMED, **ddp),
            {n: columns(SCORES[r], LABELS[r]) for n, r in SETS.items()},
        )
        with plugin_warnings() as said:
            trainer.fit(model, values(0, 0), loaders)
        return dict(trainer.callback_metrics), [saver.best_model_score for saver in savers], said

    for found, scores, said in distributed(ranks, work):
        for suffix, rows in {"": slice(None), "/news": SETS["news"], "/chat": SETS["chat"]}.items():
            assert [found[f"auroc{suffix}"], found[f"own{suffix}"]] == pytest.approx(
                [roc_auc_score(LABELS[rows], SCORES[rows])] * 2
            )
            padding = 0.05 * (ranks - 1)  # it counts in a plain scalar
            assert found[f"means/0{suffix}"] == pytest.approx(float(SCORES[rows].mean()), abs=1e-6 + padding)
            (table,), (matrix,) = Path().rglob(f"rows{suffix}/*.csv"), Path().rglob(f"matrix{suffix}/*.csv")
            assert table.read_text().split()[1:] == list(map(str, LABELS[rows].tolist()))
            assert sum(
                int(cell) for line in matrix.read_text().splitlines()[1:] for cell in line.split(",")[1:]
            ) == len(LABELS[rows])
        assert scores == [found["auroc"], found["auroc/chat"]] and not said


def total(self, batch, batch_idx, dataloader_idx=0):
    self.metric.update(batch)
    if dataloader_idx < 2:
        self.log("x", self.metric)


@pytest.mark.parametrize(
    ("loaders", "expected"),
    [
        ([values(1), values(2)], [{"x/dataloader_idx_0": 1, "x": 3}, {"x/dataloader_idx_1": 2, "x": 3}]),
        ({"only": values(1)}, [{"x/only": 1, "x": 1}]),
        (values(1), [{"x": 1}]),
        (
            {"a": {"b": values(1), "c": values(2)}, "d": values(4)},
            [{"x/a/b": 1, "x": 3}, {"x/a/c": 2, "x": 3}, {"x": 3}],
        ),
    ],
)
def test_the_names_of_other_arrangements(loaders, expected):
    assert make_trainer(plugin=NAMED).test(module(test_step=total, metric=tm.SumMetric()), loaders) == expected


def test_different_metrics_under_one_key_have_no_whole():
    def step(self, batch, batch_idx, dataloader_idx):
        self.metrics[dataloader_idx].update(*batch)
        self.log("x", self.metrics[dataloader_idx])

    model = module(validation_step=step, metrics=[C.BinaryAccuracy(0.1), C.BinaryAccuracy(0.9)])
    with plugin_warnings() as said:
        results = make_trainer(plugin=NAMED).validate(model, dict.fromkeys("ab", columns([0.5], [1])))
    assert results == [{"x/a": 1}, {"x/b": 0}] and len(said) == 1 and "'x'" in said[0]


def scripted(*losses, **members):
    def train(self, batch, batch_idx):
        self.log("train", 10.0 * self.current_epoch, on_step=False, on_epoch=True)

    def validate(self, batch, batch_idx):
        index = (
            self.global_step * len(losses) // (2 * self.trainer.max_epochs) - 1 if self.spreads else self.current_epoch
        )
        self.log_dict({"x": float(losses[index]), "index": float(index)})

    return module(training_step=train, validation_step=validate, **{"spreads": False, **members})


@pytest.mark.parametrize(
    ("monitors", "losses", "epoch"),
    [
        (lambda: [ModelCheckpoint(monitor="x")], (3, 1, 1, 2), 1),
        (lambda: [ModelCheckpoint(monitor="x", save_top_k=2, save_on_train_epoch_end=False)], (3, 1, 1, 2), 1),
        (lambda: [ModelCheckpoint(monitor="x", every_n_epochs=2)], (0, 3, 0, 2), 3),
        (lambda: [ModelCheckpoint(monitor="x", save_top_k=0, mode="max")], (1, 4, 4, 2), 1),
        (lambda: [EarlyStopping("x", min_delta=0.5, patience=9)], (3, 2, 1.8, 1.7), 1),
        (lambda: [EarlyStopping("x", min_delta=0.5, patience=9), ModelCheckpoint(monitor="x")], (3, 2, 1.8, 1.7), 3),
        (lambda: [EarlyStopping("x", stopping_threshold=1.5)], (3, 2, 1, 0), 2),
        (lambda: [ModelCheckpoint(monitor="x")], (math.nan, 2, math.nan, 3), 1),
        (lambda: [ModelCheckpoint(monitor="x")], (math.nan,) * 4, None),
    ],
)
def test_best_is_what_the_monitor_has_chosen(monitors, losses, epoch):
    trainer = make_trainer(*monitors(), max_epochs=4)
    with plugin_warnings():
        trainer.fit(scripted(*losses), values(0, 0), values(0))
    record = epoch and {"epoch": epoch, "step": 2 * epoch + 2, "x": losses[epoch], "index": epoch, "train": 10 * epoch}
    assert trainer.callbacks[0].best == ({"x": pytest.approx(record)} if record else {})


def test_best_of_a_plateau_scheduler_and_of_a_validation_within_the_epoch():
    trainer = make_trainer(max_epochs=3)
    trainer.fit(scripted(3, 1, 2, configure_optimizers=with_plateau), values(0, 0), values(0))
    assert trainer.callbacks[0].best == {"x": {"epoch": 1, "step": 4, "x": 1, "index": 1, "train": 10}}
    trainer = make_trainer(
        ModelCheckpoint(monitor="x", save_on_train_epoch_end=False), max_epochs=2, val_check_interval=1
    )
    trainer.fit(scripted(3, 2, 1, 2, spreads=True), values(0, 0), values(0))
    assert trainer.callbacks[0].best == {"x": {"epoch": 1, "step": 3, "x": 1, "index": 2, "train": 10}}


@pytest.mark.parametrize("after_validation", [False, True])
def test_best_survives_a_resume_and_a_test_and_reaches_the_loggers(after_validation):
    def fit(epochs, **options):
        saver = ModelCheckpoint("saved", "best", "x", save_on_train_epoch_end=not after_validation)
        trainer = make_trainer(saver, plugin={"compile": False, "log_best": True}, max_epochs=epochs)
        trainer.fit(model := scripted(3, 1, 2, 4), values(0, 0), values(0), **options)
        trainer.validate(scripted(*[0] * 9), values(0))
        return trainer, model

    fit(2)
    trainer, _ = fit(4, ckpt_path="saved/best.ckpt")
    expected = {"epoch": 1, "step": 4, "x": 1, "index": 1, "train": 10}
    assert trainer.callbacks[0].best == {"x": expected}
    expected["step"] = 3  # on the loggers' own axis
    assert {name: trainer.logger[f"best/x/{name}"] for name in expected} == {n: [v] for n, v in expected.items()}


@pytest.mark.parametrize("after_validation", [False, True])
def test_a_schedulers_best_is_that_of_an_unbroken_run(after_validation):
    def fit(**options):
        saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=not after_validation)
        trainer = make_trainer(saver, max_epochs=4)
        trainer.fit(scripted(3, 1, 2, 4, configure_optimizers=with_plateau), values(0, 0), values(0), **options)
        return trainer.callbacks[0].best

    expected = {"x": {"epoch": 1, "step": 4, "x": 1, "index": 1, "train": 10}}
    assert [fit(), *(fit(ckpt_path=f"saved/epoch={epoch}.ckpt") for epoch in range(3))] == [expected] * 4


def test_best_is_in_a_checkpoint_that_is_saved_after_fit():
    (first := make_trainer(EarlyStopping("x"), max_epochs=2)).fit(scripted(3, 1), values(0, 0), values(0))
    first.save_checkpoint("after.ckpt")
    resumed = make_trainer(EarlyStopping("x"), max_epochs=3)
    resumed.fit(scripted(3, 1, 2), values(0, 0), values(0), ckpt_path="after.ckpt")
    assert resumed.callbacks[0].best == first.callbacks[0].best and first.callbacks[0].best["x"]["epoch"] == 1


def test_best_holds_nothing_from_an_earlier_epoch_or_run():
    saver = ModelCheckpoint(monitor="train", mode="max", save_top_k=0, save_on_train_epoch_end=True)
    (trainer := make_trainer(saver, max_epochs=4)).fit(scripted(0, 0, 0, 0), values(0, 0), values(0))
    plugin = trainer.callbacks[0]
    trainer = make_trainer(plugin, saver, plugin=False, max_epochs=3, check_val_every_n_epoch=2)
    trainer.fit(scripted(0, 1, 2), values(0, 0), values(0))
    assert plugin.best == {"train": {"epoch": 2, "step": 6, "train": 20}}


def test_a_reset_before_each_set_leaves_their_whole_complete():
    def reset(self, batch, batch_idx, dataloader_idx):
        if batch_idx == 0:
            self.metric.reset()

    model = module(test_step=total, on_test_batch_start=reset, metric=tm.SumMetric())
    results = make_trainer(plugin=NAMED).test(model, {"a": values(1, 2), "b": values(4, 8)})
    assert results == [{"x/a": 3, "x": 15}, {"x/b": 12, "x": 15}]


@pytest.mark.parametrize("frequency", [1, 2])
@pytest.mark.parametrize("saving", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 1}])
def test_a_resumed_scheduler_steps_in_the_epochs_of_an_unbroken_run(saving, frequency):
    def optimizers(self):
        optimizers, (config,) = with_plateau(self)
        return optimizers, [config | {"frequency": frequency}]

    def fit(*callbacks, **options):
        trainer = make_trainer(*callbacks, max_epochs=4)
        trainer.fit(scripted(4, 3, 2, 1, 9, configure_optimizers=optimizers), values(0, 0), values(0), **options)
        return trainer.lr_scheduler_configs[0].scheduler.last_epoch, trainer.callbacks[0].best["x"]["x"]

    assert fit(ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)) == (4 // frequency, 1)
    # Lightning skips the validation that follows a checkpoint from an epoch's last step.
    for step in (1, 3) if "every_n_train_steps" in saving else (2, 4):
        assert fit(ckpt_path=f"saved/step={step}.ckpt") == (4 // frequency, 1)


@pytest.mark.parametrize("fed", [(0, 1, 2), (1,)])
def test_the_whole_of_metrics_that_no_search_finds_or_that_lack_samples(fed):
    metrics = [tm.SumMetric() for _ in range(3)]

    def step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx in fed:
            metrics[dataloader_idx].update(batch)
        self.log("x", metrics[dataloader_idx])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was called before the ``update``")
        results = make_trainer(plugin=NAMED).test(module(test_step=step), [values(1), values(2), values(4)])
    assert [result["x"] for result in results] == [sum(2**index for index in fed)] * 3
