"""Python that dynamo is known to trace wrongly gives plain Lightning's results, even without verification."""

import functools
import random

import numpy as np
import pytest
import torch
import torch._functorch.config
import torch.nn.functional as F
from counting import like_plain
from nets import AOT_EAGER, Net, program
from support import labelled, make_trainer
from torch import nn
from torch.distributions import Distribution, Normal

UNVERIFIED = {"verify": False}
COMPILES_INV = torch.__version__ >= "2.13"


def from_a_random_object(self, x):
    return self.layer(x) * self.generator.random()


def from_numpy(self, x):
    return self.layer(x) * float(np.random.uniform()) + torch.from_numpy(np.random.randn(5)).float()


def from_a_cache(self, x):
    return self.layer(x) * self.pattern(5)


@pytest.mark.parametrize("forward", [from_a_random_object, from_numpy, from_a_cache])
def test_random_numbers_come_from_where_the_python_code_takes_them(forward):
    def make():
        np.random.seed(0)
        return program(Net(forward, generator=random.Random(0), pattern=functools.cache(lambda n: torch.rand(n))))

    like_plain(make, UNVERIFIED, max_epochs=1)


def test_a_cache_of_python_values_costs_no_graph_break():
    scale = functools.cache(lambda size: size**-0.5)
    outcome = like_plain(lambda: program(Net(lambda self, x: self.layer(x) * scale(5))), max_epochs=1)
    assert not outcome.report["net"].graph_breaks


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, net):
        context.net = net
        context.save_for_backward(x)
        return x.pow(3)

    @staticmethod
    def backward(context, gradient):
        return gradient * context.net.factor * context.saved_tensors[0].square(), None


def with_a_hook(self, x):
    (hidden := self.layer(x)).register_hook(lambda gradient: gradient * self.factor)
    return hidden.tanh()


def with_a_function(self, x):
    return Scaled.apply(self.layer(x), self).tanh()


@pytest.mark.parametrize("forward", [with_a_hook, with_a_function])
def test_backward_code_reads_a_value_that_is_set_after_the_forward(forward):
    def step(self, x, index):
        loss = self.net(x).sum()
        self.net.factor = index + 2
        return loss

    like_plain(lambda: program(Net(forward, factor=1), step), UNVERIFIED, max_epochs=1)


def test_a_second_derivative_through_a_custom_function():
    def step(self, x, index):
        return torch.autograd.grad(self.net(x.requires_grad_()).sum(), x, create_graph=True)[0].square().mean()

    like_plain(lambda: program(Net(with_a_function, factor=3), step), max_epochs=1)


@pytest.mark.slow
def test_a_float_that_changes_between_steps():
    def step(self, x, index):
        self.net.limit = 0.4 - index / 10
        return self.net(x).sum()

    net = functools.partial(Net, lambda self, x: self.layer(x).clamp(min=-self.limit, max=self.limit))
    like_plain(lambda: program(net(), step), UNVERIFIED, inductor=True, max_epochs=1)


@pytest.mark.parametrize("rate", [0.5, 0.0])
def test_a_memory_budget_does_not_draw_a_mask_again(rate):
    net = functools.partial(Net, lambda self, x: F.dropout(self.layer(x), rate))
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        like_plain(lambda: program(net()), UNVERIFIED, compiles=not rate, max_epochs=1)


def test_an_except_in_the_forward_gets_its_turn_and_state_changes_once():
    def forward(self, x, matrix):
        hidden = F.dropout(self.norm(self.layer(x)))
        try:
            return hidden @ torch.linalg.inv(matrix)
        except torch.linalg.LinAlgError:
            return hidden

    def step(self, x, index):
        return self.net(x, torch.eye(5) * (index != 2)).square().mean()

    like_plain(
        lambda: program(Net(forward, norm=nn.BatchNorm1d(5)), step), UNVERIFIED, max_epochs=1, compiles=COMPILES_INV
    )


def test_an_except_gets_its_turn_after_the_graph_has_been_rejected():
    def forward(self, x, index):
        try:
            return self.layer(x).index_select(1, index)
        except (IndexError, RuntimeError):
            return self.layer(x)

    def step(self, x, index):
        return self.net(x, torch.tensor([9 if index == 2 else 0])).square().mean()

    def triples(graph, example_inputs):
        return lambda *inputs: [3 * output for output in graph(*inputs)]

    plugin = {"compile_kwargs": {"backend": triples}}
    like_plain(lambda: program(Net(forward), step), plugin, max_epochs=1, compiles=False)


def test_an_except_around_a_graph_break_sees_the_operators_own_error():
    def inverted(self, x, matrix):
        torch._dynamo.graph_break()
        return self.layer(x) @ torch.linalg.inv(matrix)

    def forward(self, x, matrix):
        try:
            return inverted(self, x, matrix)
        except torch.linalg.LinAlgError:
            return self.layer(x)

    def step(self, x, index):
        return self.net(x, torch.eye(5) * (index != 2)).square().mean()

    like_plain(lambda: program(Net(forward), step), {"compile": "net"}, max_epochs=1, compiles=COMPILES_INV)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_distributions_keep_their_argument_checks(fullgraph, monkeypatch):
    def step(self, x, index):
        assert Distribution._validate_args
        try:
            return self.net(x * (torch.nan if index == 2 and not fullgraph else 1)).mean()
        except ValueError:
            return None

    monkeypatch.setattr(Distribution, "_validate_args", True)
    torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()  # as in a new process
    net = functools.partial(Net, lambda self, x: -Normal(self.layer(x), 1.0).log_prob(x))
    plugin = {**UNVERIFIED, "compile_kwargs": {"backend": "aot_eager", "fullgraph": fullgraph}}
    like_plain(lambda: program(net(), step), plugin, max_epochs=1)
    assert Distribution._validate_args


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
def test_the_users_own_compile_is_traced_as_ever():
    def step(self, x, index):
        return torch.compile(with_a_function, backend="eager", fullgraph=True)(self.other, self.net(x)).sum()

    model = program(nn.Linear(5, 5), step, other=Net(None, factor=1))
    make_trainer(plugin={**AOT_EAGER, "compile": "net"}).fit(model, labelled(4))


def test_code_that_fails_only_when_traced_changes_state_once():
    """Dynamo makes a `torch.Size` of `_shape_as_tensor`, and fails in Python, after the first graph has run."""

    def forward(self, x):
        x = self.norm(self.layer(x))
        return x / torch.cat([torch._shape_as_tensor(x), torch._shape_as_tensor(x)]).sum()

    (text,) = like_plain(lambda: program(Net(forward, norm=nn.BatchNorm1d(5))), max_epochs=1).said
    assert "TypeError" in text
