"""A program that needs more of autograd than a compiled graph gives: right in the step in which that first shows."""

import lightning as L
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from counting import classifier, classify, compiling, like_plain
from support import labelled, module
from torch import nn


class Critic(nn.Sequential):
    """With everything that a second run could do twice, or differently."""

    def __init__(self):
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6))
        super().__init__(spectral, nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Tanh(), nn.Linear(6, 1))
        self.calls = torch.zeros(())

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def penalty(critic, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def assert_only_eager(outcome, name, words):
    assert len(outcome.said) == 1 and all(text in outcome.said[0] for text in (repr(name), words, __file__))
    assert [key for key, report in outcome.report.items() if report.fallback] == [name]


@pytest.mark.parametrize(("first_epoch", "inductor"), [(0, False), (1, True)])
def test_a_gradient_penalty_makes_only_the_critic_eager(first_epoch, inductor):
    def step(self, batch, batch_idx):
        fake = self.net(batch[0])
        return self.critic(fake).square().mean() + (self.current_epoch >= first_epoch and penalty(self.critic, fake))

    outcome = like_plain(lambda: module(critic=Critic(), training_step=step), inductor=inductor, tolerance=1e-3)
    assert_only_eager(outcome, "critic", "second derivatives")
    assert outcome.report["net"].calls == 6 and outcome.ours.critic.calls == outcome.plain.critic.calls


def test_a_penalty_that_never_runs_changes_nothing():
    def step(self, batch, batch_idx):
        return classify(self, batch, batch_idx) + (self.current_epoch > 5 and penalty(self.net, batch[0]))

    outcome = like_plain(lambda: module(training_step=step))
    assert not outcome.said and outcome.backend.runs >= 6


def test_forces_from_an_energy():
    class Potential(nn.Sequential):
        def forward(self, positions):
            positions = positions.clone().requires_grad_()
            energy = super().forward(positions)
            return energy, torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]

    def step(self, batch, batch_idx):
        energy, forces = self.net(batch[0])
        return energy.square().mean() + F.mse_loss(forces, batch[0])

    def make():
        return module(net=Potential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1)), training_step=step)

    like_plain(make, compiles=torch.__version__ < "2.16")  # later, torch itself captures no graph of it


def test_a_callback_that_differentiates_the_gradients():
    class Curvature(L.Callback):
        def on_before_backward(self, trainer, model, loss):
            if trainer.current_epoch:
                (slope,) = torch.autograd.grad(loss, model.net[0].weight, create_graph=True)
                model.seen.append(torch.autograd.grad(slope.sum(), model.net[2].weight, retain_graph=True)[0])

    outcome = like_plain(lambda: classifier(seen=[]), callbacks=lambda: [Curvature()])
    assert_only_eager(outcome, "net", "second derivatives")


def with_dual_numbers(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


@pytest.mark.parametrize(
    "derive",
    [with_dual_numbers, lambda net, x: torch.func.jvp(net, (x,), (x,))[1], lambda net, x: torch.func.jacrev(net)(x)],
)
def test_forward_mode_and_torch_func(derive):
    def step(self, batch, batch_idx):
        return classify(self, batch, batch_idx) + (self.current_epoch and derive(self.net, batch[0]).square().sum())

    assert_only_eager(like_plain(lambda: module(training_step=step)), "net", "forward-mode")


class Features(nn.Module):
    """Each output is computed from the ones after it. The last is a view of the second."""

    def __init__(self):
        super().__init__()
        self.low, self.high, self.head = nn.Linear(5, 6), nn.Linear(6, 6), nn.Linear(6, 4)

    def forward(self, x):
        low = self.low(x).tanh()
        high = self.high(low).tanh() + low
        return self.head(high) + low[:, :4], high, low, high[:, 1]


def by_hook(self, loss, inner):
    inner.register_hook(lambda gradient: self.seen.append(gradient.clone()))


def by_changing_hook(self, loss, inner):
    inner.register_hook(lambda gradient: -2 * gradient)


def by_retaining(self, loss, inner):
    inner.retain_grad()
    self.inner.append(inner)


def by_asking(self, loss, inner):
    self.seen.append(torch.autograd.grad(loss, inner, retain_graph=True)[0])


@pytest.mark.parametrize("look", [by_hook, by_changing_hook, by_retaining, by_asking])
def test_gradients_of_returned_inner_values_from_a_later_epoch_on(look):
    def step(self, batch, batch_idx):
        logits, high, low, column = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1]) + high.square().mean() + column.sum()
        for inner in (high, low) if self.current_epoch else ():
            look(self, loss, inner)
        return loss

    def keep(self):
        self.seen += [inner.grad.clone() for inner in self.inner]

    def make():
        return module(net=Features(), training_step=step, on_after_backward=keep, seen=[], inner=[])

    outcome = like_plain(make, inductor=True)
    assert_only_eager(outcome, "net", "intermediate activations")
    assert outcome.report["net"].calls == 4


def test_inner_values_that_only_losses_use_stay_compiled():
    def step(self, batch, batch_idx):
        logits, high, _, column = self.net(batch[0])
        return F.cross_entropy(logits.mul_(2), batch[1]) + high.square().mean() + column.sum()

    outcome = like_plain(lambda: module(net=Features(), training_step=step))
    assert not outcome.said and outcome.report["net"].calls == 6


def forward_hook(self):
    def keep(layer, inputs, output):
        output.register_hook(lambda gradient: self.seen.append(gradient.clone()))

    self.net[1].register_forward_hook(keep)


def capturing_hook(self):
    self.net[1].register_forward_hook(lambda layer, inputs, output: self.inner.append(output))


def backward_hook(self):
    self.net[2].register_full_backward_hook(lambda layer, inputs, outputs: self.seen.append(outputs[0].clone()))


def backward_pre_hook(self):
    self.net[2].register_full_backward_pre_hook(lambda layer, outputs: (outputs[0] * 2,))


def weight_hook(self):
    self.net[0].weight.register_hook(lambda gradient: self.seen.append(gradient.clone()))


@pytest.mark.parametrize("add", [forward_hook, capturing_hook, backward_hook, backward_pre_hook, weight_hook])
def test_a_hook_that_is_added_to_an_inner_layer_during_the_run(add):
    def step(self, batch, batch_idx):
        loss = classify(self, batch, batch_idx)
        while self.inner:
            by_hook(self, loss, self.inner.pop())
        return loss

    like_plain(lambda: module(training_step=step, on_train_epoch_end=add, seen=[], inner=[]))


def test_a_hook_for_all_modules_that_is_added_during_the_run():
    def add(self):
        self.hook = self.current_epoch and nn.modules.module.register_module_forward_hook(lambda *call: call[2] * 2)

    outcome = like_plain(lambda: classifier(on_train_epoch_start=add, on_train_end=lambda self: self.hook.remove()))
    assert len(outcome.said) == 1 and "all modules" in outcome.said[0]


def test_a_separate_backward_pass_for_each_output():
    class Towers(nn.ModuleList):
        def forward(self, x):
            return [tower(x).tanh() for tower in self]

    def step(self, batch, batch_idx):
        self.zero_grad()
        for output in self.net(batch[0]):
            self.manual_backward(output.sum())
        self.optimizers().step()

    def make():
        return module(net=Towers([nn.Linear(5, 2), nn.Linear(5, 3)]), training_step=step, automatic_optimization=False)

    assert_only_eager(like_plain(make), "net", "separate backward passes")


def test_a_second_backward_pass_without_retain_graph_still_raises():
    def step(self, batch, batch_idx):
        output = self.net(batch[0])
        self.manual_backward(output.sum())
        self.manual_backward(output.sum())

    with pytest.raises(RuntimeError, match="a second time"):
        compiling()[0].fit(module(training_step=step, automatic_optimization=False), labelled(4))


@pytest.mark.filterwarnings("ignore:Error detected in", "ignore:Anomaly Detection has been enabled")
def test_detect_anomaly_names_the_operation():
    class Root(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * 0).sqrt()

    with pytest.raises(RuntimeError, match="MulBackward0"):  # the root's derivative is infinite, and times 0 is NaN
        compiling(detect_anomaly=True)[0].fit(classifier(net=Root(5, 4)), labelled(4))
