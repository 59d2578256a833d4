"""Lightning's real launchers and sharding strategies, on the CPU with gloo."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from engine_script import fit
from support import ROOT, distributed, free_port

SCRIPT = str(ROOT / "tests/engines/engine_script.py")


def launch(*commands):
    env = {**os.environ, "MASTER_PORT": str(free_port()), "PYTHONPATH": os.pathsep.join(sys.path)}
    logs = [Path(f"log{index}") for index in range(len(commands))]
    processes = []
    for command, log in zip(commands, logs):
        with log.open("w") as output:
            processes.append(subprocess.Popen(command, env=env, stdout=output, stderr=subprocess.STDOUT))
    try:
        for process, log in zip(processes, logs):
            assert process.wait(300) == 0, log.read_text()[-4000:]
    finally:
        for process in processes:
            process.kill()


def assert_exact():
    for rank in range(2):
        found = json.loads(Path(f"rank{rank}.json").read_text())
        right = found.pop("right")
        assert found.pop("graphs") >= 2
        assert found == pytest.approx({"auroc": right, "sklearn": right, "count": 25, "summed": 25, "trained": 16})


@pytest.mark.parametrize(
    "strategy", ["ddp", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ddp_spawn", "ddp_notebook"))]
)
def test_launchers(strategy):
    launch([sys.executable, SCRIPT, strategy, "2", "1"])
    assert_exact()


@pytest.mark.filterwarnings("ignore:In the sanity check.*Number of classes", r"ignore:::torch\.")
@pytest.mark.parametrize("strategy", ["fsdp2", "tensor"])
def test_sharding(strategy):
    distributed(2, lambda rank, options: fit(strategy, devices=2, nodes=1))
    assert_exact()


@pytest.mark.slow
def test_two_nodes_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    launch(*([*torchrun, f"--node-rank={node}", SCRIPT, "ddp", "1", "2"] for node in range(2)))
    assert_exact()
