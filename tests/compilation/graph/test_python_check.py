"""A compiled call is compared with the user's own Python now and then, so that a stale trace goes out of use."""

import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from counting import like_plain
from nets import AOT_EAGER, Net, program
from support import labelled, make_trainer, plugin_warnings
from torch import nn
from torch.utils.checkpoint import checkpoint


def phase():
    """Dynamo does not notice that this changes."""
    return 2.0 if os.getenv("PHASE") == "late" else 1.0


def in_the_output(self, x):
    return {"scores": [F.dropout(self.norm(self.layer(x))) * phase()]}


def in_a_buffer(self, x):
    self.total.add_(x.mean() * phase())
    return {"scores": [F.dropout(self.norm(self.layer(x)))]}


def phased(forward, monkeypatch, first_late_step, call=lambda net, x: net(x)):
    def step(self, x, index):
        monkeypatch.setenv("PHASE", "late" if self.global_step >= first_late_step else "early")
        return call(self.net, x)["scores"][0].square().mean()

    return program(Net(forward, norm=nn.BatchNorm1d(5), total=torch.zeros(())), step)


@pytest.mark.parametrize("forward", [in_the_output, in_a_buffer])
def test_a_step_in_which_they_differ_gets_the_eager_result_and_changes_state_once(forward, monkeypatch):
    (text,) = like_plain(lambda: phased(forward, monkeypatch, 6), max_epochs=3).said
    assert "'net'" in text and "Python code in step 6" in text


@pytest.mark.parametrize("call", [lambda net, x: net(x), lambda net, x: checkpoint(net, x, use_reentrant=False)])
def test_within_a_long_epoch_it_is_noticed_by_twice_the_steps(call, monkeypatch):
    model = phased(in_the_output, monkeypatch, 9, call)
    with plugin_warnings() as said:
        (trainer := make_trainer(plugin=AOT_EAGER)).fit(model, labelled(80))
    assert len(said) == 1 and "in step 16" in said[0]
    assert trainer.callbacks[0].compile_report["net"].steps == 17


@pytest.mark.parametrize(("epochs", "batches", "most"), [(1, 300, 9), (150, 2, 20)])
def test_few_steps_run_twice_however_short_the_epochs_are(epochs, batches, most):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            eager_calls.append(1)
        return self.layer(x)

    eager_calls = []
    make_trainer(plugin=AOT_EAGER, max_epochs=epochs, logger=False).fit(program(Net(forward)), labelled(4 * batches))
    assert most // 2 < len(eager_calls) <= most


def keeps(self, x):
    self.kept["sum"] = self.kept["sum"] + x.detach().sum()
    return self.layer(x)


def hooks_its_input(self, x):
    x.register_hook(lambda gradient: 2 * gradient)
    return self.layer(x)


def changes_its_input(self, x):
    return self.layer(x.mul_(2))


@pytest.mark.parametrize("forward", [keeps, hooks_its_input, changes_its_input])
def test_a_side_effect_happens_once(forward):
    def step(self, x, index):
        return self.net(x * self.scale).square().mean() + self.net.kept["sum"] * self.scale.sum()

    def make():
        return program(Net(forward, kept={"sum": torch.zeros(())}), step, scale=nn.Parameter(torch.ones(5)))

    assert not like_plain(make, {"compile": "net"}, max_epochs=1).said


def test_an_operator_that_changes_buffers_undeclared_moves_them_once():
    def forward(self, x):
        state = self.is_on, self.is_on, self.low, self.high, self.scale, self.zero
        return torch.fused_moving_avg_obs_fake_quant(self.layer(x), *state, 0.5, 0, 255, -1)

    def make():
        limits = {"low": torch.tensor(-0.1), "high": torch.tensor(0.1), "scale": torch.ones(1)}
        return program(Net(forward, is_on=torch.tensor([1]), zero=torch.zeros(1, dtype=torch.int32), **limits))

    like_plain(make, max_epochs=1)


def test_a_backend_that_goes_wrong_later_is_noticed():
    def backend(graph, inputs):
        return lambda *args: [output * (1 + (next(calls) > 2)) for output in graph(*args)]

    calls = itertools.count()  # one for verification, and then one per step
    plugin = {"compile_kwargs": {"backend": backend}}
    (text,) = like_plain(lambda: program(Net(lambda self, x: F.dropout(self.layer(x)))), plugin, max_epochs=1).said
    assert "in step 2" in text


def test_a_stale_trace_around_a_transformers_model_is_noticed(monkeypatch):
    """Its forward sets and resets a context variable, which is no side effect."""
    from transformers import BertConfig, BertModel

    def forward(self, x):
        return {"scores": [self.bert(x.argsort(1)).last_hidden_state * phase()]}

    def make():
        model = phased(forward, monkeypatch, 2)
        sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        model.net.bert = BertModel(BertConfig(vocab_size=5, **sizes)).train()
        return model

    (text,) = like_plain(make, max_epochs=1).said
    assert "Python code in step 2" in text


@pytest.mark.parametrize("is_stale", [False, True])
def test_kernels_that_draw_dropout_differently_are_no_alarm_and_hide_no_stale_rate(is_stale, monkeypatch):
    def forward(self, x):
        hidden = self.layer(x)[None, None]
        if not torch.compiler.is_compiling():
            torch.rand(3)  # as CUDA's flash attention uses more of the generator than the kernel for masks
        hidden = F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.2 * phase())
        return {"scores": [F.dropout(hidden, 0.3) + torch.randn(5)]}

    with plugin_warnings() as said:
        make_trainer(plugin=AOT_EAGER).fit(phased(forward, monkeypatch, 2 if is_stale else 9), labelled(12))
    assert ["Python code in step 2" in text for text in said] == [True] * is_stale
