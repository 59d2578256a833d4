"""Finds the moment of a `fit` at which each monitored name was best."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from .._compat import lightning, lightning_checkpoints
from .._messages import Messages
from .._patch import Patches
from ..artifacts.delivery import Delivery
from ..artifacts.tables.plain import encoded
from ..artifacts.types import Artifact, Curve, Matrix, Table
from ..checkpoint import Entry, pack
from ..monitor import Monitor, find_monitors
from ..options import Options
from . import report
from .records import Records, Training
from .results import FitResults, Moment
from .weights import BestWeights, chosen_name


class Best:
    """Keeps `best` and `history` during one `fit`, restores the best weights, and has the results sent.

    Each monitored name has one *judge*: the monitor whose mode, `min_delta` and timing count. The score to beat is
    never the judge's own, which may be from an earlier `fit`.
    """

    def __init__(
        self,
        trainer: lightning.Trainer,
        options: Options,
        results: FitResults,
        training: Training,
        artifacts: Mapping[str, Artifact],
        delivery: Delivery,
        messages: Messages,
        patches: Patches,
    ) -> None:
        self._trainer, self._options, self._results, self._training = trainer, options, results, training
        self._artifacts, self._delivery, self._messages, self._patches = artifacts, delivery, messages, patches
        self._records = Records(trainer, results, training, options.log_history)
        self._judges: dict[str, Monitor] = {}
        self._by_records: list[Monitor] = []
        """The judges whose name is compared at each record, and not when they act."""
        self._scores: dict[str, Any] = {}
        """By name: the best value, as the very object that its judge was given."""
        self._weights: BestWeights | None = None
        self._earlier_artifacts: Mapping[str, Artifact] = {}
        self._has_started = self._has_sent = self._resumes_without_records = False
        self._forget_other_training()
        patches.wrap(trainer.fit_loop, "run", self._run_fit_loop)

    def load(self, entry: Entry) -> None:
        """At once, so that a checkpoint that is saved before training begins has the records too."""

        def restore(saved: Mapping[str, Any]) -> None:
            self._results.restore(saved)
            self._records.latest = dict(saved.get("latest", {}))

        self._results.begin(self._trainer.lightning_module)
        self._resumes_without_records = "best" not in entry.parts
        entry.restore("best", restore, "`best` and `history` may start again")

    def saved(self) -> dict[str, object]:
        if self._training.is_wanted:
            self._records.update()
            self._complete_moments()
        return self._results.saved() | {"latest": self._records.latest}

    def begin_training(self) -> None:
        """Schedulers exist now, and a checkpoint is restored."""
        trainer, options, results = self._trainer, self._options, self._results
        self._has_started = True
        self._forget_other_training()
        for monitor in sorted(find_monitors(trainer), key=_precedence):
            self._judges.setdefault(monitor.name, monitor)
        results.moments = {name: moment for name, moment in results.moments.items() if name in self._judges}
        if not options.log_history:
            results.history = []
        if options.restore_best:
            self._weights = BestWeights(trainer, chosen_name(options.restore_best, self._judges), self._messages)
        if options.log_best and not self._judges:
            self._messages.warn("`log_best` has no effect. Add a ModelCheckpoint or EarlyStopping with `monitor=`.")
        if not (self._judges or options.log_history):
            return
        self._training.is_wanted = True
        self._patches.wrap(trainer.strategy, "on_validation_end", self._close_record)
        self._patches.wrap(trainer.fit_loop, "on_advance_end", self._close_record)
        self._records.begin_epoch()
        for judge in self._judges.values():
            self._follow(judge)
        self._judge_record()  # a checkpoint is saved before its own record is judged
        if trainer.ckpt_path:  # it may be that of the best moment
            self._keep_moments()

    def end_validation(self) -> None:
        if self._training.is_wanted and not self._trainer.sanity_checking:
            self._records.add()

    def end_steps(self) -> None:
        """Of a training epoch. Its hooks are still to come."""
        if self._training.is_wanted:
            self._records.end_steps()

    def send(self) -> None:
        """Once, and as early as training is over: programs finish their logger in the hooks that follow."""
        trainer, results = self._trainer, self._results
        if self._has_sent or not self._has_started or trainer.fast_dev_run or not trainer.is_global_zero:
            return
        self._has_sent, step = True, lightning.logger_step(trainer)
        if self._options.log_best and results.moments:
            report.send_best(results, self._delivery, step)
        if results.history:
            report.send_history(results, self._records.from_training, self._delivery, step)

    def conclude(self) -> None:
        """However the `fit` has ended."""
        self._results.epoch = self._trainer.current_epoch
        self.send()
        if self._has_sent and self._results.moments:
            restored = self._weights.name if self._weights and self._weights.are_restored else None
            self._messages.info(report.closing_line(self._results, restored, self._delivery.folders()))

    def _forget_other_training(self) -> None:
        """Loops over folds make a new Trainer or a new module, or set the Trainer's epoch back."""
        trainer, results = self._trainer, self._results
        is_same_module = results.module_id == id(trainer.lightning_module)
        if not (is_same_module and trainer.global_step and trainer.current_epoch >= results.epoch):
            results.begin(trainer.lightning_module)

    def _follow(self, judge: Monitor) -> None:
        name, owner = judge.name, judge.owner
        own_score = getattr(owner, "best_model_score", getattr(owner, "best_score", None))
        if moment := self._results.moments.get(name):
            self._scores[name] = own_score if own_score == moment.record[name] else moment.record[name]
        elif self._resumes_without_records and self._trainer.global_step and own_score is not None:
            self._scores[name] = own_score
        # A reused ModelCheckpoint passes over the step at which it last saved for the earlier `fit`.
        is_reused = judge.is_checkpoint and own_score is not None and not self._trainer.global_step
        if judge.is_plateau or is_reused:
            self._by_records.append(judge)
        else:
            lightning_checkpoints.wrap_decision(judge, self._patches, partial(self._decide, judge))

    def _decide(self, judge: Monitor, value: object, decide: Callable[[], object]) -> object:
        """The judge is about to act on a value, which all ranks have agreed on."""
        is_best = self._is_better(judge, value)
        if is_best:
            self._records.update()
            self._note_best(judge.name, value)
        decision = decide()
        if is_best and not self._trainer.validating:
            self._keep_moments()
        return decision

    def _judge_record(self) -> None:
        for judge in self._by_records if not self._training.ranks_are_apart else ():
            value = self._trainer.strategy.broadcast(self._records.latest.get(judge.name))
            if self._is_better(judge, value):
                self._note_best(judge.name, value)

    def _is_better(self, judge: Monitor, value: Any) -> bool:
        if value is None:
            return False
        sign = -1 if judge.mode == "max" else 1
        if judge.name not in self._scores:
            return sign * float(value) < math.inf
        return sign * float(value - getattr(judge.owner, "min_delta", 0)) < sign * float(self._scores[judge.name])

    def _note_best(self, name: str, value: Any) -> None:
        trainer = self._trainer
        step = lightning.logger_step(trainer) - lightning.has_processed_epoch(trainer)
        step = int(lightning.stored(trainer, "callback").get("step", step))  # a logged "step" replaces Lightning's
        self._scores[name] = value
        self._results.moments[name] = Moment(self._records.latest | {name: float(value)}, step)

    def _complete_moments(self) -> dict[str, Moment]:
        """The best moments that are now. They get their file and artifacts, which come after the judge's decision."""
        step = self._trainer.global_step
        present = {name: moment for name, moment in self._results.moments.items() if moment.record["step"] == step}
        for name, moment in present.items():
            moment.file = self._judges_file(name) or moment.file
            for key, artifact in self._artifacts.items() if self._options.log_best else ():
                is_new = artifact is not self._earlier_artifacts.get(key) and key not in moment.artifacts
                if is_new and isinstance(artifact, Matrix | Curve | Table):
                    with self._delivery.converting(key):
                        moment.artifacts[key] = pack(encoded(artifact))
        return present

    def _judges_file(self, name: str) -> str:
        """The file in which a ModelCheckpoint keeps the best moment, if it does."""
        judge = self._judges[name]
        has_saved_it = judge.saves and judge.owner.best_model_score is self._scores.get(name, math.nan)
        if has_saved_it and not (self._weights and self._weights.needs_more_than(judge.owner)):
            return str(judge.owner.best_model_path)
        return ""

    def _keep_moments(self) -> None:
        present, weights = self._complete_moments(), self._weights
        if weights and weights.name in present and not self._judges_file(weights.name):
            weights.save(present[weights.name])

    def _close_record(self, hooks: Callable[[], None]) -> None:
        """After all hooks of a validation or an epoch, when averaged weights have been swapped back."""
        hooks()
        if lightning.is_trial_run(self._trainer) and not self._trainer.fast_dev_run:  # the Tuner, within a `fit`
            return
        self._records.update()
        self._judge_record()
        self._keep_moments()
        if self._trainer.training:
            self._records.begin_epoch()
            self._earlier_artifacts = dict(self._artifacts)

    def _run_fit_loop(self, run: Callable[[], None]) -> None:
        """The weights are restored after the last checkpoint is saved, and before the strategy is torn down."""
        run()
        if lightning.is_trial_run(self._trainer):
            return
        if not self._has_started:  # resumed with no epoch left to run
            self.begin_training()
        if self._weights:
            name = self._weights.name
            moment = self._results.moments.get(name)
            file = self._judges_file(name) or (moment.file if moment else "")
            self._weights.restore(file, moment.record["step"] if moment else None)


def _precedence(monitor: Monitor) -> tuple[bool, ...]:
    """As for `ckpt_path="best"`, the first ModelCheckpoint that saves. Then EarlyStopping, and last a scheduler."""
    return not monitor.saves, monitor.is_plateau, monitor.is_checkpoint
