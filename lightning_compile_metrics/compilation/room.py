"""Whether the device has room for compiled steps, judged by the eager ones."""

from contextlib import suppress

import torch

from .._compat import lightning
from .graph import memory
from .tensors import bytes_of

_TO_VERIFY, _WITH_CUDA_GRAPHS = 1.2, 2.0
"""Times the eager peak. CUDA graphs keep their memory while an eager step, or a fallback, needs its own."""


class Room:
    """Follows the peak memory of the eager steps. It only reads torch's statistics, which are the user's to reset."""

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer, self._device = trainer, trainer.strategy.root_device
        self._earlier_peak, self._peak = self._read("max_memory_allocated"), 0

    def look(self) -> None:
        """torch's own peak may be an earlier job's, so it counts only once it has changed."""
        peak = self._read("max_memory_allocated")
        self._peak = max(self._peak, self._read("memory_allocated"), 0 if peak == self._earlier_peak else peak)

    def is_enough(self, has_cuda_graphs: bool) -> bool:
        needed = self._peak * (_WITH_CUDA_GRAPHS if has_cuda_graphs else _TO_VERIFY)
        if self._trainer.accumulate_grad_batches > 1:  # a compiled backward pass returns all gradients at once
            needed += sum(
                bytes_of(weight) for weight in self._trainer.lightning_module.parameters() if weight.requires_grad
            )
        return needed <= memory.free_on(self._device) + self._read("memory_allocated")

    def _read(self, statistic: str) -> int:
        with suppress(AttributeError, RuntimeError):  # the CPU and some accelerators do not tell
            return getattr(torch.get_device_module(self._device), statistic)(self._device)
        return 0
