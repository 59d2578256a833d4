"""Modules, Trainers and process launchers for the tests."""

import contextlib
import datetime
import inspect
import os
import pickle
import socket
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.multiprocessing
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_compile_metrics
from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin, CompileMetricsWarning
from lightning_compile_metrics._messages import Messages
from lightning_compile_metrics.checkpoint import Entry

ROOT = Path(__file__).parent.parent
PACKAGE = Path(lightning_compile_metrics.__file__).parent
# For `fit`, where this version of Lightning has the argument.
WEIGHTS_ONLY = {"weights_only": True} if "weights_only" in inspect.signature(L.Trainer.fit).parameters else {}


class Bare(L.LightningModule):
    def __init__(self, **attributes):
        super().__init__()
        torch.manual_seed(7)
        self.net = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 4))
        for name, value in attributes.items():
            setattr(self, name, value)

    def training_step(self, batch, batch_idx):
        return self.dummy_loss()

    def dummy_loss(self):
        return sum(parameter.square().sum() for parameter in self.net.parameters())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Mixed(CompileMetricsMixin, Bare):
    pass


BASE = Mixed
"""Of `module`. The `either_base` fixture runs a test with the mixin and without."""


def module(base=None, /, **members):
    """A module from hooks and attributes. A `training_step` that returns nothing gets a loss."""
    hooks = {name: value for name, value in members.items() if type(value) is type(module)}
    if step := hooks.get("training_step"):

        def training_step(self, batch, batch_idx):
            loss = step(self, batch, batch_idx)
            return loss if isinstance(loss, torch.Tensor) and loss.requires_grad else self.dummy_loss()

        hooks["training_step"] = training_step
    return type("Model", (base or BASE,), hooks)(
        **{name: value for name, value in members.items() if name not in hooks}
    )


class Recorder(L.pytorch.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))

    def log_hyperparams(self, params, *args, **kwargs):
        pass

    def __getitem__(self, key):
        return [row[key] for _, row in self.rows if key in row]


def make_trainer(*callbacks, plugin=True, **options):
    """`plugin`: False for plain Lightning, or the callback's arguments. True compiles nothing, a dict insists."""
    if plugin is not False:
        callbacks += (
            CompileMetricsCallback(**({"compile": False} if plugin is True else {"compile": True, **plugin})),
        )
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    basics = {"accelerator": "cpu", "max_epochs": 1, "logger": Recorder(), "log_every_n_steps": 1}
    return L.Trainer(callbacks=list(callbacks), **{**quiet, **basics, "enable_checkpointing": saves, **options})


def values(*numbers, batch_size=1):
    return DataLoader(torch.tensor(numbers, dtype=torch.float32), batch_size=batch_size)


def columns(*tensors, batch_size=4, **options):
    return DataLoader(TensorDataset(*map(torch.as_tensor, tensors)), batch_size=batch_size, **options)


def labelled(count=22, batch_size=4):
    features = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    return columns(features, features[:, :4].argmax(1), batch_size=batch_size)


def stored_parts(path):
    """Of the callback's entry in a checkpoint."""
    (entry := Entry(Messages())).read(torch.load(path, "cpu", weights_only=True))
    return entry.parts


def floats(metrics):
    return {name: float(value) for name, value in metrics.items()}


@contextlib.contextmanager
def plugin_warnings():
    """A list that holds the plugin's own warnings once the block ends."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield texts
        finally:
            texts += [str(w.message) for w in caught if w.category is CompileMetricsWarning]


def take_the_accelerators_path(monkeypatch):
    """Have the plugin treat CPU tensors as it does those whose values it must not look at."""
    for name, loaded in list(sys.modules.items()):
        if name.startswith("lightning_compile_metrics") and hasattr(loaded, "is_on_host"):
            monkeypatch.setattr(loaded, "is_on_host", lambda tensor: False)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def distributed(ranks, work, timeout=120):
    """Each rank's result of `work(rank, trainer_options)`, from real gloo processes."""
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        patience = datetime.timedelta(seconds=timeout / 2)
        torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", patience, ranks, rank)
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps(work(rank, {"devices": ranks, "strategy": "ddp"})))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        os._exit(0)

    group = torch.multiprocessing.start_processes(main, nprocs=ranks, join=False, start_method="fork")
    deadline = time.monotonic() + timeout
    try:
        while not group.join(1):
            assert time.monotonic() < deadline, "the ranks hang"
    finally:
        for process in group.processes:
            process.kill()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]


def peak_bytes(work):
    """The most memory that torch has allocated at one time during `work()`."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in changes]).cumsum(0).max())
