"""A shallow copy of a compiled module, as meta-learning makes in a step, uses its own parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from counting import classifier, like_plain


def by_dict(layer):
    clone = object.__new__(type(layer))
    clone.__dict__ = layer.__dict__.copy()
    return clone


@pytest.mark.parametrize("shallow", [copy.copy, by_dict])
def test_gradients_reach_the_adapted_parameters(shallow):
    def adapted(layer):
        clone = shallow(layer)
        clone._parameters = {name: 0.5 * weight for name, weight in layer._parameters.items()}
        clone._modules = {name: adapted(child) for name, child in layer._modules.items()}
        return clone

    def step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(adapted(self.net)(x), y) + torch.tanh(self.net(x)).mean()

    like_plain(lambda: classifier(training_step=step))
