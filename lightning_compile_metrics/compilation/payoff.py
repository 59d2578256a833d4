"""`only_if_faster`: which targets are worth compiling, and which go back to eager."""

import math
import statistics
from collections.abc import Mapping

from .._compat import inductor, lightning
from .call import CompiledCall, Way

_FIRST_DECISION = 5
_BEST_GAIN = 0.5
"""The share of its eager time that compiling may save a target."""
# What compiling takes on a fast machine: at the least, and for each tensor of weights.
_INDUCTOR_SECONDS, _OTHER_SECONDS, _CACHED_SECONDS = (6.0, 0.25), (0.5, 0.02), (1.5, 0.03)


def is_decision_due(trainer: lightning.Trainer, steps: int) -> bool:
    """After steps 5, 15, 45 and so on. Ranks must agree, and only training keeps them in step."""
    if (trainer.state.fn == "fit" and not trainer.training) or (trainer.state.fn != "fit" and trainer.world_size > 1):
        return False
    return steps % _FIRST_DECISION == 0 and 3**20 % (steps // _FIRST_DECISION) == 0


def decide(trainer: lightning.Trainer, sizes: Mapping[CompiledCall, int], steps: int, has_cache: bool) -> None:
    """Rank 0's timings count. `sizes` holds the number of weight tensors in each target's graphs."""
    remaining = _remaining_steps(trainer, steps)
    own = {call.name: _choice(call, size, remaining / steps, has_cache) for call, size in sizes.items()}
    choices = trainer.strategy.broadcast(own)
    for call in sizes:
        if (choice := choices.get(call.name)) and call.way in (Way.TRIAL, Way.COMPILED):
            call.settle(*choice)


def _choice(call: CompiledCall, size: int, repeats: float, has_cache: bool) -> tuple[Way, str | None] | None:
    """`repeats` is how many times the steps so far are still to come."""
    if call.way is Way.TRIAL and len(trials := call.timing.trials) > 1:
        is_inductor = inductor.is_inductor(call.compiled.recipe.kwargs)
        least, each = _OTHER_SECONDS if not is_inductor else _CACHED_SECONDS if has_cache else _INDUCTOR_SECONDS
        cost = 0 if call.compiled.backend.graphs else least + each * size
        ahead = statistics.median(whole for _, whole in trials) * len(trials) * repeats
        if ahead * _BEST_GAIN > cost:
            return Way.COMPILED, None
        return (
            Way.UNPROFITABLE,
            f"its remaining {ahead:.1f} s cannot repay {cost:.0f} s of compiling (`only_if_faster`)",
        )
    report = call.report
    if call.way is Way.COMPILED and (report.compiled_seconds or 0) > (report.eager_seconds or math.inf):
        return Way.UNPROFITABLE, "it was slower compiled (`only_if_faster`)"
    return None


def _remaining_steps(trainer: lightning.Trainer, done: int) -> float:
    if trainer.state.fn == "fit":
        per_epoch, accumulated = trainer.num_training_batches, trainer.accumulate_grad_batches
        epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs - trainer.current_epoch
        left = math.inf if trainer.max_steps == -1 else (trainer.max_steps - trainer.global_step) * accumulated
        return min(left, epochs * per_epoch - (done % per_epoch or per_epoch))
    batches = {"validate": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}
    counts = getattr(trainer, batches[getattr(trainer.state.fn, "value", "")])
    return (sum(counts) if isinstance(counts, list) else counts) - done
