"""What all comparisons with eager mode cost a job. They are timed directly, since whole jobs vary by more than 1%."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from lightning_compile_metrics.compilation.graph import runner
from lightning_compile_metrics.compilation.graph.graph import Graph

from .harness import Row, Settings
from .jobs import ARCHITECTURES, Outcome, new_processes, run_job

_STEPS = 1000
_CHECKS = [(Graph, "_examine"), (Graph, "_record"), (runner, "difference_from_python")]


def job_with_timed_checks(device: str, architecture: str) -> tuple[Outcome, float]:
    """The job, and the seconds of its checks. It patches classes, so it needs a process of its own."""
    seconds = []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started = time.perf_counter()
            result = method(*args)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    for owner, name in _CHECKS:
        setattr(owner, name, timed(getattr(owner, name)))
    return run_job(device, architecture, _STEPS, {"compile": True}), sum(seconds)


def share_of_a_job(settings: Settings) -> Iterator[Row]:
    with new_processes(2 if settings.device == "cpu" else 1) as pool:
        results = list(pool.map(partial(job_with_timed_checks, settings.device), ARCHITECTURES))
    for architecture, (job, seconds) in zip(ARCHITECTURES, results, strict=True):
        assert job.graphs, "no graph ran"
        text = f"all checks of {architecture}, {_STEPS:,} steps, `test` and `predict`, `compile=True`; share of the job"
        steps = f"the job {job.seconds:.0f} s; the checks {seconds / job.step_seconds:.0f} steps' time"
        yield Row(text, f"{seconds / job.seconds:.2%}", steps, "under 1%")
