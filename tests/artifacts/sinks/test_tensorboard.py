"""What TensorBoard's pages show."""

import html
import re

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import TensorBoardLogger
from stores import read_tensorboard
from support import make_trainer, module, values
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_compile_metrics import Image


def validated(step):
    logger = TensorBoardLogger("board")
    make_trainer(logger=logger).validate(module(validation_step=step), values(0))
    return read_tensorboard(logger)


def cells(stored, key):
    return [html.unescape(cell) for cell in re.findall("<td>(.*?)</td>", markdown_to_safe_html(stored.charts[key][0]))]


def test_the_images_of_each_column_are_a_grid():
    colours = torch.eye(3).view(3, 3, 1, 1).expand(3, 3, 4, 4)
    rows = {"input": Image(colours), "loss": [3.5, 2.5, 1.5], "output": [Image(1 - colours[0]), None, None]}
    stored = validated(lambda self, *args: self.log_rows("worst", rows))
    (inputs,), (outputs,) = (stored.pictures[f"worst/{name}"][0] for name in ("input", "output"))
    assert [(inputs == colour).all(-1).sum() for colour in 255 * np.eye(3)] == [128 * 128] * 3
    assert (outputs == [0, 255, 255]).all(-1).sum() == 128 * 128
    assert cells(stored, "worst")[3:6] == ["see Images", "2.5", ""]


def test_a_long_table_shows_its_start_with_seven_digits():
    stored = validated(lambda self, *args: self.log_rows("rows", {"a": torch.full((1001,), 0.1)}))
    assert cells(stored, "rows") == ["0.1"] * 1000 and "all 1,001 rows" in stored.charts["rows"][0]


def test_aligned_text_stays_aligned_and_stays_text():
    report = "      precision\n\n  <b>   *0.50*\n# cat      1.00 </pre>"
    stored = validated(lambda self, *args: self.log_dict({"report": report, "table": [report]}))
    page = markdown_to_safe_html(stored.charts["report"][0]).replace("<br>", "\n")
    assert html.unescape(re.search("<pre>([^<]*)</pre>", page)[1]) == report
    assert cells(stored, "table") == [f"<pre>{report.replace(chr(10), '<br>')}</pre>"]


@pytest.mark.parametrize("users", [{}, {"hp_metric": 7.0}])
def test_hp_metric_is_the_best_score_after_a_test_too_unless_the_user_logs_it(users):
    def step(self, batch, batch_idx):
        self.log_dict({"a": 1.0, "val/loss": [0.5, 0.25, 0.75][self.current_epoch], **users})

    model, logger = module(validation_step=step, test_step=lambda *args: None), TensorBoardLogger("board")
    model.save_hyperparameters({"rate": 0.5})
    options = {"plugin": {"compile": False, "log_best": True}, "logger": logger, "max_epochs": 3}
    trainer = make_trainer(EarlyStopping("val/loss"), **options)
    trainer.fit(model, values(0), values(0))
    if not users:
        trainer.test(model, values(0))
    row = read_tensorboard(logger).summary
    assert list(row)[1:3] == ["best/val/loss/val/loss", "hp_metric"] and row["hp_metric"] == users.get(
        "hp_metric", 0.25
    )
