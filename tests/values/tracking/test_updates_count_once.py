"""An update counts as it was when it was made, in every row, and leaves the trace of one run."""

import functools
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torchmetrics as tm
from support import Bare, make_trainer, module, plugin_warnings, values
from torch import nn


class Mean(tm.Metric):
    """The mean of what `self.prepare` makes of the input. It only adds to its states."""

    def __init__(self, prepare=nn.Identity(), **attributes):  # noqa: B008
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")
        self.prepare = prepare
        for name, value in attributes.items():
            setattr(self, name, value)

    def update(self, batch):
        self.add(self.prepare(batch.view(-1, 1)).float())

    def add(self, batch):
        self.total += batch.sum()
        self.count += len(batch)

    def compute(self):
        return self.total / self.count


class Rescales(Mean):
    """It keeps a running mean in a state that it declares as a sum, which works in one process."""

    def add(self, batch):
        self.count = self.count + len(batch)
        self.total = self.total + (batch - self.total).sum() / self.count

    def compute(self):
        return self.total


class Counts(Mean):
    calls = 0

    def add(self, batch):
        self.calls += 1
        super().add(batch)


EITHER_WAY = pytest.mark.parametrize("kind", [Mean, Rescales, Counts])


def feed(self, batch, batch_idx, dataloader_idx=0):
    self.metric.update(batch)
    self.log("x", self.metric, on_step=True, on_epoch=True)


def overall(self):
    self.log("overall", self.metric.compute())


def validated(metric, *loaders, step=feed, **members):
    """The last dataloader's step values and epoch value, and the user's own result over all dataloaders."""
    trainer = make_trainer()
    model = module(validation_step=step, on_validation_epoch_end=overall, metric=metric, **members)
    trainer.validate(model, [values(*numbers) for numbers in loaders], verbose=False)
    suffix = f"/dataloader_idx_{len(loaders) - 1}" if len(loaders) > 1 else ""
    (epoch,), whole = trainer.logger[f"x_epoch{suffix}"], trainer.callback_metrics["overall"].item()
    return [*trainer.logger[f"x_step{suffix}"], epoch, whole]


@EITHER_WAY
@pytest.mark.parametrize("change", ["assigned", "in_place"])
def test_a_setting_counts_as_it_was(kind, change):
    class Scaled(kind):
        def update(self, batch):
            super().update(batch * self.options["scale"])

        def reset(self):
            super().reset()

    def step(self, batch, batch_idx, dataloader_idx):
        if change == "assigned":
            self.metric.options = {}
        self.metric.options["scale"] = 1 + batch_idx * (dataloader_idx + 1)
        feed(self, batch, batch_idx)

    found = validated(Scaled(options={"scale": 1}), [1] * 5, [1] * 3, step=step)
    assert found == pytest.approx([1, 3, 5, 3, (15 + 9) / 8])


@EITHER_WAY
def test_weights_and_autocast_count_as_they_were(kind):
    def step(self, batch, batch_idx, dataloader_idx):
        self.metric.prepare.weight.data.fill_(1 + 2**-10)  # which bfloat16 rounds to 1
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=bool(batch_idx)):
            self.metric.update(batch)
        self.metric.prepare.weight.data.zero_()
        self.log("x", self.metric, on_step=True, on_epoch=True)

    found = validated(kind(nn.Linear(1, 1, bias=False)), [0], [1024, 1024], step=step)
    assert found == pytest.approx([1025, 1024, 1024.5, 683])


class Noise(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(1)
        self.generator = GENERATOR

    def forward(self, batch):
        drawn = torch.rand(()) + random.random() + np.random.rand() + GENERATOR.random()
        return super().forward(batch) + drawn + self.running_mean


GENERATOR = np.random.default_rng()


@EITHER_WAY
@pytest.mark.parametrize("calls", ["update", "forward"])
@pytest.mark.parametrize("promises", [False, None])
def test_random_numbers_and_batch_norm_go_as_on_plain_lightning(kind, calls, promises):
    def step(self, batch, batch_idx):
        getattr(self.metric, calls)(batch)
        if plugin:
            self.log("x", self.metric, on_step=True, on_epoch=True)
        return nn.functional.dropout(self.net(torch.ones(4, 5))).sum()

    found = []
    for plugin in (False, True):
        metric = type("Promising", (kind,), {"full_state_update": promises})(Noise())
        model = module(Bare, training_step=step, metric=metric)
        random.seed(0), np.random.seed(0)
        GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
        make_trainer(plugin=plugin).fit(model, values(*range(12), batch_size=2))
        found.append([model.state_dict(), random.random(), np.random.rand(), GENERATOR.random()])
    torch.testing.assert_close(*found)


def test_a_second_run_draws_the_same_random_numbers():
    *steps, epoch, _ = validated(Rescales(torch.rand_like), [0], [0] * 5)
    assert len(set(steps)) == 5 and epoch == pytest.approx(np.mean(steps))


def test_a_small_dataloader_keeps_its_precision_after_a_large_one():
    assert validated(Mean(), [4e6] * 4, [0.25, 0.5])[:3] == [0.25, 0.5, 0.375]


class Declared(tm.Metric):
    """Its states are declared as a sum, a maximum and a list, whatever `rule` does to them."""

    full_state_update = False

    def __init__(self, rule):
        super().__init__()
        self.add_state("sums", torch.zeros(2), "sum")
        self.add_state("highest", torch.tensor(0.0), "max")
        self.add_state("kept", [], "cat")
        self.rule = rule

    def update(self, batch):
        self.rule(self, batch)

    def compute(self):
        return self.sums.sum() + self.highest + sum(self.kept)


RULES = {
    "last": lambda m, x: setattr(m, "sums", x.expand(2) / 2),
    "last_entry": lambda m, x: m.sums.__setitem__(0, x[0]),
    "decays": lambda m, x: m.sums.mul_(0.5).add_(x),
    "first_two": lambda m, x: m.kept.append(x) if len(m.kept) < 2 else None,
    "window": lambda m, x: setattr(m, "kept", [*m.kept, x][-2:]),
    "records": lambda m, x: (m.sums.add_(x > m.highest), setattr(m, "highest", max(m.highest, x[0]))),
    "accumulates": lambda m, x: (m.sums[1].add_(x[0]), m.kept.append(x), setattr(m, "highest", m.highest.max(x[0]))),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("is_primed", [False, True])
def test_states_that_do_not_add_up_as_declared(rule, is_primed):
    def plain(*numbers):
        metric = Declared(RULES[rule])
        for number in numbers:
            metric.update(torch.tensor([float(number)]))
        return metric

    first, second, before = [9, 1, 8, 2], [3, 7, 4], [5] * is_primed
    expected = [plain(*numbers).compute().item() for numbers in ([3], [7], [4], second, before + first + second)]
    with plugin_warnings() as said:
        assert validated(plain(*before), first, second) == pytest.approx(expected)
    assert not said


def test_an_attribute_that_changes_only_late_is_kept_apart_too():
    class Outliers(Mean):
        def add(self, batch):
            super().add(batch)
            if batch > 50:
                self.outliers.append(batch)

        def compute(self):
            return torch.tensor(float(len(self.outliers)))

        def reset(self):
            super().reset()
            self.outliers.clear()

    assert validated(Outliers(outliers=[]), [1, 1, 1, 1], [1, 99, 1]) == [0, 1, 0, 1, 1]
    assert validated(Outliers(outliers=[]), [1, 1, 1, 1, 99], [1, 99]) == [0, 1, 1, 2]


def test_an_update_that_only_accumulates_runs_once_even_where_no_trace_shows(tmp_path):
    def writes(batch):
        with open(tmp_path / "lines", "a") as file:
            file.write("line\n")
        return batch

    assert validated(Mean(writes), [1, 2, 3, 4], [5, 7]) == pytest.approx([5, 7, 6, 22 / 6])
    assert (tmp_path / "lines").read_text().count("line") == 6


def test_an_open_file_beside_the_states_is_no_obstacle(tmp_path):
    with open(tmp_path / "lines", "w") as file, plugin_warnings() as said:
        assert validated(Mean(file=file), [1], [5, 7]) == pytest.approx([5, 7, 6, 13 / 3])
    assert not said


@pytest.mark.filterwarnings("ignore:.*was called before the ``update``")
def test_a_metric_that_trains_its_layer_is_not_updated_twice():
    class Trains(Rescales):
        def update(self, batch):
            self.prepare.bias.add_(1)
            super().update(batch)

    metric = Trains(nn.Linear(1, 1))
    nn.init.zeros_(metric.prepare.bias)
    with plugin_warnings() as said:
        make_trainer().fit(module(training_step=feed, metric=metric), values(1, 2, 3))
    assert metric.prepare.bias == 3
    assert len(said) == 1 and "'x'" in said[0]


@EITHER_WAY
def test_no_input_outlives_its_update(kind):
    def step(self, batch, batch_idx, dataloader_idx):
        for _ in range(3):
            self.metric.update(batch.expand(99).clone())
        self.log("x", self.metric, on_step=True, on_epoch=True)
        gc.collect(0)
        assert not any(seen() is not None for seen in inputs)

    class Remembers(kind):
        note = functools.partial(list.append, [])

        def update(self, batch):
            self.note(weakref.ref(batch))
            super().update(batch)

    inputs = Remembers.note.args[0]
    assert validated(Remembers(), [1], [2, 4], step=step) == pytest.approx([2, 4, 3, 7 / 3])


def test_a_first_log_on_a_later_step_has_its_value():
    def step(self, batch, batch_idx):
        self.metric.update(batch)
        if batch_idx % 5 == 4:
            self.log("x", self.metric)

    (trainer := make_trainer(log_every_n_steps=5)).fit(module(training_step=step, metric=Mean()), values(*range(10)))
    assert trainer.logger["x"] == [4, 9]


def test_a_step_value_outlasts_a_reset_in_its_step():
    def step(self, batch, batch_idx):
        self.metric.update(batch)
        self.metric.reset()
        self.log("x", self.metric)

    (trainer := make_trainer()).fit(module(training_step=step, metric=Rescales()), values(3, 5))
    assert trainer.logger["x"] == [3, 5]


@pytest.mark.parametrize("version", [tm.__version__, "1.99.0"])
def test_extremes_that_are_states_and_wide_sums_depend_on_no_version(monkeypatch, version):
    def with_states(self, *args):
        build(self, *args)
        self.add_state("min_val", torch.tensor(torch.inf), "min")
        self.add_state("max_val", torch.tensor(-torch.inf), "max")

    def step(self, batch, batch_idx, dataloader_idx):
        self.metric.update(batch * (self.current_epoch + 1))
        self.sum.update(1 if batch_idx else 2**24)
        self.log_dict({"x": self.metric, "sum": self.sum})

    build = tm.MinMaxMetric.__init__
    monkeypatch.setattr(tm.MinMaxMetric, "__init__", with_states)
    monkeypatch.setattr(tm.MinMaxMetric, "reset", lambda self: self._base_metric.reset())
    monkeypatch.setattr(tm, "__version__", version)
    model = module(validation_step=step, metric=tm.MinMaxMetric(tm.MeanMetric()), sum=tm.SumMetric())
    (trainer := make_trainer(max_epochs=2)).fit(model, values(0), [values(1, 3), values(10, 30)])
    assert [trainer.logger[f"x/min/dataloader_idx_{index}"] for index in (0, 1)] == [[2, 2], [20, 20]]
    assert trainer.logger["x/max/dataloader_idx_1"] == [20, 40]
    assert trainer.logger["sum/dataloader_idx_1"] == [2**24 + 1] * 2
