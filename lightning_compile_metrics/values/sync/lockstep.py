"""Finds out, without a collective, whether all ranks end an epoch or a validation at the same training step.

With sharded streams and `max_steps` they need not: one rank starts its shard again while another is still training. A
collective would then pair with the other rank's gradients. So each rank writes where it stands into the key-value
store through which the ranks found each other.
"""

import itertools
import json
import time
from collections.abc import Callable
from typing import Any

from ..._compat import distributed, lightning
from ..._patch import Patches
from ..loop.padding import has_stock_batches, is_sharded

_ORDER = ("batch", "eval", "train")
"""What can follow each other after the start of a training batch."""
_fits = itertools.count()


class Lockstep:
    """This rank's place in a `fit`: the global step, the batches begun at that step, and what it waits to end."""

    def __init__(self, trainer: lightning.Trainer) -> None:
        self._trainer = trainer
        self._store: Any = distributed.store() if trainer.world_size > 1 and trainer.state.fn == "fit" else None
        self._keys = []
        if self._store is not None:
            fit = next(_fits)
            self._keys = [f"{__name__}/{fit}/{rank}" for rank in range(trainer.world_size)]
        self._step, self._batches, self._is_needed = 0, 0, False
        self.are_apart = False
        """Whether the ranks have failed to meet since this rank's latest training batch."""

    def follow(self, patches: Patches) -> None:
        """Call when training starts. Ranks whose samplers give them equally many batches need no following."""
        if self._store is None:
            return
        trainer, keys = self._trainer, [f"{key}/batches" for key in self._keys]
        is_known = all(is_sharded(each) and has_stock_batches(each) for each in lightning.loaders_of(trainer, "train"))
        self._store.set(keys[trainer.global_rank], str(trainer.num_training_batches) if is_known else "unknown")
        lengths = set(self._store.multi_get(keys))
        if len(lengths) > 1 or not is_known:
            self._is_needed = True
            # Lightning's own collectives come before any hook of a batch.
            patches.wrap(trainer.fit_loop.epoch_loop, "advance", self._begin_batch)

    def _begin_batch(self, advance: Callable[..., None], *args: object) -> None:
        self.are_apart = False
        self._announce("batch")
        advance(*args)

    def meet(self, stage: str) -> bool:
        """Wait until all ranks are at this stage's end or one is past it. After True, a collective must follow."""
        if self._is_needed:
            here, deadline = self._announce(stage), time.monotonic() + self._store.timeout.total_seconds()
            while True:
                places = list(map(json.loads, self._store.multi_get(self._keys)))
                if min(places) == here or max(places) > here or time.monotonic() > deadline:
                    break
                time.sleep(0.005)
            self.are_apart = places != [here] * len(places)
        return not self.are_apart

    def _announce(self, event: str) -> list[int]:
        if self._trainer.global_step != self._step:
            self._step, self._batches = self._trainer.global_step, 0
        self._batches += event == "batch"
        place = [self._step, self._batches, _ORDER.index(event)]
        self._store.set(self._keys[self._trainer.global_rank], json.dumps(place))
        return place
