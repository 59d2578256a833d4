"""The Trainer's ModelCheckpoints, EarlyStoppings and plateau schedulers, and the names that they read."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from ..._compat import lightning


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

    @property
    def authority(self) -> int:
        """How much its word counts on which epoch was best. 0 for one that keeps no score."""
        if self.is_plateau:
            return int(hasattr(self.owner.scheduler, "best"))
        return 3 if self.saves else 0 if self.is_checkpoint else 2

    def prefers(self, value: float, other: float) -> bool:
        return value > other if self.mode == "max" else value < other

    def leaves_unjudged(self, value: float) -> bool:
        """It may keep no score, and EarlyStopping does not note a value that is past its `stopping_threshold`."""
        threshold = getattr(self.owner, "stopping_threshold", None)
        return not self.authority or (threshold is not None and self.prefers(value, threshold))

    def best_score(self) -> float | None:
        """None until it has one."""
        holder = self.owner.scheduler if self.is_plateau else self.owner
        score = getattr(
            holder, "best" if self.is_plateau else "best_model_score" if self.is_checkpoint else "best_score", None
        )
        worst = -math.inf if self.mode == "max" else math.inf
        return None if score is None or float(score) == worst or not self.authority else float(score)


def checkpoints(trainer: lightning.Trainer) -> list[lightning.ModelCheckpoint]:
    kinds = lightning.classes("callbacks.ModelCheckpoint")
    return [cast(lightning.ModelCheckpoint, callback) for callback in trainer.callbacks if isinstance(callback, kinds)]


def find_monitors(trainer: lightning.Trainer) -> Iterator[Monitor]:
    kinds = lightning.classes("callbacks.ModelCheckpoint") + lightning.classes("callbacks.EarlyStopping")
    for callback in trainer.callbacks:
        if isinstance(callback, kinds) and (name := getattr(callback, "monitor", None)):
            yield Monitor(callback, type(callback).__name__, str.__str__(name), getattr(callback, "mode", None))
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and config.monitor:
            scheduler = config.scheduler
            yield Monitor(
                config, type(scheduler).__name__, str.__str__(config.monitor), getattr(scheduler, "mode", None)
            )


def filename_fields(checkpoint: object) -> list[str]:
    fields = re.findall(r"\{(.*?)[:}]", getattr(checkpoint, "filename", None) or "")
    return [field for field in fields if field not in ("epoch", "step")]


def watched_names(trainer: lightning.Trainer) -> list[str]:
    """What monitors and checkpoint file names refer to."""
    fields = [field for checkpoint in checkpoints(trainer) for field in filename_fields(checkpoint)]
    return [monitor.name for monitor in find_monitors(trainer)] + fields
