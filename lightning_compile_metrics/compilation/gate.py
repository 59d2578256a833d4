"""Whether this version of torch can be compiled with. torch's compiler is first touched here."""

import functools

import torch

from .._compat import autograd, code_cache, compiling, dynamo, inductor
from .._compat.names import missing_name
from .._messages import summary
from . import self_test
from .graph.backend import Compiled
from .graph.graph import Recipe
from .graph.interruptions import held_back

_TESTED = ("2.9.", "2.11.", "2.13.")


def problem() -> str | None:
    """Why nothing may be compiled, or None. On an untested version of torch, a self-test decides once per process."""
    try:
        needed = (*dynamo.NEEDED, *inductor.NEEDED, *autograd.NEEDED, *code_cache.NEEDED, *compiling.NEEDED)
        with held_back():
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
            self_test.check_autograd(compiled)
            self_test.check_graph_breaks()
        [graph] = compiled.backend.graphs
    except Exception as error:
        return f"a self-test of compiled gradients failed ({summary(error)})"
    return graph.verdict and graph.verdict.rejection
