"""A dependency may rename any private name. The run then gives plain Lightning's results, with one warning at most.

The rename is made on this package's side: it is imported again, with the name changed in all of `_compat/`.
"""

import ast
import functools
import importlib
import importlib.machinery
import multiprocessing
import random
import re
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import lightning as L
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from support import PACKAGE, distributed, labelled, make_trainer, module, plugin_warnings, values
from torch import nn

from lightning_compile_metrics import CompileMetricsCallback


def private_names():
    """Those that start with an underscore, and those below a private module, which the `NEEDED` tuples list."""
    used, ours = set(), set()
    # tests/values/kernels/test_changed_functions.py covers the names of torchmetrics' functions.
    files = [file for file in (PACKAGE / "_compat").glob("[a-z]*.py") if file.stem != "torchmetrics_functions"]
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute):
                (ours if getattr(node.value, "id", "") == "self" else used).add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                used.update(re.findall(r"\b_\w+", node.value))
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                ours.add(node.name)
    names = {name for name in used if re.match("_[a-zA-Z]", name)}
    for file in files:
        needed = getattr(importlib.import_module(f"{PACKAGE.name}._compat.{file.stem}"), "NEEDED", ())
        names.update(path.rpartition(".")[2] for path in needed)
    return sorted(name for name in names - ours if not name.startswith("__"))


def import_with_a_renamed(name):
    get_code = importlib.machinery.SourceFileLoader.get_code

    def renaming(loader, module_name):
        if not module_name.startswith(f"{PACKAGE.name}._compat."):
            return get_code(loader, module_name)
        for node in ast.walk(tree := ast.parse(loader.get_source(module_name))):
            if isinstance(node, ast.Attribute) and node.attr == name:
                node.attr += "_renamed"
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = re.sub(rf"\b{name}\b", f"{name}_renamed", node.value)
            elif isinstance(node, ast.alias) and node.name == name:
                node.name, node.asname = f"{name}_renamed", node.asname or name
        return compile(tree, loader.path, "exec")

    importlib.machinery.SourceFileLoader.get_code = renaming
    for loaded in [loaded for loaded in sys.modules if loaded.startswith(PACKAGE.name)]:
        del sys.modules[loaded]
    return importlib.import_module(PACKAGE.name)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.2))
        self.head, self.unused = nn.Linear(6, 4), nn.Linear(6, 2)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), self.unused(features)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.mean = Net(), tm.MeanMetric()
        scores = {"f1": tm.F1Score("multiclass", num_classes=4), "recall": tm.Recall("multiclass", num_classes=4)}
        self.scores = tm.MetricCollection(scores)

    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.net(batch[0])[0], batch[1])
        self.mean(loss)
        self.log_dict({"loss": loss, "mean": self.mean}, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.scores.update(self.net(batch[0])[0], batch[1])
        self.log_dict(self.scores)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05, weight_decay=0.5)


def trained(package=None):
    torch.manual_seed(0)
    callbacks = [EarlyStopping("f1", mode="max"), ModelCheckpoint(monitor="f1", mode="max")]
    model_class = Model
    if package is not None:
        options = {"compile_kwargs": {"backend": "aot_eager"}, "compile_stages": "train", "compile_cache": "cache.bin"}
        callbacks.append(package.CompileMetricsCallback(compile=True, **options))
        model_class = type("Mixed", (package.CompileMetricsMixin, Model), {})
    model, trainer = model_class(), make_trainer(*callbacks, plugin=False, max_epochs=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, labelled(8), labelled(8))
        tested = trainer.validate(model, labelled(8), verbose=False)
    said = {str(warning.message) for warning in caught if warning.category.__name__ == "CompileMetricsWarning"}
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    return [weights, trainer.logger.rows, tested], said


def trained_with_a_renamed(name):
    return trained(import_with_a_renamed(name))


@functools.cache
def plain_results():
    assert not trained(sys.modules[PACKAGE.name])[1]  # which also spares each child process torch's imports
    return trained()[0]


NAMES = private_names()
QUICK = {"_aot_id", "_trainer", "_reductions", "_groups", *random.Random(0).sample(NAMES, 6)}


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_a_run_without_a_private_name_has_plain_lightnings_results(name):
    expected = plain_results()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        found, said = pool.submit(trained_with_a_renamed, name).result()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert len(said) <= 1, said


def test_the_warning_names_the_dependency_its_version_and_the_loss(monkeypatch):
    trainer = make_trainer()
    monkeypatch.delattr(trainer.validate_loop, "_logged_outputs")
    with plugin_warnings() as said:
        trainer.fit(module(), values(1, 2))
    (warning,) = said
    assert all(part in warning for part in (f"lightning {L.__version__}", "_logged_outputs", "plain Lightning's"))


def test_the_model_is_compiled_when_the_gate_for_lightnings_loops_is_closed(monkeypatch):
    def backend(graph, inputs):
        return lambda *args: calls.append(graph) or graph(*args)

    def step(self, batch, batch_idx):
        self.log("loss", loss := nn.functional.cross_entropy(self.net(batch[0]), batch[1]))
        return loss

    calls, models = [], [module(training_step=step) for _ in range(2)]
    (plain := make_trainer(plugin=False)).fit(models[0], labelled())
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": backend}})
    monkeypatch.delattr(trainer.validate_loop, "_logged_outputs")
    with plugin_warnings() as said:
        trainer.fit(models[1], labelled())
    report = trainer.callbacks[0].compile_report["net"]
    assert len(said) == 1 and len(calls) >= len(labelled()) and not report.fallback
    assert trainer.logger["loss"] == pytest.approx(plain.logger["loss"])
    assert vars(models[1].net).keys() == vars(models[0].net).keys() and "load_state_dict" not in vars(models[1])


def test_strict_compile_raises_at_a_closed_gate(monkeypatch):
    trainer = make_trainer(CompileMetricsCallback(strict_compile=True), plugin=False)
    monkeypatch.delattr(trainer.validate_loop, "_logged_outputs")
    with pytest.raises(RuntimeError, match=r"_logged_outputs.*Upgrade"):
        trainer.fit(module(), values(1, 2))


def test_a_gate_that_is_closed_on_one_rank_is_closed_on_all():
    def step(self, batch, batch_idx):
        self.total.update(batch)
        self.log("total", self.total)

    def work(rank, ddp):
        trainer = make_trainer(**ddp)
        if rank == 1:
            del trainer.validate_loop._logged_outputs
        with plugin_warnings() as said:
            model = module(validation_step=step, total=tm.SumMetric())
            results = trainer.validate(model, values(1, 2, 4, 8), verbose=False)
        return results, len(said)

    assert distributed(2, work) == [([{"total": 15}], 1), ([{"total": 15}], 0)]
