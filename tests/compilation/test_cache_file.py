"""`compile_cache` carries compiled code to a new machine."""

from pathlib import Path

import fsspec
import pytest
import torch
from counting import classifier
from support import labelled, make_trainer, plugin_warnings
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager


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
    for words in ("from torch 2.8.0", "corrupted"):
        compiled, [text] = fit_on_a_new_machine("code")
        assert compiled == 2 and words in text and fit_on_a_new_machine("code") == (0, [])
        Path("code").write_bytes(Path("code").read_bytes()[:-1])


def test_a_cache_file_that_cannot_be_written_costs_a_warning():
    Path("file").touch()
    assert ["could not be written" in text for text in fit_on_a_new_machine("file/code")[1]] == [True]
