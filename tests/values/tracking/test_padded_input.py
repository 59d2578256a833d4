"""Steps get whole batches, and the sampler's padding is left out of a metric's or a table's input."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import accuracy_score, r2_score
from support import columns, distributed, floats, make_trainer, module, plugin_warnings, values
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric, Grouped

POWERS = [2.0**power for power in range(11)]
"""On two ranks in batches of four, the second rank's last batch is [512, 1], and 1 is the padding."""


def tested(make_model, loader, entry="test", **options):
    """Rank 0's values, the warnings of both ranks, and what each rank's module has noted in `seen`."""

    def work(rank, ddp):
        (model := make_model()).seen, trainer = [], make_trainer(**options, **ddp)
        data = loader() if callable(loader) else loader
        with plugin_warnings() as said:
            trainer.fit(model, values(0, 0), data) if entry == "fit" else trainer.test(model, data, verbose=False)
        return floats(trainer.callback_metrics), said, model.seen

    found, said, seen = zip(*distributed(2, work))
    return found[0], [*said[0], *said[1]], seen


tested.__test__ = False


class Total(tm.Metric):
    """Adds up what `pick` finds in its input."""

    full_state_update = False

    def __init__(self, pick=lambda x: x):
        super().__init__()
        self.pick = pick
        self.add_state("total", torch.tensor(0.0), "sum")

    def update(self, *args, **kwargs):
        self.total += torch.as_tensor(self.pick(*args, **kwargs)).sum()

    def compute(self):
        return self.total


FORMS = {
    "tensor": (lambda x: x, lambda x: x),
    "list": (lambda x: x.tolist(), lambda x: x),
    "array": (lambda x: x.numpy(), np.copy),
    "dicts": (lambda x: [{"x": number} for number in x.tolist()], lambda x: [each["x"] for each in x]),
    "dict": (lambda x: {"x": x, "mode": "exact", "scale": 1.0}, lambda x: x["x"] * x["scale"]),
    "heads": (lambda x: (x, 0 * x, 0 * x), sum),
}


@pytest.mark.parametrize("calls", [False, True])
def test_any_input_with_one_row_per_sample_is_exact(calls):
    def step(self, batch, batch_idx):
        for name, (form, _) in FORMS.items():
            metric = self.metrics[name]
            self.seen.append((metric if calls else metric.update)(x=form(batch)))
            self.log(name, metric)

    def make():
        return module(test_step=step, metrics={name: Total(lambda x, f=f: f(x)) for name, (_, f) in FORMS.items()})

    found, said, seen = tested(make, values(*POWERS, batch_size=4))
    assert (found, said) == (dict.fromkeys(FORMS, 2047), [])
    assert seen[1][-1] == (513 if calls else None)


def test_a_step_value_is_the_whole_batchs_and_the_epochs_is_exact():
    true = torch.arange(11.0)
    predicted = true + true.sin()

    def step(self, batch, batch_idx):
        self.r2.update(*batch)
        self.grouped.update(*batch, groups=batch[1].long() % 2)
        self.log("r2", self.r2, on_step=True, on_epoch=True)
        self.log("error", self.grouped)

    def make():
        grouped = Grouped(tm.MeanAbsoluteError(), ["even", "odd"])
        end = lambda self: self.seen.append(self.logger["r2_step"])  # noqa: E731
        return module(test_step=step, on_test_end=end, r2=tm.R2Score(), grouped=grouped)

    found, said, seen = tested(make, columns(predicted, true))
    assert found["r2_epoch"] == pytest.approx(r2_score(true, predicted)) and not said
    assert found["error/even"] == pytest.approx(true[::2].sin().abs().mean())
    assert seen[1][0][-1] == pytest.approx(r2_score(true[[9, 0]], predicted[[9, 0]]))


def test_logits_stay_logits_without_the_repeated_row():
    logits, labels = torch.tensor([5.0, 0.3, -5.0]), torch.tensor([1, 1, 0])

    def step(self, batch, batch_idx):
        self.accuracy.update(*batch)
        self.log("accuracy", self.accuracy)

    found, said, _ = tested(lambda: module(test_step=step, accuracy=C.BinaryAccuracy()), columns(logits, labels))
    assert (found, said) == ({"accuracy": accuracy_score(labels, logits > 0)}, [])


UNCLEAR = {
    "time_major": (lambda x: [torch.stack([x, 0 * x])], lambda x: x),
    "masked": (lambda x: [x[x != 2]], lambda x: x),
    "with_a_count": (lambda x: [x, len(x)], lambda x, count: x),
    "aggregated": (lambda x: [x.sum()], lambda x: x),
    "squeezed": (lambda x: [x], lambda x: list(x.squeeze())),
}


@pytest.mark.parametrize("entry", ["test", "fit"])
def test_what_cannot_be_told_counts_as_on_plain_lightning_with_one_warning(entry):
    def step(self, batch, batch_idx):
        for name, (form, _) in UNCLEAR.items():
            self.metrics[name].update(*form(batch))
            self.log(name, self.metrics[name])
        self.log("scalar", batch.sum(), reduce_fx="sum", sync_dist=True)

    def make():
        metrics = {name: Total(pick) for name, (_, pick) in UNCLEAR.items()}
        return module(test_step=step, validation_step=step, metrics=metrics)

    found, (text,), _ = tested(make, values(*POWERS, batch_size=4), entry, max_epochs=2)
    assert found == dict.fromkeys([*UNCLEAR, "scalar"], 2048) | {"masked": 2046}
    assert all(repr(name) in text for name in UNCLEAR) and 'drop_padding="shorten"' in text
    assert ("'scalar'" in text) == (entry == "test")


@pytest.mark.parametrize("size", [3, 11])
def test_an_update_that_gathers_its_input_keeps_its_whole_batch(size):
    def gathered(x):
        dist.all_gather([torch.empty_like(x) for _ in range(2)], x)
        return x

    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.log("total", self.total)

    found, (text,), _ = tested(
        lambda: module(test_step=step, total=Total(gathered)), values(*POWERS[:size], batch_size=4)
    )
    assert found == {"total": 2**size} and "'total'" in text


def test_a_batch_of_nothing_but_padding_reads_its_states_and_counts_nowhere():
    def step(self, batch, batch_idx):
        for metric in (self.own, self.stock):
            metric.update(batch)
        self.seen.append((float(self.own.total), float(self.stock.sum_value)))
        self.log_dict({"own": self.own, "stock": self.stock})

    found, said, seen = tested(lambda: module(test_step=step, own=Total(), stock=tm.SumMetric()), values(1, 2, 4))
    assert (found, said, seen[1]) == ({"own": 7, "stock": 7}, [], [(2, 2), (3, 3)])


def test_a_metric_that_keeps_samples_outside_its_states_computes_in_a_batch_of_padding():
    class Mean(Total):
        def update(self, x):
            self.kept = [*getattr(self, "kept", []), *x.tolist()]

        def compute(self):
            return torch.tensor(sum(self.kept) / len(self.kept))

    def step(self, batch, batch_idx):
        self.mean.update(batch)
        self.seen.append(float(self.mean.compute()))

    assert tested(lambda: module(test_step=step, mean=Mean()), values(5))[2] == ([5], [5])


def test_outputs_that_an_epoch_end_hook_gives_a_metric_are_exact():
    def at_end(self):
        self.total.update(torch.cat(self.seen))
        self.highest.update(self.total.compute())
        self.log_dict({"total": self.total, "highest": self.highest})

    def make():
        step = lambda self, batch, batch_idx: self.seen.append(batch)  # noqa: E731
        return module(test_step=step, on_test_epoch_end=at_end, total=tm.SumMetric(), highest=tm.MaxMetric())

    assert tested(make, values(*POWERS, batch_size=4))[:2] == ({"total": 2047, "highest": 2047}, [])


class Backwards(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


@pytest.mark.parametrize("own_batches", [False, True])
def test_tables_hold_each_sample_once(own_batches):
    def step(self, batch, batch_idx):
        self.log_rows("rows", {"x": batch})
        self.log("frame", pd.DataFrame({"x": batch.tolist()}))
        self.log_rows("first", {"x": batch[:1]})

    def loader():
        data = torch.tensor(POWERS)
        batches = Backwards(DistributedSampler(data, shuffle=False), 4, False)
        return DataLoader(data, batch_sampler=batches) if own_batches else DataLoader(data, 4)

    _, (text,), _ = tested(lambda: module(test_step=step), loader, logger=CSVLogger("logs"))
    assert "'first'" in text and "'rows'" not in text and "'frame'" not in text
    for key in ("rows", "frame"):
        (path,) = Path("logs").rglob(f"{key}/*.csv")
        found = [float(row["x"]) for row in csv.DictReader(path.read_text("utf-8-sig").splitlines())]
        assert (sorted(found) if own_batches else found) == POWERS


def test_any_outputs_come_back_from_all_ranks_in_order():
    def step(self, batch, batch_idx):
        numbers, names = batch
        records = [{"labels": torch.arange(number)} for number in numbers.tolist()]
        self.outputs.update(numbers, names, records, list(torch.eye(len(names))))

    def at_end(self):
        numbers, names, records, _ = self.outputs.compute()
        self.seen += [numbers.tolist(), names, [tuple(record["labels"].shape) for record in records]]

    data = DataLoader([(number, f"n{number}") for number in range(7)], batch_size=2)
    _, said, seen = tested(lambda: module(test_step=step, on_test_epoch_end=at_end, outputs=EpochMetric()), data)
    assert not said
    assert list(seen) == [[list(range(7)), [f"n{n}" for n in range(7)], [(n,) for n in range(7)]]] * 2


def test_logits_that_look_like_probabilities_on_one_whole_rank_get_a_warning():
    def step(self, batch, batch_idx):
        self.accuracy.update(*batch)
        self.log("accuracy", self.accuracy)

    data = columns(torch.tensor([5.0, 0.3, -5.0, 0.2]), torch.tensor([1, 1, 0, 1]))
    _, said, _ = tested(lambda: module(test_step=step, accuracy=C.BinaryAccuracy()), data)
    assert said and all("'accuracy': it interpreted some batches as logits" in text for text in said)
