"""A run that is resumed in the middle of an epoch reports the whole epoch."""

import csv
from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from scipy.stats import pearsonr
from support import WEIGHTS_ONLY, Bare, Mixed, distributed, floats, make_trainer, module, plugin_warnings, values
from torch.utils.data import DataLoader

from lightning_compile_metrics import EpochMetric

DATA = torch.randn(24, 2, generator=torch.Generator().manual_seed(0))


class Shards:
    """Hands out DATA two samples at a time, and can go on from a checkpoint on any number of ranks."""

    def __init__(self, rank=0, ranks=1):
        self.rank, self.ranks, self.position = rank, ranks, 0

    def __iter__(self):
        while self.position < len(DATA):
            start, self.position = self.position + 2 * self.rank, self.position + 2 * self.ranks
            yield DATA[start : start + 2]
        self.position = 0

    def __len__(self):
        return len(DATA) // 2 // self.ranks + self.steps_gained

    steps_gained = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Model(Mixed):
    def __init__(self, fails_at=None):
        super().__init__(mean=tm.MeanMetric(), pearson=tm.PearsonCorrCoef(), median=EpochMetric(torch.median))
        self.fails_at = fails_at

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == self.fails_at:
            raise OSError("on purpose")

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[:, 0])
        self.median.update(batch[:, 0])
        self.pearson.update(batch[:, 0], batch[:, 1])
        logged = {"mean": self.mean, "pearson": self.pearson, "scalar": batch[:, 0].mean()}
        self.log_dict(logged, on_step=False, on_epoch=True, sync_dist=True)
        self.log_rows("top", {"value": batch[:, 0]}, top_k=3, by="value")
        return self.dummy_loss()

    def on_train_epoch_end(self):
        self.log("median", self.median.compute())


MEAN = DATA[:, 0].mean().item()
EXPECTED = {"mean": MEAN, "scalar": MEAN, "median": DATA[:, 0].median().item(), "pearson": pearsonr(*DATA.T)[0]}


def save(rank=0, options=None, ranks=1):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=6 // ranks, save_top_k=-1)
    make_trainer(saver, **options or {}).fit(Model(), Shards(rank, ranks))


def resume(path, rank=0, options=None, ranks=1, steps_before=6):
    loader = Shards(rank, ranks)
    loader.steps_gained = steps_before - 6 // ranks
    trainer = make_trainer(default_root_dir="resumed", **options or {})
    trainer.fit(Model(), loader, ckpt_path=path, **WEIGHTS_ONLY)
    return floats(trainer.callback_metrics)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 1), (3, 2), (1, 2)])
def test_resume_on_any_number_of_ranks(before, after):
    distributed(before, lambda rank, ddp: save(rank, ddp, before))
    path = f"saved/step={6 // before}.ckpt"
    results = distributed(after, lambda rank, ddp: resume(path, rank, ddp, after, 6 // before))
    assert results == [pytest.approx(EXPECTED, rel=1e-4)] * after
    (table,) = Path("resumed").rglob("top/*.csv")
    assert [float(row[0]) for row in csv.reader(table.read_text().splitlines()[1:])] == DATA[:, 0].topk(
        3
    ).values.tolist()


def test_resume_from_the_checkpoint_of_an_exception():
    saver = ModelCheckpoint("saved", "crash", save_on_exception=True)
    with pytest.raises(OSError, match="on purpose"):
        make_trainer(saver).fit(Model(fails_at=5), Shards())
    assert resume("saved/crash.ckpt") == pytest.approx(EXPECTED, rel=1e-4)


def test_the_next_epoch_starts_clean_after_a_checkpoint_at_the_last_batch():
    save()
    trainer, loader = make_trainer(max_epochs=2), Shards()
    loader.load_state_dict = lambda state: None
    trainer.fit(Model(), loader, ckpt_path="saved/step=12.ckpt")
    assert trainer.logger["mean"] == pytest.approx([MEAN])


def test_checkpoints_load_with_and_without_our_part():
    save()
    checkpoint = torch.load("saved/step=6.ckpt", weights_only=True)
    assert checkpoint["lightning_compile_metrics"]["format"] == 4
    plain = make_trainer(plugin=False)
    plain.fit(Bare(), Shards(), ckpt_path="saved/step=6.ckpt")
    assert plain.global_step == 12
    del checkpoint["lightning_compile_metrics"]
    torch.save(checkpoint, "plain.ckpt")
    assert resume("plain.ckpt")["mean"] == pytest.approx(DATA[12:, 0].mean().item())


def test_a_newer_format_is_named():
    save()
    checkpoint = torch.load("saved/step=6.ckpt", weights_only=True)
    checkpoint["lightning_compile_metrics"] = {"format": 99}
    torch.save(checkpoint, "newer.ckpt")
    with plugin_warnings() as said:
        resume("newer.ckpt")
    assert len(said) == 1 and "format 99" in said[0]


def test_a_stored_checkpoint_of_format_1():
    """format_1.ckpt is `saved/step=6.ckpt` from version 0.1's `save()`, without its callbacks. Never write it anew."""
    assert resume(Path(__file__).with_name("format_1.ckpt")) == pytest.approx(EXPECTED, rel=1e-4)


def test_a_stored_checkpoint_of_format_2():
    """format_2.ckpt is from version 0.2, in the middle of the second epoch of Model. Never write it anew."""
    trainer = make_trainer(EarlyStopping("mean"), max_epochs=2, default_root_dir="resumed")
    model, best = Model(), []
    model.on_train_batch_start = lambda *_: best.append(dict(trainer.callbacks[0].best["mean"]))
    trainer.fit(model, Shards(), ckpt_path=Path(__file__).with_name("format_2.ckpt"))
    assert floats(trainer.callback_metrics) == pytest.approx(EXPECTED, rel=1e-4)
    assert best[0] == pytest.approx({**EXPECTED, "epoch": 0, "step": 12}, rel=1e-4)
    (table,) = Path("resumed").rglob("top/*.csv")
    assert list(map(float, table.read_text().split()[1:])) == DATA[:, 0].topk(3).values.tolist()


class Validated(Model):
    def validation_step(self, batch, batch_idx):
        self.log_dict({"loss": 1.0 + self.current_epoch, "matrix": torch.eye(2) * (3 + self.current_epoch)})


def resume_validated(path, *callbacks, **plugin):
    trainer = make_trainer(EarlyStopping("loss"), *callbacks, plugin={"compile": False, **plugin}, max_epochs=2)
    trainer.fit(Validated(), Shards(), values(0), ckpt_path=path, **WEIGHTS_ONLY)
    return trainer


def test_a_stored_checkpoint_of_format_3():
    """format_3.ckpt is from version 0.3, in the middle of the second epoch of Validated. Never write it anew."""
    with plugin_warnings() as said:
        trainer = resume_validated(Path(__file__).with_name("format_3.ckpt"), log_best=True, log_history=True)
    records = [{**EXPECTED, "epoch": epoch, "step": 12 * epoch + 12, "loss": epoch + 1} for epoch in (0, 1)]
    callback = trainer.callbacks[0]
    assert callback.history == [pytest.approx(record, rel=1e-4) for record in records]
    assert callback.best == {"loss": callback.history[0]} and callback.best_logger_step == {"loss": 11}
    assert callback.artifacts["best/loss/matrix"].to_pandas().values.tolist() == [[3, 0], [0, 3]]
    for key in ("top", "best/loss/top"):
        assert callback.artifacts[key].to_pandas()["value"].tolist() == DATA[:, 0].topk(3).values.tolist()
    assert not [text for text in said if "checkpoint" in text]


def test_samples_are_left_out_where_the_dataloader_cannot_resume():
    def fit(*callbacks, **options):
        trainer = make_trainer(*callbacks)
        with plugin_warnings() as said:
            trainer.fit(Model(), DataLoader(torch.randn(8000, 2), batch_size=2000), **options)
        return said

    assert not fit(ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1))
    assert Path("saved/step=2.ckpt").stat().st_size < Path("saved/step=4.ckpt").stat().st_size + 100 < 16_000
    said = fit(ckpt_path="saved/step=2.ckpt")
    assert len(said) == 2 and "'median'" in said[0] and "'top'" in said[1]


SCORES = [0.3, 0.9, 0.1, 0.5, 0.4, 0.6]


class KeepsItsBest(Mixed):
    """As in the lightning-hydra-template."""

    def __init__(self):
        super().__init__(highest=tm.MaxMetric(), lowest=tm.MinMetric(), both=tm.MinMaxMetric(tm.MeanMetric()))
        self.per_epoch, self.by_hand = tm.MaxMetric(), tm.MaxMetric()

    def on_train_start(self):
        self.highest.reset()
        self.lowest.reset()

    def validation_step(self, batch, batch_idx):
        self.score = SCORES[self.global_step - 1] + self.global_rank
        for metric in (self.both, self.per_epoch, self.by_hand):
            metric.update(self.score)
        self.log_dict({"both": self.both, "per_epoch": self.per_epoch})

    def on_validation_epoch_end(self):
        self.highest(self.score)
        self.lowest(self.score)
        self.log_dict({name: getattr(self, name).compute() for name in ("highest", "lowest", "by_hand")})

    def on_validation_end(self):
        self.by_hand.reset()


@pytest.mark.parametrize(("ranks", "after_validation"), [(1, False), (1, True), (2, False)])
def test_the_extremes_so_far_survive_two_resumes(ranks, after_validation):
    def work(rank, ddp):
        path, rows = None, []
        for epochs in (2, 3, 6):
            saver = ModelCheckpoint("saved", "{epoch}", save_on_train_epoch_end=not after_validation)
            trainer = make_trainer(saver, max_epochs=epochs, num_sanity_val_steps=1, **ddp if ranks > 1 else {})
            trainer.fit(KeepsItsBest(), values(*[0] * ranks), values(*[0, 0] * ranks), ckpt_path=path)
            if epochs == 3:
                trainer.save_checkpoint(saver.best_model_path)  # after `fit`
            path, rows = saver.best_model_path, rows + [row for _, row in trainer.logger.rows]
        assert torch.load(path)["state_dict"].keys() == KeepsItsBest().state_dict().keys()
        return rows

    shift, rows = ranks - 1, distributed(ranks, work)[0]
    expected = [
        {"highest": max(seen) + shift, "lowest": min(seen), "per_epoch": seen[-1] + shift, "by_hand": seen[-1] + shift}
        | {"both/raw": seen[-1] + shift / 2, "both/max": max(seen) + shift / 2, "both/min": min(seen) + shift / 2}
        for seen in (SCORES[: epoch + 1] for epoch in range(6))
    ]
    assert rows == [pytest.approx(row | {"epoch": epoch}) for epoch, row in enumerate(expected)]


def test_a_reset_in_a_start_hook_spares_the_restored_epoch():
    save()
    model, trainer = Model(), make_trainer()
    model.on_train_start = lambda: model.mean.reset()
    trainer.fit(model, Shards(), ckpt_path="saved/step=6.ckpt")
    assert trainer.logger["mean"] == pytest.approx([MEAN])


def test_a_running_total_keeps_its_earlier_epochs():
    def make():
        return module(total=tm.SumMetric(), training_step=lambda self, batch, index: self.total.update(1))

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=18)
    make_trainer(saver, max_epochs=2).fit(make(), values(*range(12)))
    make_trainer(max_epochs=2).fit(model := make(), values(*range(12)), ckpt_path="saved/step=18.ckpt")
    assert model.total.compute() == 24


def test_a_start_hook_that_runs_again_counts_once():
    def fit(**options):
        trainer = make_trainer(ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1))
        trainer.fit(module(on_train_start=lambda self: self.log("x", 3.0, reduce_fx="sum")), Shards(), **options)
        return floats(trainer.callback_metrics)

    assert fit() == fit(ckpt_path="saved/step=5.ckpt") == {"x": 3}


def test_a_checkpoint_takes_a_stored_batch_of_one_strided_sample():
    def fit(**options):
        model = module(training_step=lambda self, batch, _: self.seen.update(batch[:1, 1]), seen=tm.CatMetric())
        trainer = make_trainer(ModelCheckpoint("saved", "{step}", every_n_train_steps=5, save_top_k=-1))
        trainer.fit(model, Shards(), **options)
        return model.seen.compute().tolist()

    assert fit() == fit(ckpt_path="saved/step=5.ckpt") == DATA[::2, 1].tolist()


def test_a_monitored_scalar_keeps_the_totals_of_ranks_that_a_resume_lacks():
    def fit(loader, ddp, **options):
        model = module(training_step=lambda self, batch, _: self.log("x", batch.mean(), on_epoch=True))
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=4)
        (trainer := make_trainer(saver, EarlyStopping("x_epoch"), **ddp)).fit(model, loader, **options)
        return float(trainer.callback_metrics["x_epoch"])

    distributed(2, lambda rank, ddp: fit(Shards(rank, 2), ddp))
    (rest := Shards()).steps_gained = -4
    assert fit(rest, {}, ckpt_path="saved/step=4.ckpt") == pytest.approx(float(DATA.mean()))
