"""What the callback adds to a compiled call and to the optimizer's step."""

import copy
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .harness import Row, Settings, Times, check_same, graphs_run, ratio
from .training import Classifier, Transformer, loader

_WARM_UP, _STEPS_PER_ROUND = 12, 10


class SideBySide(Classifier):
    """Each step trains our target, and a copy under a bare `torch.compile` with a fused optimizer, in turns."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(Transformer(), 10, None)
        self.automatic_optimization, self.settings = False, settings
        bare = copy.deepcopy(self.net).to(settings.device)
        self.peer = [torch.compile(bare), torch.optim.AdamW(bare.parameters(), fused=True)]
        self.times: Times = {f"{who} {part}": [] for who in ("ours", "bare") for part in ("model", "optimizer", "step")}

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        contenders = [("ours", self.net, self.trainer.optimizers[0]), ("bare", *self.peer)]
        losses = {}
        for who, net, optimizer in contenders[:: 1 if batch_idx % 2 else -1]:
            optimizer.zero_grad()
            started = self.settings.now()
            (loss := F.cross_entropy(net(batch[0]), batch[1])).backward()
            model, update = self.settings.now() - started, self.settings.timed(optimizer.step)
            losses[who] = loss.detach()
            for part, seconds in {"model": model, "optimizer": update, "step": model + update}.items():
                self.times[f"{who} {part}"] += [seconds] * (batch_idx >= _WARM_UP)
        if batch_idx < _WARM_UP:
            check_same(losses, tolerance=1e-3)


def steady_step(settings: Settings) -> Iterator[Row]:
    torch.manual_seed(0)
    steps = _WARM_UP + _STEPS_PER_ROUND * settings.rounds
    batches = [(torch.randn(32, 16, 64), torch.randint(10, (32,))) for _ in range(steps)]
    trainer = settings.trainer({"compile": True, "compile_optimizer": True, "strict_compile": True})
    trainer.fit(model := SideBySide(settings), loader(batches))
    assert graphs_run(trainer), "no graph ran"
    for part, text, target in (
        (
            "model",
            "transformer's forward and backward, checked and guarded; over a bare `torch.compile`",
            "at most 1.01",
        ),
        ("optimizer", "its AdamW under `compile_optimizer`; over `fused=True`", ""),
        ("step", "both together", ""),
    ):
        yield Row(text, f"{ratio(model.times, f'ours {part}', f'bare {part}'):.3f}", "", target)
