"""A monitor that cannot work says so early, and one that can gets the right value in silence."""

from itertools import chain
from pathlib import Path

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from support import columns, make_trainer, module, plugin_warnings, values
from torchmetrics import classification as C

pytestmark = pytest.mark.usefixtures("alternating_base")

NO_HOOK = LightningModule.on_train_epoch_end


class Stop(Exception):
    pass


def train(self, batch, batch_idx):
    if batch_idx == self.stops_at:
        raise Stop
    self.train_recall.update(torch.tensor([0, 1]), torch.tensor([0, 1]))
    self.log("train_loss", 1.0, on_epoch=True)
    self.log("train_recall", self.train_recall, on_step=False, on_epoch=True)


def validate(self, batch, batch_idx, dataloader_idx=0):
    self.metrics.update(*batch)
    self.log_dict(self.metrics)
    self.log_dict({"val_loss": 1.0, "parts": {"left": 1.0}, "note": "text"})
    if not self.trainer.sanity_checking:
        self.log("val_losses", 1.0)


def end_of_training_epoch(self):
    self.log("train_loss_best", 1.0)
    for name in ("val_loss",):
        self.log(f"{name}_smooth", 1.0)


def said_about(*callbacks, stops_at=1, loaders=1, epoch_end=end_of_training_epoch, **options):
    members = {
        "accuracy": C.MulticlassAccuracy(2),
        "recall": C.MulticlassRecall(2, average=None),
        "matrix": C.BinaryConfusionMatrix(),
    }
    model = module(
        training_step=train,
        validation_step=validate,
        on_train_epoch_end=epoch_end,
        metrics=tm.MetricCollection(members, prefix="val_"),
        train_recall=C.MulticlassRecall(2, average=None),
        stops_at=stops_at,
    )
    with plugin_warnings() as said:
        try:
            trainer = make_trainer(*callbacks, **{"num_sanity_val_steps": 1, **options})
            trainer.fit(model, values(0, 0, 0, 0), [columns([0, 1], [0, 1])] * loaders)
        except Stop:
            assert stops_at is not None
    return said


@pytest.mark.parametrize(
    ("name", "options", "hint"),
    [
        ("val_acuracy", {}, "'val_accuracy'"),
        ("val_accuarcy", {}, "'val_accuracy'"),
        ("validation_accuracy", {}, "'val_accuracy'"),
        ("val/accuracy", {}, "'val_accuracy'"),
        ("val_acc", {}, "'val_accuracy'"),
        ("val_accuracy_epoch", {}, "'val_accuracy'"),
        ("train_loss_epoc", {}, "'train_loss_epoch'"),
        ("val_accuracy", {"loaders": 2}, "'val_accuracy/dataloader_idx_1'"),
        ("val_recall", {}, "'val_recall/0'"),
        ("parts", {}, "'parts/left'"),
        ("val_recall/2", {}, "'val_recall/1'"),
        ("val_matrix", {}, "no scalar"),
        ("note", {}, "no scalar"),
        ("val_acc", {"epoch_end": end_of_training_epoch}, "'val_accuracy'"),
    ],
)
def test_a_wrong_name_is_told_by_the_second_step(name, options, hint):
    (warning,) = said_about(
        type("Subclass", (EarlyStopping,), {})(name, mode="max"), **{"epoch_end": NO_HOOK} | options
    )
    assert repr(name) in warning and hint in warning


def test_a_whole_training_metric_is_told_once_it_has_a_result():
    said = said_about(EarlyStopping("train_recall", mode="max", strict=False), stops_at=None)
    assert "'train_recall/0'" in said[0]


def test_without_a_sanity_check_a_wrong_name_is_told_at_the_first_validation():
    assert not said_about(EarlyStopping("val_los"), num_sanity_val_steps=0)
    said = said_about(EarlyStopping("val_los", strict=False), stops_at=None, num_sanity_val_steps=0)
    assert "so far" in said[0] and "'val_loss'" in said[0]


@pytest.mark.parametrize(
    ("early", "late", "hook"),
    [
        ("val_mse", "val_rmse", "on_validation_epoch_end"),
        ("val_mse", "val_mae", "on_train_epoch_end"),
        ("val_top1", "val_top5", "on_train_epoch_end"),
        ("val_auroc", "val_auprc", "on_train_epoch_end"),
        ("val_loss/kl", "val_loss", "on_validation_epoch_end"),
        ("val_elbo", "val_elbo_epoch", "on_validation_epoch_end"),
    ],
)
def test_a_similar_name_that_the_sanity_check_does_not_show_gets_no_warning(early, late, hook):
    hooks = {hook: lambda self: self.trainer.sanity_checking or self.log(late, 1.0)}
    model = module(validation_step=lambda self, *args: self.log(early, 1.0), **hooks)
    with plugin_warnings() as said:
        make_trainer(EarlyStopping(late, mode="max" if "auprc" in late else "min"), num_sanity_val_steps=1).fit(
            model, values(0, 0, 0), values(0)
        )
    assert not said


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_epoch_end"])
def test_a_part_of_a_training_name_gets_no_warning_if_the_sanity_check_is_left_out(hook):
    hooks = {
        "training_step": lambda self, *args: self.log("train_loss", 1.0),
        "validation_step": lambda self, *args: self.log("other", 1.0),
        hook: lambda self, *args: None if self.trainer.sanity_checking else self.log("loss", 1.0),
    }
    with plugin_warnings() as said:
        make_trainer(EarlyStopping("loss"), num_sanity_val_steps=1).fit(module(**hooks), values(0, 0, 0), values(0))
    assert not said


def test_only_an_unmistakable_name_implies_a_mode():
    expected = {
        "max": ["val_accuracy", "val/acc_top5", "f1_macro/val", "val_auroc_epoch/dataloader_idx_1", "val/mAP_50"],
        "min": ["loss", "val_dice_loss", "valid_rmse", "val_top1_error", "perplexity_validation"],
        None: ["neg_loss", "-loss", "val_1-acc", "acc_gap", "loss_scale", "attack_accuracy", "elbo", "score", "step"],
    }
    monitors = {
        (name, mode): EarlyStopping(name, mode=mode) for mode in ("min", "max") for name in chain(*expected.values())
    }
    said = said_about(*monitors.values(), num_sanity_val_steps=0)
    advice = {(text.split("'")[1], text.split("'")[-2]) for text in said}
    assert advice == {(name, mode) for mode in ("min", "max") for name in expected[mode]}


@pytest.mark.parametrize("sanity", [0, 1])
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("val_loss", "min"),
        ("val_losses", "min"),
        ("val_accuracy", "max"),
        ("val_recall/1", "max"),
        ("train_recall/1", "max"),
        ("train_loss_epoch", "min"),
        ("train_loss_best", "min"),
        ("val_loss_smooth", "min"),
    ],
)
def test_a_right_set_up_gets_no_warning(name, mode, sanity):
    monitors = EarlyStopping(name, mode=mode), ModelCheckpoint(monitor=name, mode=mode, filename="{epoch}-{val_loss}")
    assert not said_about(*monitors, stops_at=None, max_epochs=2, num_sanity_val_steps=sanity)


@pytest.mark.parametrize("sanity", [0, 1])
def test_the_wrong_mode(sanity):
    (warning,) = said_about(ModelCheckpoint(monitor="val_accuracy"), num_sanity_val_steps=sanity)
    assert "mode='max'" in warning


def test_the_wrong_mode_for_one_class():
    (warning,) = said_about(EarlyStopping("val_recall/1"))
    assert "mode='max'" in warning


def test_a_name_that_was_never_logged_is_reported_at_the_end():
    (warning,) = said_about(ModelCheckpoint(monitor="fitness", every_n_train_steps=3), stops_at=None)
    assert "'fitness'" in warning and "never" in warning


def scripted(*losses, **members):
    def step(self, batch, batch_idx):
        self.log("val_loss", float(losses[self.global_step // 2 - 1]))

    return module(validation_step=step, **members)


def test_the_best_checkpoint_has_the_weights_of_its_score():
    saver = ModelCheckpoint(monitor="val_loss", every_n_train_steps=2)
    with plugin_warnings() as said:
        make_trainer(saver, val_check_interval=2).fit(scripted(5, 1, 7, 8, 9), values(*range(10)), values(0))
    assert (torch.load(saver.best_model_path)["global_step"], saver.best_model_score) == (4, 1) and not said


def test_a_stale_score_gets_one_warning_with_the_setting():
    saver = ModelCheckpoint(monitor="val_loss", every_n_train_steps=3)
    with plugin_warnings() as said:
        make_trainer(saver, val_check_interval=2).fit(scripted(5, 1, 7, 8, 9), values(*range(10)), values(0))
    assert len(said) == 1 and "stale" in said[0] and "every_n_train_steps" in said[0]


def test_nan_gets_one_warning():
    with plugin_warnings() as said:
        make_trainer(ModelCheckpoint(monitor="val_loss"), max_epochs=3).fit(
            scripted(1, "nan", "nan"), values(0, 0), values(0)
        )
    assert len(said) == 1 and "NaN at step 4" in said[0]


def with_plateau(monitor="val_loss", **config):
    def configure(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [{"scheduler": self.plateau, "monitor": monitor, **config}]

    def record(self, scheduler, metric):
        self.seen.append(float(metric))
        scheduler.step(metric)

    def step(self, batch, batch_idx):
        self.log("train_loss", 9.0)

    return scripted(
        1, 2, 3, 4, 5, 6, configure_optimizers=configure, lr_scheduler_step=record, training_step=step, seen=[]
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, [2, 4, 6]),
        ({"frequency": 2}, [2, 4, 6]),
        ({"interval": "step"}, [2, 4, 6]),
        ({"monitor": "train_loss"}, [9] * 6),
    ],
)
def test_a_plateau_scheduler_steps_once_per_validation(config, expected):
    with plugin_warnings() as said:
        make_trainer(max_epochs=6, check_val_every_n_epoch=2).fit(
            model := with_plateau(**config), values(0, 0), values(0)
        )
    assert model.seen == expected and not said


def test_a_plateau_scheduler_on_a_wrong_name_still_fails():
    with pytest.raises(Exception, match="not available"), plugin_warnings() as said:
        make_trainer(num_sanity_val_steps=1).fit(with_plateau("val_los"), values(0, 0), values(0))
    assert "'val_loss'" in said[0]


@pytest.mark.parametrize(
    "saving",
    [
        {},
        {"save_on_train_epoch_end": False},
        {"every_n_train_steps": 3},
        {"every_n_train_steps": 4, "monitor": "val_loss"},
    ],
)
def test_a_resumed_run_acts_as_an_unbroken_one(saving):
    def fit(**options):
        stopper, model = EarlyStopping("val_loss", patience=9), with_plateau()
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving)
        with plugin_warnings() as said:
            make_trainer(stopper, saver, max_epochs=4).fit(model, values(0, 0), values(0), **options)
        assert not said
        return model.plateau.state_dict(), model.optimizers().param_groups[0]["lr"], stopper.wait_count

    unbroken = fit()
    path = next(path for step in (3, 4) if (path := Path(f"saved/step={step}.ckpt")).exists())
    assert fit(ckpt_path=path) == unbroken


@pytest.mark.parametrize(
    "hooks",
    [
        {"validation_step": lambda self, batch, index: self.log("score", self.metric(*batch))},
        {
            "validation_step": lambda self, batch, index: self.metric.update(*batch),
            "on_validation_epoch_end": lambda self: self.log("score", self.metric.compute()) or self.metric.reset(),
        },
    ],
)
def test_the_wrong_mode_for_a_value_that_is_logged_by_hand(hooks):
    model = module(metric=C.BinaryAccuracy(), **hooks)
    with plugin_warnings() as said:
        make_trainer(EarlyStopping("score")).fit(model, values(0), columns([1], [1]))
    assert len(said) == 1 and "mode='max'" in said[0]


@pytest.mark.parametrize(("name", "sanity", "count"), [("val_top1", 0, 0), ("val_top1", 1, 0), ("val_topp1", 1, 1)])
def test_keys_from_f_strings(name, sanity, count):
    def step(self, batch, batch_idx):
        for k in (1, 5):
            self.log(f"val_top{k}", 1.0)

    def stop(self, batch, batch_idx):
        if batch_idx:
            raise Stop

    with plugin_warnings() as said, pytest.raises(Stop):
        trainer = make_trainer(EarlyStopping(name), num_sanity_val_steps=sanity)
        trainer.fit(module(validation_step=step, training_step=stop), values(0, 0), values(0))
    assert len(said) == count


def test_a_plateau_scheduler_on_a_value_put_in_by_hand():
    model = with_plateau("score")
    model.on_validation_end = lambda: model.trainer.callback_metrics.update(score=torch.tensor(3.0))
    make_trainer(max_epochs=3).fit(model, values(0, 0), values(0))
    assert model.seen == [3, 3, 3]
