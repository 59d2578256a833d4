"""Switches a part of the callback off, on all ranks and with one warning, where a dependency has changed."""

import dataclasses
from typing import NamedTuple

import torch
import torchmetrics

from ._compat import lightning
from ._compat import torchmetrics as compat
from ._compat.lightning_names import loops_problem
from ._messages import Messages
from .options import Options


class Gate(NamedTuple):
    """A part of the callback that relies on private names or undocumented behaviour of one dependency."""

    name: str
    dependency: str
    loss: str
    """What the user loses without this part."""


COMPILING = Gate("compiling", "torch", "Nothing is compiled")
FAST_METRICS = Gate("fast metrics", "torchmetrics", "torchmetrics' own, slower arithmetic gives the same values")
TRACKING = Gate("metric tracking", "torchmetrics", "Metrics go to Lightning's own `log`, which may mix stages")
LOOPS = Gate("Lightning's loops", "lightning", "The callback only compiles, and logging is plain Lightning's")


def usable_options(trainer: lightning.Trainer, options: Options) -> Options | None:
    """The options without the parts whose gates are closed. None if the callback may only compile.

    The compiling gate is not asked here, because a job that compiles nothing must not touch torch's compiler.
    """
    loops, tracking = loops_problem(trainer), compat.tracking_problem()
    fast = compat.fast_metrics_problem() if options.fast_metrics else None
    if trainer.strategy.reduce_boolean_decision(not (loops or tracking or fast)):
        return options
    messages = Messages(trainer.is_global_zero)
    if not is_open(LOOPS, loops, trainer, options, messages):
        return None
    tracks_metrics = is_open(TRACKING, tracking, trainer, options, messages)
    if tracks_metrics:
        is_open(FAST_METRICS, fast, trainer, options, messages)
    return dataclasses.replace(options, tracks_metrics=tracks_metrics, fast_metrics=False)


def is_open(gate: Gate, problem: str | None, trainer: lightning.Trainer, options: Options, messages: Messages) -> bool:
    """Whether no rank has a problem with this gate. All ranks must call it at the same point."""
    if trainer.strategy.reduce_boolean_decision(problem is None):
        return True
    report_closed(gate, problem or "another rank has a different version", trainer, options, messages)
    return False


def report_closed(gate: Gate, problem: str, trainer: lightning.Trainer, options: Options, messages: Messages) -> None:
    """Warn once for this gate, or raise under `strict_compile`."""
    versions = {"torch": torch.__version__, "torchmetrics": torchmetrics.__version__}
    version = versions.get(gate.dependency) or lightning.version(trainer)
    cause = f"CompileMetricsCallback does not fully support {gate.dependency} {version}: {problem}."
    fix = f"Upgrade lightning-compile-metrics, or install a version of {gate.dependency} that its README lists."
    if options.strict_compile:
        raise RuntimeError(f"{cause} {fix}")
    messages.warn(f"{cause} {gate.loss}. {fix}", topic=gate)
