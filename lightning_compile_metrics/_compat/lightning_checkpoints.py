"""How Lightning's strategies hold and load a module's weights."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from .._patch import Patches
from .lightning import Trainer, classes


def as_validated(model: nn.Module, trainer: Trainer) -> nn.Module:
    """The module whose weights validation sees. `WeightAveraging` swaps its own in for that, and saves those."""
    for callback in trainer.callbacks:
        if hasattr(callback, "_swap_models") and (average := getattr(callback, "_average_model", None)) is not None:
            return average.module
    return model


def local_shards(trainer: Trainer) -> tuple[nn.Module, AbstractContextManager[object]]:
    """The outermost module, and a context in which its `state_dict` holds only this rank's shards."""
    model, fsdp = trainer.strategy.model, sys.modules.get("torch.distributed.fsdp")
    if model is None or fsdp is None or not fsdp.FullyShardedDataParallel.fsdp_modules(model):
        return trainer.lightning_module, nullcontext()
    config = fsdp.ShardedStateDictConfig(offload_to_cpu=True)
    return model, fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT, config)


def finish_saving(trainer: Trainer) -> None:
    if isinstance(trainer.strategy.checkpoint_io, classes("plugins.io.AsyncCheckpointIO")):
        trainer.strategy.checkpoint_io.teardown()


def load_without_optimizers(trainer: Trainer, path: str, is_trusted: bool) -> dict[str, Any]:
    """Read a checkpoint. A strategy that shards the model loads the weights here, and during `fit` the optimizers."""
    load = trainer.strategy.load_checkpoint
    options = {"weights_only": not is_trusted} if "weights_only" in inspect.signature(load).parameters else {}
    with Patches() as patches:
        patches.set(trainer.state, "fn", type(trainer.state.fn)("validate"))  # type: ignore[call-arg]
        patches.set(trainer.strategy, "_optimizers", [])
        return load(path, **options)
