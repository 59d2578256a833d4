"""Gives the repeated sample back to steps that gather their batch, as contrastive losses do.

Such a step needs batches of equal size on all ranks. Whether a step gathers is observed in the earlier batches.
"""

import inspect
import traceback
from collections.abc import Callable

from torchmetrics import Metric

from .._compat import gathers, lightning
from .._messages import Messages, quoted
from .._patch import Patches
from ..loop.padding import Padding
from .padded_step import PaddedStep


class GatheringSteps:
    """Watches the evaluation steps of padded dataloaders for gathers."""

    def __init__(self, trainer: lightning.Trainer, padding: Padding, messages: Messages, patches: Patches) -> None:
        self._trainer, self._padding, self._messages = trainer, padding, messages
        self._gathering_loaders: set[int] = set()
        self._gathering_metrics: set[int] = set()
        """The ids of metrics whose own `update` gathers, and which therefore need the whole batch too."""
        if trainer.world_size > 1:
            lightning.wrap_evaluation_step(trainer, patches, self._run_batch)

    def _run_batch(self, run: Callable[..., None], batch: object, batch_idx: int, loader: int, *rest: object) -> None:
        if not self._padding.is_trimming(loader):
            return run(batch, batch_idx, loader, *rest)
        padded, step = self._padding.padded_batch(loader, batch_idx), None

        def before_gather(output: object) -> None:
            self._gathering_loaders.add(loader)
            for frame, _ in traceback.walk_stack(inspect.currentframe()):
                if isinstance(caller := frame.f_locals.get("self"), Metric):
                    self._gathering_metrics.add(id(caller))
            if step is not None:
                step.before_gather(output)

        with Patches() as patches:
            gathers.listen(before_gather, patches)
            if padded is not None:
                is_whole = loader in self._gathering_loaders
                step = PaddedStep(self._trainer, padded, is_whole, self._gathering_metrics, patches)
                batch = padded.load_whole() if is_whole and padded.row is not None else batch
            run(batch, batch_idx, loader, *rest)
        if step is not None and (keys := step.inexact_keys()) and not self._trainer.sanity_checking:
            self._messages.warn(
                f"The epoch value of {quoted(keys)} includes the distributed sampler's padding: the step gathers its "
                "batch, so it needs the repeated samples, and they cannot be identified in this value. Log a metric "
                "that takes one row per sample, or evaluate on one device.",
                any_rank=not step.batch.rows_of_ranks,
            )
