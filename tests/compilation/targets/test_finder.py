"""What the steps call decides what is compiled."""

import threading

import pytest
import torch
import torch.nn.functional as F
from counting import LONG_PLAN, classifier, compiling, like_plain
from lightning.pytorch.strategies import FSDPStrategy
from support import distributed, labelled, module, plugin_warnings
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.checkpoint import checkpoint


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, outputs))


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = mlp(5, 5), mlp(5, 5)

    def encode(self, x):
        return self.down(x).sin()

    def decode(self, code):
        return self.up(code)

    def refine(self, x):
        for _ in range(20):
            x = self.up(x)
        return x

    def first_weight(self):
        return self.down[0].weight

    def forward(self, x):
        return self.decode(self.encode(x))


def coding(self, x):
    return self.net.decode(self.net.encode(x)) + self.net.first_weight().sum()


@pytest.mark.parametrize(
    ("use", "plugin", "expected"),
    [
        (coding, {}, ["net.down", "net.up"]),
        (coding, {"compile": "!net.encode"}, ["net.up"]),
        (coding, {"compile": "!net.up"}, ["net.down"]),
        (lambda self, x: self.net.down(x), {}, ["net.down"]),
        (lambda self, x: self.net.refine(x), {}, ["net.up"]),
        (lambda self, x: self.net(x) + self.net.encode(x), {}, ["net", "net.down"]),
    ],
)
def test_the_parts_that_steps_call_are_found(use, plugin, expected):
    def step(self, batch, batch_idx):
        return F.mse_loss(use(self, batch[0]), batch[0])

    outcome = like_plain(lambda: module(net=Autoencoder(), training_step=step), plugin, **(LONG_PLAN if plugin else {}))
    assert list(outcome.report) == expected and not outcome.said and all(r.checked for r in outcome.report.values())
    assert not any(callable(value) for part in outcome.ours.modules() for value in vars(part).values())


def test_a_method_that_calls_bare_layers_is_named_in_a_warning():
    def step(self, batch, batch_idx):
        return self.net(self.coder.down[0](batch[0])[:, :5]).square().mean()

    outcome = like_plain(lambda: module(coder=Autoencoder(), idle=Autoencoder(), training_step=step))
    assert list(outcome.report) == ["net"] and [text[:24] for text in outcome.said] == ["No step called 'coder', "]


def test_a_forward_that_reads_the_trainer_gives_way_to_its_parts():
    def forward(self, x):
        return self.head(self.net(x)) * (1 + self.global_step)

    def make():
        step = lambda self, batch, index: F.cross_entropy(self(batch[0]), batch[1])  # noqa: E731
        return module(head=nn.Linear(4, 4), forward=forward, training_step=step)

    outcome = like_plain(make, {"max_recompiles": 0})
    assert not outcome.said and [report.calls for report in outcome.report.values()] == [1, 5, 5]


def test_a_checkpointed_llama_gives_way_to_the_parts_of_its_blocks():
    from transformers import LlamaConfig, LlamaForCausalLM

    def make():
        sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        net = LlamaForCausalLM(LlamaConfig(vocab_size=5, use_cache=False, **sizes))
        net.activation_checkpointing_enable()
        return module(net=net, training_step=lambda self, batch, index: self.net(batch[0].argsort(1)).logits.std())

    outcome = like_plain(make, max_epochs=1)
    assert not outcome.said and sum(r.weights for r in outcome.report.values() if r.fallback is None) > 0.5


def test_a_module_whose_own_forward_yields_no_graph_gives_way_to_its_parts():
    class Peeks(nn.Linear):
        def forward(self, x):
            x = super().forward(x).tanh()
            self.peak = max(x.flatten().tolist())
            return x

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.net(x)

    def make():
        torch.manual_seed(0)
        step = lambda self, batch, index: self(batch[0]).square().mean()  # noqa: E731
        return module(blocks=nn.ModuleList([Peeks(5, 5), Peeks(5, 5)]), forward=forward, training_step=step)

    reports = like_plain(make, max_epochs=1).report
    assert "parts are compiled instead" in reports["forward"].fallback and any(r.graphs for r in reports.values())


def test_the_report_gives_each_targets_share_of_the_weights():
    def step(self, batch, batch_idx):
        return self.critic(self.net(batch[0])).mean()

    trainer, _, callback = compiling(plugin={"compile": "net"})
    trainer.fit(module(net=nn.Linear(5, 4), critic=nn.Linear(4, 1, bias=False), training_step=step), labelled(8))
    assert callback.compile_report["net"].weights == 24 / 28


def test_a_break_in_one_of_torchs_layers_is_reported_once_at_the_users_line():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(5, 5), nn.Linear(5, 4)

        def forward(self, x):
            return self.head(self.lstm(x * 2)[0])

    resumes = torch.__version__ >= "2.16"  # after a break in a nested call
    outcome = like_plain(lambda: classifier(net=Recurrent()), validates=True, compiles=resumes)
    [place] = outcome.report["net"].graph_breaks
    assert resumes or "captured no graph" in outcome.report["net"].fallback
    assert place.startswith(f"{__file__}:{Recurrent.forward.__code__.co_firstlineno + 1}: ")


@pytest.mark.parametrize(("stages", "runs"), [(["train"], 3), (["validate", "predict"], 2 + 1), (["test"], 0)])
def test_compile_stages(stages, runs):
    trainer, backend, _ = compiling(plugin={"compile_stages": stages})
    model = classifier(predict_step=lambda self, batch: self.net(batch[0]))
    with plugin_warnings() as said:
        trainer.fit(model, labelled(12), labelled(8))
        trainer.predict(model, labelled(4))
    assert backend.real_runs == runs and not said


def test_code_that_fails_only_when_traced_has_its_effects_once():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.head, self.sizes, self.calls = nn.BatchNorm1d(5), nn.Linear(5, 4), [], 0

        def forward(self, x):
            self.calls += 1
            self.sizes.append(len(x))
            x = self.head(F.dropout(self.norm(x)))
            return x / torch.cat([torch._shape_as_tensor(x), torch._shape_as_tensor(x)]).sum()

    outcome = like_plain(lambda: classifier(net=Scaled()))
    assert len(outcome.said) == 1 and (outcome.ours.net.calls, outcome.ours.net.sizes) == (6, [4] * 6)


@pytest.mark.parametrize("choice", ["net.0", True])
def test_targets_keep_their_names_inside_fsdp(choice):
    class Net(nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x))

    def work(rank, options):
        def on_cpu(self, *args, init=FullyShardedDataParallel.__init__, **kwargs):
            init(self, *args, **{**kwargs, "device_id": torch.device("cpu")})

        FullyShardedDataParallel.__init__ = on_cpu  # in this rank's process only
        strategy = type("OnCPU", (FSDPStrategy,), {})(auto_wrap_policy={Net})
        trainer, backend, callback = compiling(plugin={"compile": choice}, **{**options, "strategy": strategy})
        trainer.fit(classifier(net=Net([mlp(5, 5), nn.Linear(5, 4)])), labelled(24))
        return list(callback.compile_report), backend.real_runs

    assert distributed(2, work) == [(["net" if choice is True else choice], 3)] * 2


def test_a_trainer_that_ends_leaves_the_settings_of_one_in_another_thread():
    def wait(self, batch, batch_idx):
        if batch_idx == 1:
            other.start()
            other.join()
            self.net[0].register_forward_hook(lambda layer, inputs, output: output * 0)
        outputs.append(self.net(batch[0]).detach().std(0).sum().item())

    outputs, other = [], threading.Thread(target=compiling()[0].fit, args=(classifier(), labelled(4)))
    compiling()[0].fit(module(training_step=wait), labelled(8))
    assert outputs[0] > 0 == outputs[1]
