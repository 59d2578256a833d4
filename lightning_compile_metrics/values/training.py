"""The training values of a record in `best` or `history`, where a step's value stands for all steps since the last."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._compat import lightning
from ..monitor import Record, numbers_of
from .log.scalars import Scalars, as_logged
from .loop.events import Reading
from .resume.unfinished import restored_tallies, saved_tallies
from .routing.route import Reduction, Route
from .stage import Stage
from .sync.transport import Transport

_MEAN = Reduction("mean", False)


class TrainingValues:
    """Reduces the values that training logs per step, as `on_epoch=True` would, without a host-device sync."""

    def __init__(self, trainer: lightning.Trainer, transport: Transport) -> None:
        self._trainer, self._transport = trainer, transport
        self.is_wanted = False
        self.is_recorded = False
        """Whether a record holds the steps so far. The next step then begins anew."""
        self.of_epoch: Record = {}
        """The epoch's own values, from the end of its hooks until the next step."""
        self._stage: Stage | None = None
        self._batch_size = 1
        self._steps = Scalars()
        self._values: Record = {}
        self._is_called: dict[Route, bool] = {}
        self._counted: dict[Route, object] = {}
        """What was counted last under each route. A step value stays in the stage until it is logged again."""

    @property
    def ranks_are_apart(self) -> bool:
        return self._transport.lockstep.are_apart

    def begin_step(self, stage: Stage, batch: object) -> None:
        if not self.is_wanted:
            return
        self._count_step()
        if self.is_recorded:
            self._steps, self._values, self.is_recorded = Scalars(), {}, False
        self._stage, self._batch_size, self.of_epoch = stage, _size_of(batch), {}

    def end_epoch(self, stage: Stage) -> None:
        if self.is_wanted:
            shown = stage.read(Reading("callback", False, None))
            self.of_epoch = numbers_of({name: shown[name].value for name in shown if name not in ("epoch", "step")})

    def of_steps(self) -> Record:
        """Causes a host-device sync."""
        self._count_step()
        found = {route: tally.value for route, tally in self._steps.tallies().items()}
        if self._stage is not None:
            found |= self._of_updated_metrics(self._stage)
        self._values |= numbers_of({name: found[route] for route in found for name in route.names(route.name, True)})
        return self._values

    def saved(self) -> list[dict[str, Any]]:
        self._count_step()
        return [] if self.is_recorded else saved_tallies(self._steps)

    def restore(self, saved: list[dict[str, Any]]) -> None:
        for route, tally in restored_tallies(saved, self._trainer).items():
            self._steps.restore(route, tally)

    def _of_updated_metrics(self, stage: Stage) -> dict[Route, Tensor]:
        """A metric that is updated, and not called, has no value for most steps. The epoch so far stands in."""
        found: dict[Route, Tensor] = {}
        for route, entry in stage.step_metrics.items():
            states = {tracker: tracker.unfinished_training()[0] for tracker in entry.trackers}
            if self._is_called[route] or not all(states.values()):
                continue
            result = stage.try_to_compute(entry.metric, {tracker: states[tracker][0] for tracker in states})
            if result is not None:
                scalars = stage.split_result(result, route.name).scalars
                found |= {route._replace(name=name): scalars[name] for name in scalars}
        return found

    def _count_step(self) -> None:
        if (stage := self._stage) is None:
            return
        counted, size = self._counted, self._batch_size
        for route, (value, names, reduction) in stage.scalars.latest.items():
            if counted.get(route) is not value:
                counted[route] = value
                self._steps.add(route, reduction, value.detach(), names, size, False)
        for route, entry in stage.step_metrics.items():
            if route not in self._is_called:  # later, a validation may have fed the metric in the other way
                self._is_called[route] = all(tracker.was_called for tracker in entry.trackers)
            if self._is_called[route] and counted.get(route) != entry.batch:
                counted[route] = entry.batch
                parts = entry.step_value if entry.returned is None else stage.split_result(entry.returned, route.name)
                for name, value in parts.scalars.items() if parts else ():
                    self._steps.add(
                        route._replace(name=name), _MEAN, as_logged(value, self._trainer), None, size, False
                    )


def _size_of(batch: Any) -> int:
    """The length of its first tensor. Lightning's own inference would warn or raise where a program is right."""
    while isinstance(batch, list | tuple | Mapping) and batch:
        batch = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
    return max(1, len(batch)) if isinstance(batch, Tensor) and batch.ndim else 1
