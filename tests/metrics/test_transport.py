"""Messages between ranks."""

from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.utilities.distributed import _all_gather_ddp_if_available
from support import distributed

from lightning_compile_metrics.epoch import transport


def strategy_of(rank):
    basics = {
        "global_rank": rank,
        "world_size": 2,
        "root_device": torch.device("cpu"),
        "distributed_sampler_kwargs": None,
    }
    return SimpleNamespace(**basics, all_gather=_all_gather_ddp_if_available)


def message_of(rank, size):
    tensors = [torch.arange(size * (rank + 1)).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int64)]
    return {"tensors": [*tensors, torch.tensor(-0.5), torch.ones(0, 3), torch.eye(3)[:, 1]], "number": rank}


@pytest.mark.parametrize("size", [3, 5001])
@pytest.mark.parametrize("through_strategy", [False, True])
def test_tensors_of_any_dtype_and_size_arrive_whole(size, through_strategy):
    """`through_strategy` is the way that XLA takes."""

    def work(rank, _):
        channel = transport.Transport(strategy_of(rank))
        channel._on_torch = not through_strategy
        torch.testing.assert_close(channel.exchange(message_of(rank, size)), [message_of(r, size) for r in range(2)])
        return True

    assert distributed(2, work) == [True, True]


def test_what_one_rank_cannot_send_is_an_error_on_both():
    def work(rank, _):
        with pytest.raises(RuntimeError, match="Rank 1 cannot send"):
            transport.Transport(strategy_of(rank)).exchange((lambda: None) if rank else None)
        return True

    assert distributed(2, work) == [True, True]
