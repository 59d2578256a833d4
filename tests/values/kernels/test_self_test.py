"""On an untested torchmetrics version, the kernels stay on unless one of them differs from torchmetrics."""

import pytest
import torch
import torchmetrics as tm
from support import columns, distributed, make_trainer, module, plugin_warnings
from torchmetrics import classification as C
from torchmetrics.text import Perplexity

from lightning_compile_metrics import Grouped
from lightning_compile_metrics.values.kernels import self_test

SCORES, LABELS = torch.randn(300, 3, generator=torch.Generator().manual_seed(0)), torch.arange(300) % 3


@pytest.fixture(autouse=True)
def _a_version_of_its_own(monkeypatch, tmp_path):
    """Results of the self-test last for the process, for each version."""
    monkeypatch.setattr(tm, "__version__", f"1.99.0+{tmp_path.name}")


def validated(metrics, plugin=True, **options):
    def step(self, batch, batch_idx):
        self.metrics(*batch)
        self.log_dict(self.metrics, on_step=True, on_epoch=True)

    trainer = make_trainer(plugin=plugin, **options)
    model = module(validation_step=step, metrics=tm.MetricCollection(metrics, compute_groups=False))
    return trainer.validate(model, columns(SCORES, LABELS, batch_size=50), verbose=False)[0]


def usual():
    return {"f1": C.MulticlassF1Score(3), "auroc": C.MulticlassAUROC(3), "matthews": C.MulticlassMatthewsCorrCoef(3)}


def change(monkeypatch, owner, name, changed):
    """As a new release might: `changed` gets the function's result."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: changed(original(*args, **kwargs)))


def test_torchmetrics_sees_one_batch_per_process(monkeypatch):
    expected, calls = validated(usual(), plugin=False), []
    change(monkeypatch, C.stat_scores, "_multiclass_stat_scores_update", lambda counts: calls.append(1) or counts)
    for _ in range(2):
        assert validated(usual()) == pytest.approx(expected)
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore:Encountered `nan`", "ignore:.*They were left out")
def test_rounding_and_unusual_input_are_no_difference():
    values, tokens = torch.randn(100_000) * 1000, torch.randint(50, (2, 9))
    cases = [
        (tm.MeanMetric(), (values - values.mean(),), {}),
        (tm.MeanMetric("ignore"), (), {"value": values - values.mean(), "weight": 2.0}),
        (tm.SumMetric(), (torch.tensor([1.0, torch.nan]),), {}),
        (tm.MaxMetric(), (3,), {}),
        (tm.MeanSquaredError(), (values.half() / 1000, values.half() / 900), {}),
        (Perplexity(), (torch.randn(2, 9, 50).bfloat16(), tokens), {}),
        (C.BinaryAUROC(), (values, (values > 9).long()), {}),
        (C.MulticlassAUROC(3, thresholds=9), (SCORES, LABELS), {}),
        (C.MulticlassROC(3), (SCORES, LABELS), {}),
        (C.BinaryF1Score(), (), {"preds": SCORES[:, 0], "target": LABELS % 2}),
        (Grouped(C.MulticlassRecall(3), ["a", "b"]), (SCORES, LABELS), {"groups": LABELS % 2}),
    ]

    def step(self, batch, batch_idx):
        for metric, args, kwargs in cases:
            metric.update(*args, **kwargs)
            metric.compute()

    make_trainer().validate(module(validation_step=step, metrics=[case[0] for case in cases]), columns([0]))
    assert self_test.problem() is None


CHANGES = {
    "update": (C.stat_scores, "_multiclass_stat_scores_update", lambda counts: (counts[0] + 1, *counts[1:])),
    "batch's value": (C.f_beta, "_fbeta_reduce", lambda score: score / 2),
    "compute": (C.auroc, "_multiclass_auroc_compute", lambda area: area / 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_difference_switches_all_kernels_off_with_one_warning(name, monkeypatch):
    change(monkeypatch, *CHANGES[name])
    expected = validated(usual(), plugin=False)
    for _ in range(2):
        with plugin_warnings() as said:
            assert validated(usual()) == pytest.approx(expected)
        assert len(said) == 1 and f"torchmetrics {tm.__version__}" in said[0]


def test_strict_compile_raises_instead(monkeypatch):
    change(monkeypatch, *CHANGES["update"])
    with pytest.raises(RuntimeError, match=r"MulticlassF1Score\.update"):
        validated(usual(), plugin={"compile": False, "strict_compile": True})


def test_ranks_that_use_different_arithmetic_get_the_same_values():
    def work(rank, ddp):
        if rank:
            self_test._PROBLEMS[tm.__version__] = "only this rank has found a difference"
        with plugin_warnings():
            return validated(usual(), **ddp)

    assert distributed(2, work) == [pytest.approx(validated(usual(), plugin=False))] * 2
