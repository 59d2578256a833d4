"""What a resume cannot restore is said, and never stops the run."""

import struct
from pathlib import Path

import kinds
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from support import floats, make_trainer, module, plugin_warnings, values
from test_resume import DATA, Shards, resume_validated

from lightning_compile_metrics.checkpoint import KEY


def flip_a_score(part):
    """The packed part would still load, with 3 as the best loss in place of 1."""
    data = part["data"].numpy().tobytes()
    one = struct.pack(">d", 1)
    assert one in data
    return part | {"data": torch.tensor(list(data.replace(one, struct.pack(">d", 3))), dtype=torch.uint8)}


def test_a_damaged_part_costs_one_warning_and_spares_the_others():
    resume_validated(Path(__file__).with_name("format_3.ckpt"), ModelCheckpoint("saved", every_n_train_steps=20))
    (path,) = Path("saved").iterdir()
    damages = {
        "best": flip_a_score,
        "monitors": lambda part: "text",
        "unfinished_epoch": lambda part: part | {"data": part["data"][:-9]},
    }
    for name, damage in damages.items():
        checkpoint = torch.load(path)
        checkpoint[KEY]["parts"][name] = damage(checkpoint[KEY]["parts"][name])
        torch.save(checkpoint, "damaged.ckpt")
        with plugin_warnings() as said:
            trainer = resume_validated("damaged.ckpt")
        assert trainer.global_step == 24 and len(said) == 1 and KEY in said[0]
        assert name == "best" or trainer.callbacks[0].best["loss"]["epoch"] == 0


def test_a_part_that_cannot_be_restored_costs_one_warning_and_spares_the_others():
    checkpoint = torch.load(Path(__file__).with_name("format_3.ckpt"))
    checkpoint[KEY]["unfinished_epoch"]["ranks"][0]["states"] = None
    torch.save(checkpoint, "damaged.ckpt")
    with plugin_warnings() as said:
        trainer = resume_validated("damaged.ckpt")
    assert len(said) == 1 and "remaining batches" in said[0] and trainer.callbacks[0].best["loss"]["epoch"] == 0


@pytest.mark.parametrize("kind", ["counter", "listed", "slotted", "buffered", "database", "nested", "torch_cat"])
def test_a_resume_gives_the_whole_value_of_an_own_metric_or_names_it(kind):
    def step(self, batch, batch_idx):
        self.metric.update(batch[:, 0].sigmoid(), (batch[:, 1] > 0).long())
        self.log("value", self.metric, on_step=False, on_epoch=True)

    def fit(*callbacks, **arguments):
        trainer = make_trainer(*callbacks)
        with plugin_warnings() as said:
            trainer.fit(module(training_step=step, metric=kinds.KINDS[kind].make()), Shards(), **arguments)
        return floats(trainer.callback_metrics), said

    whole, _ = fit(ModelCheckpoint("saved", "{step}", every_n_train_steps=7))
    resumed, said = fit(ckpt_path="saved/step=7.ckpt")
    if kind in ("counter", "nested", "torch_cat"):
        assert resumed == pytest.approx(whole) and not said
    else:
        assert len(said) == 1 and "'value'" in said[0] and "remaining batches" in said[0]


@pytest.mark.parametrize(("loaders", "fails_at"), [(1, (0, 1)), (2, (0, 2)), (2, (1, 0)), (2, (1, 2))])
def test_a_validation_that_was_cut_short_is_run_whole_after_the_resume(loaders, fails_at):
    def step(self, batch, batch_idx, dataloader_idx=0):
        if (dataloader_idx, batch_idx) == self.fails_at:
            raise OSError("on purpose")
        self.total.update(batch)
        self.log("total", self.total)

    def fit(fails_at, *callbacks, **arguments):
        trainer = make_trainer(*callbacks, enable_checkpointing=bool(callbacks))
        model = module(validation_step=step, total=tm.SumMetric(), fails_at=fails_at)
        trainer.fit(model, values(0, 0), [values(1, 2, 4), values(10, 20, 40)][:loaders], **arguments)
        return [float(value) for value in trainer.callback_metrics.values()]

    with pytest.raises(OSError, match="on purpose"):
        fit(fails_at, OnExceptionCheckpoint("saved", "crash"))
    assert fit(None, ckpt_path="saved/crash.ckpt") == [7, 70][:loaders]


def test_a_validation_whose_dataloader_resumes_in_the_middle_gets_a_warning():
    def step(self, batch, batch_idx):
        if batch_idx == self.fails_at:
            raise OSError("on purpose")
        self.count.update(len(batch))
        self.log("count", self.count)

    def fit(fails_at, *callbacks, **arguments):
        trainer = make_trainer(*callbacks, enable_checkpointing=bool(callbacks))
        model = module(validation_step=step, count=tm.SumMetric(), fails_at=fails_at)
        trainer.fit(model, values(0), Shards(), **arguments)
        return trainer.callback_metrics["count"]

    with pytest.raises(OSError, match="on purpose"):
        fit(4, OnExceptionCheckpoint("saved", "crash"))
    with plugin_warnings() as said:
        assert fit(None, ckpt_path="saved/crash.ckpt") < len(DATA)
    assert len(said) == 1 and "remaining batches" in said[0]
