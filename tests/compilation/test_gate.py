"""The gate before torch's compiler: its private names, and a self-test on versions that have not been tested."""

import pytest
import torch
from counting import classifier, compiling
from support import distributed, labelled, make_trainer, plugin_warnings

from lightning_compile_metrics._compat import autograd, dynamo
from lightning_compile_metrics.compilation import gate


def pretend_version(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))


def fit(**options):
    trainer, backend, callback = compiling(**options)
    with plugin_warnings() as said:
        trainer.fit(classifier(), labelled(8))
    return backend.graphs, said, callback.compile_report["net"].fallback


def test_a_new_version_that_behaves_stays_compiled_and_keeps_its_random_state(monkeypatch):
    pretend_version(monkeypatch, "2.98.0")
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert gate.problem() is None
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(torch, "compile", pytest.fail)
    assert gate.problem() is None, "the self-test runs once"


def test_a_new_version_that_would_train_differently_runs_eagerly(monkeypatch):
    pretend_version(monkeypatch, "2.99.0")
    monkeypatch.setattr(autograd, "divert_backward", lambda *args: None)
    graphs, [warning], fallback = fit()
    assert graphs == 0 and "torch 2.99.0" in warning and "self-test" in warning and "2.99.0" in fallback


def test_a_new_version_that_no_longer_calls_a_patched_method_runs_eagerly(monkeypatch):
    pretend_version(monkeypatch, "2.97.0")
    monkeypatch.setattr(dynamo, "_at_custom_functions", lambda original, *args: original(*args))
    graphs, [warning], _ = fit()
    assert graphs == 0 and "torch 2.97.0" in warning and "self-test" in warning


def test_a_missing_name_is_an_error_only_under_strict_compile(monkeypatch):
    monkeypatch.setattr(dynamo, "NEEDED", ("_dynamo.renamed",))
    graphs, [warning], _ = fit()
    assert graphs == 0 and "_dynamo.renamed" in warning
    with pytest.raises(RuntimeError, match="renamed"):
        fit(plugin={"strict_compile": True})


def test_compile_false_does_not_ask(monkeypatch):
    monkeypatch.setattr(gate, "problem", pytest.fail)
    make_trainer().fit(classifier(), labelled(4))


def test_one_rank_closes_the_gate_for_all():
    def work(rank, options):
        dynamo.NEEDED += ("_dynamo.renamed",) * rank  # in this rank's process only
        return fit(**options)[0]

    assert distributed(2, work) == [0, 0]
