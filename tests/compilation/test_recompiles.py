"""Few graphs, an account of each, and eager execution where there can be none."""

import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from counting import classifier, compiling
from support import ROOT, labelled, make_trainer, module, plugin_warnings
from torch import nn
from torch.utils.data import DataLoader


def sequences(*shapes):
    return DataLoader([torch.randn(*shape, 5) for shape in shapes], batch_size=None)


def score(self, batch, batch_idx):
    return self.net(batch).square().mean()


@pytest.mark.parametrize(
    ("shapes", "graphs"),
    [
        ([(8,), (8,), (3,)], 2),
        ([(8, 7), (8, 8), (8, 12), (3, 9)], 2),
        ([(8, 7), (8, 9), (1, 4), (1, 6), (5, 5)], 3),
    ],
)
def test_changing_shapes(shapes, graphs):
    trainer, backend, _ = compiling(max_epochs=2, plugin={"max_recompiles": 0})
    trainer.fit(module(training_step=score), sequences(*shapes))
    assert backend.graphs == graphs


@pytest.mark.parametrize("sanity", [0, 2])
def test_no_new_graph_after_the_first_epoch_when_only_validation_has_a_short_batch(sanity):
    counts = []
    trainer, backend, _ = compiling(max_epochs=3, num_sanity_val_steps=sanity)
    trainer.fit(classifier(on_train_epoch_end=lambda self: counts.append(backend.graphs)), labelled(8), labelled(11))
    assert counts == [3, 3, 3]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.9 specialises this loss on the batch size")
def test_soft_targets_inside_the_model():
    class Net(nn.Linear):
        def forward(self, x, target):
            return F.cross_entropy(super().forward(x), target, label_smoothing=0.1)

    def step(self, batch, batch_idx):
        return self.net(batch, torch.rand(len(batch), 4).softmax(1))

    trainer, backend, _ = compiling()
    trainer.fit(module(net=Net(5, 4), training_step=step), sequences(*[(n,) for n in range(2, 14)]))
    assert (backend.graphs, backend.real_runs) == (2, 12)


def test_calls_outside_steps_and_under_torchs_switch_are_not_compiled():
    def step(self, batch, batch_idx):
        with torch.compiler.set_stance("force_eager"):
            self.net(torch.ones(2, 2, 5))
        return score(self, batch, batch_idx)

    trainer, backend, _ = compiling()
    trainer.fit(module(training_step=step, on_train_epoch_end=lambda self: self.net(torch.ones(5))), sequences((4,)))
    assert (backend.graphs, backend.real_runs) == (1, 1)


class Restless(nn.Linear):
    flavour = ""

    def forward(self, x):
        return super().forward(x) * len(self.flavour)


def restless():
    def step(self, batch, batch_idx):
        self.net.flavour += "!"
        return score(self, batch, batch_idx)

    return module(net=Restless(5, 4), training_step=step)


def test_the_report_gives_each_cause_and_line(caplog):
    class Broken(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x.sin()

    trainer, backend, callback = compiling()
    logging.getLogger("lightning.pytorch.compile_metrics").addHandler(caplog.handler)
    trainer.fit(
        module(net=Broken(5, 4), training_step=score, validation_step=score), sequences((4,), (3,)), sequences((4,))
    )
    logging.getLogger("lightning.pytorch.compile_metrics").removeHandler(caplog.handler)
    report = callback.compile_report["net"]
    assert report.graphs == backend.graphs and report.seconds > 0
    assert len(report.graph_breaks) == 1 and "test_recompiles.py" in report.graph_breaks[0]
    shape, mode = report.recompiles
    assert "to (3, 5)" in shape and f"test_recompiles.py:{score.__code__.co_firstlineno + 1}" in shape
    assert "evaluation" in mode
    assert "Compiling" in caplog.text and "graph breaks" in caplog.text and shape in caplog.text


def test_max_recompiles_names_the_cause():
    with pytest.raises(RuntimeError, match=r"'net'.*max_recompiles=1.*self\.flavour"):
        compiling(plugin={"max_recompiles": 1})[0].fit(restless(), sequences(*[(4,)] * 3))


def test_the_recompile_limit_gets_one_warning():
    trainer, _, callback = compiling()
    with plugin_warnings() as said:
        trainer.fit(restless(), sequences(*[(4,)] * 12))
    assert len(said) == 1 and "limit" in said[0] and "flavour" in said[0] and callback.compile_report["net"].fallback


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(5), nn.Linear(5, 4)

    def forward(self, x):
        x = self.norm(x)
        torch._dynamo.graph_break()
        return self.head(x)


def no_linear_layers(graph, inputs):
    if "linear" in graph.code:
        raise NotImplementedError("no such operator")
    return graph.forward


def test_a_failure_after_a_graph_break_runs_nothing_twice():
    model = classifier(net=Counting())
    with plugin_warnings() as said:
        make_trainer(plugin={"compile_kwargs": {"backend": no_linear_layers}}).fit(model, labelled(12))
    assert model.net.norm.num_batches_tracked == 3
    assert len(said) == 1 and "'net'" in said[0] and "no such operator" in said[0]


def test_fullgraph_falls_back_too():
    with plugin_warnings() as said:
        compiling(plugin={"compile_kwargs": {"fullgraph": True}})[0].fit(
            model := classifier(net=Counting()), labelled(12)
        )
    assert model.net.norm.num_batches_tracked == 3 and len(said) == 1


def test_strict_raises():
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": no_linear_layers}, "strict_compile": True})
    with pytest.raises(Exception, match="no such operator"):
        trainer.fit(classifier(), labelled(4))


def test_a_users_own_error_arrives_as_it_is():
    with plugin_warnings() as said, pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        compiling()[0].fit(classifier(net=nn.Linear(9, 4)), labelled(4))
    assert type(caught.value) is RuntimeError and not said


def test_a_target_that_no_step_calls_is_reported():
    with plugin_warnings() as said:
        compiling()[0].fit(module(), labelled(4))
    assert len(said) == 1 and "'net'" in said[0]


def test_torchs_settings_are_restored():
    before = torch._dynamo.config.get_config_copy()
    compiling()[0].fit(classifier(), labelled(4))
    assert torch._dynamo.config.get_config_copy() == before


@pytest.mark.slow
def test_no_cpp_compiler(tmp_path):
    script = "from counting import *; from support import *; make_trainer(plugin={}).fit(classifier(), labelled())"
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "tests/compilation"))
    env = {**os.environ, "CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("'net' runs eagerly") == 1 and "compiler" in done.stderr and "Traceback" not in done.stderr


ELSEWHERE = []


class Remembers(nn.Linear):
    def __init__(self, remember):
        super().__init__(5, 4)
        self.remember, self.bank, self.calls = remember, [], 0

    def forward(self, x):
        y = super().forward(x)
        self.remember(self, y.detach())
        return y


def count(self, y):
    self.calls += 1


@pytest.mark.parametrize(
    ("remember", "graphs", "name"),
    [
        (lambda self, y: self.bank.append(y), 4, "self.bank"),
        (count, 4, "self.calls"),
        (lambda self, y: ELSEWHERE.append(y), 4, "ELSEWHERE"),
    ],
)
def test_compiling_stops_once_growing_state_is_known_to_be_the_cause(remember, graphs, name):
    ELSEWHERE.clear()
    trainer, backend, _ = compiling()
    with plugin_warnings() as said:
        trainer.fit(model := classifier(net=Remembers(remember)), labelled(40))
    assert len(model.net.bank) + model.net.calls + len(ELSEWHERE) == 10
    assert backend.graphs == graphs and len(said) == 1 and name in said[0]


def test_a_list_that_each_step_clears_and_a_flag_that_alternates_stay_compiled():
    def step(self, batch, batch_idx):
        self.net.bank.clear()
        self.net.calls = batch_idx % 3
        return self.net(batch[0]).sum()

    trainer, backend, callback = compiling()
    net = Remembers(lambda self, y: self.bank.append(y * self.calls))
    trainer.fit(module(net=net, training_step=step), labelled(40))
    assert backend.real_runs == 10 and callback.compile_report["net"].fallback is None


def test_a_short_test_batch_after_fit_is_an_expected_recompile():
    trainer, _, callback = compiling(plugin={"max_recompiles": 0})
    trainer.fit(model := classifier(), labelled(14), labelled(14))
    trainer.test(model, labelled(7), verbose=False)
    assert all("changed shape" in cause for cause in callback.compile_report["net"].recompiles)
