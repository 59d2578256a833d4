"""Whole jobs, each in a new process with an empty compile cache: what the defaults cost or save a user."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

from .harness import Row, Settings, check_same, graphs_run, prepare_process, ratio
from .training import loader

ARCHITECTURES = ("GPT-2", "Llama", "ResNet")
_WORDY = "Llama of 32,000 words"
DEFAULTS = {"compile": "auto"}
_SHORT_STEPS, _STEPS_PER_EPOCH = 200, 100


class GatedMLP(nn.Module):
    """A model that compiles quickly and gains much from it, since most of its work is elementwise."""

    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(16, 512), nn.Linear(256, 10)

    def forward(self, features: Tensor) -> Tensor:
        values, gates = self.up(features).chunk(2, -1)
        hidden = values * gates.relu().square()
        return self.down(hidden * hidden.square().mean(-1, keepdim=True).add(1e-6).rsqrt())


class WithLoss(nn.Module):
    """A language model and its loss in one module, and so in one graph."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(tokens).logits.flatten(0, 1), labels.flatten())


def build(architecture: str) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    """A small configuration, with its default dropout, and an epoch of batches."""
    torch.manual_seed(0)
    if architecture == "gated MLP":
        net, inputs = GatedMLP(), torch.randn(_STEPS_PER_EPOCH, 2048, 16)
        labels = inputs[..., :10].argmax(-1)
    elif architecture == "ResNet":
        sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
        net = ResNetForImageClassification(ResNetConfig(num_labels=10, **sizes))
        inputs, labels = torch.randn(_STEPS_PER_EPOCH, 16, 3, 32, 32), torch.randint(10, (_STEPS_PER_EPOCH, 16))
    else:
        words, length = (32_000, 128) if architecture.startswith(_WORDY) else (256, 32)
        sizes = {"vocab_size": words, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        if architecture == "GPT-2":
            net = GPT2LMHeadModel(GPT2Config(n_positions=32, use_cache=False, bos_token_id=0, eos_token_id=0, **sizes))
        else:
            net = LlamaForCausalLM(LlamaConfig(intermediate_size=172, use_cache=False, **sizes))
        inputs = torch.randint(words, (_STEPS_PER_EPOCH, 4, length))
        labels = (inputs + 1) % words
        if architecture.endswith("with its loss"):
            net = WithLoss(net)
    return net, list(zip(inputs, labels, strict=True))


class Program(L.LightningModule):
    """It logs only its loss, so that faster metrics cannot hide a cost of compiling."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net, self.step_ends = net, []

    def on_train_batch_end(self, *args: Any) -> None:
        self.step_ends.append(time.perf_counter())

    def predict_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        output = self.net(*batch) if isinstance(self.net, WithLoss) else self.net(batch[0])
        return getattr(output, "logits", output)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        output = self.predict_step(batch)
        loss = F.cross_entropy(output.flatten(0, -2), batch[1].flatten()) if output.ndim else output
        self.log("loss", loss)
        return loss

    test_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


class Outcome(NamedTuple):
    seconds: float
    loss: float
    graphs: int
    """Of `fit`."""
    step_seconds: float
    """The median of the last 100 training steps."""


def run_job(device: str, architecture: str, steps: int, arguments: dict[str, Any] | None) -> Outcome:
    """`fit`, then `test` and `predict` on 20 batches. `arguments` are the callback's, or None for plain Lightning."""
    prepare_process()
    with tempfile.TemporaryDirectory() as empty:
        tempfile.tempdir = empty  # inductor keeps its precompiled headers there
        os.environ.update(TMPDIR=empty, TORCHINDUCTOR_CACHE_DIR=f"{empty}/inductor", TORCHINDUCTOR_COMPILE_THREADS="1")
        net, batches = build(architecture)
        model, started = Program(net), time.perf_counter()
        trainer = Settings(device, 1).trainer(arguments, max_epochs=-1, max_steps=steps)
        trainer.fit(model, loader(batches))
        graphs = graphs_run(trainer)
        (result,) = trainer.test(model, loader(batches[:20]), verbose=False)
        trainer.predict(model, loader(batches[:20]))
        seconds = time.perf_counter() - started
    step_seconds = statistics.median(end - start for start, end in pairwise(model.step_ends[-101:]))
    return Outcome(seconds, result["loss"], graphs, step_seconds)


def new_processes(at_once: int) -> ProcessPoolExecutor:
    """A pool that gives each job a new process, which has done its imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    return ProcessPoolExecutor(at_once, context, max_tasks_per_child=1)


def side_by_side(settings: Settings, architecture: str, steps: int, *contenders: dict | None) -> list[Outcome]:
    """Run jobs at the same time, on a core each, so that they meet the same state of the machine."""
    with new_processes(len(contenders) if settings.device == "cpu" else 1) as pool:
        outcomes = list(pool.map(partial(run_job, settings.device, architecture, steps), contenders))
    is_compiled = any(outcome.graphs for outcome in outcomes)  # training adds up the differences in rounding
    check_same(dict(enumerate(outcome.loss for outcome in outcomes)), tolerance=0.1 if is_compiled else 1e-5)
    return outcomes


def steps_for(settings: Settings, architecture: str, seconds: float) -> int:
    """How many steps take plain Lightning about this long."""
    (trial,) = side_by_side(settings, architecture, 150, None)
    return max(2, round(seconds / trial.step_seconds))


def short_jobs(settings: Settings) -> Iterator[Row]:
    for architecture in ARCHITECTURES:
        times: dict[str, list[float]] = {"plain": [], "ours": []}
        for index in range(max(1, settings.rounds // 2)):
            contenders = [("plain", None), ("ours", DEFAULTS)][:: -1 if index % 2 else 1]
            outcomes = side_by_side(settings, architecture, _SHORT_STEPS, *(arguments for _, arguments in contenders))
            for (name, _), outcome in zip(contenders, outcomes, strict=True):
                times[name].append(outcome.seconds)
        text = f"{architecture}, {_SHORT_STEPS} steps, `test` and `predict`, defaults; over plain Lightning"
        plain = f"plain Lightning {statistics.median(times['plain']):.1f} s"
        yield Row(text, f"{ratio(times, 'ours', 'plain'):.2f}", plain, "at most 1.05")


def whole_job(settings: Settings, architecture: str, seconds: float, target: str) -> Row:
    steps = steps_for(settings, architecture, seconds)
    plain, ours = side_by_side(settings, architecture, steps, None, DEFAULTS)
    text = f"{architecture}, {steps:,} steps, `test` and `predict`, defaults; over plain Lightning"
    found = f"{ours.seconds / plain.seconds:.2f} ({'compiled' if ours.graphs else 'eager'})"
    return Row(text, found, f"plain Lightning {plain.seconds:.0f} s", target)


def long_jobs(settings: Settings) -> Iterator[Row]:
    for architecture in ARCHITECTURES:
        yield whole_job(settings, architecture, settings.job_seconds, "at most 1.1")


def compiled_architecture(architecture: str, target: float, settings: Settings) -> Iterator[Row]:
    """Six minutes by default. "auto" compiles these models in a job of four and a half."""
    yield whole_job(settings, architecture, 4.8 * settings.job_seconds, f"compiled; at most {target}")


def loss_in_the_graph(settings: Settings) -> Iterator[Row]:
    for architecture in (_WORDY, f"{_WORDY}, with its loss"):
        plain, ours = side_by_side(settings, architecture, 40, None, {"compile": True, "compile_stages": "train"})
        assert ours.graphs, "no graph ran"
        text = f"{architecture}, a step after compiling; over plain Lightning"
        yield Row(text, f"{ours.step_seconds / plain.step_seconds:.2f}", f"{1000 * plain.step_seconds:.0f} ms")


def compiled_job(settings: Settings) -> Iterator[Row]:
    """The eager job is run in full only if its estimate says that it could be the faster baseline."""
    eager_seconds = 3 * settings.job_seconds
    steps = steps_for(settings, "gated MLP", eager_seconds)
    insisting, ours = side_by_side(settings, "gated MLP", steps, {"compile": True}, DEFAULTS)
    assert insisting.graphs, "no graph ran under compile=True"
    eager = f"about {eager_seconds:.0f} s, estimated from its first steps"
    if insisting.seconds > 0.85 * eager_seconds:
        eager_seconds = side_by_side(settings, "gated MLP", steps, {"compile": False})[0].seconds
        eager = f"{eager_seconds:.0f} s"
    text = f"gated MLP, {steps:,} steps, defaults; over the faster of `compile=True` and `compile=False`"
    found = f"{ours.seconds / min(insisting.seconds, eager_seconds):.2f} ({'compiled' if ours.graphs else 'eager'})"
    yield Row(text, found, f"`True` {insisting.seconds:.0f} s; `False` {eager}", "at most 1.1")
