"""Programs that are wrong, or fail, on plain Lightning too."""

import warnings

import kinds
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch import Callback
from sklearn.metrics import average_precision_score, roc_auc_score
from support import columns, distributed, make_trainer, module, plugin_warnings, values
from torch.utils.data import DataLoader
from torchmetrics import classification as C

SCORES = torch.tensor([0.1, 0.2, 0.7, 0.05, 0.8, 0.9, 0.6, 0.95, 0.3, 0.55])
LABELS = torch.tensor([0, 1, 1, 0, 0, 1, 0, 1, 1, 0])


def warnings_for(step, metric, stage="validation_step", loaders=1, **options):
    model, data = module(**{stage: step}, metric=metric), columns(SCORES, LABELS, batch_size=4)
    with plugin_warnings() as said:
        if stage == "training_step":
            make_trainer(max_epochs=2, **options).fit(model, data)
        else:
            make_trainer(**options).validate(model, [data] * loaders, verbose=False)
    return said


def logs_the_batchs_value(self, batch, batch_idx, dataloader_idx=0):
    self.log("score", self.metric(*batch), on_epoch=True)


NO_MEANS = {
    "auroc": C.BinaryAUROC,
    "f1": C.BinaryF1Score,
    "root": lambda: tm.MeanSquaredError(squared=False),
}


@pytest.mark.parametrize(("stage", "loaders"), [("training_step", 1), ("validation_step", 1), ("validation_step", 2)])
@pytest.mark.parametrize("kind", NO_MEANS)
def test_a_mean_of_batch_values_gets_one_warning_with_the_line_to_write(kind, stage, loaders):
    (text,) = warnings_for(logs_the_batchs_value, NO_MEANS[kind](), stage, loaders)
    assert "self.log('score', metric)" in text


def test_a_mean_of_an_own_metrics_batch_values_gets_its_warning():
    (text,) = warnings_for(logs_the_batchs_value, kinds.Joined())
    assert "self.log('score', metric)" in text


@pytest.mark.parametrize("loaders", [1, 2])
@pytest.mark.parametrize("make", [C.BinaryAccuracy, tm.MeanSquaredError, tm.MeanAbsoluteError, kinds.Sums])
def test_a_mean_that_is_exact_gets_no_warning(make, loaders):
    assert not warnings_for(logs_the_batchs_value, make(), loaders=loaders)


def test_a_batchs_value_for_the_step_alone_gets_no_warning():
    def step(self, batch, batch_idx):
        self.log("score", self.metric(*batch))

    assert not warnings_for(step, C.BinaryAUROC(), "training_step")


WAYS_TO_LOG = {
    "log_dict": lambda self, result: self.log_dict(result),
    "log": lambda self, result: self.log("all", result),
    "item": lambda self, result: self.log("f1", result["f1"].item()),
    "detach": lambda self, result: self.log("f1", result["f1"].detach()),
    "running": lambda self, result: self.log("f1", self.metric["f1"].compute()),
}


@pytest.mark.parametrize("way", WAYS_TO_LOG)
def test_a_mean_of_batch_values_is_found_however_it_is_logged(way):
    def step(self, batch, batch_idx):
        WAYS_TO_LOG[way](self, result := self.metric(*batch))
        self.log_dict({"exact": result["accuracy"].item(), "index": float(batch_idx)})

    (text,) = warnings_for(step, tm.MetricCollection({"f1": C.BinaryF1Score(), "accuracy": C.BinaryAccuracy()}))
    assert "f1'" in text


def test_a_mean_of_batch_values_gets_its_warning_on_two_ranks():
    def work(rank, ddp):
        return [warnings_for(logs_the_batchs_value, make(), **ddp) for make in (C.BinaryAUROC, kinds.Sums)]

    ((text,), exact), _ = distributed(2, work)
    assert "'score'" in text and not exact


RANKINGS = {
    "auroc": (C.BinaryAUROC, roc_auc_score),
    "precision": (C.BinaryAveragePrecision, average_precision_score),
    "labels": (lambda: C.MultilabelAUROC(2), roc_auc_score),
}


@pytest.mark.parametrize(("scale", "shift"), [(60, 20), (900, -1200), (16, -8)])
@pytest.mark.parametrize("kind", RANKINGS)
def test_large_raw_scores_are_ranked_as_they_are(kind, scale, shift):
    make, score = RANKINGS[kind]

    def step(self, batch, batch_idx):
        arguments = (batch[0] * scale + shift, batch[1])
        self.metric.update(*(own[:, None].expand(-1, 2) if kind == "labels" else own for own in arguments))
        self.log("ranking", self.metric)

    with plugin_warnings() as said:
        (found,) = make_trainer().validate(module(validation_step=step, metric=make()), columns(SCORES, LABELS))
    assert not said
    assert found["ranking"] == pytest.approx(score(LABELS, SCORES))


class Graphs:
    """As PyG's batch: the nodes of all graphs in one tensor."""

    def __init__(self, count, nodes):
        self.num_graphs, self.x = count, torch.ones(count * nodes, 3)

    def __iter__(self):
        return iter([("x", self.x)])


@pytest.mark.parametrize("wrap", [lambda own: own, lambda own: (own, torch.ones(2)), lambda own: {"graphs": own}])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_graph_batches_get_a_warning_unless_their_size_is_given(wrap, batch_size):
    def step(self, batch, batch_idx):
        self.log("loss", float(batch_idx), batch_size=batch_size)

    data = DataLoader([wrap(Graphs(2, 7)), wrap(Graphs(2, 3))], batch_size=None, collate_fn=lambda batch: batch)
    with plugin_warnings() as said:
        make_trainer().validate(module(validation_step=step), data, verbose=False)
    assert ["'loss'" in text and "batch_size" in text for text in said] == [True] * (batch_size is None)


@pytest.mark.parametrize("counts", [(1, 2, 1), (3, 2, 3), (2, 1, 3)])
def test_the_number_of_dataloaders_may_change_between_epochs(counts):
    def loaders(self):
        return [values(1 + index, 3 + index) for index in range(counts[self.current_epoch])]

    def step(self, batch, batch_idx, dataloader_idx=0):
        self.mean.update(batch)
        self.log_dict({"metric": self.mean, "scalar": batch.mean()})

    trainer = make_trainer(max_epochs=3, reload_dataloaders_every_n_epochs=1, num_sanity_val_steps=1)
    trainer.fit(module(val_dataloader=loaders, validation_step=step, mean=tm.MeanMetric()), values(0))
    for name in ("metric", "scalar"):
        assert trainer.logger[name] == [2] * counts.count(1)
        for index in range(3):
            epochs = sum(count > max(index, 1) for count in counts)
            assert trainer.logger[f"{name}/dataloader_idx_{index}"] == [2 + index] * epochs


@pytest.mark.parametrize("plugin", [True, False])
@pytest.mark.parametrize("inner", ["predict", "test"])
@pytest.mark.parametrize("hook", ["step", "epoch_end", "callback"])
def test_logging_goes_on_after_another_trainer_has_used_the_module(hook, inner, plugin):
    def nest(self, place):
        if place == hook:
            getattr(make_trainer(logger=False, plugin=plugin), inner)(self, values(100))
            self.log("after", 1.0, on_step=False, on_epoch=True)

    def step(self, batch, batch_idx):
        self.total.update(batch)
        nest(self, "step")
        self.log("total", self.total)

    class Nests(Callback):
        def on_validation_epoch_end(self, trainer, model):
            nest(model, "callback")

    def idle(self, batch, batch_idx):
        pass

    hooks = {"validation_step": step, "on_validation_epoch_end": lambda self: nest(self, "epoch_end")}
    trainer = make_trainer(Nests(), max_epochs=2)
    trainer.fit(module(**hooks, predict_step=idle, test_step=idle, total=tm.SumMetric()), values(0), values(1, 2))
    assert (trainer.logger["total"], trainer.logger["after"]) == ([3, 3], [1, 1])


def test_sync_dist_is_advised_only_for_values_that_differ_between_the_ranks():
    def step(self, batch, batch_idx):
        self.metrics.update(batch)
        self.log("in_step", batch.mean())

    def end(self):
        results = self.metrics.compute()
        self.log_dict(results)
        self.log("derived", float(results["mean"] / results["max"]))
        self.log("gathered", self.all_gather(torch.tensor(float(self.global_rank))).sum())
        self.log("in_hook", float(self.global_rank))

    def work(rank, ddp):
        metrics = tm.MetricCollection({"mean": tm.MeanMetric(), "max": tm.MaxMetric()})
        model = module(validation_step=step, on_validation_epoch_end=end, metrics=metrics)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make_trainer(**ddp).validate(model, values(1, 2, 6), verbose=False)
        return [str(own.message).split("'")[1] for own in caught if "sync_dist" in str(own.message)]

    assert sorted(distributed(3, work)[0]) == ["in_hook", "in_step"]


@pytest.mark.parametrize(
    ("kind", "options", "predicted", "warns"),
    [
        ("F1Score", {"ignore_index": 0}, [0, 0, 1, 2], True),
        ("F1Score", {"ignore_index": 0}, [0, 1, 1, 2], False),
        ("F1Score", {"ignore_index": 0, "average": "micro"}, [0, 0, 1, 2], False),
        ("Recall", {"ignore_index": -1}, [0, 0, 1, 2], False),
    ],
)
def test_a_macro_average_that_counts_the_ignored_class_is_named(kind, options, predicted, warns):
    def step(self, batch, batch_idx):
        self.metric.update(*batch)
        self.log("quality", self.metric)

    make = lambda: getattr(tm.classification, f"Multiclass{kind}")(3, **options)  # noqa: E731
    predicted, true = torch.tensor(predicted), torch.tensor([0, 1, 1, 2])
    with plugin_warnings() as said:
        (found,) = make_trainer().validate(module(validation_step=step, metric=make()), columns(predicted, true))
    assert found["quality"] == pytest.approx(make()(predicted, true))
    assert ["'quality'" in text and "ignore_index" in text for text in said] == ([True] if warns else [])
