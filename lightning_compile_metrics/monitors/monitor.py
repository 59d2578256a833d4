"""Who monitors what."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._compat import lightning


class Monitor(NamedTuple):
    owner: Any
    """The callback, or the plateau scheduler's config."""
    kind: str
    name: str
    mode: str | None

    def __str__(self) -> str:
        return f"{self.kind}(monitor={self.name!r})"


def checkpoints(trainer: lightning.Trainer) -> list[Any]:
    return [c for c in trainer.callbacks if isinstance(c, lightning.classes("callbacks.ModelCheckpoint"))]


def find_monitors(trainer: lightning.Trainer) -> Iterator[Monitor]:
    kinds = lightning.classes("callbacks.ModelCheckpoint") + lightning.classes("callbacks.EarlyStopping")
    for callback in trainer.callbacks:
        if isinstance(callback, kinds) and (name := getattr(callback, "monitor", None)):
            yield Monitor(callback, type(callback).__name__, name, getattr(callback, "mode", None))
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and config.monitor:
            yield Monitor(
                config, type(config.scheduler).__name__, config.monitor, getattr(config.scheduler, "mode", None)
            )


def filename_fields(checkpoint: Any) -> list[str]:
    fields = re.findall(r"\{(.*?)[:}]", getattr(checkpoint, "filename", None) or "")
    return [field for field in fields if field not in ("epoch", "step")]
