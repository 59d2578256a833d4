"""Step times of workloads that are meant for a GPU: `scripts/benchmark --device cuda gpu-gpt`.

The program is the usual one: bf16, a loss on the progress bar, five metrics (or perplexity) per epoch, AdamW, and data
on the device. A contender's time is that of its median epoch, after one that warms up.
"""

import contextlib
import copy
import io
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MetricCollection
from torchmetrics.text import Perplexity

from .gpu_models import CLASSES, workload
from .harness import Row, Settings, five_metrics, graphs_run, with_mixin
from .training import Batches, Stopwatch, loader

_STEPS = 50
_CUDA_GRAPHS = {"compile": ["net", "criterion"], "compile_kwargs": {"mode": "reduce-overhead"}}


class Program(L.LightningModule):
    def __init__(self, net: nn.Module, is_language: bool, fused: bool | None) -> None:
        super().__init__()
        self.net, self.criterion, self.fused = net, nn.CrossEntropyLoss(), fused
        self.metrics = MetricCollection({"perplexity": Perplexity()}) if is_language else five_metrics(CLASSES)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        logits = self.net(batch[0])
        loss = self.criterion(logits.flatten(0, -2), batch[1].flatten())
        self.metrics.update(logits, batch[1])
        self.log_dict(self.metrics, on_step=False, on_epoch=True)
        self.log("loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, fused=self.fused)


def in_lightning(
    settings: Settings, net: nn.Module, batches: Batches, plugin: dict[str, Any] | None, fused: bool | None = None
) -> list[float]:
    model = (Program if plugin is None else with_mixin(Program))(net, batches[0][1].ndim > 1, fused)
    options = {"max_epochs": settings.rounds + 1, "precision": "bf16-mixed", "enable_progress_bar": True}
    with contextlib.redirect_stdout(io.StringIO()):
        trainer = settings.trainer(plugin, watch := Stopwatch(settings), **options)
        trainer.fit(model, loader(batches))
    assert plugin is None or graphs_run(trainer), "no graph ran"
    return watch.seconds


def by_hand(settings: Settings, net: nn.Module, batches: Batches, as_one_graph: bool) -> list[float]:
    """No Lightning and no metrics. As one CUDA graph, model, loss and optimizer are a single launch: the limit."""

    def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())

    def step(inputs: Tensor, labels: Tensor) -> None:
        optimizer.zero_grad()
        with torch.autocast(settings.device, torch.bfloat16, cache_enabled=False):
            loss = compiled(inputs, labels) if as_one_graph else loss_of(compiled(inputs), labels)
        loss.backward()
        optimizer.step()

    def replay(*batch: Tensor) -> None:
        for place, value in zip(static, batch, strict=True):
            place.copy_(value)
        graph.replay()

    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4, fused=True, capturable=as_one_graph)
    compiled = torch.compile(lambda x, y: loss_of(net(x), y)) if as_one_graph else torch.compile(net)
    if as_one_graph:
        static, stream, graph = [tensor.clone() for tensor in batches[0]], torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step(*static)
        torch.cuda.current_stream().wait_stream(stream)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            step(*static)
    run = replay if as_one_graph else step
    return [settings.timed(lambda: [run(*batch) for batch in batches]) for _ in range(settings.rounds + 1)]


def step_times(name: str, settings: Settings) -> Iterator[Row]:
    net, batches = workload(name, settings.device, _STEPS)
    contenders = {
        "plain": partial(in_lightning, plugin=None),
        "ours": partial(in_lightning, plugin={"compile": True}),
        "fused": partial(in_lightning, plugin={"compile": True}, fused=True),
        "optimizer": partial(in_lightning, plugin={"compile": True, "compile_optimizer": True}),
        "bare": partial(by_hand, as_one_graph=False),
    }
    if settings.device == "cuda":
        contenders["graphs"] = partial(in_lightning, plugin=_CUDA_GRAPHS, fused=True)
        contenders["limit"] = partial(by_hand, as_one_graph=True)
    precision, ms = torch.get_float32_matmul_precision(), {}
    torch.set_float32_matmul_precision("high")
    for who, contender in contenders.items():
        torch.compiler.reset()
        ms[who] = 1000 * statistics.median(contender(settings, copy.deepcopy(net), batches)[1:]) / _STEPS
    torch.set_float32_matmul_precision(precision)
    for above, below, text, target in (
        ("ours", "plain", "`compile=True`; over plain Lightning", "under 1"),
        ("optimizer", "plain", "with `compile_optimizer`; over plain Lightning", "under 1"),
        ("fused", "bare", "fused AdamW; over a bare compiled loop", "at most 1.05" * (name in ("encoder", "gpt"))),
        ("graphs", "limit", "CUDA graphs; over the whole step as one graph", "at most 1.2" * (name != "mlp")),
    ):
        if above in ms:
            yield Row(
                f"{name}, {text}", f"{ms[above] / ms[below]:.2f} ({ms[above]:.2f} ms)", f"{ms[below]:.2f} ms", target
            )
