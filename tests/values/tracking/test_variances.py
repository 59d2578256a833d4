"""R2 and its kin are right for targets that lie far from zero, however the metric is fed and wherever it is kept."""

import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import explained_variance_score, r2_score
from support import columns, distributed, make_trainer, module

GENERATOR = torch.Generator().manual_seed(0)
TRUE = 10_000 + torch.randn(256, 2, generator=GENERATOR)
PREDICTED = TRUE + torch.randn(256, 2, generator=GENERATOR) / 2


class InOtherUnits(tm.R2Score):
    def update(self, preds, target):
        super().update(2 * preds, 2 * target)


def relative_error(true, predicted):
    return 1 - r2_score(true, predicted)


KINDS = {
    "r2": (tm.R2Score, r2_score),
    "explained": (tm.ExplainedVariance, explained_variance_score),
    "relative": (lambda: tm.RelativeSquaredError(2), relative_error),
    "normalized": (
        lambda: tm.NormalizedRootMeanSquaredError("std"),
        lambda t, p: (t - p).square().mean().sqrt() / t.std(correction=0),
    ),
    "subclass": (InOtherUnits, r2_score),
    "by output": (lambda: tm.MultioutputWrapper(tm.R2Score(), 2), r2_score),
    "extremes": (lambda: tm.MinMaxMetric(tm.R2Score()), r2_score),
}


def expected(rows=slice(None), kinds=KINDS):
    scores = {name: float(KINDS[name][1](TRUE[rows].double(), PREDICTED[rows].double())) for name in kinds}
    return pytest.approx(scores, rel=1e-5)


def number(result):
    result = result["raw"] if isinstance(result, dict) else result
    assert result.dtype == torch.float32
    return result.mean().item()


def validated(way, kinds=KINDS, **options):
    """The values that the last call returned, that `compute()` gave, and that were logged."""
    returned, computed = {}, {}

    def step(self, batch, batch_idx):
        for name, metric in self.metrics.items():
            returned[name] = getattr(metric, way)(*batch)
            self.log(name, metric)

    def end(self):
        computed.update({name: number(metric.compute()) for name, metric in self.metrics.items()})

    metrics = torch.nn.ModuleDict({name: KINDS[name][0]() for name in kinds})
    model = module(validation_step=step, on_validation_epoch_end=end, metrics=metrics)
    (logged,) = make_trainer(**options).validate(model, columns(PREDICTED, TRUE, batch_size=64), verbose=False)
    logged["extremes"] = logged.get("extremes/raw")
    logged["by output"] = (logged["by output/0"] + logged["by output/1"]) / 2
    return returned, computed, {name: logged[name] for name in kinds}


@pytest.mark.parametrize(("way", "fast"), [("update", True), ("forward", True), ("update", False)])
def test_on_one_rank(way, fast):
    returned, computed, logged = validated(way, plugin={"compile": False, "fast_metrics": fast})
    assert computed == expected() and logged == expected()
    if way == "forward":
        assert {name: number(value) for name, value in returned.items()} == expected(slice(-64, None))


def test_across_ranks():
    kinds = KINDS.keys() - {"normalized"}  # torchmetrics' formula for joining its variances is a different one
    found = distributed(2, lambda rank, ddp: validated("update", sorted(kinds), **ddp)[1:])
    assert found == [(expected(kinds=kinds),) * 2] * 2


def test_float64_input_keeps_its_dtype():
    def step(self, batch, batch_idx):
        assert self.r2(*batch).dtype == torch.float64

    model = module(validation_step=step, r2=tm.R2Score())
    make_trainer().validate(model, columns(PREDICTED.double(), TRUE.double(), batch_size=128))
