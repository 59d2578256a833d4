"""A compiled target gets the gradients of plain Lightning, and stays compiled. Only inductor shows its faults."""

import json
from itertools import accumulate
from pathlib import Path

import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from counting import Backend, classifier, like_plain
from support import distributed, labelled, make_trainer, module
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


def assert_compiled(outcome, name="net"):
    assert not outcome.said and outcome.report[name].graphs and outcome.report[name].fallback is None


class Queue(nn.Linear):
    """As in MoCo."""

    def __init__(self, write):
        super().__init__(5, 4)
        self.register_buffer("queue", torch.randn(4, 4))
        self.write = write

    def forward(self, x):
        queries = super().forward(F.dropout(x, 0.1))
        logits = queries @ self.queue.clone()
        if self.write == "in place":
            self.queue.copy_(queries.detach())
        elif self.write == "through data":
            self.queue.data[:] = queries.detach()
        return logits


@pytest.mark.parametrize("write", ["in place", "through data", "in the step"])
def test_a_buffer_that_is_read_and_then_overwritten(write):
    def step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1]) + self.net(batch[0] + 1).square().mean()
        if write == "in the step":
            self.net.queue.data.copy_(batch[0][:, :4])
        return loss

    assert_compiled(like_plain(lambda: module(net=Queue(write), training_step=step), inductor=True))


def test_spectral_norm_on_real_and_fake():
    def step(self, batch, batch_idx):
        return (F.softplus(-self.net(batch[0])) + F.softplus(self.net(batch[0] + 1))).mean()

    def make():
        return module(net=nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 2))), training_step=step)

    assert_compiled(outcome := like_plain(make, inductor=True))
    assert outcome.report["net"].checked == outcome.report["net"].graphs


def test_an_input_that_is_changed_in_place_by_the_target_or_after_it():
    class Copying(nn.Linear):
        def forward(self, x):
            return super().forward(x.clone())

    def step(self, batch, batch_idx):
        x = batch[0] * self.scale
        x += self.net(x)
        return self.head(x).square().mean() + x.sum()

    def make():
        head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 2))
        return module(net=Copying(5, 5), head=head, scale=nn.Parameter(torch.ones(5)), training_step=step)

    assert_compiled(outcome := like_plain(make, inductor=True))
    assert_compiled(outcome, "head")


def test_batch_norm_whose_statistics_are_also_read():
    class Renorm(nn.BatchNorm1d):
        def forward(self, x):
            return self.running_var.clone() * super().forward(x)

    assert_compiled(like_plain(lambda: classifier(net=nn.Sequential(nn.Linear(5, 4), Renorm(4))), inductor=True))


def test_batch_norm_in_evaluation_and_then_in_training_before_one_backward_pass():
    def step(self, batch, batch_idx):
        frozen = self.net.eval()(batch[0])
        self.net.train()(batch[0])
        return frozen.square().mean()

    assert_compiled(like_plain(lambda: module(net=nn.BatchNorm1d(5), training_step=step)))


def test_views_that_cross_a_graph_break_stay_compiled():
    class Gated(nn.Linear):
        def forward(self, x):
            value, gate = super().forward(x).chunk(2, 1)
            torch._dynamo.graph_break()
            return value * gate

    assert_compiled(like_plain(lambda: classifier(net=Gated(5, 8))))


def test_a_weight_that_the_forward_changes_makes_it_eager():
    def make():
        return module(
            net=nn.Embedding(4, 5, max_norm=1.0), training_step=lambda self, batch, i: self.net(batch[1]).sum()
        )

    assert ["changes the parameter `weight`" in text for text in like_plain(make, compiles=False).said] == [True]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 4), nn.Linear(5, 4)

    def forward(self, x):
        return self.first(x).tanh(), (self.second(x) * 0).sqrt() if self.is_singular else self.second(x).tanh()


@pytest.mark.parametrize("is_singular", [False, True], ids=["plain", "with an infinite derivative"])
def test_weights_behind_an_unused_output_get_no_gradient(is_singular):
    def step(self, batch, batch_idx):
        return self.net(self.stem(batch[0]))[0 if is_singular else batch_idx % 2].square().mean()

    def make():
        net = Heads()
        net.is_singular = is_singular
        return module(stem=nn.Linear(5, 5), net=net, training_step=step)

    assert_compiled(like_plain(make, inductor=not is_singular))


def test_an_unused_output_under_ddp():
    def work(rank, options):
        def make():
            net = Heads()
            net.is_singular = False
            return module(net=net, training_step=lambda self, batch, index: self.net(batch[0])[0].sum())

        outcome = like_plain(make, **{**options, "strategy": "ddp_find_unused_parameters_true"})
        return outcome.said, outcome.report["net"].checked

    assert distributed(2, work) == [([], 2)] * 2  # the last batch is short


def test_a_float32_island_under_mixed_precision():
    class Island(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x.float())

    def make():
        return classifier(net=nn.Sequential(Island(5, 16), Island(16, 4)))

    assert_compiled(like_plain(make, tolerance=1e-5, precision="bf16-mixed"))


def test_retain_graph_from_a_later_step_on_makes_it_eager():
    def step(self, batch, batch_idx):
        self.zero_grad()
        output = self.net(batch[0])
        if batch_idx:
            self.manual_backward(output.sum(), retain_graph=True)
        self.manual_backward(output.square().sum())
        self.optimizers().step()

    def make():
        return module(net=nn.Sequential(nn.Linear(5, 32), nn.GELU()), training_step=step, automatic_optimization=False)

    (text,) = like_plain(make, inductor=True).said
    assert "`retain_graph=True`" in text


def test_a_step_needs_no_more_memory_than_under_a_plain_compile():
    def peak(wrap, plugin):
        profile = torch.profiler.profile(profile_memory=True, acc_events=True)
        model = module(
            net=wrap(nn.Sequential(nn.Linear(4, 64), nn.GELU())),
            training_step=lambda self, batch, index: self.net(batch).sum(),
            on_train_batch_start=lambda self, batch, index: profile.start() if index == 3 else None,
            on_train_batch_end=lambda self, outputs, batch, index: profile.stop() if index == 3 else None,
        )
        make_trainer(plugin=plugin).fit(model, DataLoader(torch.randn(4, 4096, 4), batch_size=None))
        profile.export_chrome_trace("trace.json")
        events = [e for e in json.loads(Path("trace.json").read_text())["traceEvents"] if e["name"] == "[memory]"]
        return max(accumulate(event["args"]["Bytes"] for event in sorted(events, key=lambda event: event["ts"])))

    activation = 4096 * 64 * 4
    assert activation < peak(lambda net: net, {}) < peak(torch.compile, False) + activation / 2


class Recomputed(nn.Module):
    def __init__(self, has_break, is_reentrant):
        super().__init__()
        self.stem, self.head, self.is_reentrant = nn.Linear(5, 5), nn.Linear(5, 4), is_reentrant
        self.blocks = nn.ModuleList(Block(has_break) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return self.head(x)


class Block(nn.Sequential):
    def __init__(self, has_break):
        super().__init__(nn.Linear(5, 5), nn.Dropout(0.2), nn.Tanh())
        self.has_break = has_break

    def forward(self, x):
        x = super().forward(x)
        if self.has_break:
            torch._dynamo.graph_break()
        return x.sin() * x


@pytest.mark.parametrize(("has_break", "is_reentrant"), [(False, False), (True, False), (True, True)])
def test_activation_checkpointing_with_dropout(has_break, is_reentrant):
    outcome = like_plain(lambda: classifier(net=Recomputed(has_break, is_reentrant)))
    assert_compiled(outcome, "net.blocks.*" if has_break else "net")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch 2.9 always tries its newest graph first")
def test_a_checkpointed_target_that_one_step_calls_with_two_shapes():
    def step(self, batch, batch_idx):
        return sum(checkpoint(self.net, x, use_reentrant=False).square().mean() for x in (batch[0], batch[0][:3]))

    def backend(graph, inputs):
        """The graph for any batch size saves other tensors than the one for the first."""
        return graph if any(isinstance(value, torch.SymInt) for value in inputs) else Backend()(graph, inputs)

    assert_compiled(like_plain(lambda: module(training_step=step), {"compile_kwargs": {"backend": backend}}))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_gradient_checkpointing_of_transformers(is_reentrant):
    from transformers import GPT2Config, GPT2LMHeadModel

    def step(self, batch, batch_idx):
        tokens = batch[0].argsort(1)
        return self.net(input_ids=tokens, labels=tokens).loss

    def make():
        net = GPT2LMHeadModel(GPT2Config(vocab_size=5, n_embd=4, n_layer=2, n_head=1, bos_token_id=1, eos_token_id=1))
        net.activation_checkpointing_enable({"use_reentrant": is_reentrant})
        return module(net=net.train(), training_step=step)

    outcome = like_plain(make)
    assert not outcome.said and sum(r.weights for r in outcome.report.values() if r.fallback is None) > 0.05


@pytest.mark.parametrize("setting", [{"donated_buffer": False}, {"backward_pass_autocast": [{"device_type": "cpu"}]}])
def test_a_setting_of_the_users_reaches_the_backend(setting):
    def backend(graph, inputs):
        seen.append({name: getattr(torch._functorch.config, name) for name in setting})
        return graph

    seen = []
    with torch._functorch.config.patch(setting):
        make_trainer(plugin={"compile_kwargs": {"backend": backend}}).fit(classifier(), labelled(4))
    assert seen == [setting]
