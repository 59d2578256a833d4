"""Scalar names that a logger would reject or merge."""

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger
from stores import comet_logger, read_comet
from support import make_trainer, module, plugin_warnings, values


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.filterwarnings("ignore:MLFlowLogger does not take the key")
def test_no_name_is_both_a_file_and_a_folder_in_mlflows_file_store_in_any_trainer_call(order, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    logger = MLFlowLogger(save_dir=str(tmp_path / "store"), prefix="run")
    for value in [5.0, torch.tensor([1.0, 2.0])][::order] * 2:
        model = module(validation_step=lambda self, *args: self.log_dict({"recall": value, "a/b": 9.0}))  # noqa: B023
        make_trainer(logger=logger).validate(model, values(0))
    stored = logger.experiment.get_run(logger.run_id).data.metrics
    names = ["recall", "recall_0", "recall_1"] if order == 1 else ["recall_", "recall/0", "recall/1"]
    assert [stored.pop(f"run-{name}") for name in (*names, "a/b")] == [5, 1, 2, 9] and list(stored) == ["run-epoch"]


def test_long_names_stay_apart_in_comet_and_keep_their_end():
    logger, stem = comet_logger(), "s" * 99
    model = module(validation_step=lambda self, *args: self.log_dict({stem: torch.tensor([1.0, 2.0]), "t" * 100: 3.0}))
    with plugin_warnings() as said:
        make_trainer(logger=logger).validate(model, values(0))
    stored = {name[-3:]: steps[0] for name, steps in read_comet(logger).scalars.items()}
    assert stored == {"s/0": 1, "s/1": 2, "ttt": 3} and len(said) == 1
