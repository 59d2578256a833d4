"""What is particular to Weights & Biases."""

import json
import platform
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import wandb
from lightning.pytorch.loggers import WandbLogger
from stores import read_wandb
from support import make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

from lightning_compile_metrics import Histogram, Image
from lightning_compile_metrics.artifacts import Curve


def at_epoch_end(hook, logger=None, **members):
    logger = logger or WandbLogger(offline=True)
    with plugin_warnings() as said:
        make_trainer(logger=logger).fit(module(on_train_epoch_end=hook, **members), values(0))
    return read_wandb(logger), said


def whole_tables():
    """The run's own files have only the first 10,000 rows. These wait for `wandb sync`."""
    contents = (path.read_bytes() for path in Path("artifacts").rglob("*") if path.is_file())
    return {(table := json.loads(own))["columns"][0]: table for own in contents if own.startswith(b"{")}


def test_what_is_past_its_limits_costs_nothing_else(monkeypatch):
    assert wandb.Table.MAX_ARTIFACT_ROWS == 200_000
    monkeypatch.setattr(wandb.Table, "MAX_ARTIFACT_ROWS", 11_000)

    def hook(self):
        self.log_dict({"fits": pd.DataFrame({"fits": range(10_500)}), "rows": pd.DataFrame({"rows": range(11_001)})})
        self.log("bins", Histogram(torch.rand(100), bins=1000))
        self.log("images", Image(torch.rand(110, 1, 2, 2)))
        self.matrix.update(torch.arange(101), torch.arange(101))
        self.log("matrix", self.matrix)
        self.log("curves", Curve({name: (torch.rand(199), torch.rand(199)) for name in range(51)}))

    stored, said = at_epoch_end(hook, matrix=C.MulticlassConfusionMatrix(101))
    assert sorted(text.split("'")[1] for text in said) == ["bins"]
    assert [len(whole_tables()[key]["data"]) for key in ("fits", "rows")] == [10_500, 11_000]
    assert len(stored.pictures["images"][0]) == 108
    assert len(stored.pictures["curves"][0]) == 1 and len(whole_tables()["class"]["data"]) == 51 * 199
    assert np.array_equal(np.array(stored.charts["matrix"][0][1:], int)[:, 1:], np.eye(101))


def test_a_table_has_the_types_that_wandb_would_give_it():
    rows = [[1, "a", None, [1.0]], [2.5, None, True, [2.0]]]

    def hook(self):
        self.log("ours", pd.DataFrame(rows, columns=["ours", *"abc"], dtype=object))
        self.log("mixed", pd.DataFrame({"mixed": [1, "a"]}))
        self.logger.log_metrics({"plain": wandb.Table(["plain", *"abc"], rows)})

    _, said = at_epoch_end(hook)
    tables = whole_tables()
    assert json.dumps(tables["ours"]).replace("ours", "plain") == json.dumps(tables["plain"])
    assert tables["mixed"]["data"] == [[1], ["a"]] and not said


def test_it_shows_the_new_rows_of_a_growing_table_and_its_own_charts():
    table, logger = wandb.Table(columns=["step"]), WandbLogger(offline=True)

    def step(self, batch, batch_idx):
        table.add_data(batch_idx)
        self.log("grows", table, on_step=True, on_epoch=True)
        self.log("chart", wandb.plot.line(table, "step", "step"))

    make_trainer(logger=logger).fit(module(training_step=step), values(0, 0, 0))
    stored = read_wandb(logger)
    assert [len(rows) - 1 for rows in stored.tables["grows_step"].values()] == [1, 2, 3]
    assert stored.tables["grows_epoch"] == {2: [["step"], ["0"], ["1"], ["2"]]}
    assert list(stored.charts["chart"]) == [0, 1, 2]


def test_an_incremental_table_sends_each_row_once_across_epochs_and_trainer_calls():
    table = wandb.Table(columns=["cell"], log_mode="INCREMENTAL", allow_mixed_types=True)

    def step(self, batch, batch_idx):
        table.add_data(len(table.data))
        self.log("grows", table, on_step=False, on_epoch=True)
        table.add_data("later")

    logger = WandbLogger(offline=True)
    for epochs in (2, 1):
        make_trainer(logger=logger, max_epochs=epochs).fit(module(training_step=step), values(0, 0))
    folder = Path(logger.experiment.dir)
    read_wandb(logger)
    paths = sorted(folder.rglob("grows_*.table.json"))
    sent = [[cell for (cell,) in json.loads(path.read_text())["data"]] for path in paths]
    assert sent == [[0, "later", 2], ["later", 4, "later", 6], ["later", 8, "later", 10]]


def test_keys_that_windows_or_a_long_run_id_would_refuse_arrive(monkeypatch):
    keys = ["errors: a>0.5", "errors: a<0.5", "nul/what?", "k" * 100]

    def hook(self):
        monkeypatch.setattr(platform, "system", lambda: "Windows")  # how wandb tells
        self.log_dict({key: pd.DataFrame({"index": [index]}) for index, key in enumerate(keys)})

    stored, said = at_epoch_end(hook, WandbLogger(offline=True, id="i" * 60))
    assert sorted(steps[0][1][0] for steps in stored.tables.values()) == ["0", "1", "2", "3"]
    assert not said


def test_a_private_name_that_wandb_has_dropped_costs_only_the_artifact():
    page = wandb.Html("<p>a</p>")
    del page._path

    def hook(self):
        self.log_dict({"page": page, "score": 1.0})
        self.log_rows("rows", {"page": [page]})

    stored, said = at_epoch_end(hook)
    assert [text.split(" is not sent")[0] for text in said] == ["'page'", "'rows'"] and stored.scalars["score"]
