"""The callback's entry in a checkpoint: a dict with a `format`, and one part for each thing that survives a resume."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ._messages import Messages, summary

KEY = "lightning_compile_metrics"
FORMAT = 4


def write(checkpoint: dict[str, Any], parts: Mapping[str, object]) -> None:
    """Each part has a checksum. A damaged state or record would otherwise load, and raise later in the run."""
    stored = {}
    for name, part in parts.items():
        if part:
            packed = pack(part)
            stored[name] = {"data": as_tensor(packed), "crc32": zlib.crc32(packed)}
    checkpoint[KEY] = {"format": FORMAT, "parts": stored}


def pack(data: object) -> bytes:
    torch.save(data, stream := io.BytesIO())
    return stream.getvalue()


def unpack(packed: bytes) -> Any:
    return torch.load(io.BytesIO(packed), "cpu", weights_only=True)


def as_tensor(data: bytes) -> torch.Tensor:
    """`torch.save` writes a tensor as it is. It would encode bytes as text, and `weights_only` rejects empty ones."""
    return torch.tensor(np.frombuffer(data, np.uint8))


class Entry:
    """The entry of the checkpoint that a `fit` resumes from. Whatever cannot be restored costs one warning."""

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self.parts: dict[str, Any] = {}

    def read(self, checkpoint: Mapping[str, Any]) -> None:
        if KEY not in checkpoint:
            return
        with self._guarded("An unfinished epoch's values cover only the remaining batches, and `best` starts again"):
            saved = checkpoint[KEY]
            if saved["format"] > FORMAT:
                raise ValueError(f"it has format {saved['format']}. Upgrade lightning-compile-metrics")
            if saved["format"] < FORMAT:
                self.parts = _migrated(saved)
                return
            for name, part in saved["parts"].items():
                with self._guarded("The run resumes without the damaged parts"):
                    if zlib.crc32(packed := part["data"].cpu().numpy().tobytes()) != part["crc32"]:
                        raise ValueError(f"its part {name!r} is corrupted")
                    self.parts[name] = unpack(packed)

    def restore(self, name: str, restore: Callable[[Any], object], loss: str) -> None:
        """Give a part to `restore`, once. `loss` says what the run lacks if that raises."""
        if (part := self.parts.pop(name, None)) is not None:
            with self._guarded(loss):
                restore(part)

    @contextmanager
    def _guarded(self, loss: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = f"The checkpoint's entry {KEY!r} cannot be restored whole ({summary(error)}). {loss}."
            self._messages.warn(text, topic=loss, any_rank=True)


def _migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The parts of formats 1 to 3. Each of those has added keys to the one before."""
    epoch, monitors = saved["unfinished_epoch"], saved["monitors"]
    if epoch:
        epoch = {"lost_ranks": 0} | epoch | {"ranks": [{"lost": [], "on_host": {}} | part for part in epoch["ranks"]]}
    parts = {"unfinished_epoch": epoch, "monitors": monitors}
    if saved["format"] > 1:
        moments = {
            name: {"record": record, "logger_step": record["step"] - 1, "file": "", "artifacts": {}}
            | monitors.get("moments", {}).get(name, {})
            for name, record in monitors["best"].items()
        }
        history = gzip.compress("\n".join(map(json.dumps, monitors.get("history", []))).encode())
        parts["best"] = {"moments": moments, "history": as_tensor(history), "latest": monitors.get("latest", {})}
    return parts
