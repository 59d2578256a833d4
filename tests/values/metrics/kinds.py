"""Metrics as users write them. Each takes scores and 0/1 labels, and comes with its value by other means."""

import io
import random
import sqlite3
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torchmetrics as tm
from sklearn import metrics as sk
from torchmetrics import classification as C

from lightning_compile_metrics import EpochMetric, Grouped

GROUPS = ["day", "night", "fog"]


class Sums(tm.Metric):
    """The mean absolute error, as are most of the others."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, preds, target):
        self.total += (preds - target).abs().sum()
        self.count += len(target)

    def compute(self):
        return self.total / self.count


class PromisedSums(Sums):
    full_state_update = False


class ChangesInput(Sums):
    def update(self, preds, target):
        self.total += preds.sub_(target).abs_().sum()
        self.count += len(target)


class OwnForward(Sums):
    def forward(self, preds, target):
        self.update(preds, target)
        return (preds - target).abs().mean()


class Talks(Sums):
    def update(self, preds, target):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        super().update(preds, target)


class Audited(Sums):
    """Reports each update to the world outside."""

    audit = []

    def update(self, preds, target):
        self.audit.append(len(target))
        super().update(preds, target)


class TalksAndCounts(Talks):
    seen = 0

    def update(self, preds, target):
        super().update(preds, target)
        self.seen += len(target)

    def compute(self):
        return self.total / self.seen

    def reset(self):
        super().reset()
        self.seen = 0


class Memoizes(Sums):
    """Its plain attribute holds no samples."""

    def update(self, preds, target):
        if not hasattr(self, "unit"):
            self.unit = torch.ones((), device=preds.device)
        super().update(preds * self.unit, target)


class Rereads(PromisedSums):
    """Its update does more with a sum than add to it, so a second row takes a second run."""

    def update(self, preds, target):
        self.total = (2 * self.total + 2 * (preds - target).abs().sum()) / 2
        self.count += len(target)


class Shifted:
    """Takes an offset off the scores, which holds only at the moment of the update. The step adds it beforehand."""

    def update(self, preds, target):
        super().update(preds - self.offset(), target)

    def next_offset(self, module):
        return self.offset()

    def check_traces(self):
        """Raises if the update has left more or less of a trace than one run does."""


class BySetting(Shifted):
    shift = 0

    def offset(self):
        return self.shift + self.options["shift"]

    def next_offset(self, module):
        self.shift = (self.shift + 1) % 3
        vars(self).setdefault("options", {})["shift"] = len(module.events) % 2
        return self.offset()


class ByTrainedLayer(Shifted):
    def __init__(self):
        super().__init__()
        self.held = []

    def offset(self):
        layer, norm = self.held
        norm.train()(torch.eye(2))
        return layer.bias.sum().item() + norm.num_batches_tracked.item() % 2

    def next_offset(self, module):
        self.held = self.held or [module.net[0], torch.nn.BatchNorm1d(2)]
        self.batches = int(self.held[1].num_batches_tracked) + 1
        return self.held[0].bias.sum().item() + self.batches % 2

    def check_traces(self):
        assert self.held[1].num_batches_tracked == self.batches


class ByChance(Shifted):
    def offset(self):
        return torch.rand(()).item() + random.random() + np.random.rand()

    def next_offset(self, module):
        states = torch.get_rng_state(), random.getstate(), np.random.get_state()
        offset, self.following = self.offset(), self.offset()
        torch.set_rng_state(states[0]), random.setstate(states[1]), np.random.set_state(states[2])
        return offset

    def check_traces(self):
        assert self.offset() == self.following


def shifted(by, base):
    return type(by.__name__ + base.__name__, (by, base), {})


class PlainCounter(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")
        self.count = 0

    def update(self, preds, target):
        self.total += (preds - target).abs().sum()
        self.count += len(target)

    def compute(self):
        return self.total / self.count

    def reset(self):
        super().reset()
        self.count = 0


class Listed:
    def __init__(self):
        self.errors, self.lock = [], threading.Lock()

    def add(self, errors):
        with self.lock:
            self.errors.extend(errors)

    def mean(self):
        return statistics.fmean(self.errors)

    def clear(self):
        self.errors.clear()


class Slotted:
    __slots__ = ("sums",)

    def __init__(self):
        self.sums = np.zeros(2)

    def add(self, errors):
        self.sums += (sum(errors), len(errors))

    def mean(self):
        return self.sums[0] / self.sums[1]

    def clear(self):
        self.sums[:] = 0


class Binned:
    def __init__(self):
        self.bins = defaultdict(list)

    def add(self, errors):
        for error in errors:
            self.bins[error > 0.5].append(error)

    def mean(self):
        return statistics.fmean(error for errors in self.bins.values() for error in errors)

    def clear(self):
        self.bins = defaultdict(list)


class Buffered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(2))

    def add(self, errors):
        self.sums += torch.tensor([sum(errors), len(errors)])

    def mean(self):
        return float(self.sums[0] / self.sums[1])

    def clear(self):
        self.sums.zero_()


class InDatabase:
    """It cannot be copied."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table errors (error)")

    def add(self, errors):
        self.database.executemany("insert into errors values (?)", [(error,) for error in errors])

    def mean(self):
        return self.database.execute("select coalesce(avg(error), -1) from errors").fetchone()[0]

    def clear(self):
        self.database.execute("delete from errors")


class PerClass:
    """It has many lists, and changes them through a bound method."""

    def __init__(self):
        self.classes = [[] for _ in range(1203)]
        self.extend = self.classes[-1].extend

    def add(self, errors):
        self.extend(errors)

    def mean(self):
        return statistics.fmean(self.classes[-1])

    def clear(self):
        self.classes[-1].clear()


class Written:
    def __init__(self):
        self.text = io.StringIO()

    def add(self, errors):
        print(*errors, file=self.text)

    def mean(self):
        return statistics.fmean(map(float, self.text.getvalue().split()))

    def clear(self):
        self.text.seek(0)
        self.text.truncate()


class Evaluated(tm.Metric):
    def __init__(self, evaluator):
        super().__init__()
        self.evaluator = evaluator

    def update(self, preds, target):
        self.evaluator.add((preds - target).abs().tolist())

    def compute(self):
        return torch.tensor(self.evaluator.mean(), dtype=torch.float32)

    def reset(self):
        super().reset()
        self.evaluator.clear()


class Joined(tm.Metric):
    """The lower median of the errors."""

    def __init__(self, join=torch.cat, reduction="cat"):
        super().__init__()
        self.join = join
        self.add_state("preds", [], reduction)
        self.add_state("target", [], reduction)

    def update(self, preds, target):
        self.preds.append(preds)
        self.target.append(target)

    def compute(self):
        return (self.join(self.preds) - self.join(self.target)).abs().median()


class RunningMean(tm.Metric):
    """Its states do not add up. After a sync they have one entry for each rank."""

    full_state_update = True

    def __init__(self):
        super().__init__()
        self.add_state("mean", torch.tensor(0.0), None)
        self.add_state("count", torch.tensor(0.0), None)

    def update(self, preds, target):
        self.count = self.count + len(target)
        self.mean = self.mean + ((preds - target).abs() - self.mean).sum() / self.count

    def compute(self):
        return (self.mean * self.count).sum() / self.count.sum()


class Nested(tm.Metric):
    def __init__(self):
        super().__init__()
        self.error, self.accuracy = Sums(), C.BinaryAccuracy()

    def update(self, preds, target):
        self.error.update(preds, target)
        self.accuracy.update(preds, target)

    def compute(self):
        return {"error": self.error.compute(), "accuracy": self.accuracy.compute()}

    def reset(self):
        super().reset()
        self.error.reset()
        self.accuracy.reset()


class Inverted(C.BinaryAccuracy):
    def update(self, preds, target):
        super().update(1 - preds, target)


def error(p, y):
    return float(np.abs(p - y).mean())


def median_error(p, y):
    return statistics.median_low(np.abs(p - y))


def accuracy(p, y):
    return float(((p > 0.5) == y).mean())


def of_both_classes(score):
    """None stands for a value that is not defined."""
    return lambda p, y: score(y, p) if 0 < y.sum() < len(y) else None


def correlation(p, y):
    return np.corrcoef(y + p, p)[0, 1] if len(y) > 3 else None  # torchmetrics gives NaN where no rank's samples differ


def stat_scores(p, y):
    said, true = p > 0.5, y == 1
    counts = (said & true, said & ~true, ~said & ~true, ~said & true, true)
    return {str(index): found.sum() for index, found in enumerate(counts)}


def by_group(score, worst=None):
    def scores(p, y, groups):
        found = {name: score(p[own], y[own]) for i, name in enumerate(GROUPS) if (own := groups == i).any()}
        return found | {"all": score(p, y)} | ({"worst": worst(found.values())} if worst else {})

    return scores


class Kind(NamedTuple):
    make: Callable
    value: Callable
    """From NumPy arrays: a number, or a dict of them."""
    traits: str = ""
    """Any of these words:

    parts    its result has several
    groups   its `update` takes `groups`
    floats   its targets are real numbers: the labels plus the scores
    args     its `update` takes no `preds` and `target` keywords
    local    it keeps samples outside its states, so ranks cannot be pooled
    suspect  it is exact on several ranks, which the plugin cannot tell
    single   it cannot be copied, so its scopes cannot be kept apart either
    """


KINDS = {
    "accuracy": Kind(C.BinaryAccuracy, accuracy),
    "f1": Kind(C.BinaryF1Score, lambda p, y: sk.f1_score(y, p > 0.5, zero_division=0)),
    "auroc": Kind(C.BinaryAUROC, of_both_classes(sk.roc_auc_score)),
    "precision": Kind(C.BinaryAveragePrecision, of_both_classes(sk.average_precision_score)),
    "counts": Kind(C.BinaryStatScores, stat_scores, "parts"),
    "squared": Kind(tm.MeanSquaredError, sk.mean_squared_error),
    "pearson": Kind(tm.PearsonCorrCoef, correlation, "floats"),
    "weighted": Kind(tm.MeanMetric, lambda p, y: np.average(p, weights=y) if y.any() else None, "args"),
    "composed": Kind(lambda: C.BinaryAccuracy() + tm.MeanAbsoluteError(), lambda *s: accuracy(*s) + error(*s)),
    "min_max": Kind(
        lambda: tm.MinMaxMetric(C.BinaryAccuracy()), lambda *s: {"raw": accuracy(*s), "min": None, "max": None}, "parts"
    ),
    "collection": Kind(
        lambda: tm.MetricCollection({"a": C.BinaryAccuracy(), "b": Sums(), "c": Inverted(), "d": Joined()}),
        lambda *s: {"a": accuracy(*s), "b": error(*s), "c": 1 - accuracy(*s), "d": median_error(*s)},
        "parts",
    ),
    "function": Kind(lambda: EpochMetric(lambda p, y: (p - y).abs().median()), median_error, "args"),
    "grouped": Kind(lambda: Grouped(C.BinaryAccuracy(), GROUPS), by_group(accuracy, min), "parts groups"),
    "grouped_own": Kind(lambda: Grouped(Joined(), GROUPS), by_group(median_error), "parts groups"),
    "sums": Kind(Sums, error),
    "promised": Kind(PromisedSums, error),
    "changes_input": Kind(ChangesInput, error),
    "own_forward": Kind(OwnForward, error),
    "talks": Kind(Talks, error, "suspect once"),
    "talks_and_counts": Kind(TalksAndCounts, error, "local"),
    "audited": Kind(Audited, error, "once"),
    "memoizes": Kind(Memoizes, error, "suspect"),
    "counter": Kind(PlainCounter, error, "local"),
    "listed": Kind(lambda: Evaluated(Listed()), error, "local"),
    "slotted": Kind(lambda: Evaluated(Slotted()), error, "local"),
    "binned": Kind(lambda: Evaluated(Binned()), error, "local"),
    "buffered": Kind(lambda: Evaluated(Buffered()), error, "local"),
    "per_class": Kind(lambda: Evaluated(PerClass()), error, "local"),
    "written": Kind(lambda: Evaluated(Written()), error, "local"),
    "database": Kind(lambda: Evaluated(InDatabase()), error, "local single"),
    "torch_cat": Kind(Joined, median_error),
    "dim_zero_cat": Kind(lambda: Joined(tm.utilities.dim_zero_cat), median_error),
    "unreduced": Kind(lambda: Joined(reduction=None), median_error),
    "running": Kind(RunningMean, error),
    "nested": Kind(Nested, lambda *s: {"error": error(*s), "accuracy": accuracy(*s)}, "parts"),
    "rereads": Kind(Rereads, error),
    "setting_sums": Kind(shifted(BySetting, PromisedSums), error),
    "setting_rereads": Kind(shifted(BySetting, Rereads), error),
    "trained_sums": Kind(shifted(ByTrainedLayer, PromisedSums), error),
    "trained_rereads": Kind(shifted(ByTrainedLayer, Rereads), error),
    "random_sums": Kind(shifted(ByChance, PromisedSums), error),
    "random_rereads": Kind(shifted(ByChance, Rereads), error),
    "subclass": Kind(Inverted, lambda *s: 1 - accuracy(*s)),
}
