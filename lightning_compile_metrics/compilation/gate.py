"""Whether this version of torch can be compiled with. torch's compiler is first touched here."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import autograd, code_cache, dynamo, inductor, optim
from .._compat.names import missing_name
from .._messages import summary
from .graph.backend import Compiled
from .graph.graph import Recipe

_TESTED = ("2.9.", "2.11.", "2.13.")


def problem() -> str | None:
    """Why nothing may be compiled, or None. On an untested version of torch, a self-test decides once per process."""
    try:
        needed = (*dynamo.NEEDED, *inductor.NEEDED, *autograd.NEEDED, *code_cache.NEEDED, *optim.NEEDED)
        return missing_name(torch, needed) or _self_test(torch.__version__)
    except Exception as error:
        return f"its compiler cannot be imported ({summary(error)})"


@functools.cache
def _self_test(version: str) -> str | None:
    try:
        compiled = Compiled(Recipe({"backend": "aot_eager"}, verify=True))  # fails on a Python that torch does not know
        if version.startswith(_TESTED):
            return None
        with torch.inference_mode(False), torch.enable_grad():
            torch.testing.assert_close(_train(functools.partial(compiled.run, _probe)), _train(_probe))
        [graph] = compiled.backend.graphs
    except Exception as error:
        return f"a self-test of compiled gradients failed ({summary(error)})"
    return graph.verdict and graph.verdict.rejection


def _probe(x: Tensor, used: Tensor, unused: Tensor, buffer: Tensor) -> tuple[Tensor, Tensor]:
    """What compiled autograd gets wrong unaided: an output that goes unused, and a buffer that is overwritten."""
    hidden = (x * used * buffer.clone()).tanh()
    buffer.add_(1)
    return hidden.sum(), x * unused


def _train(forward: Callable[..., Any]) -> list[Tensor | None]:
    """The gradients and the buffer after a backward pass and a second derivative."""
    x, used, unused = (nn.Parameter(torch.ones(2)) for _ in range(3))
    buffer = torch.ones(2)
    forward(x, used, unused, buffer)[0].backward()
    torch.autograd.grad(forward(x, used, unused, buffer)[0], x, create_graph=True)[0].sum().backward()
    return [used.grad, unused.grad, buffer]
