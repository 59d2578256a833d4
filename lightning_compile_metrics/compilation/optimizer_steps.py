"""SGD and RMSprop for a momentum that is a tensor. Their stock code branches on its value, which breaks the graph.

Both follow the algorithms in torch.optim's documentation and keep its state, so eager steps can take over at any time.
"""

from typing import Any

import torch
from torch import Tensor


def sgd(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        momentum = group["momentum"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            change = _gradient(weight, group)
            if isinstance(momentum, Tensor):
                velocity = optimizer.state[weight]["momentum_buffer"]
                velocity.copy_(velocity * momentum + change * (1 - group["dampening"]))
                change = change + momentum * velocity if group["nesterov"] else velocity
            weight.sub_(group["lr"] * change)


def rmsprop(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        momentum, alpha = group["momentum"], group["alpha"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            gradient, state = _gradient(weight, group), optimizer.state[weight]
            state["step"].add_(1)
            variance = state["square_avg"].copy_(state["square_avg"] * alpha + gradient.square() * (1 - alpha))
            if group["centered"]:
                variance = variance - state["grad_avg"].lerp_(gradient, 1 - alpha).square()
            change = gradient / (variance.sqrt() + group["eps"])
            if isinstance(momentum, Tensor):
                change = state["momentum_buffer"].copy_(state["momentum_buffer"] * momentum + change)
            weight.sub_(group["lr"] * change)


def _gradient(weight: Any, group: dict[str, Any]) -> Tensor:
    gradient = -weight.grad if group["maximize"] else weight.grad
    return gradient + group["weight_decay"] * weight if group["weight_decay"] else gradient


STEPS = {torch.optim.SGD: sgd, torch.optim.RMSprop: rmsprop}
