"""python -m benchmarks [--device cuda] [--rounds 15] [name ...]

Prints time ratios from interleaved rounds on one thread, and fails if the contenders' values differ.
"""

import argparse
import logging
import os
import platform
import warnings
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import lightning
import torch
import torchmetrics

from . import artifacts, compiled_call, gpu, gpu_models, kernels, scaling, startup, training
from .harness import Settings

BENCHMARKS = {
    "sync": scaling.sync,  # these fork, so they come before anything starts threads
    "exchange": scaling.exchange,
    "memory": scaling.sync_memory,
    "mlp": training.mlp,
    "transformer": training.transformer,
    "auroc": kernels.exact_auroc,
    "updates": kernels.five_metric_updates,
    "scalars": training.scalars_only,
    "kernels": kernels.each_kernel,
    "groups": kernels.groups,
    "scaling": scaling.tenfold,
    "artifacts": artifacts.four_loggers,
    "uploads": artifacts.slow_store,
    "compiled-call": compiled_call.steady_step,
    "startup": startup.cold_start,
    "startup-check": startup.cold_check,
    "short-job": startup.short_job,
    "cache-file": startup.cache_file,
}
FOR_A_GPU = {f"gpu-{name}": partial(gpu.step_times, name) for name in gpu_models.WORKLOADS}
"""Among the defaults only with `--device cuda`."""


def main() -> None:
    known, parser = BENCHMARKS | FOR_A_GPU, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or a contender that has trained for longer is slowed by its tiny gradients
    warnings.simplefilter("ignore")
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)

    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, lightning, torchmetrics))
    print(f"{arguments.device} on {platform.machine()}, one thread, {versions}, median of {arguments.rounds} rounds\n")
    print("| workload | ours | peers | target |\n|---|---|---|---|")
    for name in arguments.names or (known if arguments.device == "cuda" else BENCHMARKS):
        for row in known[name](Settings(arguments.device, arguments.rounds)):
            print(f"| {' | '.join(row)} |", flush=True)


main()
