"""What a user's own metric, and the code around any metric, can rely on."""

import collections
import contextlib
import copy
import pickle

import kinds
import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import r2_score
from support import Bare, columns, distributed, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

SCORES, LABELS = torch.tensor([0.1, 0.9, 0.4, 0.3, 0.8, 0.6, 0.2]), torch.tensor([0, 1, 1, 0, 0, 1, 1])
ERRORS = (SCORES - LABELS).abs().numpy()


def loader(start=0, stop=7, batch_size=2):
    return columns(SCORES[start:stop], LABELS[start:stop], batch_size=batch_size)


def validated(model, loaders, **options):
    results = make_trainer(**options).validate(model, loaders, verbose=False)
    return {name: value for result in results for name, value in result.items()}


def updates_and_logs(self, batch, batch_idx, dataloader_idx=0):
    self.metric.update(*batch)
    self.log("value", self.metric)


@pytest.mark.parametrize("calls", ["update", "forward"])
@pytest.mark.parametrize(
    "kind", ["counter", "listed", "slotted", "binned", "buffered", "per_class", "written", "changes_input"]
)
def test_each_batch_counts_once_in_its_step_its_dataloader_and_the_users_own_result(kind, calls):
    def step(self, batch, batch_idx, dataloader_idx):
        getattr(self.metric, calls)(*batch)
        self.log("value", self.metric, on_step=True, on_epoch=True)

    def end(self):
        self.log("pooled", self.metric.compute())

    model = module(validation_step=step, on_validation_epoch_end=end, metric=kinds.KINDS[kind].make())
    trainer = make_trainer()
    with plugin_warnings() as said:
        trainer.validate(model, [loader(0, 3), loader(3, 7)], verbose=False)
    assert not said
    assert trainer.logger["value_step/dataloader_idx_1"] == pytest.approx([ERRORS[3:5].mean(), ERRORS[5:].mean()])
    assert trainer.logger["value_epoch/dataloader_idx_0"] == pytest.approx([ERRORS[:3].mean()])
    assert trainer.logger["value_epoch/dataloader_idx_1"] == pytest.approx([ERRORS[3:].mean()])
    assert trainer.callback_metrics["pooled"] == pytest.approx(ERRORS.mean())


SEEN = collections.Counter()


def count_globally():
    SEEN["batches"] += 1


def reaching_outside(way):
    """A metric, and a function that says how many updates it has reported."""
    total, reports = torch.zeros(()), []
    SEEN.clear()

    class Reporting(kinds.Sums):
        seconds = 0.0

        def update(self, preds, target):
            super().update(preds, target)
            self.report()

        def by_function(self):
            count_globally()

        def by_tensor(self):
            total.add_(1)

        def by_class(self):
            Reporting.seconds += 1.0

    metric = Reporting()
    if way == "by_closure":
        metric.report = lambda: reports.append(1)
    else:
        Reporting.report = getattr(Reporting, way)
    return metric, lambda: SEEN["batches"] + total + Reporting.seconds + len(reports)


@pytest.mark.parametrize("way", ["by_function", "by_tensor", "by_class", "by_closure"])
def test_an_update_that_reaches_outside_its_metric_is_made_once(way):
    metric, reported = reaching_outside(way)
    found = validated(module(validation_step=updates_and_logs, metric=metric), [loader(0, 3), loader(3, 7)])
    assert reported() == 4
    assert list(found.values()) == pytest.approx([ERRORS[:3].mean(), ERRORS[3:].mean()])


def test_an_update_changes_the_users_tensor_once():
    def step(self, batch, batch_idx, dataloader_idx):
        self.metric.update(*batch)
        self.log("value", self.metric, on_step=True, on_epoch=True)
        self.seen += batch[0].tolist()

    validated(model := module(validation_step=step, metric=kinds.ChangesInput(), seen=[]), [loader(0, 3), loader(3)])
    assert model.seen == pytest.approx(ERRORS.tolist())


@pytest.mark.parametrize("stages", ["dataloaders", "training"])
def test_a_metric_that_cannot_be_copied_gets_a_warning_where_it_is_shared(stages):
    def end(self):
        self.log("value", self.metric.compute())
        self.metric.reset()

    metric = kinds.Evaluated(kinds.InDatabase())
    with plugin_warnings() as said:
        if stages == "dataloaders":
            validated(module(validation_step=updates_and_logs, metric=metric), [loader(0, 3), loader(3)])
        else:
            step = {"training_step": lambda self, batch, _: self.metric.update(*batch)}
            model = module(**step, validation_step=step["training_step"], on_validation_epoch_end=end, metric=metric)
            make_trainer().fit(model, loader(0, 3), loader(3))
    assert len(said) == 1 and "'value'" in said[0] and "its own metric object" in said[0]


def test_a_metric_that_cannot_be_copied_is_exact_where_it_is_not_shared():
    model = module(validation_step=updates_and_logs, metric=kinds.Evaluated(kinds.InDatabase()))
    with plugin_warnings() as said:
        assert validated(model, loader()) == {"value": pytest.approx(ERRORS.mean())}
    assert not said


@pytest.mark.parametrize("kind", ["counter", "slotted", "database"])
def test_samples_outside_the_states_get_a_warning_with_the_key_on_two_ranks(kind):
    def work(rank, ddp):
        model = module(
            validation_step=lambda self, batch, _: self.metric.update(*batch),
            on_validation_epoch_end=lambda self: self.log("error", self.metric.compute()),
            metric=kinds.KINDS[kind].make(),
        )
        with plugin_warnings() as said:
            validated(model, loader(0, 6), **ddp)
        return said

    (text,), _ = distributed(2, work)
    assert "'error'" in text and "add_state" in text


@pytest.mark.parametrize("make", [tm.R2Score, lambda: tm.MinMaxMetric(tm.R2Score()), lambda: tm.R2Score() * 1])
@pytest.mark.parametrize("fast", [True, False])
def test_a_buffer_may_be_reused_after_update(make, fast):
    def step(self, batch, batch_idx):
        for half in batch[0].view(2, -1):
            self.metric.update(self.buffer.copy_(half), torch.tensor([0.0, 1.0, 3.0]))
        self.buffer.fill_(99)
        self.log("r2", self.metric, on_step=True, on_epoch=True)

    data = torch.rand(12) * 3
    trainer = make_trainer(plugin={"compile": False, "fast_metrics": fast})
    trainer.fit(module(training_step=step, metric=make(), buffer=torch.zeros(3)), columns(data, batch_size=6))
    key = "r2/raw" if isinstance(make(), tm.MinMaxMetric) else "r2"
    assert trainer.logger[f"{key}_step"] == pytest.approx(
        [r2_score([0, 1, 3] * 2, own) for own in data.view(2, 6)], abs=1e-5
    )
    assert trainer.logger[f"{key}_epoch"] == pytest.approx([r2_score([0, 1, 3] * 4, data)], abs=1e-5)


@pytest.mark.parametrize("calls", ["update", "forward"])
def test_members_of_a_collection_see_the_input_as_the_earlier_ones_left_it(calls):
    class Flips(kinds.Sums):
        full_state_update = False

        def update(self, preds, target):
            super().update(preds.neg_().add_(1), target)

    def step(self, batch, batch_idx):
        getattr(self.metrics, calls)(*batch)
        self.log_dict(self.metrics)

    def found(base, plugin):
        members = {"a": C.BinaryRecall(), "b": tm.MeanSquaredError(), "c": Flips(), "d": C.BinaryPrecision()}
        metrics = tm.MetricCollection(
            members | {"e": tm.MeanSquaredError(), "f": C.BinaryAUROC()}, compute_groups=False
        )
        return validated(module(base, validation_step=step, metrics=metrics), loader(batch_size=4), plugin=plugin)

    assert found(Bare, True) == pytest.approx(found(Bare, False))


@pytest.mark.parametrize("make", [tm.SumMetric, tm.MaxMetric, lambda: tm.MinMaxMetric(tm.SumMetric())])
def test_a_change_to_a_result_does_not_reach_the_logged_value(make):
    def scale(result):
        for part in result.values() if isinstance(result, dict) else [result]:
            part *= 100

    def step(self, batch, batch_idx):
        self.metric(batch)
        self.log("value", self.metric, on_step=True, on_epoch=True)
        scale(self.metric.compute())

    def end(self):
        scale(self.metric.compute())

    trainer = make_trainer()
    trainer.fit(module(training_step=step, on_train_epoch_end=end, metric=make()), values(0, 3))
    key = "value/raw" if isinstance(make(), tm.MinMaxMetric) else "value"
    assert (trainer.logger[f"{key}_step"], trainer.logger[f"{key}_epoch"]) == ([0, 3], [3])


@pytest.mark.parametrize("way", ["by_batch", "in_one_step", "log_dict", "in_a_hook"])
def test_two_metrics_under_one_key_are_refused(way):
    def step(self, batch, batch_idx):
        for metric in self.both:
            metric.update(batch)
        for metric in {"by_batch": [self.both[batch_idx]], "in_a_hook": []}.get(way, self.both):
            self.log_dict({"total": metric}) if way == "log_dict" else self.log("total", metric)

    def end(self):
        for metric in self.both:
            self.log("total", metric)

    model = module(validation_step=step, on_validation_epoch_end=end, both=[tm.SumMetric(), tm.MaxMetric()])
    with pytest.raises(ValueError, match=r"'total'.*two different metric objects"):
        validated(model, values(1, 2))


BAD_BATCHES = {
    "label": (lambda: C.MulticlassAccuracy(2), lambda p, y: (p.round().long(), y), lambda p, y: (p, y + 5)),
    "shape": (tm.MeanSquaredError, lambda p, y: (p, y), lambda p, y: (p, y[:1])),
    "curve": (C.BinaryAveragePrecision, lambda p, y: (p, y), lambda p, y: (p, y - 3)),
    "binned": (lambda: C.BinaryAUROC(thresholds=5), lambda p, y: (p, y), lambda p, y: (p, y + 2)),
    "matrix": (C.BinaryJaccardIndex, lambda p, y: (p, y), lambda p, y: (p, y + 2)),
    "nan": (lambda: tm.MeanMetric("error"), lambda p, y: (p,), lambda p: (p * torch.nan,)),
    "own": (kinds.Sums, lambda p, y: (p, y), lambda p, y: (p, y.repeat(3))),
}


@pytest.mark.parametrize("calls", ["update", "forward"])
@pytest.mark.parametrize("fault", BAD_BATCHES)
def test_a_bad_batch_is_refused_at_once_and_the_user_may_skip_it(fault, calls):
    make, arguments, spoiled = BAD_BATCHES[fault]

    def step(self, batch, batch_idx, dataloader_idx):
        if batch_idx == 1:
            with pytest.raises((RuntimeError, ValueError)):
                getattr(self.metric, calls)(*spoiled(*arguments(*batch)))
        else:
            getattr(self.metric, calls)(*arguments(*batch))
        self.log("value", self.metric)

    (reference := make()).update(*arguments(SCORES[kept := [0, 1, 4, 5]], LABELS[kept]))
    found = validated(module(validation_step=step, metric=make()), [loader(0, 6), loader(0, 6)])
    assert list(found.values()) == pytest.approx([float(reference.compute())] * 2)


@pytest.mark.parametrize("kind", ["grouped", "grouped_own", "function"])
def test_the_plugins_own_metrics_refuse_a_bad_batch_at_once_too(kind):
    def step(self, batch, batch_idx):
        with pytest.raises(ValueError) if batch_idx == 1 else contextlib.nullcontext():
            if kind == "function":
                self.metric.update(batch[0], "no tensor" if batch_idx == 1 else batch[1])
            else:
                self.metric.update(*batch, groups=[0, 7 if batch_idx == 1 else 0])
        self.log("value", self.metric)

    found = validated(module(validation_step=step, metric=kinds.KINDS[kind].make()), loader(0, 6))
    assert found.get("value/all", found.get("value")) == pytest.approx(0.75 if kind == "grouped" else 0.1)


@pytest.mark.parametrize("make", [tm.MeanSquaredError, tm.MeanMetric, tm.R2Score, kinds.PromisedSums])
def test_wide_sums_are_nowhere_to_be_seen(make):
    def step(self, batch, batch_idx):
        metric = self.metric
        metric.update(*batch)
        twins = [metric.clone(), copy.deepcopy(self.metric), pickle.loads(pickle.dumps(metric))]
        self.seen.append([{name: getattr(metric, name).clone() for name in metric.metric_state}])
        self.seen[-1] += [copy.deepcopy(self.state_dict()), metric.compute(), *(own.metric_state for own in twins)]
        twins[0].update(*batch)
        self.seen[-1].append(twins[0].compute())

    def seen(plugin):
        (metric := make()).persistent(True)
        validated(model := module(Bare, validation_step=step, metric=metric, seen=[]), loader(0, 6), plugin=plugin)
        return [model.seen, metric.metric_state]

    torch.testing.assert_close(seen(True), seen(False))


@pytest.mark.parametrize("make", [tm.MeanSquaredError, tm.R2Score, kinds.PromisedSums])
def test_a_shallow_copy_is_a_metric_of_its_own(make):
    def step(self, batch, batch_idx):
        self.metric.update(*batch)
        twin = copy.copy(self.metric)
        twin.reset()
        self.seen += [twin(batch[0] + 1, batch[1]), twin.compute()]
        self.log("value", self.metric)

    def seen(plugin):
        model = module(Bare, validation_step=step, metric=make(), seen=[])
        return validated(model, loader(0, 6), plugin=plugin), model.seen

    torch.testing.assert_close(seen(True), seen(False))


@pytest.mark.parametrize("reduction", ["cat", None])
def test_a_list_joined_with_torch_cat_works_on_three_ranks(reduction):
    def end(self):
        self.log("computed", self.metric.compute())

    def work(rank, ddp):
        metric = kinds.Joined(reduction=reduction)
        return validated(
            module(validation_step=updates_and_logs, on_validation_epoch_end=end, metric=metric), loader(), **ddp
        )

    assert distributed(3, work) == [pytest.approx(dict.fromkeys(["value", "computed"], np.median(ERRORS)))] * 3


def test_an_own_float32_sum_that_no_longer_counts_gets_a_warning():
    with plugin_warnings() as said:
        validated(module(validation_step=updates_and_logs, metric=kinds.Sums()), columns([2.0**24, 1.0], [0, 0]))
    assert len(said) == 1 and "'value'" in said[0] and "'total'" in said[0]
