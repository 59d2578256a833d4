"""A run holds on to nothing that it no longer needs, and its work does not grow with what lies beside the metrics."""

import functools
import gc
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
import torchmetrics as tm
from support import PACKAGE, Bare, columns, make_trainer, module, values
from torchmetrics import classification as C

METHODS = (types.FunctionType, functools.partial)


def feed(self, batch, batch_idx):
    self.metric.update(batch)
    self.log("x", self.metric, on_step=False, on_epoch=True)


@pytest.mark.parametrize("fails_too", [L.Callback, L.LightningDataModule])
@pytest.mark.parametrize("hook", ["setup", "on_train_batch_end", "on_train_epoch_end", "teardown"])
def test_everything_is_plain_again_when_an_exception_hook_fails_too(hook, fails_too):
    def fail(self, *args, **kwargs):
        raise OSError("on purpose")

    def names():
        parts = (model, model.metric, L.LightningModule, tm.Metric, trainer.strategy, other)
        return [{name for name, value in vars(part).items() if isinstance(value, METHODS)} for part in parts]

    model = module(training_step=feed, metric=tm.SumMetric(), **{hook: fail})
    other = type("Other", (fails_too,), {"on_exception": fail, "train_dataloader": lambda self: values(1, 2)})()
    trainer = make_trainer(*[other] * (fails_too is L.Callback))
    before = names()
    with pytest.raises(OSError, match="on purpose"):
        trainer.fit(model, values(1, 2) if fails_too is L.Callback else other)
    assert names() == before and not model.metric.update_called


@pytest.mark.parametrize("logs", [False, True])
def test_metrics_that_are_made_anew_each_epoch_are_freed(logs):
    def start(self):
        self.metrics = tm.MetricCollection([C.BinaryAUROC()])
        made.append(weakref.ref(self.metrics["BinaryAUROC"]))

    def step(self, batch, batch_idx):
        self.metrics.update(*batch)
        self.log_dict(self.metrics if logs else {})

    def end(self):
        gc.collect()
        alive.extend(metric() is not None for metric in made)

    made, alive = [], []
    model = module(on_validation_epoch_start=start, validation_step=step, on_train_end=end)
    make_trainer(max_epochs=5).fit(model, values(0), columns([0.2, 0.7], [0, 1]))
    assert alive == [False] * 4 + [True]


def own_calls(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE))

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


class Row:
    def __init__(self, index):
        self.tokens = [[index] * 4] * 4


@pytest.mark.parametrize(
    "holder", [lambda n: [{"ids": [i] * 8} for i in range(n)], lambda n: {i: Row(i) for i in range(n)}]
)
def test_data_beside_the_metrics_is_not_searched(holder):
    def calls(rows):
        model = module(validation_step=feed, metric=tm.SumMetric(), rows=holder(rows))
        return own_calls(lambda: make_trainer().validate(model, values(1)))

    calls(20)
    assert calls(3000) == calls(300)


def test_the_work_grows_in_proportion_to_metrics_that_are_made_per_group():
    def step(self, batch, batch_idx):
        self.groups.setdefault(batch_idx, tm.SumMetric()).update(batch)
        self.log(f"group{batch_idx}", self.groups[batch_idx])

    def validate(groups):
        (result,) = make_trainer().validate(
            module(validation_step=step, groups={}), values(*range(groups)), verbose=False
        )
        assert result == {f"group{index}": index for index in range(groups)}

    assert own_calls(lambda: validate(80)) < 5 * own_calls(lambda: validate(20))


def test_an_epochs_work_does_not_grow_with_a_trackers_history():
    def fit(epochs):
        hooks = {"on_validation_epoch_start": lambda self: self.history.increment()}
        step = lambda self, batch, index: self.history.update(batch * self.current_epoch)  # noqa: E731
        model = module(validation_step=step, history=tm.MetricTracker(tm.MeanMetric(), True), **hooks)
        make_trainer(max_epochs=epochs).fit(model, values(0), values(1))
        assert model.history.compute_all().tolist() == list(range(epochs))

    assert own_calls(lambda: fit(24)) < 4.2 * own_calls(lambda: fit(6))


def test_metrics_may_swap_places():
    def swap(self):
        self.metric, self.other = self.other, self.metric

    trainer = make_trainer(max_epochs=3)
    trainer.fit(
        module(training_step=feed, on_train_epoch_start=swap, metric=tm.SumMetric(), other=tm.MaxMetric()), values(1, 2)
    )
    assert trainer.logger["x"] == [2, 3, 2]


def test_a_trainer_that_ends_leaves_one_in_another_thread_alone():
    first_runs, second_runs = threading.Event(), threading.Event()

    def wait(self, batch, batch_idx):
        first_runs.set()
        assert second_runs.wait(60)

    def step(self, batch, batch_idx):
        self.metric.update(torch.eye(3), torch.arange(3))
        second_runs.set()
        first.result(60)
        self.log("hits", self.metric.tp)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(make_trainer().validate, module(Bare, validation_step=wait), values(0), verbose=False)
        assert first_runs.wait(60)
        model = module(Bare, validation_step=step, metric=C.MulticlassRecall(3))
        assert make_trainer().validate(model, values(0)) == [{f"hits/{index}": 1 for index in range(3)}]


def test_a_changed_update_of_an_untested_torchmetrics_is_the_one_that_counts(monkeypatch):
    stock = tm.SumMetric.update
    monkeypatch.setattr(tm, "__version__", "7.0.0")
    monkeypatch.setattr(tm.SumMetric, "update", lambda self, value: stock(self, 2 * value))
    assert make_trainer().validate(module(validation_step=feed, metric=tm.SumMetric()), values(1, 2, 4)) == [{"x": 14}]
