"""The Trainer's ModelCheckpoints, EarlyStoppings and plateau schedulers, and the names and values that they read."""

import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ._compat import lightning

Record = dict[str, float]
"""Scalar values by name."""

_SUFFIXES = re.compile(r"(_epoch|_step)?(/dataloader_idx_\d+)?$")
_STAGE = re.compile(r"(^|[\W_])(train(ing)?|val(id(ation)?)?|test|eval|dev)(?![a-z])", re.IGNORECASE)


class Monitor(NamedTuple):
    """A ModelCheckpoint, EarlyStopping or plateau scheduler, with the name that it reads."""

    owner: Any
    """The callback, or the plateau scheduler's config."""
    kind: str
    name: str
    mode: str | None

    def __str__(self) -> str:
        return f"{self.kind}(monitor={self.name!r})"

    @property
    def is_checkpoint(self) -> bool:
        return hasattr(self.owner, "save_top_k")

    @property
    def saves(self) -> bool:
        """Whether it keeps a file with the weights of its best moment."""
        return bool(getattr(self.owner, "save_top_k", 0))

    @property
    def is_plateau(self) -> bool:
        return hasattr(self.owner, "reduce_on_plateau")


def checkpoints(trainer: lightning.Trainer) -> list[Any]:
    kinds = lightning.classes("callbacks.ModelCheckpoint")
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def find_monitors(trainer: lightning.Trainer) -> Iterator[Monitor]:
    kinds = lightning.classes("callbacks.ModelCheckpoint") + lightning.classes("callbacks.EarlyStopping")
    readers: list[tuple[Any, object]] = [(each, each) for each in trainer.callbacks if isinstance(each, kinds)]
    readers += [(config, config.scheduler) for config in trainer.lr_scheduler_configs if config.reduce_on_plateau]
    for owner, reader in readers:
        if name := getattr(owner, "monitor", None):
            yield Monitor(owner, type(reader).__name__, str.__str__(name), getattr(reader, "mode", None))


def bare(name: str) -> str:
    """Without Lightning's suffixes."""
    return _SUFFIXES.sub("", name, count=1)


def without_stage(name: str) -> str:
    """Also without suffixes: "val_loss", "train/loss_epoch" and "loss_validation" are all "loss"."""
    return _STAGE.sub("", bare(name)).strip("_/-. ")


def numbers_of(values: Mapping[str, object]) -> Record:
    """The real numbers, under plain names: a checkpoint can hold neither `np.str_` nor an enum."""
    found: Record = {}
    for name, value in values.items():
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if isinstance(name, str) and isinstance(number, numbers.Real):
            found[str.__str__(name)] = float(number)
    return found
