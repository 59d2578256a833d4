"""`log_rows`: which rows stay, what a step costs, and the form in a checkpoint."""

import csv
import io
import math
import pickle

import pytest
import torch
from inbox import sent
from support import columns, distributed, module, plugin_warnings, values
from torch.overrides import TorchFunctionMode

from lightning_compile_metrics import Audio, Image, Mask, Video
from lightning_compile_metrics.artifacts import Table
from lightning_compile_metrics.artifacts.limits import Limits
from lightning_compile_metrics.artifacts.sinks.encoding import table_files
from lightning_compile_metrics.artifacts.tables import rows as rows_module
from lightning_compile_metrics.artifacts.tables.columns import Columns
from lightning_compile_metrics.artifacts.tables.rows import Rows


def step(self, batch, batch_idx):
    ids, losses = batch
    self.log_rows("rows", {"id": ids, "name": [f"n{i}" for i in ids.tolist()], "loss": losses})


class Waits(TorchFunctionMode):
    """Records each call that would make the host wait if the tensors were on a device."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        reads = name in ("item", "tolist", "numpy", "cpu", "tensor", "__float__", "__int__", "__bool__", "__index__")
        if reads or (name == "__getitem__" and not isinstance(args[1], slice)):
            self.calls.append(name)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("top_k", [None, 5, 400])
@pytest.mark.parametrize("shuffled", [None, False, True])
def test_the_right_rows_stay_in_bounded_memory_and_no_step_waits(top_k, shuffled):
    ids = torch.randperm(5000) if shuffled else torch.arange(5000)
    losses = torch.randint(200, (5000,)).bfloat16().where(torch.arange(5000) % 7 > 0, math.nan)  # with ties
    rows, most = Rows(30, top_k, "loss" if top_k else None), 0
    for index, own in enumerate(ids.split(50)):
        given = {"id": own, "name": [f"n{i}" for i in own.tolist()], "loss": losses[own]}
        given["ragged"] = own[:, None].expand(-1, 1 + index % 3)
        with Waits() as waits:
            rows.add(Columns(given), None if shuffled is None else own)
        assert not waits.calls
        most = max(most, sum(map(len, rows.chunks)))
    scores = losses.nan_to_num(-1).tolist()
    expected = sorted(range(5000), key=lambda i: -scores[i])[:top_k] if top_k else range(30)
    assert [(*row[:2], row[3][0]) for row in rows.table().rows] == [(i, f"n{i}", i) for i in expected]
    assert most <= rows.size + 256


def test_rows_whose_scores_are_still_on_their_way_are_kept_and_not_waited_for(monkeypatch):
    class Copying:
        """The scores arrive three calls later, as from a device that lags behind."""

        def __init__(self, chunk, by):
            self.scores, self.held = chunk.columns[by], chunk
            chunk.scores, chunk.copying = torch.zeros_like(self.scores), self
            under_way.append(self)

        def query(self):
            return self not in under_way

        def synchronize(self):
            if self in under_way:
                under_way.remove(self)
                self.held.scores.copy_(self.scores)

    under_way, losses, rows = [], torch.rand(3000), Rows(10, 5, "loss")
    monkeypatch.setattr(rows_module, "_start_copying_scores", Copying)
    for index, own in enumerate(losses.split(100)):
        rows.add(Columns({"loss": own}), None)
        assert len(under_way) == min(index + 1, 4) and rows.held <= 700
        if len(under_way) == 4:
            under_way[0].synchronize()
    assert [loss for (loss,) in rows.table().rows] == losses.topk(5).values.tolist()


def test_rows_past_the_limit_are_not_converted():
    class Cell:
        def __str__(self):
            converted.append(self)
            return "cell"

    converted, rows = [], Rows(3)
    for _ in range(2):
        rows.add(Columns({"cell": [Cell() for _ in range(100)]}), None)
    assert len(converted) == 3 and rows.notice


def test_a_column_of_unmarked_pictures_is_cut_by_its_size():
    rows = Rows(100_000)
    rows.add(Columns({"picture": torch.zeros((), dtype=torch.uint8).expand(500, 3, 224, 224)}), None)
    assert rows.held == 10_000_000 // (3 * 224 * 224) and rows.notice


def test_the_images_under_masks_count_towards_the_limit():
    labels = torch.zeros((), dtype=torch.uint8).expand(100, 1000, 1000)
    column = Mask(labels, labels[:, None].expand(-1, 3, -1, -1))
    assert Columns({"mask": column}).capacity(Limits(100_000)) == 250 // (1 + 3)


def stored_rows():
    own = {"score": torch.tensor([1.0, 3.0]), "word": ["a", "b"], "picture": {"images": torch.rand(2, 1, 4, 4)}}
    chunks = [{"columns": own, "positions": torch.tensor([4, 6])}]
    return {"names": list(own), "top_k": 2, "by": "score", "seen": 9, "chunks": chunks}


def test_rows_of_formats_1_and_2_load_whole():
    saved = stored_rows()
    rows = Rows.from_plain(saved, 10)
    assert torch.equal(rows.table().rows[0][2].data, saved["chunks"][0]["columns"]["picture"]["images"][1])
    rows.add(Columns({"score": [2.0], "word": ["c"], "picture": Image(torch.rand(1, 1, 4, 4))}), torch.tensor([8]))
    assert [row[:2] for row in pickle.loads(pickle.dumps(rows)).table().rows] == [[3, "b"], [2, "c"]]


def test_sound_and_film_columns_survive_a_checkpoint():
    rows, file = Rows(10), io.BytesIO()
    rows.add(Columns({"heard": Audio(torch.rand(2, 50), 8000), "seen": Video(torch.rand(2, 5, 6, 6), 2.0)}), None)
    torch.save(rows.as_plain(), file)
    loaded = Rows.from_plain(torch.load(io.BytesIO(file.getvalue()), weights_only=True), 10)
    assert table_files(loaded.table(), "a") == table_files(rows.table(), "a") and loaded.table().rows[1][0].rate == 8000


def test_the_row_limit_is_met_with_one_warning():
    with plugin_warnings() as said:
        data = columns(torch.arange(900), torch.rand(900), batch_size=50)
        items = sent(module(validation_step=step), values(0), data, plugin={"max_rows": 7}, max_epochs=2)
    assert [[row[0] for row in item.table.rows] for item in items] == [list(range(7))] * 2
    assert len(said) == 1 and "'rows'" in said[0] and "max_rows=7" in said[0]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_rows_of_all_ranks_come_in_dataset_order_without_padding(batch_size):
    def work(rank, ddp):
        data = columns(torch.arange(10), torch.zeros(10), batch_size=batch_size)
        items = sent(module(validation_step=step), values(0, 0, 0), data, **ddp)
        return [[row[1] for row in item.table.rows] for item in items]

    assert distributed(3, work) == [[[f"n{index}" for index in range(10)]], [], []]


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ({"a": [1, 2], "b": torch.ones(3)}, {}, "'a' has 2, 'b' has 3"),
        ({"a": [1]}, {"top_k": 1, "by": "loss"}, "'loss' is not a column.*'a'"),
        ({"a": [1]}, {"top_k": 1}, "needs `by`"),
        ({"a": ["x"]}, {"by": "a"}, "one number"),
        ({"a": "text"}, {}, "'a' must have one value per sample"),
        ({"a": [1]}, {"top_k": 0, "by": "a"}, "at least 1"),
    ],
)
def test_wrong_rows_are_named(given, options, words):
    with pytest.raises(ValueError, match=f"'rows'.*{words}"):
        sent(module(training_step=lambda self, *args: self.log_rows("rows", given, **options)), values(0))


@pytest.mark.parametrize("width", [1, 3])
def test_a_tables_file_is_what_the_csv_module_writes(width):
    cells = [1, 0.1, math.nan, True, None, "", " a", "%s", 'a"b', "a,b", "a\nb", "a\rb", [1, "a"], {"a": None}, 1e-7]
    names, rows = ["", "%d", "a,"][:width], [cells[start : start + width] for start in range(0, len(cells), width)]
    csv.writer(expected := io.StringIO()).writerows([names, *rows])
    assert table_files(Table(names, rows), "a") == {"a.csv": expected.getvalue().encode()}
