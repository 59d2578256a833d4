"""The moment at which each monitored name was best, as its monitor has judged."""

import math
from contextlib import suppress

from .._compat import lightning
from ..artifacts.delivery import Delivery
from ..values.monitors.monitor import Monitor, checkpoints
from ..values.resume.monitors import Record, new_moment
from .history import CurrentValues
from .results import FitResults, pack


class Best:
    """Follows the monitors' scores, and keeps the values and artifacts of each improvement in `FitResults`."""

    def __init__(
        self, trainer: lightning.Trainer, results: FitResults, values: CurrentValues, delivery: Delivery
    ) -> None:
        self._trainer, self._results, self._values, self._delivery = trainer, results, values, delivery
        self.judges: dict[str, Monitor] = {}
        """By name: the monitor that decides. Of several, that is the one that keeps the weights."""
        self._scores: dict[str, float | None] = {}
        self._validated_at: dict[str, int] = {}
        """By monitored name: the logger step of its latest value from a validation."""

    def start(self, monitors: list[Monitor], is_resumed: bool) -> None:
        """Keep the earlier records that this `fit` continues from."""
        results, kept = self._results, {}
        self.judges = {monitor.name: monitor for monitor in sorted(monitors, key=lambda monitor: monitor.authority)}
        for name, judge in self.judges.items():
            self._scores[name] = score = judge.best_score()
            goes_on = is_resumed or (score is not None if judge.authority else self._trainer.global_step)
            if goes_on and name in results.best and name in results.moments:
                kept[name] = dict(results.best[name])
        results.best, results.moments = kept, {name: results.moments[name] for name in kept}

    def note(self, name: str) -> None:
        """A monitored name has a new value."""
        if self._trainer.validating:
            self._validated_at[name] = lightning.logger_step(self._trainer)
        else:
            self._validated_at.pop(name, None)

    def observe(self, monitor: Monitor, has_acted: bool = True, record: Record | None = None) -> bool:
        """Whether `monitor` has just found a new best: in the current values, or in an earlier `record`."""
        trainer, name = self._trainer, monitor.name
        if monitor is not self.judges[name]:
            return False
        score, previous = monitor.best_score(), self._scores[name]
        self._scores[name] = score
        value = float(lightning.stored(trainer, "callback").get(name, math.nan))
        if score is None or score == previous:
            if not (has_acted and monitor.leaves_unjudged(value)):
                return False
            score = value
        # ModelCheckpoint keeps a NaN as an infinite score, and forgets its best when it resumes into another folder.
        known = self._results.best.get(name)
        if (
            math.isnan(score)
            or (math.isinf(score) and score != value)
            or (known and not monitor.prefers(score, known[name]))
        ):
            return False
        self._results.best[name] = (record or self._values.record()) | {name: score}
        step = self._validated_at.get(name, lightning.logger_step(trainer) - lightning.has_processed_epoch(trainer))
        step = int(lightning.stored(trainer, "callback").get("step", step))  # a logged "step" replaces Lightning's
        self._results.moments[name] = new_moment(step, str(monitor.owner.best_model_path) if monitor.saves else "")
        self._keep_artifacts(name)
        return True

    def before_checkpoint(self) -> None:
        """A ModelCheckpoint saves before it returns, and the file is to hold its own record."""
        for name, judge in self.judges.items():
            if judge.saves:
                self.observe(judge, has_acted=False)
            elif self._results.best.get(name, {}).get("step") == self._trainer.global_step:
                for checkpoint in checkpoints(self._trainer):
                    if checkpoint.monitor is None and checkpoint.save_top_k == -1:  # its files stay
                        self._results.moments[name]["file"] = str(checkpoint.best_model_path)

    def add_training_values(self, epoch: int, training: Record) -> None:
        """A monitor that acts after validation comes before its epoch's training values."""
        for name, record in self._results.best.items():
            if record["epoch"] == epoch:
                record |= training | {name: record[name]}

    def add_training_artifacts(self, epoch: int) -> None:
        """Those are sent after every monitor has acted."""
        for name, record in self._results.best.items():
            if record["epoch"] == epoch:
                self._keep_artifacts(name)

    def _keep_artifacts(self, name: str) -> None:
        for key, artifact in (self._delivery.recent or {}).items():
            with suppress(Exception):  # the sinks have warned of an artifact that cannot be converted
                self._results.moments[name]["artifacts"][str(key)] = pack(artifact)
