"""torch's compiled form of a target, with a backend that stands between dynamo and the one that the user chose."""

import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

from torch import fx

from ..._compat import code_cache, dynamo, inductor
from ..._messages import summary
from ..autograd.backward import BackwardRequirements
from ..autograd.traced import Traced
from ..inputs import VaryingSizes
from . import interruptions
from .graph import Graph, Recipe

_serial = itertools.count()
_ENTRY = "compiled_call_"


def _call(function: Callable[..., object], self: object, /, *args: object, **kwargs: object) -> object:
    return function(self, *args, **kwargs)


def _run(graph: "weakref.ref[Graph]", *inputs: object) -> Sequence[object]:
    return graph()(*inputs)  # type: ignore[misc]


class Backend:
    """Hands each graph that dynamo traces to the user's backend, and wraps the result in a `Graph`."""

    __name__ = "lightning_compile_metrics"

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._inner = recipe, inductor.backend_for(recipe.kwargs)
        self.graphs: list[Graph] = []
        self.needs = BackwardRequirements()
        self.has_read_trainer = False

    def __call__(
        self, module: fx.GraphModule, examples: Sequence[object], **mode_and_options: object
    ) -> inductor.Runnable:
        recipe = self._recipe
        self.has_read_trainer |= dynamo.has_read_trainer()
        traced = Traced(module, dynamo.traced_frame(_ENTRY), recipe.has_cuda_graphs)
        with (
            inductor.settings(recipe.has_backward_in_autocast, traced.reads_floats, traced.has_random_operations),
            inductor.keeping_saved_tensors() if traced.has_collectives else nullcontext(),
            code_cache.headers_only_after_a_miss() if recipe.has_cache_file else nullcontext(),
        ):
            compiled = traced.original if traced.obstacle else self._inner(module, examples)
        self.graphs.append(graph := Graph(traced, compiled, recipe, self.needs))
        # Dynamo holds this for good, on code objects that outlive the module.
        return partial(_run, weakref.ref(graph))

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        self.graphs.clear()
        self._inner.reset()  # type: ignore[attr-defined]


class Compiled:
    """A target's `torch.compile` function and its graphs, which are freed with this object.

    It holds no reference to the target, and can outlive a Trainer call.
    """

    def __init__(self, recipe: Recipe, sharers: int = 1) -> None:
        self.recipe, self.sharers, self.sizes = recipe, sharers, VaryingSizes()
        # torch keeps graphs, their limit and its verdict to skip a function on the code object, and does not start
        # tracing in its own layers. A fresh copy of this small function gives each target a clean slate.
        code = _call.__code__.replace(co_name=f"{_ENTRY}{next(_serial)}")
        options = {**dynamo.isolation_options(sharers), **recipe.kwargs}
        if options.get("options"):
            options["options"] = dict(options["options"])  # torch.compile takes entries out of it
        try:
            with interruptions.held_back():
                self.backend = options["backend"] = Backend(recipe)
                self.run = dynamo.compile_without_trace(types.FunctionType(code, globals()), options)
        except Exception as error:
            raise ValueError(f"torch.compile rejects `compile_kwargs`: {summary(error)}") from error
        weakref.finalize(self, self.backend.graphs.clear)  # torch keeps every backend that it has seen
