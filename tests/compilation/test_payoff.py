"""Whether compiling paid, `only_if_faster`, and `compile_cache`. Sleeps make the timings certain."""

import math
import time
from pathlib import Path

import fsspec
import pytest
import torch
from counting import Backend, classifier, compiling, told
from support import distributed, labelled, make_trainer, plugin_warnings
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager


class SlowWhenEager(nn.Linear):
    def __init__(self, seconds):
        super().__init__(5, 4)
        self.seconds = seconds

    def forward(self, x):
        if not torch.compiler.is_compiling():
            time.sleep(self.seconds)
        return super().forward(x)


def slow(seconds):
    def backend(graph, inputs):
        compiled = Backend()(graph, inputs)
        return lambda *args: time.sleep(seconds) or compiled(*args)

    return {"backend": backend}


def test_the_report_says_that_compiling_did_not_pay():
    trainer = make_trainer(plugin={"compile_kwargs": slow(0.05)})
    with told() as lines:
        trainer.fit(classifier(), labelled(24))
    report = trainer.callbacks[0].compile_report["net"]
    assert 0 < report.eager_seconds < 0.05 < report.compiled_seconds and report.steps_to_repay == math.inf
    assert sum("did not pay" in line and "only_if_faster=True" in line for line in lines) == 1


def test_a_short_job_compiles_nothing():
    trainer, backend, callback = compiling(plugin={"only_if_faster": True, "compile_optimizer": True})
    with plugin_warnings() as said:
        trainer.fit(classifier(), labelled(24), labelled(8))
    assert backend.graphs == 0 and not said
    assert all("cannot repay" in callback.compile_report[name].fallback for name in ("net", "optimizer SGD"))


@pytest.mark.parametrize("compiled_seconds", [0, 0.2])
def test_a_long_job_is_compiled_and_stays_so_where_that_is_faster(compiled_seconds):
    def stop(self, outputs, batch, batch_idx):
        self.trainer.should_stop = batch_idx == 19

    trainer = make_trainer(plugin={"only_if_faster": True, "compile_kwargs": slow(compiled_seconds)})
    trainer.fit(classifier(net=SlowWhenEager(0.05), on_train_batch_end=stop), labelled(4000))
    report = trainer.callbacks[0].compile_report["net"]
    assert report.calls == (10 if compiled_seconds else 15) and bool(report.fallback) == bool(compiled_seconds)
    assert (report.steps_to_repay == math.inf) == bool(compiled_seconds)


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_all_ranks_decide_alike(slow_rank):
    def work(rank, options):
        trainer, backend, _ = compiling(plugin={"only_if_faster": True}, **options)
        trainer.fit(classifier(net=SlowWhenEager(0.3 * (rank == slow_rank))), labelled(64))
        return backend.real_runs

    assert distributed(2, work) == [0 if slow_rank else 3] * 2


def fit_on_a_new_machine(path, **plugin):
    """The number of graphs that inductor had to compile, and the warnings."""
    torch.compiler.reset()
    counters.clear()
    with fresh_cache(), CacheArtifactManager.with_fresh_cache(), plugin_warnings() as said:
        make_trainer(plugin={"compile_cache": path, **plugin}).fit(classifier(net=nn.Linear(5, 4, False)), labelled(4))
    return counters["inductor"]["fxgraph_cache_miss"], said


@pytest.mark.parametrize("path", ["folder/code.cache", "memory://caches/code[1].cache"])
def test_a_cache_file_spares_a_new_machine_the_compiling(path):
    files, name = fsspec.core.url_to_fs(path)
    assert fit_on_a_new_machine(path) == (2, [])
    written = files.info(name)
    assert fit_on_a_new_machine(path) == (0, []) and files.info(name) == written
    assert len(files.ls(name.rpartition("/")[0])) == 1


def test_a_damaged_or_stale_cache_file_costs_a_warning_and_is_replaced(monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(torch, "__version__", type(torch.__version__)("2.8.0"))
        fit_on_a_new_machine("code")
    for words in ("from torch 2.8.0", "damaged"):
        compiled, [text] = fit_on_a_new_machine("code")
        assert compiled == 2 and words in text and fit_on_a_new_machine("code") == (0, [])
        Path("code").write_bytes(Path("code").read_bytes()[:-1])


def test_a_cache_file_that_cannot_be_written_costs_a_warning():
    Path("file").touch()
    assert ["could not be written" in text for text in fit_on_a_new_machine("file/code")[1]] == [True]
