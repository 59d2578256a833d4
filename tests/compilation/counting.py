"""A compile backend that counts, so that the tests do not rely on the plugin's own report, and a run beside plain."""

import contextlib
import logging
from typing import NamedTuple

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from support import labelled, make_trainer, module, plugin_warnings

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


class Backend:
    """aot_eager underneath: a backend that only passes graphs through hides some recompiles."""

    def __init__(self):
        self.graphs = self.runs = self.nodes = 0

    @property
    def real_runs(self):
        """Without the one in which each graph is checked."""
        return self.runs - self.graphs

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1
        self.nodes += len(graph.graph.nodes)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def compiling(*callbacks, plugin=None, **options):
    """A Trainer, its backend, and the plugin's callback."""
    plugin, backend = dict(plugin or {}), Backend()
    plugin["compile_kwargs"] = {"backend": backend, **plugin.get("compile_kwargs", {})}
    trainer = make_trainer(*callbacks, plugin=plugin, **options)
    return trainer, backend, next(callback for callback in trainer.callbacks if hasattr(callback, "compile_report"))


@contextlib.contextmanager
def told():
    """A list of the plugin's lines of information."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("lightning.pytorch.compile_metrics")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def classify(self, batch, batch_idx):
    return F.cross_entropy(self.net(batch[0]), batch[1])


def classifier(**members):
    return module(**{"training_step": classify, "validation_step": classify, "test_step": classify, **members})


class Tape(L.Callback):
    """The gradients of every step, with None where a weight has none."""

    def __init__(self):
        self.gradients = []

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.gradients.append(
            {name: w.grad if w.grad is None else w.grad.clone() for name, w in model.named_parameters()}
        )


class StopAt(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= trainer.global_step >= self.step


LONG_PLAN = {"max_epochs": 10**9, "callbacks": lambda: [StopAt(12)]}
"""For `like_plain`: a job of which "auto" compiles the last two steps."""


class Outcome(NamedTuple):
    said: list[str]
    report: dict
    backend: Backend
    plain: L.LightningModule
    ours: L.LightningModule


def like_plain(
    make, plugin=None, inductor=False, tolerance=1e-4, validates=False, callbacks=list, compiles=True, **options
):
    """Fits `make()` for 2 epochs of 3 steps without and with the callback, and compares all gradients and buffers.

    A compiled graph must have run, or with `compiles=False` none.
    """
    backend, found, models = Backend(), [], []
    for arguments in (False, {**({} if inductor else {"compile_kwargs": {"backend": backend}}), **(plugin or {})}):
        torch.manual_seed(0)
        models.append(model := make())
        trainer = make_trainer(tape := Tape(), *callbacks(), plugin=arguments, **{"max_epochs": 2, **options})
        with plugin_warnings() as said:
            trainer.fit(model, labelled(12), labelled(8) if validates else None)
        found.append([tape.gradients, model.state_dict(), getattr(model, "seen", None), torch.get_rng_state()])
    assert found[0][0]
    torch.testing.assert_close(found[1], found[0], atol=tolerance, rtol=tolerance)
    report = next(callback.compile_report for callback in trainer.callbacks if hasattr(callback, "compile_report"))
    accepted = sum(target.checked + len(target.unchecked) for target in report.values())
    assert bool(accepted) == compiles, f"{accepted} compiled graphs ran: {said}"
    return Outcome(said, report, backend, *models)
