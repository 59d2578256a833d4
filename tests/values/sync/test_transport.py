"""What ranks send each other arrives whole."""

import math

import pytest
import torch
from support import Bare, distributed, make_trainer, values

from lightning_compile_metrics.values.sync.exchange import Exchange, Payload, ShapeMismatch
from lightning_compile_metrics.values.sync.transport import Transport


def on_two_ranks(work, through_strategy=False):
    """`through_strategy` is the way that XLA takes."""

    def with_transport(rank, ddp):
        trainer = make_trainer(plugin=False, limit_train_batches=0, **ddp)
        trainer.fit(Bare(), values(0, 0))
        transport = Transport(trainer)
        transport._can_all_reduce = not through_strategy
        return work(rank, transport)

    return distributed(2, with_transport)


def message_of(rank, size):
    tensors = [torch.arange(size * (rank + 1)).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int64)]
    return {"tensors": [*tensors, torch.tensor(-0.5), torch.ones(0, 3), torch.eye(3)[:, 1]], "number": rank}


@pytest.mark.parametrize("through_strategy", [False, True])
def test_tensors_of_any_dtype_and_size_arrive_whole(through_strategy):
    found = on_two_ranks(lambda rank, t: [t.gather(message_of(rank, size)) for size in (3, 5001)], through_strategy)
    torch.testing.assert_close(found, [[[message_of(r, size) for r in range(2)] for size in (3, 5001)]] * 2)


@pytest.mark.parametrize("through_strategy", [False, True])
def test_packed_sums_and_extremes_are_torchs_own(through_strategy):
    floats = torch.tensor([[-1.5, 0.0, math.inf, math.nan, -math.inf, 1e-40], [-2.5, -3, 1, 5, -math.inf, -1e-40]])
    parts = {"float": floats, "long": torch.tensor([[2**61 + 1, -7], [2**61 + 3, -9]]), "bool": torch.eye(2).bool()}
    reductions = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}

    def work(rank, transport):
        fields = {(kind, how): (how, part[rank]) for kind, part in parts.items() for how in reductions}
        payloads = {"both": Payload(fields), f"only {rank}": Payload({"x": ("min", torch.tensor(rank + 4.0))})}
        payloads["odd"] = Payload({"x": ("sum", torch.ones(rank + 1))})
        return Exchange(transport).reduce(payloads)

    expected = {(kind, how): reduce(part, 0) for kind, part in parts.items() for how, reduce in reductions.items()}
    for reduced in on_two_ranks(work, through_strategy):
        torch.testing.assert_close(reduced["both"], expected, rtol=0, atol=0, equal_nan=True)
        assert (reduced["only 0"]["x"], reduced["only 1"]["x"], reduced["odd"]["x"]) == (
            4,
            5,
            ShapeMismatch([(1,), (2,)]),
        )


def test_what_one_rank_cannot_send_is_an_error_on_both():
    def work(rank, transport):
        with pytest.raises(RuntimeError, match="Rank 1 cannot send"):
            transport.gather((lambda: None) if rank else None)
        return True

    assert on_two_ranks(work) == [True, True]
