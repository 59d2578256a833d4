import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    COMET_START_ONLINE="0",
    COMET_DISABLE_AUTO_LOGGING="1",
    COMET_ERROR_TRACKING_ENABLE="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    MASTER_ADDR="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)

import gc
import sys
import zlib

import pytest
import support
import torch

from lightning_compile_metrics.run import RUNS


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that torch and Lightning have imported
    if torch.version.cuda and not torch.cuda.is_available():
        # A first backward pass within `torch.compile` would start a fake GPU's thread, and forks could not run one.
        torch.ones(1, requires_grad=True).backward()


@pytest.fixture(autouse=True)
def _own_folder_and_no_leaks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    torch.set_num_threads(1)
    torch.manual_seed(1)
    torch.compiler.reset()
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()  # its service would go on writing into this test's folder
    assert not RUNS, "a run outlived its Trainer call"
    assert not torch.distributed.is_initialized()


@pytest.fixture(params=["with_mixin", "without_mixin"])
def either_base(request, monkeypatch):
    monkeypatch.setattr(support, "BASE", support.Mixed if request.param == "with_mixin" else support.Bare)


@pytest.fixture
def alternating_base(request, monkeypatch):
    """For tests that are too slow to run twice: half of them go without the mixin."""
    monkeypatch.setattr(support, "BASE", (support.Mixed, support.Bare)[zlib.crc32(request.node.name.encode()) % 2])
