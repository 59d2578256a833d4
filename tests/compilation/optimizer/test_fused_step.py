"""`compile_optimizer` takes torch's fused step, and nothing else shows a difference."""

from functools import partial

import pytest
import torch
from counting import classifier, told
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from support import labelled, make_trainer, module, plugin_warnings, values
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

FUSED = {"compile": False, "compile_optimizer": True}
OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "Adam": partial(optim.Adam, amsgrad=True, weight_decay=0.01, foreach=True, maximize=True),
    "SGD": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "SGD damped": partial(optim.SGD, momentum=0.5, dampening=0.3, maximize=True),
    "SGD plain": optim.SGD,
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, weight_decay=0.01),
}


class FusedCalls(TorchDispatchMode):
    """How many parameters of a model each fused operation has updated."""

    def __init__(self, model):
        super().__init__()
        self.weights, self.sizes = set(model.parameters()), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.__name__.startswith("_fused_") and args[0][0] in self.weights:
            self.sizes.append(len(args[0]))
        return operator(*args, **kwargs or {})


def fused_sizes(make, data=None, options=dict, tolerance=1e-5):
    """Fits with and without the callback, and compares the parameters, the last gradients and the checkpoints."""
    found = []
    for plugin in (False, FUSED):
        torch.manual_seed(0)
        model, trainer = make(), make_trainer(saver := ModelCheckpoint(), plugin=plugin, max_epochs=2, **options())
        with FusedCalls(model) as calls, plugin_warnings() as said:
            trainer.fit(model, data or labelled(12))
        (saved,) = torch.load(saver.best_model_path, weights_only=True)["optimizer_states"]
        gradients = [weight.grad for weight in model.parameters()]
        found.append(((model.state_dict(), gradients, saved["state"]), saved["param_groups"]))
    torch.testing.assert_close(found[1][0], found[0][0], atol=tolerance, rtol=tolerance)
    assert found[1][1] == found[0][1] and not said
    return calls.sizes


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_results_of_the_ordinary_step_under_a_scheduler(name):
    def configure(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "lr": 0.02}]
        optimizer = OPTIMIZERS[name](groups, lr=0.01)
        cycle = optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1], 9, cycle_momentum=name in ("AdamW", "SGD"))
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    assert fused_sizes(partial(classifier, configure_optimizers=configure))[-10:] == [2] * 10


def test_the_report_says_so_and_nothing_is_compiled():
    trainer = make_trainer(plugin={**FUSED, "strict_compile": True})
    with told() as lines:
        trainer.fit(classifier(configure_optimizers=lambda self: optim.AdamW(self.parameters())), labelled(12))
    report = trainer.callbacks[0].compile_report["optimizer AdamW"]
    assert "fused step" in report.fallback and not report.graphs
    assert sum("fused step" in line for line in lines) == 1 and "step" not in vars(trainer.optimizers[0])


def test_a_parameter_whose_memory_is_laid_out_differently_gets_the_ordinary_step():
    """torch's fused operation on the CPU would pair the wrong elements."""

    def make():
        def transpose_gradient(self, optimizer):
            self.net[0].weight.grad = self.net[0].weight.grad.T.contiguous().T

        model = classifier(
            configure_optimizers=lambda self: optim.Adam(self.parameters(), 0.1),
            on_before_optimizer_step=transpose_gradient,
        )
        model.net[2].weight = nn.Parameter(torch.randn(4, 12)[:, ::2])
        return model

    assert fused_sizes(make) == [2] * 5


def test_parameters_that_join_later_keep_their_own_step_count():
    def configure(self):
        self.net[0].requires_grad_(False)
        return optim.AdamW(self.parameters(), 0.1)

    make = partial(classifier, configure_optimizers=configure, on_train_epoch_end=lambda self: self.requires_grad_())
    assert fused_sizes(make) == [2, 2, 2, 4, 4]


def test_sparse_and_complex_parameters_beside_fused_ones():
    def make():
        def step(self, batch, batch_idx):
            return self.net(batch.long()).square().sum() + self.phase.abs().sum()

        net = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 2))
        return module(net=net, phase=nn.Parameter(torch.randn(3, dtype=torch.cfloat)), training_step=step)

    assert fused_sizes(make, values(0, 1, 2)) == [2] * 6


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize(("precision", "tolerance"), [("64-true", 1e-7), ("bf16-true", 0.03)])
def test_other_precisions(name, precision, tolerance):
    def make():
        net = nn.Sequential(nn.Linear(5, 40), nn.Tanh(), nn.Linear(40, 4))
        return classifier(net=net, configure_optimizers=lambda self: OPTIMIZERS[name](self.parameters(), lr=0.01))

    fused_sizes(make, options=lambda: {"precision": precision}, tolerance=tolerance)


def test_loss_scaling_skips_the_steps_that_overflow():
    def scaled():
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**18))}

    make = partial(classifier, configure_optimizers=lambda self: optim.AdamW(self.parameters()))
    assert 0 < len(fused_sizes(make, options=scaled, tolerance=1e-3)) < 5


def test_a_backward_pass_through_updated_parameters_still_raises():
    def step(self, batch, batch_idx):
        loss = self.net(batch[0]).square().mean()
        for _ in range(2):
            self.manual_backward(loss, retain_graph=True)
            self.optimizers().step()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        make_trainer(plugin=FUSED).fit(module(training_step=step, automatic_optimization=False), labelled(4))
