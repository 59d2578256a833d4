"""python -m benchmarks [--device cuda] [--rounds 15] [name ...]

Prints time ratios from interleaved rounds on one thread, and fails if the contenders' values differ.
"""

import argparse
import logging
import os
import platform
import warnings

os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import lightning
import torch
import torchmetrics

from . import artifacts, kernels, scaling, startup, training
from .harness import Settings

BENCHMARKS = {
    "sync": scaling.sync,  # these fork, so they come before anything starts threads
    "memory": scaling.sync_memory,
    "mlp": training.mlp,
    "transformer": training.transformer,
    "auroc": kernels.exact_auroc,
    "updates": kernels.five_metric_updates,
    "scalars": training.scalars_only,
    "kernels": kernels.each_kernel,
    "scaling": scaling.tenfold,
    "artifacts": artifacts.four_loggers,
    "uploads": artifacts.slow_store,
    "startup": startup.cold_and_warm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "mps"])
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or a contender that has trained for longer is slowed by its tiny gradients
    warnings.simplefilter("ignore")
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)

    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, lightning, torchmetrics))
    print(f"{arguments.device} on {platform.machine()}, one thread, {versions}, median of {arguments.rounds} rounds\n")
    print("| workload | ours | peers | target |\n|---|---|---|---|")
    for name in arguments.names or BENCHMARKS:
        for row in BENCHMARKS[name](Settings(arguments.device, arguments.rounds)):
            print(f"| {' | '.join(row)} |", flush=True)


main()
