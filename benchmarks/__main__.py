"""python -m benchmarks [--device cuda] [--rounds 11] [section ...] [--only WORD ...]

Prints a Markdown table for each section. A ratio is our time over the baseline's, so lower is better. It is the median
of interleaved rounds on one thread. The run fails if the contenders' values differ, or if compiling was asked for and
no graph ran.
"""

import argparse
import os
import platform
import time
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import lightning
import torch
import torchmetrics

from . import (
    artifacts,
    compiled_call,
    fields,
    gpu,
    gpu_models,
    jobs,
    kernels,
    overhead,
    scaling,
    startup,
    training,
    verification,
)
from .harness import Settings, prepare_process

SECTIONS = {
    "sync": scaling.sync,  # these three fork, so they come before anything starts threads
    "exchange": scaling.exchange,
    "memory": scaling.sync_memory,
    "fields": fields.fields,
    "never-slower": overhead.never_slower,
    "mlp": training.mlp,
    "transformer": training.transformer,
    "verification": verification.share_of_a_job,
    "short-jobs": jobs.short_jobs,
    "compiled-job": jobs.compiled_job,
    "compiled-llama": partial(jobs.compiled_architecture, "Llama", 0.96),
    "compiled-gpt2": partial(jobs.compiled_architecture, "GPT-2", 1.02),
    "loss-in-graph": jobs.loss_in_the_graph,
    "long-jobs": jobs.long_jobs,
    "auroc": kernels.exact_auroc,
    "updates": kernels.five_metric_updates,
    "scalars": training.scalars_only,
    "groups": kernels.groups,
    "scaling": scaling.tenfold,
    "artifacts": artifacts.four_loggers,
    "uploads": artifacts.slow_store,
    "compiled-call": compiled_call.steady_step,
    "startup": startup.cold_start,
    "cache-file": startup.cache_file,
}
DEFAULT = [
    "sync",
    "fields",
    "never-slower",
    "mlp",
    "transformer",
    "verification",
    "short-jobs",
    "compiled-llama",
    "long-jobs",
]
FOR_A_GPU = {f"gpu-{name}": partial(gpu.step_times, name) for name in gpu_models.WORKLOADS}
"""Added to the default sections, and to `all`, by `--device cuda`."""


def main() -> None:
    known, parser = SECTIONS | FOR_A_GPU, argparse.ArgumentParser(description=__doc__)
    choices = f"any of {', '.join(known)}, or all; by default {', '.join(DEFAULT)}"
    parser.add_argument("names", nargs="*", metavar="section", help=choices)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    parser.add_argument("--rounds", type=int, default=11, help="short-jobs takes half as many, longer jobs one")
    parser.add_argument(
        "--job-seconds",
        type=float,
        default=75,
        help="of long-jobs; compiled-job takes 3 times it, compiled-llama and compiled-gpt2 4.8 times",
    )
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="WORD", help="the workloads of fields with such a name"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*known, "all"}:
        parser.error(f"unknown sections: {', '.join(unknown)}")
    if unmatched := [word for word in arguments.only if not any(word in name for name in fields.WORKLOADS)]:
        parser.error(f"no workload is named like {', '.join(unmatched)}; fields has {', '.join(fields.WORKLOADS)}")
    for_the_device = list(FOR_A_GPU) if arguments.device == "cuda" else []
    names = [*SECTIONS, *for_the_device] if "all" in arguments.names else arguments.names or DEFAULT + for_the_device
    prepare_process()

    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, lightning, torchmetrics))
    print(f"{arguments.device} on {platform.machine()}, one thread, {versions}, median of {arguments.rounds} rounds")
    print("A ratio is our time over the baseline's: lower is better.")
    for name in sorted(names, key=list(known).index):
        started = time.perf_counter()
        columns = fields.COLUMNS if name == "fields" else ("workload; baseline", "ours", "peers", "target")
        print(f"\n### {name}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for row in known[name](Settings(arguments.device, arguments.rounds, arguments.job_seconds, arguments.only)):
            print(f"| {' | '.join(row)} |", flush=True)
        print(f"\nThis section took {time.perf_counter() - started:.0f} s.", flush=True)


main()
