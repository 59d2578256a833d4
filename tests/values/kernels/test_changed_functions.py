"""On an untested torchmetrics version, only the functions whose source has changed lose their fast versions.

Once the other tests pass on a new version, add its checksums to `tested_functions.txt` with
`PYTHONPATH=tests python tests/values/kernels/test_changed_functions.py`.
"""

import pytest
import torch
import torchmetrics as tm
from support import columns, distributed, make_trainer, module, plugin_warnings
from torchmetrics import classification as C
from torchmetrics.functional.text import chrf, helper, wer
from torchmetrics.retrieval import reciprocal_rank

from lightning_compile_metrics._compat import torchmetrics as versions
from lightning_compile_metrics._compat import torchmetrics_functions as compat
from lightning_compile_metrics.values import kernels
from lightning_compile_metrics.values.kernels.functions import FAST_FUNCTIONS, retrieval

IS_TESTED = versions.is_tested_version()
SCORES, LABELS = torch.randn(300, 3, generator=torch.Generator().manual_seed(0)), torch.arange(300) % 3
SENTENCES = ["the cat sat on a mat", "hello"], ["the cat sat on the mat", "hello there"]
pytestmark = pytest.mark.skipif(not IS_TESTED, reason="they change a tested version")


def checksums():
    places = [place for fast in FAST_FUNCTIONS for place in compat.REPLACED[fast.__name__].split()]
    computes = [kind.compute for kind in kernels.scores._DENOMINATORS]
    functions = [*map(compat.find, places), *kernels._UPDATES, *computes, *retrieval._SCORES]
    return {f"{function.__qualname__} {compat.digest(function)}" for function in functions}


@pytest.fixture(autouse=True)
def _an_untested_version(monkeypatch):
    monkeypatch.setattr(tm, "__version__", "1.99.0")


def validated(plugin=True, **options):
    def step(self, batch, batch_idx):
        self.scored(*batch)
        self.texts.update(*SENTENCES)
        self.mrr.update(batch[0][:, 0].sigmoid(), batch[1] // 2, batch[1].roll(batch_idx) + (batch[0][:, 1] > 0))
        self.log_dict(self.scored, on_step=True, on_epoch=True)
        self.log_dict({**self.texts, "mrr": self.mrr})

    scored = tm.MetricCollection([C.MulticlassF1Score(3), C.MulticlassAUROC(3)], compute_groups=False)
    texts = tm.MetricCollection([tm.text.WordErrorRate(), tm.text.CHRFScore()], compute_groups=False)
    model = module(validation_step=step, scored=scored, texts=texts, mrr=tm.retrieval.RetrievalMRR())
    trainer = make_trainer(plugin=plugin, **options)
    return trainer.validate(model, columns(SCORES, LABELS, batch_size=50), verbose=False)[0]


def change(monkeypatch, owner, name, changed):
    """As a new release might: `changed` gets the function's result."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: changed(original(*args, **kwargs)))


def test_the_checksums_of_this_version_are_listed():
    assert not checksums() - set(compat.DIGESTS.read_text().splitlines())


def test_a_new_version_number_alone_switches_nothing_off():
    assert validated() == pytest.approx(validated(plugin=False))
    assert compat.problem() is None


CHANGES = {
    "update": (C.stat_scores, "_multiclass_stat_scores_update", lambda counts: (counts[0] + 1, *counts[1:])),
    "batch's value": (C.f_beta, "_fbeta_reduce", lambda score: score / 2),
    "a function that a replaced one calls": (chrf, "_get_ngram_matches", lambda counts: {1: counts[1]}),
    "one query's score": (reciprocal_rank, "retrieval_reciprocal_rank", lambda score: score / 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_function_is_left_alone_with_one_warning(name, monkeypatch):
    change(monkeypatch, *CHANGES[name])
    with plugin_warnings() as said:
        assert validated() == pytest.approx(validated(plugin=False))
    assert len(said) == 1 and "torchmetrics 1.99.0" in said[0]


def test_a_function_that_is_gone_or_is_somebody_elses_is_left_alone(monkeypatch):
    change(monkeypatch, wer, "_edit_distance", lambda distance: distance + 1)
    monkeypatch.setattr(helper, "_edit_distance", wer._edit_distance)
    monkeypatch.delattr(tm.functional.text.rouge, "_lcs")
    assert validated() == pytest.approx(validated(plugin=False))


def test_strict_compile_raises_instead(monkeypatch):
    change(monkeypatch, *CHANGES["update"])
    with pytest.raises(RuntimeError, match=r"MulticlassStatScores\.update"):
        validated(plugin={"compile": False, "strict_compile": True})


def test_ranks_that_use_different_arithmetic_get_the_same_values(monkeypatch):
    def work(rank, ddp):
        if rank:
            change(monkeypatch, C.stat_scores, "_multiclass_stat_scores_update", tuple)
        with plugin_warnings():
            return validated(**ddp)["MulticlassF1Score_epoch"]

    assert distributed(2, work) == [pytest.approx(validated(plugin=False)["MulticlassF1Score_epoch"])] * 2


if __name__ == "__main__":
    compat.DIGESTS.write_text("\n".join(sorted(checksums() | set(compat.DIGESTS.read_text().splitlines()))) + "\n")
