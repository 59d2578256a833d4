"""Every rank of a node adds its code to `compile_cache`. Shapes stand in for the device index in torch's cache key."""

import os
from pathlib import Path

import pytest
import torch
from support import distributed, make_trainer, module, values
from torch._dynamo.utils import counters


@pytest.mark.slow
def test_no_rank_of_a_new_machine_compiles():
    def step(self, batch, batch_idx):
        self.net(torch.ones(3, 5 + self.global_rank)[:, :5])  # the strides differ

    def compilations(machine):
        def work(rank, options):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(machine, str(rank)).resolve())
            counters.clear()
            model = module(net=torch.nn.Linear(5, 4, bias=False), test_step=step)
            make_trainer(plugin={"compile_cache": "shared/code"}, **options).test(model, values(1, 2), verbose=False)
            return counters["inductor"]["fxgraph_cache_miss"]

        return distributed(2, work)

    assert compilations("old") == [1, 1]
    written = Path("shared/code").stat()
    assert compilations("new") == [0, 0]
    assert os.listdir("shared") == ["code"] and Path("shared/code").stat().st_mtime_ns == written.st_mtime_ns
