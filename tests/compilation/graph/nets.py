"""Small programs around one compiled function."""

import torch
from support import module
from torch import nn

AOT_EAGER = {"compile_kwargs": {"backend": "aot_eager"}}


class Net(nn.Module):
    """Calls `function(self, ...)`. It has a linear `layer`, and a plain tensor among `parts` becomes a buffer."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.layer = function, nn.Linear(5, 5)
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def mean_square(self, x, index):
    return self.net(x).square().mean()


def program(net, step=mean_square, **members):
    """A module whose loss is `step(self, features, batch_idx)`."""
    return module(net=net, training_step=lambda self, batch, index: step(self, batch[0], index), **members)
