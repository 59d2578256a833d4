"""Getting into a program: the import, which changes nothing, and the environment variable."""

import json
import os
import pickle
import subprocess
import sys
import tomllib

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from support import ROOT, labelled, make_trainer

from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin

VARIABLE = "LIGHTNING_COMPILE_METRICS"


@pytest.fixture
def _entry_points(tmp_path, monkeypatch):
    """Those of pyproject.toml, for a checkout that is not installed. Of two with one name, Python reads the first."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "site/lightning_compile_metrics-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
    lines = [f"[{group}]\n{n} = {to}\n" for group, own in project["entry-points"].items() for n, to in own.items()]
    (info / "entry_points.txt").write_text("".join(lines))
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(info.parent), str(ROOT)]))


pytestmark = pytest.mark.usefixtures("_entry_points")


def model_of(package):
    class Model(CompileMetricsMixin, package.LightningModule):
        def validation_step(self, batch):
            self.log("pair", torch.tensor([3.0, 4.0]))

    return Model()


def labels_from(trainer, package=L):
    (result,) = trainer.validate(model_of(package), labelled(4), verbose=False)
    assert sum(isinstance(callback, CompileMetricsCallback) for callback in trainer.callbacks) == 1
    return [name.removeprefix("pair/") for name in result]


def named(*labels):
    return {"compile": False, "class_names": {"pair": labels}}


@pytest.mark.filterwarnings("ignore:Model has no parameters")
@pytest.mark.parametrize("package", [L, pl])
@pytest.mark.parametrize(("value", "labels"), [("1", ["0", "1"]), (json.dumps(named("a", "b")), ["a", "b"])])
def test_the_variable_adds_the_callback(package, value, labels, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    trainer = package.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert labels_from(trainer, package) == labels


@pytest.mark.parametrize("value", ["", "0", " false"])
def test_the_variable_can_be_switched_off(value, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    assert make_trainer(plugin=False).callbacks == []


def test_a_callback_of_the_users_wins_however_it_comes(monkeypatch):
    monkeypatch.setenv(VARIABLE, json.dumps(named("a", "b")))
    assert labels_from(make_trainer(plugin=named("c", "d"))) == ["c", "d"]

    trainer = make_trainer(plugin=False)
    assert labels_from(trainer) == ["a", "b"]
    trainer.callbacks.append(CompileMetricsCallback(**named("e", "f")))
    assert labels_from(trainer) == ["e", "f"]

    model = model_of(L)
    model.configure_callbacks = lambda: CompileMetricsCallback(**named("g", "h"))
    assert make_trainer(plugin=False).validate(model, labelled(4), verbose=False) == [{"pair/g": 3, "pair/h": 4}]


def test_the_callbacks_of_an_earlier_trainer_may_be_used_again(monkeypatch):
    monkeypatch.setenv(VARIABLE, json.dumps(named("a", "b")))
    earlier = pickle.loads(pickle.dumps(make_trainer(plugin=False).callbacks))
    monkeypatch.setenv(VARIABLE, json.dumps(named("c", "d")))
    assert labels_from(make_trainer(*earlier, plugin=False)) == ["c", "d"]


@pytest.mark.parametrize("package", [L, pl])
def test_the_variables_callback_stays_out_of_the_list_that_the_trainer_was_given(package, monkeypatch):
    monkeypatch.setenv(VARIABLE, json.dumps(named("a", "b")))
    given = [other := package.Callback()]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = package.Trainer(accelerator="cpu", logger=False, callbacks=given, **quiet)
    assert given == [other]
    assert labels_from(trainer, package) == ["a", "b"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("{compile: false}", "is not JSON"),
        ("yes", "Set it to 1"),
        ("[1]", "not a JSON object"),
        ('{"compil": false}', "'compil'"),
        ('{"max_rows": 0}', "`max_rows` must be at least 1"),
    ],
)
def test_a_wrong_value_names_the_variable(value, text, monkeypatch):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(ValueError, match=f"{VARIABLE}.*{text}"):
        make_trainer(plugin=False)


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def test_importing_after_lightning_changes_nothing_and_a_trainer_does_not_import():
    said = run("""
import logging, os, sys, warnings
import lightning as L
from lightning_utilities.core import rank_zero

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
L.Trainer(accelerator="cpu", logger=False)
assert "_lightning_compile_metrics_factory" in sys.modules and "lightning_compile_metrics" not in sys.modules

def world():
    return dict(vars(rank_zero)), dict(os.environ), list(warnings.filters), list(logging.root.handlers)

before = world()
from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin
assert world() == before and "pytorch_lightning" not in sys.modules
assert issubclass(CompileMetricsCallback, L.Callback)
L.Trainer(accelerator="cpu", logger=False, callbacks=CompileMetricsCallback())

import pytorch_lightning
assert issubclass(CompileMetricsCallback, pytorch_lightning.Callback)
""")
    assert "GPU available" not in said


@pytest.mark.slow
def test_importing_before_pytorch_lightning_leaves_the_choice_to_the_program():
    said = run("""
import pickle, sys
from lightning_compile_metrics import CompileMetricsCallback, CompileMetricsMixin
assert not {"lightning", "pytorch_lightning"} & set(sys.modules)

class Mine(CompileMetricsCallback):
    pass

from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.demos.boring_classes import BoringModel

class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.add_lightning_class_args(Mine, "plugin")

arguments = ["--plugin.compile=true", "--plugin.compile_kwargs={backend: eager}"]
arguments += ["--trainer.accelerator=cpu", "--trainer.max_steps=5"]
cli = CLI(BoringModel, run=False, args=arguments)
cli.trainer.fit(cli.model)
assert pickle.loads(pickle.dumps(cli.trainer.callbacks[0])).compile_report["layer"].graphs
assert "lightning" not in sys.modules
""")
    assert "graphs" in said  # the report reaches the logger of this package
