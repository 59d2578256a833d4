"""A metric whose list states may hold lists of any objects, where torchmetrics expects tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch.distributed as dist
from torchmetrics import Metric

from . import distributed


class Verbatim:
    """A result that torchmetrics must not look into. It would squeeze each tensor of one element."""

    def __init__(self, value: object) -> None:
        self.value = value


class MetricWithObjects(Metric):
    """Hides the states that hold objects from torchmetrics' moves and sync. `compute` may return a `Verbatim`."""

    __hash__ = object.__hash__  # torchmetrics hashes the states

    @contextmanager
    def _objects_set_aside(self) -> Iterator[dict[str, list[object]]]:
        states = {name: getattr(self, name) for name in self._defaults}
        objects = {name: state for name, state in states.items() if len(state) and isinstance(state[0], list)}
        vars(self).update({name: [] for name in objects})
        try:
            yield objects
        finally:
            vars(self).update(objects)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        with self._objects_set_aside():
            return super()._apply(*args, **kwargs)

    def _move_list_states_to_cpu(self) -> None:
        with self._objects_set_aside():
            super()._move_list_states_to_cpu()

    def _sync_dist(self, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        with self._objects_set_aside() as objects:
            super()._sync_dist(dist_sync_fn, process_group)
            if distributed.is_running():
                group = process_group or self.process_group
                by_rank: list[Any] = [None] * dist.get_world_size(group)
                dist.all_gather_object(by_rank, objects, group)
                objects.clear()
                for states in by_rank:
                    for name, chunks in states.items():
                        objects[name] = objects.get(name, []) + chunks

    def _wrap_compute(self, compute: Callable[..., object]) -> Callable[..., object]:
        synced = super()._wrap_compute(compute)

        @wraps(compute)
        def unwrapped() -> object:
            return result.value if isinstance(result := synced(), Verbatim) else result

        return unwrapped
