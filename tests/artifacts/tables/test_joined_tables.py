"""Tables that batch hooks log with `log`: growing, edited, refilled, resumed, and on several ranks."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
import wandb
from inbox import Inbox, sent
from lightning.pytorch.callbacks import ModelCheckpoint
from support import WEIGHTS_ONLY, distributed, make_trainer, module, plugin_warnings, values

from lightning_compile_metrics import Audio, Image
from lightning_compile_metrics.artifacts import Table
from lightning_compile_metrics.artifacts.sinks.encoding import table_files

PER_EPOCH = {"on_step": False, "on_epoch": True}


@dataclass(slots=True)
class Note:
    text: str


def add_to_frame(frame, text):
    frame.loc[len(frame)] = [text, math.nan]


def edit_frame(frame, text):
    frame.iloc[0, 0] = text


# For each kind: an empty table, how to add a row, and how to edit the first.
KINDS = {
    "wandb": (lambda: wandb.Table(["text"]), wandb.Table.add_data, lambda t, text: t.data[0].__setitem__(0, text)),
    "table": (
        lambda: Table(["text"], []),
        lambda table, text: table.rows.append([text]),
        lambda table, text: table.rows.__setitem__(0, [text]),
    ),
    "dicts": (list, lambda rows, text: rows.append({"text": text}), lambda rows, text: rows[0].update(text=text)),
    "notes": (list, lambda rows, text: rows.append(Note(text)), lambda rows, text: setattr(rows[0], "text", text)),
    "texts": (list, list.append, lambda rows, text: rows.__setitem__(0, text)),
    "pandas": (lambda: pd.DataFrame({"text": [], "gap": []}, dtype=object), add_to_frame, edit_frame),
}


def first_column(item):
    return [row[0] for row in item.table.rows]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("edited_in", [1, 13])
def test_an_edit_to_the_first_row_of_a_growing_table_is_seen_and_one_after_the_last_batch_is_not(kind, edited_in):
    def step(self, batch, batch_idx):
        for index in range(3):
            add(table, f"row {3 * batch_idx + index}")
        if batch_idx == edited_in:
            edit(table, "edited")
        self.log("table", table)

    make, add, edit = KINDS[kind]
    table = make()
    model = module(validation_step=step, on_validation_epoch_end=lambda self: edit(table, "too late"))
    (item,) = sent(model, values(0), values(*range(15)))
    assert first_column(item) == ["edited", *(f"row {index}" for index in range(1, 45))]


def test_an_edit_inside_a_cell_is_seen_when_the_table_is_replaced():
    def step(self, batch, batch_idx):
        if batch_idx == 12:
            self.rows = []
        self.rows.append({"name": str(batch_idx), "votes": []})
        self.rows[0]["votes"].append(1)
        self.log("table", self.rows)

    (item,) = sent(module(validation_step=step, rows=[]), values(0), values(*range(14)))
    assert [len(votes) for _, votes in item.table.rows] == [12, *[0] * 11, 2, 0]


@pytest.mark.parametrize("kind", ["table", "dicts", "texts"])
def test_a_list_that_each_batch_refills_is_joined(kind):
    def step(self, batch, batch_idx):
        getattr(table, "rows", table).clear()
        for text in batches[batch_idx]:
            add(table, text)
        self.log("table", table)

    (make, add, _), batches = KINDS[kind], ["ab", "acd", "acd", "e"]
    table = make()
    (item,) = sent(module(validation_step=step), values(0), values(*range(4)))
    assert first_column(item) == list("abacdacde")


def test_the_comparisons_for_a_growing_table_are_linear_in_its_rows():
    class Counted(list):
        def __getitem__(self, index):
            rows = super().__getitem__(index)
            reads.append(len(rows) if isinstance(index, slice) else 1)
            return rows

    def step(self, batch, batch_idx):
        table.rows.extend([index] for index in range(50))
        self.log("table", table)

    totals = []
    for batches in (100, 200):
        reads, table = [], Table(["index"], Counted())
        (item,) = sent(module(validation_step=step), values(0), values(*range(batches)))
        assert len(item.table.rows) == 50 * batches
        totals.append(sum(reads))
    assert totals[1] < 2.2 * totals[0]


class Resumable:
    place = 0

    def __len__(self):
        return 5

    def __iter__(self):
        while self.place < 5:
            self.place += 1
            yield torch.tensor([self.place])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("saved_at", [1, 3])
def test_every_kind_of_table_is_whole_after_a_resume(saved_at):
    def step(self, batch, batch_idx):
        number = int(batch)
        self.kept.append({"text": f"row {number}", "gap": math.nan})
        self.lost.append(f"row {number}")
        media = {
            "tensor": Image(torch.full((1, 2, 5), number / 8), caption="a"),
            "pil": PIL.Image.new("RGB", (5, 3), (number, 0, 0)),
            "native": wandb.Image(PIL.Image.new("L", (5, 4), number)),
            "sound": Audio(np.full(4, number, np.int16), np.int64(8000)),
        }
        tables = {"kept": self.kept, "lost": self.lost, "same": ["same"], "media": [media]}
        tables["frame"] = pd.DataFrame([[number, 2, 3]], columns=["a", "a", f"only {number}"])
        self.log_dict({**tables, "cube": torch.full((1, 1, 2), number)}, **PER_EPOCH)

    def fit(*callbacks, **options):
        keep = {
            "on_save_checkpoint": lambda self, checkpoint: checkpoint.update(kept=list(self.kept)),
            "on_load_checkpoint": lambda self, checkpoint: self.kept.extend(checkpoint["kept"]),
        }
        trainer = make_trainer(*callbacks, logger=Inbox())
        trainer.fit(module(training_step=step, kept=[], lost=[], **keep), Resumable(), **options)
        return {item.key: table_files(item.table, "file") for item in trainer.logger.items}

    with plugin_warnings() as said:
        whole = fit(ModelCheckpoint("saved", "{step}", every_n_train_steps=saved_at, save_top_k=-1))
        resumed = fit(ckpt_path=f"saved/step={saved_at}.ckpt", **WEIGHTS_ONLY)
    assert resumed == whole and len(whole) == 6 and not said
    assert whole["lost"]["file.csv"].split(b"\r\n")[1:-1] == [b"row %d" % number for number in range(1, 6)]
    assert whole["frame"]["file.csv"].startswith(b"a,a,only 1,only 2")


def test_validation_joins_the_tables_of_all_ranks_without_padding():
    def step(self, batch, batch_idx):
        ids = batch.long().tolist()
        picture = wandb.Image(PIL.Image.new("L", (2, 2)))
        self.log("all", [{"id": index, "picture": picture} for index in ids])
        self.log("first", pd.DataFrame({"id": ids}), rank_zero_only=True)
        self.log_rows("ragged", {f"rank {self.global_rank}": ids})

    def work(rank, ddp):
        items = sent(module(validation_step=step), values(0, 0), values(*range(5), batch_size=2), **ddp)
        natives = [row[1].native is not None for item in items if item.key == "all" for row in item.table.rows]
        return {item.key: first_column(item) for item in items}, natives[:1]

    tables = {"all": [0, 1, 2, 3, 4], "first": [0, 2, 4], "ragged": [0, None, 2, None, 4]}
    assert distributed(2, work) == [(tables, [True]), ({}, [])]
