"""Whole training epochs, from the first hook to the last logged value."""

import copy
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .harness import Row, Settings, Times, check_same, five_metrics, graphs_run, ratio, with_mixin

Batches = list[tuple[Tensor, Tensor]]


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, classes: int, logs: str | None) -> None:
        super().__init__()
        self.net, self.logs = copy.deepcopy(net), logs
        self.metrics = five_metrics(classes) if logs in ("update", "forward") else None

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        if self.logs == "update":
            self.metrics.update(logits, batch[1])
            self.log_dict(self.metrics, on_step=False, on_epoch=True)
        elif self.logs == "forward":
            self.metrics(logits, batch[1])
            self.log_dict(self.metrics, on_step=True, on_epoch=True)
        elif self.logs == "scalars":
            self.log("loss", loss, on_epoch=True)
            self.log("batch", float(batch_idx))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Stopwatch(L.Callback):
    """Times each epoch, with its logging, and lets `between` run off the clock."""

    def __init__(self, settings: Settings, between: Callable[[], None] = lambda: None) -> None:
        self.settings, self.between, self.started, self.seconds = settings, between, None, []

    def on_train_epoch_start(self, *args: Any) -> None:
        self.on_train_end()
        self.between()
        self.started = self.settings.now()

    def on_train_end(self, *args: Any) -> None:
        if self.started is not None:
            self.seconds.append(self.settings.now() - self.started)


def loader(batches: Batches) -> DataLoader:
    return DataLoader(batches, batch_size=None)


def epoch(settings: Settings, net: nn.Module, batches: Batches, logs: str | None, is_ours: bool, rows: dict) -> float:
    classes = int(max(labels.max() for _, labels in batches)) + 1
    trainer = settings.trainer({} if is_ours else None, watch := Stopwatch(settings))
    trainer.fit((with_mixin(Classifier) if is_ours else Classifier)(net, classes, logs), loader(batches))
    rows.setdefault(logs, {})["ours" if is_ours else "plain"] = trainer.logger.rows
    return watch.seconds[0]


def mlp_times(settings: Settings, contenders: dict[str, tuple[str | None, bool]]) -> Times:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 100))
    features = torch.randn(200, 128, 64, device=settings.device)
    batches = list(zip(features, (features @ torch.randn(64, 100, device=settings.device)).argmax(2), strict=True))
    rows: dict = {}
    times = settings.interleaved(
        {n: partial(epoch, settings, net, batches, *how, rows) for n, how in contenders.items()}
    )
    for by_contender in rows.values():
        check_same(by_contender)
    return times


def mlp(settings: Settings) -> Iterator[Row]:
    contenders = {f"{logs} {who}": (logs, who == "ours") for logs in ("update", "forward") for who in ("ours", "plain")}
    times = mlp_times(settings, {"no metrics": (None, False), **contenders})
    for logs, text, target in (
        ("update", "MLP, five metrics by `update`, logged per epoch; over no metrics", 1.12),
        ("forward", "MLP, five metrics by `metrics(...)`, logged per step and epoch; over no metrics", 1.25),
    ):
        ours, plain = (ratio(times, f"{logs} {who}", "no metrics") for who in ("ours", "plain"))
        yield Row(text, f"{ours:.2f}", f"plain Lightning {plain:.2f}", f"at most {target}")


def scalars_only(settings: Settings) -> Iterator[Row]:
    times = mlp_times(settings, {"ours": ("scalars", True), "plain": ("scalars", False)})
    yield Row(
        "MLP that logs two scalars; over plain Lightning", f"{ratio(times, 'ours', 'plain'):.2f}", "", "at most 1.02"
    )


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # With ReLU, inductor's AVX2 code is slower than eager, and such a slow baseline would flatter us.
        block = nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks, self.head = nn.Sequential(*(copy.deepcopy(block) for _ in range(6))), nn.Linear(64, 10)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(tokens).mean(1))


def transformer(settings: Settings) -> Iterator[Row]:
    """One long `fit`, so that it compiles once. The peers take their turn between its epochs."""
    torch.manual_seed(0)
    net = Transformer().to(settings.device)
    tokens = torch.randn(30, 32, 16, 64, device=settings.device)
    batches = list(zip(tokens, tokens.mean(2)[..., :10].argmax(2), strict=True))
    bare = copy.deepcopy(net)
    compiled, optimizer = torch.compile(bare), torch.optim.AdamW(bare.parameters(), fused=True)

    def bare_epoch(scores: list[Tensor] | None = None) -> None:
        for features, labels in batches:
            optimizer.zero_grad()
            F.cross_entropy(logits := compiled(features), labels).backward()
            optimizer.step()
            if scores is not None:
                scores.append((logits.argmax(1) == labels).float().mean())

    def peers() -> None:
        gc.collect()
        times["plain"].append(epoch(settings, net, batches, "update", False, rows))
        times["bare"].append(settings.timed(bare_epoch))

    bare_epoch(scores := [])
    times: Times = {"plain": [], "bare": []}
    rows: dict = {}
    plugin = {"compile": True, "compile_optimizer": True, "strict_compile": True}
    trainer = settings.trainer(plugin, watch := Stopwatch(settings, peers), max_epochs=settings.rounds + 1)
    trainer.fit(with_mixin(Classifier)(net, 10, "update"), loader(batches))
    assert graphs_run(trainer), "no graph ran"
    first_accuracy = {"plain": rows["update"]["plain"][0]["accuracy"], "ours": trainer.logger.rows[0]["accuracy"]}
    check_same({**first_accuracy, "bare": torch.stack(scores).mean().item()}, tolerance=0.005)

    times = {name: seconds[1:] for name, seconds in {**times, "ours": watch.seconds}.items()}
    text = "transformer, five metrics, compiled, `compile_optimizer`; over a bare compiled loop with fused AdamW"
    peer = f"plain eager Lightning {ratio(times, 'plain', 'bare'):.2f}"
    yield Row(text, f"{ratio(times, 'ours', 'bare'):.2f}", peer, "at most 1.1")
