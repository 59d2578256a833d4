"""What a resume cannot restore is said, and never stops the run."""

import copy
import random
from pathlib import Path

import kinds
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from support import floats, make_trainer, module, plugin_warnings, values
from test_resume import DATA, EXPECTED, Shards, resume, save

KEY = "lightning_compile_metrics"
JUNK = [None, "text", -1, 2.5, [], {}, [None], {"key": 1}, torch.zeros(3, 2), torch.tensor([]), True]


def places(holder):
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)


def damage(checkpoint, rng):
    """Take a part away, or put one of another kind in its place. Only a digest shows a lost part or number."""
    has_digest = "outline" in checkpoint[KEY]
    holder, key = rng.choice([(checkpoint, KEY), *places(checkpoint[KEY])])
    old = holder[key]
    if rng.random() < 0.4 and holder is not checkpoint and has_digest:
        del holder[key]
        return f"{key!r}: {old!r} is gone"
    holder[key] = rng.choice([j for j in JUNK if type(j) is not type(old) or (has_digest and torch.is_tensor(old))])
    return f"{key!r}: {old!r} is now {holder[key]!r}"


@pytest.mark.parametrize("version", [1, 3])
def test_a_damaged_entry_gives_the_whole_value_or_a_warning(version):
    save()
    whole = torch.load("saved/step=6.ckpt" if version == 3 else Path(__file__).with_name("format_1.ckpt"))
    wrong = []
    for seed in range(60):
        what = damage(checkpoint := copy.deepcopy(whole), random.Random(seed))
        torch.save(checkpoint, "damaged.ckpt")
        with plugin_warnings() as said:
            try:
                found = resume("damaged.ckpt")
            except Exception as error:
                found, said = repr(error), []
        if found != pytest.approx(EXPECTED, rel=1e-4) and not any("remaining batches" in text for text in said):
            wrong.append((what[:200], found))
    assert wrong == []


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
