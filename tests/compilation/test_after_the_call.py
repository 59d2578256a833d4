"""What a step does between a compiled call and its backward pass, and what it leaves unused."""

import pytest
import torch
import torch.nn.functional as F
from counting import like_plain
from support import distributed, labelled, make_trainer, module
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def mlp():
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))


def size(tensor):
    return tensor.square().mean()


def program(step, net, **members):
    def optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, weight_decay=0.1)

    members = {"configure_optimizers": optimizers, "seen": [], **members}
    return module(net=net, training_step=lambda self, batch, index: step(self, batch[0], index), **members)


def stays_compiled(outcome):
    return not outcome.said and outcome.report["net"].graphs


def test_an_average_that_moves_and_a_temperature_that_is_clamped():
    def forward(self, x):
        return size(self.student(x).sin() * self.scale.exp() - self.teacher(x).tanh())

    def step(self, x, index):
        loss = self.net(x)
        with torch.no_grad():
            self.net.scale.clamp_(max=0.2)
        for average, weight in zip(self.net.teacher.parameters(), self.net.student.parameters()):
            average.data.lerp_(weight.data, 0.5)
        return loss

    def make():
        parts = {"student": mlp(), "teacher": mlp().requires_grad_(False), "scale": nn.Parameter(torch.tensor(1.0))}
        return program(step, Net(forward, **parts))

    assert stays_compiled(like_plain(make, inductor=True))


def test_an_unused_loss_may_be_nan():
    def forward(self, x, target):
        hidden = self.trunk(x)
        return self.head(hidden), F.mse_loss(self.other(hidden), target)

    def step(self, x, index):
        return size(self.net(x, x * (torch.nan if index == 1 else 1))[0])

    parts = lambda: {"trunk": mlp(), "head": nn.Linear(5, 5), "other": nn.Linear(5, 5)}  # noqa: E731
    assert stays_compiled(like_plain(lambda: program(step, Net(forward, **parts())), inductor=True))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


def test_hooks_and_functions_behind_an_unused_output_do_nothing():
    def step(self, x, index):
        return size(self.net(x, Reversal.apply(self.encoder(x)))[0])

    def clamp_in_place(weight):
        weight.grad.clamp_(-0.1, 0.1)

    def make():
        model = program(step, Net(lambda self, x, z: (self.a(x), self.b(z)), a=mlp(), b=mlp()), encoder=mlp())
        for weight in model.parameters():
            weight.register_hook(lambda gradient: gradient * 2)
            weight.register_post_accumulate_grad_hook(clamp_in_place)
        return model

    assert stays_compiled(outcome := like_plain(make, {"compile": "net"}))
    assert [hook.__name__ for hook in outcome.ours.net.b[0].bias._backward_hooks.values()] == ["<lambda>"]


def test_an_output_that_is_scaled_in_place():
    def step(self, x, index):
        logits, loss = self.net(x)
        logits /= 2
        return loss + size(logits)

    forward = lambda self, x: (logits := self.a(x), F.cross_entropy(logits, x.argmax(1)))  # noqa: E731
    like_plain(lambda: program(step, Net(forward, a=mlp())), inductor=True)


def two_heads(shares_trunk):
    def step(self, x, index):
        for loss, optimizer in zip(map(size, self.net(x)), self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(loss, retain_graph=True)
            optimizer.step()

    def optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net.a, self.net.b)]

    net = Net(lambda self, x: (first := self.a(x), self.b(first if shares_trunk else x)), a=mlp(), b=mlp())
    return program(step, net, automatic_optimization=False, configure_optimizers=optimizers)


def test_one_heads_optimizer_steps_before_the_others_backward_pass():
    like_plain(lambda: two_heads(shares_trunk=False))


@pytest.mark.parametrize("plugin", [False, {"compile_kwargs": {"backend": "aot_eager"}}])
def test_a_changed_weight_that_the_backward_pass_needs_is_still_an_error(plugin):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        make_trainer(plugin=plugin).fit(two_heads(shares_trunk=True), labelled(4))


def test_a_critic_that_is_frozen_only_for_its_call():
    def step(self, x, index):
        score = self.net.requires_grad_(False)(fake := self.generator(x))
        self.net.requires_grad_(True)
        return 10 * size(torch.autograd.grad(score.sum(), fake, create_graph=True)[0])

    like_plain(lambda: program(step, mlp(), generator=mlp()))


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("verify", [True, False])
def test_buffers_under_activation_checkpointing_move_as_often_as_eagerly(is_inside, verify):
    def make():
        if is_inside:
            block = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Tanh())
            net = Net(lambda self, x: checkpoint(self.block, x, use_reentrant=False), block=block)
            return program(lambda self, x, _: size(self.net(x)), net)
        net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(5, 5)), nn.Tanh(), nn.Linear(5, 5))
        return program(lambda self, x, _: size(checkpoint(self.net, x, use_reentrant=False)), net)

    (text,) = like_plain(make, {"verify": verify}, compiles=not is_inside).said
    assert "does twice" in text


def test_exceptions_that_the_user_handles():
    def forward(self, x, rows):
        try:
            return self.a(x[rows])
        except IndexError:
            return self.a(x)

    def asserts(self, x):
        x = self.a(x)
        assert x.isfinite().all()
        return x

    def skips(self, x, index):
        try:
            return size(self.net(x * (torch.nan if index == 1 else 1)))
        except AssertionError:
            return None

    like_plain(
        lambda: program(lambda self, x, i: size(self.net(x, torch.tensor([9 * (i == 1)]))), Net(forward, a=mlp()))
    )
    like_plain(lambda: program(skips, Net(asserts, a=mlp())))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("plugin", [{}, {"regional": True}, {"compile": "net.encoder"}])
def test_an_encoder_gives_zeros_for_padding_in_validation(plugin):
    def forward(self, x):
        mask = torch.tensor([[False, False], [False, True]])
        return self.encoder(self.embed(x).view(2, 2, 8), src_key_padding_mask=mask).mean(1)

    def make():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 2)
        net = Net(forward, embed=nn.Linear(5, 8), encoder=encoder)
        validate = lambda self, batch, index: self.seen.append(self.net(batch[0]))  # noqa: E731
        return program(lambda self, x, _: size(self.net(x)), net, validation_step=validate)

    assert like_plain(make, plugin, validates=True).backend.real_runs >= 6


def test_an_unchecked_average_of_a_product_keeps_its_rate():
    def forward(self, x):
        self.average.mul_(0.9).add_(x.T @ x, alpha=0.1)
        return self.a(x)

    make = lambda: program(lambda self, x, _: size(self.net(x)), Net(forward, a=mlp(), average=torch.eye(5)))  # noqa: E731
    assert stays_compiled(like_plain(make, {"verify": False}, inductor=True))


def test_compiled_adam_leaves_an_infinite_weight_alone():
    def make():
        net = Net(lambda self, x: self.a(x) * self.mask.softmax(0), a=mlp())
        net.mask = nn.Parameter(torch.tensor([0, 1, 2, 3, -torch.inf]))
        optimizers = lambda self: torch.optim.Adam(self.parameters(), 0.01, fused=False)  # noqa: E731
        return program(lambda self, x, _: size(self.net(x)), net, configure_optimizers=optimizers)

    assert like_plain(make, {"compile_optimizer": True}).report["optimizer Adam"].graphs


def test_one_rank_alone_may_retain_a_graph_that_talks_to_the_others():
    def forward(self, x):
        torch.distributed.all_reduce(center := x.mean(0))
        return self.a(x - center)

    def step(self, x, index):
        loss = size(self.net(x))
        if self.global_rank == 0:
            torch.autograd.grad(loss, self.net.a[0].weight, retain_graph=True)
        return loss

    def work(rank, ddp):
        return like_plain(lambda: program(step, Net(forward, a=mlp())), **ddp).report["net"].unchecked

    assert [set(own) for own in distributed(2, work)] == [{"it communicates with other ranks"}] * 2
