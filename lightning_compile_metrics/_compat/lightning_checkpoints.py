"""How Lightning's monitors decide on a value, and how its strategies load a checkpoint."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from .._patch import Patches
from .lightning import Trainer, classes


def wrap_decision(monitor: Any, patches: Patches, wrapper: Callable[[object, Callable[[], object]], object]) -> None:
    """`wrapper(value, decide)` runs whenever an EarlyStopping or ModelCheckpoint compares a value with its best."""

    def save(original: Callable[..., object], trainer: Trainer, monitor_candidates: dict[str, object]) -> object:
        return wrapper(monitor_candidates.get(monitor.name), partial(original, trainer, monitor_candidates))

    def stop(original: Callable[..., object], current: object, *args: object, **kwargs: object) -> object:
        return wrapper(current, partial(original, current, *args, **kwargs))

    if monitor.is_checkpoint:
        patches.wrap(monitor.owner, "_save_topk_checkpoint", save)
    else:
        patches.wrap(monitor.owner, "_evaluate_stopping_criteria", stop)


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
