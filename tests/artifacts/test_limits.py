"""A large value is cut or refused before it is converted, and nothing is converted twice."""

import tracemalloc
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import wandb
from inbox import logged, sent
from support import module, plugin_warnings, values

from lightning_compile_metrics import Audio, Image, Video
from lightning_compile_metrics.artifacts import Table
from lightning_compile_metrics.artifacts.limits import Limits


def huge(*shape):
    """It takes no memory, unless something copies it."""
    return torch.zeros((), dtype=torch.uint8).expand(shape)


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (huge(10**9, 3, 64, 64), "Image"),
        (np.broadcast_to(np.zeros(()), (10**9, 3, 64, 64)), "Image"),
        (huge(10**12), "Histogram"),
        ([0.5] * 1000, "Histogram"),
    ],
    ids=["pictures", "array", "vector", "list"],
)
def test_a_tensor_is_cut_to_max_rows_with_the_likely_fix(value, fix):
    with plugin_warnings() as said:
        scalars, (item,) = logged(value, max_rows=10)
    assert len(item.table.rows) == 10 and not scalars
    assert len(said) == 1 and all(word in said[0] for word in ("'x'", "max_rows=10", fix))


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (lambda: huge(10**6, 10**6), None),
        (lambda: "a" * 2000, None),
        (lambda: pd.DataFrame(np.zeros((300, 5))), lambda artifact: len(artifact.rows) == 200),
        (lambda: [{"name": "a", "picture": torch.zeros(99)}] * 50, lambda artifact: len(artifact.rows) == 10),
        (lambda: Image(huge(2, 1, 10, 10)), None),
        (lambda: Video(huge(10**9, 10, 10), 4), None),
        (lambda: Audio(huge(10**12), 8000), None),
        (lambda: Image(huge(10**6, 10**6)), None),
        (lambda: Path("large"), None),
        (lambda: Path("missing"), None),
    ],
)
def test_every_other_kind_has_its_limit(value, kept, monkeypatch):
    monkeypatch.setattr(Limits, "_scaled", lambda self, default: default // 10_000)
    Path("large").write_bytes(bytes(25_001))
    with plugin_warnings() as said:
        _, items = logged(value())
    assert [kept(item.artifact) for item in items] == [True] * bool(kept)
    assert len(said) == 1 and "'x'" in said[0] and ("max_rows" in said[0] or "not a file" in said[0])


def test_max_rows_lifts_the_limits_and_leaves_a_table_in_one_piece_whole():
    assert (Limits(10).values, Limits(200_000).values) == (10_000_000, 20_000_000)
    _, (item,) = logged(pd.DataFrame({"a": range(50)}), max_rows=10)
    assert len(item.table.rows) == 50


@pytest.mark.parametrize("vector", [torch.rand(100_000), np.zeros(100_000), [0.5] * 100_000], ids=type)
def test_a_long_vector_is_not_converted_on_a_step_that_no_logger_records(vector):
    def step(self, batch, batch_idx):
        tracemalloc.start()
        self.log("vector", vector)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    peaks = []
    sent(module(training_step=step), values(0, 0), log_every_n_steps=50)
    assert peaks[1] < 50_000


class Cell:
    conversions = Counter()

    def __init__(self, text):
        self.text = text

    def __str__(self):
        Cell.conversions[self.text] += 1
        return self.text


@dataclass
class Record:
    cell: Cell


def add_to_frame(frame, cell):
    frame.loc[len(frame)] = [cell]


GROWING = {
    "own": (lambda: Table(["cell"], []), lambda table, cell: table.rows.append([cell])),
    "wandb": (lambda: wandb.Table(["cell"]), lambda table, cell: table.add_data(cell)),
    "pandas": (lambda: pd.DataFrame({"cell": []}, dtype=object), add_to_frame),
    "polars": (
        lambda: pl.DataFrame(schema={"cell": str}),
        lambda f, cell: f.extend(pl.DataFrame({"cell": [str(cell)]})),
    ),
    "dicts": (list, lambda records, cell: records.append({"cell": cell})),
    "dataclasses": (list, lambda records, cell: records.append(Record(cell))),
}


@pytest.mark.parametrize("kind", GROWING)
def test_a_growing_table_counts_once_and_its_cells_are_converted_once(kind):
    def step(self, batch, batch_idx):
        if batch_idx not in (0, 5):
            add(table, Cell(f"c{batch_idx}"))
        self.log("table", table, on_step=False, on_epoch=True)

    (make, add), expected = GROWING[kind], [[f"c{index}"] for index in range(12) if index not in (0, 5)]
    table = make()
    Cell.conversions.clear()
    (item,) = sent(module(training_step=step), values(*range(12)))
    assert (item.table.columns, item.table.rows) == (["cell"], expected) and set(Cell.conversions.values()) == {1}


@pytest.mark.parametrize("kind", ["rows", "dataclasses"])
def test_a_step_shows_an_edit_to_an_earlier_row_of_a_growing_table(kind):
    def step(self, batch, batch_idx):
        rows.append([batch_idx] if kind == "rows" else Record(batch_idx))
        if batch_idx == 2:
            rows[0].__setitem__(0, 9) if kind == "rows" else setattr(rows[0], "cell", 9)
        self.log("table", table)

    rows = []
    table = Table(["cell"], rows) if kind == "rows" else rows
    items = sent(module(training_step=step), values(0, 0, 0))
    assert [[cell for (cell,) in item.table.rows] for item in items] == [[0], [0, 1], [9, 1, 2]]


def test_a_full_table_converts_nothing_more():
    def step(self, batch, batch_idx):
        self.log("table", pd.DataFrame({"cell": [Cell(f"{batch_idx}.{row}") for row in range(3)]}))

    Cell.conversions.clear()
    with plugin_warnings() as said:
        sent(module(validation_step=step), values(0), values(0, 0, 0), plugin={"max_rows": 4})
    assert list(Cell.conversions) == ["0.0", "0.1", "0.2", "1.0"] and len(said) == 1
