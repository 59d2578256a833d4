"""What a step costs an accelerator, shown without one, on the code path that it takes."""

from contextlib import ExitStack

import pytest
import torch
import torchmetrics as tm
from support import make_trainer, module, take_the_accelerators_path, values
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import classification as C
from torchmetrics.text import Perplexity

from lightning_compile_metrics import Grouped

STEPS = 128
WAITS = {"_local_scalar_dense", "nonzero", "_unique2", "bincount", "masked_select", "equal", "lift_fresh"}


class Operations(TorchDispatchMode):
    """Each one would be a kernel launch."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view or "lift" in operation.__name__:
            self.names.append(operation.__name__.partition(".")[0])
        return operation(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert getattr(function, "__name__", "") not in ("item", "tolist", "numpy", "cpu", "__bool__", "__float__")
        return function(*args, **kwargs or {})


def per_step(log, metric=None):
    """The operations of `log` in a step that no logger records."""
    scores, labels, operations = torch.randn(32, 10), torch.arange(32) % 10, Operations()

    def step(self, batch, batch_idx):
        with ExitStack() as watching:
            for mode in (Reads(), operations) if batch_idx else ():
                watching.enter_context(mode)
            log(self, metric, scores, labels)

    make_trainer(log_every_n_steps=1000).fit(module(training_step=step, metric=metric), values(*range(STEPS + 1)))
    assert not WAITS.intersection(operations.names)
    return len(operations.names) / STEPS


@pytest.fixture(autouse=True)
def _on_an_accelerator(monkeypatch):
    take_the_accelerators_path(monkeypatch)


def five_metrics():
    members = {"top1": C.MulticlassAccuracy(10, 1, "micro"), "top5": C.MulticlassAccuracy(10, 5, "micro")}
    return tm.MetricCollection(
        members | {n: getattr(C, f"Multiclass{n}")(10) for n in ("F1Score", "Precision", "Recall")}
    )


def by_update(self, metrics, *batch):
    metrics.update(*batch)
    self.log("m", metrics, on_step=False, on_epoch=True)


def by_call(self, metrics, *batch):
    metrics(*batch)
    self.log("m", metrics, on_epoch=True)


@pytest.mark.parametrize(
    ("log", "make", "most"),
    [
        (by_update, five_metrics, 5),
        (by_call, five_metrics, 25),
        (by_update, lambda: C.MulticlassConfusionMatrix(10), 5),
        (by_update, lambda: C.MulticlassAUROC(10), 24),
        (by_update, lambda: C.MulticlassAUROC(10, thresholds=20), 28),
        (lambda self, m, scores, labels: by_call(self, m, scores), tm.MeanMetric, 20),
        (lambda self, m, scores, labels: by_update(self, m, scores[None], labels[None]), Perplexity, 9),
        (lambda self, m, scores, labels: self.log("v", scores[0], on_epoch=True, prog_bar=True), lambda: None, 3),
        (lambda self, m, scores, labels: self.log("number", 0.5), lambda: None, 2),
    ],
)
def test_operations_per_step(log, make, most):
    assert per_step(log, make()) <= most


@pytest.mark.parametrize("make", [five_metrics, lambda: C.MulticlassConfusionMatrix(10), lambda: C.MulticlassAUROC(10)])
def test_the_operations_of_groups_do_not_depend_on_their_number(make):
    groups = torch.zeros(32, dtype=torch.int64)

    def log(self, metric, scores, labels):
        metric.update(scores, labels, groups=groups)
        self.log("m", metric, on_step=False, on_epoch=True)

    one, twenty = (per_step(log, Grouped(make(), range(count))) for count in (1, 20))
    assert twenty == pytest.approx(one, abs=0.1) and twenty <= per_step(by_update, make()) + 12
