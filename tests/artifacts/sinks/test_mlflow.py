"""What is particular to MLflow: its list of tables, and runs that are resumed."""

import json
from pathlib import Path

import mlflow
import pandas as pd
import PIL.Image
import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger
from support import make_trainer, module, values

from lightning_compile_metrics import Image

TAG = "mlflow.loggedArtifacts"


@pytest.fixture(scope="module")
def make_logger(tmp_path_factory):
    """One database for all, because making one takes seconds."""
    folder = tmp_path_factory.mktemp("mlflow")
    return lambda **own: MLFlowLogger(tracking_uri=f"sqlite:///{folder}/db", artifact_location=str(folder), **own)


def listed(logger):
    return [entry["path"] for entry in json.loads(logger.experiment.get_run(logger.run_id).data.tags.get(TAG, "[]"))]


def folder_of(logger):
    return Path(logger.experiment.get_run(logger.run_id).info.artifact_uri)


def test_a_long_run_keeps_all_tables_and_lists_the_newest_beside_the_users_own(make_logger):
    def step(self, batch, batch_idx):
        self.log("rare" if batch_idx == 0 else "train/replies", pd.DataFrame({"step": [batch_idx]}))
        if batch_idx % 30 == 0:
            self.logger.experiment.log_table(self.logger.run_id, {"a": [1]}, f"own{batch_idx}.json")

    logger = make_logger()
    make_trainer(logger=logger).fit(module(training_step=step), values(*range(140)))
    logger.experiment.log_table(logger.run_id, {"a": [1]}, "last.json")
    own = {f"own{index}.json" for index in range(0, 140, 30)}
    assert {*own, "last.json", "rare/latest.json", "train/replies/step_000139.json"} < set(listed(logger))
    assert len(list(folder_of(logger).rglob("step_*.json"))) == 140


def test_tables_are_listed_while_training_goes_on_and_a_broken_list_is_mended(make_logger, monkeypatch):
    def step(self, batch, batch_idx):
        self.log("table", pd.DataFrame({"step": [batch_idx]}))
        tags.append(logger.experiment.get_run(logger.run_id).data.tags[TAG])

    monkeypatch.setattr("lightning_compile_metrics.artifacts.background.MAX_WAITING", 1)
    tags, logger = [], make_logger()
    logger.experiment.set_tag(logger.run_id, TAG, '[{"path": "o{w}n.json", "type": "table"}, {"path": "cut o')
    make_trainer(logger=logger).fit(module(training_step=step), values(0, 0, 0))
    assert "table/step_000000.json" in tags[2]
    assert set(listed(logger)) == {"o{w}n.json", "table/latest.json", *(f"table/step_00000{i}.json" for i in range(3))}


def test_a_resumed_run_keeps_old_and_new_apart_in_the_form_of_log_table(make_logger):
    def validate(logger, word):
        rows = {"word": [word], "score": [float("nan")], "picture": Image(torch.ones(1, 3, 4, 4))}
        make_trainer(logger=logger).validate(module(validation_step=lambda s, *_: s.log_rows("t", rows)), values(0))

    validate(first := make_logger(), "old")
    validate(make_logger(run_id=first.run_id), "new")
    first.experiment.log_table(first.run_id, {"picture": [mlflow.Image(PIL.Image.new("RGB", (4, 4)))]}, "own.json")
    load = first.experiment.load_table
    latest, old, new, own = (load(first.experiment_id, path, [first.run_id]) for path in listed(first))
    assert (list(old["word"]), list(new["word"]), list(new["score"].isna())) == (["old"], ["new"], [True])
    assert new["picture"][0].keys() == own["picture"][0].keys()
    with PIL.Image.open(folder_of(first) / new["picture"][0]["compressed_filepath"]) as picture:
        assert picture.size == (128, 128) and list(latest["word"]) == ["new"]


def test_the_column_that_the_evaluation_view_groups_by_is_unique_and_never_empty(make_logger):
    rows = {"image": Image(torch.ones(3, 3, 4, 4)), "label": [0, 1, 1], "row": ["a"] * 3}
    logger = make_logger()
    make_trainer(logger=logger).validate(module(validation_step=lambda s, *_: s.log_rows("t", rows)), values(0))
    table = logger.experiment.load_table(logger.experiment_id, "t/latest.json", [logger.run_id])
    assert list(table.columns) == ["image", "row_", "label", "row"] and list(table["row_"]) == [1, 2, 3]
