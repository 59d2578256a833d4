"""A compile backend that counts, so that the tests do not rely on the plugin's own report."""

import torch
import torch.nn.functional as F
from support import make_trainer, module


class Backend:
    """aot_eager underneath: a backend that only passes graphs through hides some recompiles."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


def compiling(*callbacks, plugin=None, **options):
    """A Trainer, its backend, and the plugin's callback."""
    plugin, backend = dict(plugin or {}), Backend()
    plugin["compile_kwargs"] = {"backend": backend, **plugin.get("compile_kwargs", {})}
    trainer = make_trainer(*callbacks, plugin=plugin, **options)
    return trainer, backend, next(callback for callback in trainer.callbacks if hasattr(callback, "compile_report"))


def classify(self, batch, batch_idx):
    return F.cross_entropy(self.net(batch[0]), batch[1])


def classifier(**members):
    return module(**{"training_step": classify, "validation_step": classify, "test_step": classify, **members})
