"""Steps whose code in torch compiles badly: it is slow, or branches on a hyperparameter, which is a tensor here.

A momentum or weight decay that is not zero arrives as a tensor.
They follow the algorithms in torch.optim's documentation and keep its state, so eager steps can take over at any time.
"""

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._compat.optim import Group, OptimizerView, State


def has_state(optimizer: Optimizer, group: Group, state: State) -> bool:
    """Whether torch's own step has created all the state that a parameter needs."""
    if isinstance(optimizer, torch.optim.SGD):
        return not group["momentum"] or state.get("momentum_buffer") is not None
    return bool(state)


def sgd(optimizer: OptimizerView) -> None:
    for group in optimizer.param_groups:
        momentum = group["momentum"]
        for weight in group["params"]:
            change = _gradient(weight, group)
            if isinstance(momentum, Tensor):
                velocity = optimizer.state[weight]["momentum_buffer"]
                velocity.copy_(velocity * momentum + change * (1 - group["dampening"]))
                change = change + momentum * velocity if group["nesterov"] else velocity
            weight.sub_(group["lr"] * change)


def rmsprop(optimizer: OptimizerView) -> None:
    for group in optimizer.param_groups:
        momentum, alpha = group["momentum"], group["alpha"]
        for weight in group["params"]:
            gradient, state = _gradient(weight, group), optimizer.state[weight]
            state["step"].add_(1)
            variance = state["square_avg"].copy_(state["square_avg"] * alpha + gradient.square() * (1 - alpha))
            if group["centered"]:
                variance = variance - state["grad_avg"].lerp_(gradient, 1 - alpha).square()
            change = gradient / (variance.sqrt() + group["eps"])
            if isinstance(momentum, Tensor):
                change = state["momentum_buffer"].copy_(state["momentum_buffer"] * momentum + change)
            weight.sub_(group["lr"] * change)


def adam(optimizer: OptimizerView) -> None:
    for group in optimizer.param_groups:
        (beta1, beta2), weights = group["betas"], group["params"]
        steps = torch.stack([optimizer.state[weight]["step"].add_(1) for weight in weights]).to(beta2)
        # Stacked, they are computed once. Inductor would otherwise take both powers again for every few elements.
        factors = torch.stack([group["lr"] / (1 - beta1**steps), (1 - beta2**steps).rsqrt()], 1)
        for weight, (size, correction) in zip(weights, factors.to(weights[0].device, non_blocking=True), strict=True):
            state = optimizer.state[weight]
            mean, square = _moments(weight, state, group)
            if group["amsgrad"]:
                square = state["max_exp_avg_sq"].clamp_(min=square)
            weight.sub_(size * mean / (square.sqrt() * correction + group["eps"]))


def radam(optimizer: OptimizerView) -> None:
    for group in optimizer.param_groups:
        beta1, beta2 = group["betas"]
        for weight in group["params"]:
            state = optimizer.state[weight]
            step, (mean, square) = state["step"].add_(1).to(beta2), _moments(weight, state, group)
            longest, correction = 2 / (1 - beta2) - 1, 1 - beta2**step
            length = longest - 2 * step * beta2**step / correction
            rectifier = ((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)).sqrt()
            # The choice is made between host scalars: a host condition for device tensors would cause a sync.
            factor = torch.where(length > 5, rectifier * correction.sqrt(), 0)
            size = group["lr"] / (1 - beta1**step)
            weight.sub_(size * mean * (factor / (square.sqrt() + group["eps"]) + (length <= 5)))


def _moments(weight: Tensor, state: State, group: Group) -> tuple[Tensor, Tensor]:
    """Apply weight decay, and update the running averages of the gradient and of its square."""
    (beta1, beta2), is_decoupled = group["betas"], group["decoupled_weight_decay"]
    gradient = _gradient(weight, group, decays=not is_decoupled)
    if is_decoupled:
        weight.mul_(1 - group["lr"] * group["weight_decay"])
    mean = state["exp_avg"].add_((gradient - state["exp_avg"]) * (1 - beta1))
    return mean, state["exp_avg_sq"].mul_(beta2).add_(gradient.square() * (1 - beta2))


def _gradient(weight: Tensor, group: Group, decays: bool = True) -> Tensor:
    assert weight.grad is not None
    gradient = -weight.grad if group["maximize"] else weight.grad
    return gradient + group["weight_decay"] * weight if decays and torch.is_tensor(group["weight_decay"]) else gradient


STEPS = {
    torch.optim.SGD: sgd,
    torch.optim.RMSprop: rmsprop,
    torch.optim.RAdam: radam,
    torch.optim.Adam: adam,
    torch.optim.AdamW: adam,
}
