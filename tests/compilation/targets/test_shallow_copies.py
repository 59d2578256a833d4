"""A shallow copy of a compiled module, as meta-learning makes in a step, uses its own parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from counting import classifier, like_plain
from support import labelled, make_trainer
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))

    def encode(self, x):
        return self.layers.forward(x).tanh()

    def forward(self, x):
        return 2 * self.encode(x)


def by_dict(layer):
    clone = object.__new__(type(layer))
    clone.__dict__ = layer.__dict__.copy()
    return clone


def into_dict(clone, name, value):
    vars(clone)[name] = value


@pytest.mark.parametrize(
    ("shallow", "assign", "method"),
    [
        (copy.copy, setattr, "__call__"),
        (copy.copy, setattr, "encode"),
        (by_dict, setattr, "forward"),
        (by_dict, setattr, "encode"),
        (by_dict, into_dict, "__call__"),
    ],
)
def test_gradients_reach_the_adapted_parameters(shallow, assign, method):
    def adapted(layer):
        clone = shallow(layer)
        assign(clone, "_parameters", {name: 0.5 * weight for name, weight in layer._parameters.items()})
        assign(clone, "_modules", {name: adapted(child) for name, child in layer._modules.items()})
        return clone

    def step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(getattr(adapted(self.net), method)(x), y)
        return loss + torch.tanh(getattr(self.net, method)(x)).mean()

    like_plain(lambda: classifier(net=Encoder(), training_step=step))


def test_a_forward_that_assigns_to_its_module_keeps_its_one_graph():
    class Remembering(Encoder):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(5))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
            self.last = super().forward(x - self.mean)
            return self.last

    outcome = like_plain(lambda: classifier(net=Remembering()))
    assert (outcome.backend.graphs, outcome.report["net"].graph_breaks) == (1, [])
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": outcome.backend}})
    trainer.fit(outcome.ours, labelled(12))
    assert (outcome.backend.graphs, trainer.callbacks[0].compile_report["net"].calls) == (1, 3)
