"""An epoch value covers its own stage, dataloader and epoch, and the user's own calls keep working."""

import pytest
import torch
import torchmetrics as tm
from support import columns, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric

pytestmark = pytest.mark.usefixtures("either_base")


class Undeclared(tm.Metric):
    """A mean whose author gave no thought to ranks or merging."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0))
        self.add_state("count", torch.tensor(0))

    def update(self, batch):
        self.total += batch.sum()
        self.count += len(batch)

    def compute(self):
        return self.total / self.count


class Unregistered(tm.Metric):
    def __init__(self):
        super().__init__()
        self.seen = []

    def update(self, batch):
        self.seen += batch.tolist()

    def compute(self):
        return torch.tensor(self.seen).mean()

    def reset(self):
        super().reset()
        self.seen = []


class Nested(tm.Metric):
    def __init__(self):
        super().__init__()
        self.inner = tm.SumMetric()
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, batch):
        self.inner.update(batch)
        self.count += len(batch)

    def compute(self):
        return self.inner.compute() / self.count


MEANS = {
    "stock": tm.MeanMetric,
    "undeclared": Undeclared,
    "unregistered": Unregistered,
    "nested": Nested,
    "arithmetic": lambda: tm.MeanMetric() * 2 - tm.MeanMetric(),
    "running": lambda: tm.wrappers.Running(tm.MeanMetric(), 9),
    "epoch": lambda: EpochMetric(torch.mean),
}


@pytest.mark.parametrize("kind", MEANS)
@pytest.mark.parametrize("calls", ["update", "forward"])
def test_one_object_in_a_plain_list_serves_every_stage(kind, calls):
    def step(key, **options):
        def hook(self, batch, batch_idx, dataloader_idx=0):
            (self.kept[0].update if calls == "update" else self.kept[0])(batch)
            self.log(key, self.kept[0], on_epoch=True, **options)

        return hook

    def at_end(self):
        self.log("pooled", self.kept[0])
        self.log("by_hand", self.kept[0].compute())

    steps = {"training_step": step("train", on_step=True), "validation_step": step("val")}
    model = module(kept=[MEANS[kind]()], on_validation_epoch_end=at_end, **steps)
    trainer = make_trainer(max_epochs=2, val_check_interval=2, num_sanity_val_steps=1)
    trainer.fit(model, values(1, 2, 4, 5), [values(10, 20), values(60)])
    log = trainer.logger
    assert log["train_epoch"] == [3, 3] and log["train_step"] == [1, 2, 4, 5] * 2
    assert (log["val/dataloader_idx_0"], log["val/dataloader_idx_1"]) == ([15] * 4, [60] * 4)
    assert log["pooled"] == log["by_hand"] == [30] * 4


def feed(self, batch, batch_idx, dataloader_idx=0):
    self.metric.update(batch)


def fit(metric, options=None, **hooks):
    trainer = make_trainer(**{"max_epochs": 2, "num_sanity_val_steps": 1, **(options or {})})
    trainer.fit(model := module(metric=metric, **hooks), values(1, 3), values(10, 20))
    return trainer.logger, model


def logs(key, by_hand=False, resets=False):
    def hook(self):
        self.log(key, self.metric.compute() if by_hand else self.metric)
        if resets:
            self.metric.reset()

    return hook


@pytest.mark.parametrize(("by_hand", "resets"), [(False, False), (False, True), (True, True)])
def test_a_shared_metric_that_only_epoch_end_hooks_log(by_hand, resets):
    ends = {
        "on_train_epoch_end": logs("train", by_hand, resets),
        "on_validation_epoch_end": logs("val", by_hand, resets),
    }
    log, _ = fit(tm.MeanMetric(), training_step=feed, validation_step=feed, **ends)
    assert (log["train"], log["val"]) == ([2, 2], [15, 15])


def test_a_shared_metric_that_the_user_resets_at_the_start_of_each_stage():
    starts = dict.fromkeys(["on_train_epoch_start", "on_validation_epoch_start"], lambda self: self.metric.reset())
    ends = {"on_train_epoch_end": logs("train", by_hand=True), "on_validation_epoch_end": logs("val", by_hand=True)}
    log, _ = fit(tm.SumMetric(), training_step=feed, validation_step=feed, **starts, **ends)
    assert (log["train"], log["val"]) == ([4, 4], [30, 30])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_hook_may_log_what_another_stage_has_updated(by_hand):
    hook = logs("x", by_hand, resets=by_hand)
    assert fit(tm.SumMetric(), validation_step=feed, on_train_epoch_end=hook)[0]["x"] == [30, 30]
    idle, no_sanity = (lambda *args: None), {"num_sanity_val_steps": 0}
    log, _ = fit(tm.SumMetric(), no_sanity, training_step=feed, validation_step=idle, on_validation_epoch_end=hook)
    assert log["x"] == [4, 4]


def test_a_metric_that_is_never_logged_keeps_counting_but_not_the_sanity_check():
    _, model = fit(tm.SumMetric(), training_step=feed, validation_step=feed)
    assert model.metric.compute() == 2 * (4 + 30)


def test_a_metric_that_is_logged_in_some_epochs_only():
    def sometimes(self):
        if self.current_epoch:
            self.log("x", self.metric)

    assert fit(tm.SumMetric(), validation_step=feed, on_validation_epoch_end=sometimes)[0]["x"] == [30]


def test_samples_from_before_the_run_do_not_count_but_those_from_setup_do():
    used = tm.SumMetric()
    used.update(1000)
    hooks = {"validation_step": feed, "on_validation_epoch_end": logs("x")}
    assert make_trainer().validate(module(metric=used, **hooks), values(1)) == [{"x": 1}]
    primed = module(metric=tm.SumMetric(), setup=lambda self, stage: self.metric.update(5), **hooks)
    assert make_trainer().validate(primed, values(1)) == [{"x": 6}]


def test_a_metric_made_during_the_epoch():
    def step(self, batch, batch_idx):
        if batch_idx == 0:
            self.metric = tm.SumMetric()
        self.metric.update(batch)
        self.log("x", self.metric)

    assert fit(None, validation_step=step)[0]["x"] == [30, 30]


@pytest.mark.parametrize("calls", ["update", "forward"])
def test_min_max_sees_whole_epochs_of_one_dataloader_each(calls):
    def step(self, batch, batch_idx, dataloader_idx):
        getattr(self.metric, calls)(batch + 100 * self.trainer.sanity_checking - self.current_epoch)
        self.log("m", self.metric)

    trainer = make_trainer(max_epochs=2, num_sanity_val_steps=1)
    model = module(validation_step=step, metric=tm.MinMaxMetric(tm.MeanMetric()))
    trainer.fit(model, values(0), [values(1, 3), values(10, 20)])
    assert trainer.logger["m/raw/dataloader_idx_0"] == [2, 1]
    assert trainer.logger["m/max/dataloader_idx_1"] == [15, 15] and trainer.logger["m/min/dataloader_idx_1"] == [15, 14]


def test_a_metric_whose_forward_is_the_loss_keeps_its_gradient():
    class Model(type(module())):
        def training_step(self, batch, batch_idx):
            return self.error(self.net(batch[0]), batch[1])

    weights = []
    for plugin in (True, False):
        make_trainer(plugin=plugin).fit(
            model := Model(error=tm.MeanSquaredError()), columns(torch.ones(8, 5), torch.ones(8, 4))
        )
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


def update_and_log(self, batch, batch_idx):
    self.metric.update(*batch)
    self.log("x", self.metric)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_true_half_precision(fast, precision):
    trainer = make_trainer(precision=precision, plugin={"compile": False, "fast_metrics": fast})
    data = columns(torch.full((3000,), 300.0), torch.arange(3000) % 2 * 2.0, batch_size=100)
    (result,) = trainer.validate(module(validation_step=update_and_log, metric=tm.MeanSquaredError()), data)
    assert result["x"] == pytest.approx((300**2 + 298**2) / 2)


def test_thresholds_are_not_rounded_to_half_precision():
    model = module(validation_step=update_and_log, metric=C.BinaryAUROC(thresholds=[0.5001]))
    make_trainer(precision="bf16-true").validate(model, columns([0.5, 0.75], [0, 1]))
    assert model.metric.thresholds.item() == pytest.approx(0.5001, abs=1e-6)


@pytest.mark.parametrize("fast", [True, False])
def test_counts_stay_exact_past_float32(fast):
    model = module(validation_step=update_and_log, metric=tm.SumMetric())
    data = columns([2.0**24, 1, 1, 1], batch_size=1)
    assert make_trainer(plugin={"compile": False, "fast_metrics": fast}).validate(model, data) == [{"x": 2**24 + 3}]
    assert model.metric.sum_value.dtype == torch.float32


@pytest.mark.parametrize("fast", [True, False])
def test_stored_predictions_own_their_memory(fast):
    def step(self, batch, batch_idx):
        wide = self.net(torch.ones(50, 5)).sigmoid()
        self.metric(wide[:2, 0], torch.tensor([0, 1]))
        stored.extend(self.metric.preds)

    stored = []
    make_trainer(plugin={"compile": False, "fast_metrics": fast}).fit(
        module(training_step=step, metric=C.BinaryAUROC()), values(0)
    )
    assert [(tensor.untyped_storage().nbytes(), tensor.requires_grad) for tensor in stored] == [(8, False)]


@pytest.mark.parametrize(
    ("scores", "count"), [([0.2, 0.9, -1.0, 3.0], 1), ([0.2, 0.9, 0.1, 0.8], 0), ([2.0, 0.9, -1, 3], 0)]
)
def test_guessing_both_logits_and_probabilities_warns_once(scores, count):
    model = module(validation_step=update_and_log, metric=C.BinaryAccuracy())
    with plugin_warnings() as said:
        make_trainer(max_epochs=2).fit(model, values(0), columns(scores, [0, 1, 0, 1], batch_size=2))
    assert len(said) == count and all("'x'" in text and "logits" in text for text in said)


@pytest.mark.parametrize(
    ("fn", "batch", "words"),
    [
        (torch.dot, lambda index: (torch.ones(2), torch.ones(3)), "lengths"),
        (torch.sum, lambda index: (torch.ones(2, 1 + index),), "shapes"),
        (lambda x: 1 // 0, lambda index: (torch.ones(2),), "ZeroDivisionError"),
    ],
)
def test_epoch_metric_errors_name_the_key(fn, batch, words):
    def step(self, _, batch_idx):
        update_and_log(self, batch(batch_idx), batch_idx)

    with pytest.raises(ValueError, match=f"'x'.*{words}"):
        make_trainer().validate(module(validation_step=step, metric=EpochMetric(fn)), values(0, 0))


def test_epoch_metric_is_called_once_and_may_fail_in_the_sanity_check():
    def needs_two(batch):
        calls.append(batch.tolist())
        return {"second": batch[1].item(), "both": batch.numpy()}

    calls = []
    with plugin_warnings() as said:
        log, _ = fit(EpochMetric(needs_two), {"max_epochs": 1}, validation_step=feed, on_validation_epoch_end=logs("x"))
    assert calls == [[10], [10, 20]] and (log["x/second"], log["x/both/0"]) == ([20], [10])
    assert len(said) == 1 and "sanity" in said[0]


@pytest.mark.parametrize("second_hook", ["on_validation_epoch_end", "on_train_epoch_end"])
def test_a_shared_metric_that_the_user_keeps_apart_by_hand(second_hook):
    hooks = {"on_validation_epoch_start": logs("train", True, True), second_hook: logs("val", True, True)}
    log, _ = fit(tm.SumMetric(), {"num_sanity_val_steps": 0}, training_step=feed, validation_step=feed, **hooks)
    assert (log["train"], log["val"]) == ([4, 4], [30, 30])


def test_validation_may_log_a_training_metric_without_wiping_it():
    def train(self, batch, batch_idx):
        self.metric.update(batch)
        self.log("train", self.metric, on_step=False, on_epoch=True)

    hooks = {"training_step": train, "validation_step": lambda self, *args: self.log("so_far", self.metric)}
    log, _ = fit(tm.SumMetric(), {"val_check_interval": 1, "num_sanity_val_steps": 0}, **hooks)
    assert (log["train"], log["so_far"]) == ([4, 4], [1, 4, 1, 4])


@pytest.mark.filterwarnings("ignore:.*was called before the ``update``")
def test_state_that_changes_by_other_ways_than_update():
    class Own(Undeclared):
        def add(self, batch):
            self.total, self.count = self.total + batch.sum(), self.count + 1

        def compute(self, scale=1):
            return super().compute() * scale

    def step(self, batch, batch_idx):
        self.own.add(batch)
        self.log("own", self.own)
        self.metric.update(batch)

    def at_end(self):
        self.merged.merge_state(self.metric)
        self.log_dict({"merged": self.merged, "scaled": Own.compute(self.own, 2)})

    metrics = {"own": Own(), "metric": tm.SumMetric(), "merged": tm.SumMetric()}
    model = module(validation_step=step, on_validation_epoch_end=at_end, **metrics)
    assert make_trainer().validate(model, values(1, 3)) == [{"own": 2, "merged": 4, "scaled": 4}]


def test_an_update_in_the_training_epochs_end_hook_counts():
    def step(self, batch, batch_idx):
        self.metric.update(batch)
        self.log("x", self.metric, on_step=False, on_epoch=True)

    log, _ = fit(tm.SumMetric(), training_step=step, on_train_epoch_end=lambda self: self.metric.update(100))
    assert log["x"] == [104, 104]


def test_a_metric_that_a_wrapper_also_holds_returns_its_own_value():
    inner, returned = tm.SumMetric(), []
    fit(inner, best=tm.MinMaxMetric(inner), training_step=lambda self, batch, index: returned.append(inner(batch)))
    assert returned == [1, 3, 1, 3]


def test_the_users_reset_in_the_sanity_check_clears_older_samples_too():
    used = tm.SumMetric()
    used.update(1000)
    assert fit(used, validation_step=feed, on_validation_epoch_end=logs("x", True, True))[0]["x"] == [30, 30]


def test_wide_sums_do_not_change_a_batchs_value():
    def step(self, batch, batch_idx):
        self.log("x", self.metric(*batch))

    data, rows = columns(torch.rand(5), torch.rand(5), batch_size=1), []
    for plugin in (True, False):
        (trainer := make_trainer(plugin=plugin)).fit(module(training_step=step, metric=tm.ExplainedVariance()), data)
        rows.append(trainer.logger["x"])
    assert rows[0] == rows[1]


def test_a_metric_tracker_keeps_its_history():
    start = {"on_validation_epoch_start": lambda self: self.metric.increment()}
    _, model = fit(
        tm.MetricTracker(tm.SumMetric(), True), validation_step=feed, on_validation_epoch_end=logs("x", True), **start
    )
    torch.testing.assert_close(model.metric.compute_all(), torch.tensor([10.0, 30, 30]))
