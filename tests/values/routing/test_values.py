"""Where each kind of value goes, and what a wrong one gets told."""

import copy
import pickle
from fractions import Fraction
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from support import Bare, Mixed, columns, floats, labelled, make_trainer, module, values
from torchmetrics import classification as C

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin
from lightning_compile_metrics.artifacts import register_type

pytestmark = pytest.mark.usefixtures("either_base")


def validated(value, plugin=True, **options):
    model = module(validation_step=lambda self, batch, index: self.log("x", value, **options))
    return make_trainer(plugin=plugin).validate(model, values(0, 0), verbose=False)[0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([[3.0]]), {"x": 3}),
        (np.float32(3), {"x": 3}),
        (np.array([1, 2]), {"x/0": 1, "x/1": 2}),
        ([1, 2.5], {"x/0": 1, "x/1": 2.5}),
        (torch.tensor([True, False]), {"x/0": 1, "x/1": 0}),
        ({"a": 1.0, "b": {2: torch.tensor([3.0, 4.0])}}, {"x/a": 1, "x/b/2/0": 3, "x/b/2/1": 4}),
        ((torch.tensor(1.0), torch.tensor([2.0, 3.0])), {"x/0": 1, "x/1/0": 2, "x/1/1": 3}),
        ({"n": 1.0, "text": "hello", "matrix": torch.eye(2)}, {"x/n": 1}),
        (torch.arange(101.0), {}),
    ],
)
def test_scalar_names(value, expected):
    assert validated(value) == expected


def test_suffixes_follow_the_whole_name():
    def step(self, batch, batch_idx, dataloader_idx):
        self.recall.update(*batch)
        self.log("recall", self.recall, on_step=True, on_epoch=True)

    trainer = make_trainer()
    data = [columns([0, 1], [0, 1]), columns([0, 0], [0, 1])]
    results = trainer.validate(module(validation_step=step, recall=C.MulticlassRecall(2, average=None)), data)
    assert results[1] == {"recall/0_epoch/dataloader_idx_1": 1, "recall/1_epoch/dataloader_idx_1": 0}
    assert trainer.logger["recall/1_step/dataloader_idx_0"] == [1]


def test_a_monitor_gets_its_entry_of_a_long_vector_also_in_the_file_name():
    model = module(validation_step=lambda self, batch, index: self.log("v", torch.arange(200.0)))
    saver = ModelCheckpoint("saved", "{v/7:.0f}", "v/150", auto_insert_metric_name=False)
    trainer = make_trainer(saver)
    trainer.fit(model, values(0), values(0))
    assert floats(trainer.callback_metrics) == {"v/150": 150, "v/7": 7}
    assert Path(saver.best_model_path).name == "7.ckpt"


def test_class_names_label_per_class_values_and_nothing_else():
    def step(self, batch, batch_idx):
        self.recall.update(*batch)
        self.log_dict({"recall": self.recall, "by_hand": self.recall.compute(), "norms": torch.ones(2)})

    trainer = make_trainer(EarlyStopping("recall/1", mode="max"), plugin={"compile": False, "class_names": ["a", "b"]})
    model = module(validation_step=step, recall=C.MulticlassRecall(2, average=None))
    trainer.fit(model, values(0), columns([0, 0], [0, 1]))
    expected = {"recall/a": 1, "recall/b": 0, "recall/1": 0, "by_hand/a": 1, "by_hand/b": 0, "norms/0": 1, "norms/1": 1}
    assert floats(trainer.callback_metrics) == expected
    assert validated(torch.ones(2), {"compile": False, "class_names": {"x*": ["p", "q"]}}) == {"x/p": 1, "x/q": 1}


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_start",
        "on_train_epoch_start",
        "on_train_batch_start",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_before_zero_grad",
        "on_train_batch_end",
        "on_train_epoch_end",
        "on_validation_start",
        "on_validation_epoch_start",
        "on_validation_batch_start",
        "on_validation_batch_end",
        "on_validation_epoch_end",
    ],
)
@pytest.mark.parametrize("from_callback", [False, True])
def test_every_hook_that_may_log(hook, from_callback):
    metric = C.MulticlassRecall(2, average=None)

    def log(self, *args, **kwargs):
        metric.update(torch.tensor([0, 0]), torch.tensor([0, 1]))
        self.log_dict({"recall": metric, "note": "text"})

    model = module(validation_step=lambda *args: None, **({} if from_callback else {hook: log}))
    trainer = make_trainer(*[type("Logs", (L.Callback,), {hook: log})()] * from_callback)
    trainer.fit(model, values(0, 0), values(0))
    assert set(trainer.logger["recall/0"]) == {1} and set(trainer.logger["recall/1"]) == {0}
    assert {path.read_text() for path in Path().rglob("note/*.txt")} == {"text"}


def test_a_users_own_type():
    class Ratio(Fraction):
        pass

    register_type(Ratio, lambda value: {"above": float(value.numerator), "below": float(value.denominator)})
    assert validated(Ratio(1, 3)) == {"x/above": 1, "x/below": 3}


def test_a_step_value_that_nothing_reads_is_not_computed():
    class Counted(tm.SumMetric):
        def compute(self):
            computed.append(float(self.sum_value))
            return super().compute()

    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.log("total", self.total, on_step=True, on_epoch=True)

    computed, trainer = [], make_trainer(log_every_n_steps=3)
    trainer.fit(module(training_step=step, total=Counted()), values(1, 2, 3, 4, 5, 6, 7))
    assert computed == [3, 6, 7, 28]
    assert floats(trainer.callback_metrics) == {"total": 28, "total_step": 7, "total_epoch": 28}


def test_a_step_value_survives_a_later_change_to_its_input():
    class Own(tm.SumMetric):
        pass

    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.log("total", self.total)
        batch.zero_()

    trainer = make_trainer()
    trainer.fit(module(training_step=step, total=Own()), values(1, 2))
    assert trainer.logger["total"] == [1, 2]


@pytest.mark.parametrize("value", [object(), None, {"deep": {1, 2}}, {"a/b": 1.0, "a": {"b": 2.0}}])
def test_a_value_that_cannot_be_routed(value):
    with pytest.raises(ValueError, match=r"self\.log\('x") as caught:
        validated(value)
    assert len(str(caught.value)) < 300


def test_lightnings_own_checks_cover_routed_values():
    with pytest.raises(MisconfigurationException, match="not useful"):
        validated("text", on_step=False, on_epoch=False)
    with pytest.raises(MisconfigurationException, match="on_fit_start"):
        make_trainer().fit(module(on_fit_start=lambda self: self.log("x", [1.0, 2.0])), values(0))
    with pytest.raises(MisconfigurationException, match="twice"):
        model = module(training_step=lambda self, batch, index: self.log("x", 1.0, prog_bar=index > 1))
        make_trainer().fit(model, values(0, 0, 0))


@pytest.mark.parametrize("kind", ["text", "vector", "matrix metric", "rows"])
def test_without_the_callback_the_error_names_it(kind):
    def step(self, batch, batch_idx):
        self.matrix.update(*batch)
        if kind == "rows":
            self.log_rows("key", {"a": [1]})
        self.log("key", {"text": "a", "vector": torch.ones(2), "matrix metric": self.matrix}[kind])

    with pytest.raises(ValueError, match=r"'key'.*CompileMetricsCallback"):
        make_trainer(plugin=False).validate(
            module(Mixed, validation_step=step, matrix=C.BinaryConfusionMatrix()), columns([1], [1])
        )


def test_without_the_callback_or_a_trainer_the_mixin_is_plain_lightning():
    def step(self, batch, batch_idx):
        self.mean.update(batch)
        self.log_dict({"mean": self.mean, "last": batch.sum()})

    model = module(Mixed, validation_step=step, mean=tm.MeanMetric())
    assert make_trainer(plugin=False).validate(model, values(1, 3)) == [{"mean": 2, "last": 2}]
    with pytest.warns(UserWarning, match="not registered"):
        Mixed().log("x", 1.0)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="first"):
        type("Model", (Bare, CompileMetricsMixin), {})


@pytest.mark.parametrize(
    "argument",
    [
        {"compile": 3},
        {"compile": [""]},
        {"compile_kwargs": "fast"},
        {"compile_kwargs": {"mood": "good"}},
        {"compile_optimizer": "yes"},
        {"max_recompiles": -1},
        {"class_names": "a, b"},
        {"class_names": ["a", "a"]},
        {"artifacts_every_n_epochs": 0},
    ],
)
def test_a_wrong_argument_is_named(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        CompileMetricsCallback(**argument)


class Picklable(Mixed):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.metrics(logits, batch[1])
        self.log_dict(self.metrics)
        if batch_idx == self.fails_at:
            raise OSError("on purpose")
        return logits.square().mean()


@pytest.mark.parametrize("fails_at", [None, 2])
def test_everything_is_plain_again_afterwards(fails_at):
    def attributes():
        return [
            {name: type(value) for name, value in vars(part).items() if callable(value)} for part in model.modules()
        ]

    model = Picklable(metrics=tm.MetricCollection([C.MulticlassF1Score(4), C.MulticlassAUROC(4)]), fails_at=fails_at)
    before = attributes()
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": "eager"}, "compile_optimizer": True})
    try:
        trainer.fit(model, labelled())
    except OSError:
        assert fails_at
    assert attributes() == before and "step" not in vars(trainer.optimizers[0])
    assert not any(metric.update_called for metric in model.metrics.values())
    assert pickle.loads(pickle.dumps(trainer.callbacks[0])).compile_report["net"].graphs >= 1


def test_copies_made_during_a_run_hold_nothing_of_it():
    class Copies(L.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            assert b"lightning_compile_metrics." not in pickle.dumps((model.net, model.metrics))
            twin = copy.deepcopy(model)
            twin.metrics.reset()
            counts.append((model.metrics["acc"].update_count, twin.metrics["acc"].update_count))

    counts, model = [], Picklable(metrics=tm.MetricCollection({"acc": C.MulticlassAccuracy(4)}), fails_at=None)
    make_trainer(Copies(), plugin={"compile_kwargs": {"backend": "eager"}}).fit(model, labelled(8))
    assert counts == [(1, 0), (2, 0)]


def test_enable_graph_keeps_a_step_value_differentiable():
    def step(self, batch, batch_idx):
        self.log("penalty", 2 * next(self.parameters()).sum(), enable_graph=True)
        (gradient,) = torch.autograd.grad(self.trainer.callback_metrics["penalty"], next(self.parameters()))
        seen.extend(gradient.unique().tolist())

    seen = []
    make_trainer().fit(module(training_step=step), values(0, 0))
    assert seen == [2, 2]
