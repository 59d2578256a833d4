"""What differs on an accelerator: input on two devices, no float64, and checks whose answer comes later."""

import contextlib
import random
import warnings
from pathlib import Path

import lightning as L
import pytest
import simulator
import torch
import torchmetrics as tm
from function_cases import FAMILIES
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, TQDMProgressBar
from lightning_utilities.core.apply_func import apply_to_collection
from sklearn.metrics import average_precision_score, roc_auc_score
from support import columns, floats, labelled, make_trainer, module, plugin_warnings, stored_parts, values
from test_functions import during_a_call, outcome
from test_kernels import classification_case, feed, other_case, within_a_run
from torch.utils.data import DataLoader
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric, Grouped, _devices

PER_EPOCH = {"on_step": False, "on_epoch": True}


def feeding(metric, arguments, **log_options):
    """A module that updates `metric` with `arguments(scores, labels, batch_idx)`, and logs it as "value"."""

    def step(self, batch, batch_idx):
        self.metric.update(*arguments(batch[0][:, 1:] + batch[0][:, :4], batch[1], batch_idx))
        self.log("value", self.metric, **log_options or PER_EPOCH)

    return module(training_step=step, validation_step=step, metric=metric)


def validated(model, plugin=True):
    return make_trainer(plugin=plugin).validate(model, labelled(40, 8), verbose=False)[0]


@pytest.mark.parametrize("seed", [0, 1])
def test_kernels_give_the_answers_of_torchmetrics_on_the_device(seed):
    torch.manual_seed(seed)
    draw, cases = random.Random(seed), []
    warnings.simplefilter("ignore")
    while len(cases) < 50:
        make, batches = (other_case if len(cases) % 5 == 0 else classification_case)(draw)
        if getattr(batches[0][0], "itemsize", 4) < 4:
            continue
        batches, by_forward = apply_to_collection(batches, torch.Tensor, lambda t: t.to("sim")), draw.random() < 0.5
        with contextlib.suppress(RuntimeError, IndexError, ValueError):  # torchmetrics cannot do this combination
            cases.append((make(), batches, by_forward, feed(make().to("sim"), batches, by_forward)))

    def compare():
        for metric, batches, by_forward, expected in cases:
            found = feed(metric, batches, by_forward)
            torch.testing.assert_close(found, expected, equal_nan=True, check_dtype=False, rtol=1e-5, atol=1e-5)

    within_a_run(torch.nn.ModuleList(case[0] for case in cases), compare)


@pytest.mark.parametrize("hook", ["on_validation_end", "on_train_end", "on_fit_end"])
def test_a_bad_label_after_the_last_epochs_end_is_reported(hook):
    def update(self):
        self.metric.update(torch.tensor([0, 1]).to(self.device), torch.tensor([0, 7]).to(self.device))

    model = module(validation_step=lambda *args: None, metric=C.MulticlassF1Score(3), **{hook: update})
    with pytest.raises(RuntimeError, match="'metric'"):
        make_trainer().fit(model, values(0), values(0))


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_fast_functions_give_the_same_outcome_and_add_no_sync(family):
    def outcomes():
        for function, *args in cases:
            with simulator.watch() as seen:
                found = outcome(function, *args)
            yield found, len(seen.waits)

    torch.manual_seed(0)
    draw = random.Random(0)
    cases = [family(draw) for _ in range(FAMILIES[family] // 10)]
    cases = apply_to_collection(cases, torch.Tensor, lambda tensor: tensor.detach().to("sim"))
    for (found, syncs), (expected, most) in zip(during_a_call(lambda: list(outcomes())), outcomes()):
        torch.testing.assert_close(found[0], expected[0], equal_nan=True)
        assert found[1:] == expected[1:] and syncs <= most


def test_the_syncs_of_a_retrieval_metric_do_not_grow_with_its_queries():
    def computed():
        metric = tm.retrieval.RetrievalMAP().to("sim")
        metric.update(*(column.to("sim") for column in batch))
        with simulator.watch() as seen:
            return metric.compute(), seen.waits

    batch = (torch.randperm(5000) + 1) / 5000, torch.arange(5000) % 7 == 0, torch.arange(5000) // 50
    found, waits = during_a_call(computed)
    torch.testing.assert_close(found, computed()[0])
    assert len(waits) <= 4


@pytest.mark.parametrize("size", [40, 600])
@pytest.mark.parametrize("abilities", [_devices.XPU, _devices.MPS])
def test_large_raw_scores_keep_their_order(abilities, size):
    labels = torch.arange(size) % 2
    scores = 300 + 20 * (torch.randn(size) + labels)

    def step(self, batch, batch_idx):
        self.metrics.update(*batch)
        self.log_dict(self.metrics)

    metrics = tm.MetricCollection({"auroc": C.BinaryAUROC(), "precision": C.BinaryAveragePrecision()})
    with simulator.passing_for(abilities):
        model = module(validation_step=step, metrics=metrics)
        (found,) = make_trainer().validate(model, columns(scores, labels, batch_size=20), verbose=False)
    expected = {"auroc": roc_auc_score(labels, scores), "precision": average_precision_score(labels, scores)}
    assert found == pytest.approx(expected, rel=1e-5)


ON_THE_CPU = {
    "binary": (C.BinaryF1Score, lambda z, y, i: (z[:, 0].sigmoid().cpu(), (y == 0).cpu())),
    "every other batch": (
        C.BinaryRecall,
        lambda z, y, i: [part.cpu() if i % 2 else part for part in (z[:, 0] * 3, y == 0)],
    ),
    "micro": (lambda: C.MulticlassAccuracy(4, average="micro"), lambda z, y, i: (z.cpu(), y.cpu())),
    "exact": (lambda: C.MulticlassAUROC(4), lambda z, y, i: (z.repeat(9, 1).cpu(), y.repeat(9).cpu())),
    "a weight": (tm.MeanMetric, lambda z, y, i: (z.mean(), torch.tensor(i + 1))),
    "a stand-in": (tm.MaxMetric, lambda z, y, i: (z if i % 2 else torch.tensor(0.0),)),
    "errors": (tm.MeanSquaredError, lambda z, y, i: (z[:, 0].cpu(), z[:, 1].cpu())),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_a_metric_takes_the_cpu_tensors_that_torchmetrics_takes(name):
    make, arguments = ON_THE_CPU[name]
    expected = validated(feeding(make(), arguments), plugin=False)
    assert validated(feeding(make(), arguments)) == pytest.approx(expected)


class Resumable:
    """Eight batches, and a place among them that checkpoints keep."""

    def __init__(self):
        self.batches, self.place = list(labelled(64, 8)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.place < len(self):
            self.place += 1
            yield self.batches[self.place - 1]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def fitted(model, *callbacks, resumes=False):
    """The values of one epoch, whose middle is saved, or is where it starts."""
    savers = [] if resumes else [ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)]
    trainer = make_trainer(*savers, *callbacks, limit_val_batches=0, log_every_n_steps=50)
    trainer.fit(model, Resumable(), ckpt_path="saved/step=4.ckpt" if resumes else None)
    return floats(trainer.callback_metrics)


STORED = {
    "compute_on_cpu": (lambda: C.MulticlassAUROC(4, compute_on_cpu=True), lambda z, y, i: (z, y)),
    "CPU input": (lambda: C.MulticlassAUROC(4), lambda z, y, i: (z.cpu(), y.cpu())),
    "device input": (lambda: C.MulticlassAUROC(4), lambda z, y, i: (z, y)),
    "EpochMetric": (lambda: EpochMetric(torch.median), lambda z, y, i: (z.cpu(),)),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_samples_resume_on_the_device_that_they_were_on(name):
    make, arguments = STORED[name]
    expected = fitted(feeding(make(), arguments))
    assert fitted(feeding(make(), arguments), resumes=True) == pytest.approx(expected)


WITHOUT_FLOAT64 = {
    "mean": (tm.MeanMetric, lambda z, y, i: (z,)),
    "mean of CPU values": (tm.MeanMetric, lambda z, y, i: (z.mean().cpu(),)),
    "binned": (lambda: C.MulticlassAUROC(4, thresholds=20), lambda z, y, i: (z * 100, y)),
    "exact": (lambda: C.MulticlassAUROC(4), lambda z, y, i: (z.repeat(9, 1), y.repeat(9))),
    "perplexity": (tm.text.Perplexity, lambda z, y, i: (z[None], y[None])),
}


@pytest.mark.parametrize("name", WITHOUT_FLOAT64)
def test_a_device_without_float64_gets_none(name):
    make, arguments = WITHOUT_FLOAT64[name]
    with simulator.passing_for(_devices.MPS), plugin_warnings():
        expected = validated(feeding(make(), arguments), plugin=False)
        assert validated(feeding(make(), arguments)) == pytest.approx(expected)


def test_a_device_without_float64_resumes_sums_that_were_saved_with_it():
    expected = fitted(feeding(tm.MeanMetric(), lambda z, y, i: (z,)))
    with simulator.passing_for(_devices.MPS):
        assert fitted(feeding(tm.MeanMetric(), lambda z, y, i: (z,)), resumes=True) == pytest.approx(expected)


def test_a_resume_brings_no_float64_scalar_to_a_device_without_it():
    def step(self, batch, batch_idx):
        self.log("value", batch[0].mean().cpu().double(), **PER_EPOCH)

    expected = fitted(module(training_step=step))
    with simulator.passing_for(_devices.MPS):
        assert fitted(module(training_step=step), resumes=True) == pytest.approx(expected)


def test_a_device_without_float64_logs_a_float64_result():
    metric = EpochMetric(lambda scores: {"mean": scores.double().mean(), "by_class": scores.double().numpy().mean(0)})
    with simulator.passing_for(_devices.MPS):
        found = validated(feeding(metric, lambda z, y, i: (z,)))
    assert found["value/mean"] == pytest.approx(sum(found[f"value/by_class/{index}"] for index in range(4)) / 4)


def bad_third_batch(scores, labels, batch_idx):
    return scores, labels + 9 * (batch_idx == 2)


WAYS_TO_LOG = {
    "update": lambda self, *batch: (self.metric.update(*batch), self.log("value", self.metric)),
    "call": lambda self, *batch: (self.metric(*batch), self.log("value", self.metric)),
    "returned value": lambda self, *batch: self.log("value", self.metric(*batch)),
    "running value": lambda self, *batch: (self.metric.update(*batch), self.log("value", self.metric.compute())),
}


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("way", WAYS_TO_LOG)
def test_no_logger_gets_a_value_from_a_rejected_batch(way, every):
    def step(self, batch, batch_idx):
        WAYS_TO_LOG[way](self, *bad_third_batch(batch[0][:, :4], batch[1], batch_idx))

    trainer = make_trainer(log_every_n_steps=every)
    with pytest.raises(RuntimeError, match="label outside 0 to 3"):
        trainer.fit(module(training_step=step, metric=C.MulticlassF1Score(4)), labelled())
    assert len(trainer.logger["value"]) == 2 // every


def test_no_logger_gets_a_matrix_from_a_rejected_batch():
    trainer = make_trainer(logger=L.pytorch.loggers.CSVLogger("logs"), limit_val_batches=0)
    with pytest.raises(RuntimeError, match="label outside"):
        trainer.fit(feeding(C.MulticlassConfusionMatrix(4), bad_third_batch, on_step=True), labelled())
    assert len({path.stem for path in Path("logs").rglob("*.png")}) == 2


def test_no_monitor_reads_a_value_from_a_rejected_batch():
    class Reader(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            read.append(trainer.callback_metrics["value"])

    read = []
    with pytest.raises(RuntimeError, match="label outside"):
        fitted(feeding(C.MulticlassF1Score(4), bad_third_batch, on_step=True), Reader())
    assert len(read) == 2


def test_no_checkpoint_holds_a_rejected_batch():
    with pytest.raises(RuntimeError, match="label outside"), plugin_warnings():
        fitted(feeding(C.MulticlassF1Score(4), bad_third_batch), OnExceptionCheckpoint("rescue"))
    assert not list(Path("saved").glob("*.ckpt"))
    (rescued,) = Path("rescue").iterdir()
    assert stored_parts(rescued).keys() & {"unfinished_epoch", "monitors"} == {"monitors"}


def test_a_group_out_of_range_is_rejected_with_its_names():
    def step(self, batch, batch_idx):
        self.metric.update(batch[0][:, :4], batch[1], groups=batch[1])
        self.log("value", self.metric)

    model = module(validation_step=step, metric=Grouped(C.MulticlassF1Score(4), ["day", "night"]))
    with pytest.raises(ValueError, match="`groups` has an index outside 0 to 1"):
        validated(model)


@pytest.mark.parametrize("options", [{"log_every_n_steps": 100}, {"logger": False}])
def test_checks_cause_no_sync_in_steps_that_no_logger_records(options):
    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            if batch_idx == 3:
                self.seen = watching.enter_context(simulator.watch())
            if batch_idx == 9:
                watching.close()

    batches = DataLoader([[part.to("sim") for part in batch] for batch in labelled(40)], batch_size=None)
    model = feeding(C.MulticlassF1Score(4), lambda z, y, i: (z, y), on_step=True, logger=None)
    with contextlib.ExitStack() as watching:
        make_trainer(watch := Watch(), limit_val_batches=0, **options).fit(model, batches)
    assert watch.seen.launches and not watch.seen.places()


def test_the_progress_bar_shows_values_once_they_have_arrived():
    class Bar(TQDMProgressBar):
        def get_metrics(self, trainer, model):
            shown.append(trainer.progress_bar_metrics.get("x"))
            return {}

    shown, model = [], module(training_step=lambda self, batch, index: self.log("x", batch.sum(), prog_bar=True))
    batches = DataLoader([batch.to("sim") for batch in values(*range(1, 21))], batch_size=None)
    with simulator.passing_for(_devices.XPU):
        make_trainer(Bar(), enable_progress_bar=True, log_every_n_steps=50).fit(model, batches)
    arrived = [(step, value) for step, value in enumerate(shown[:-1], 1) if value is not None]
    assert shown[0] is None and shown[-1] == 20 and arrived
    assert all(step - 8 < value < step for step, value in arrived)
