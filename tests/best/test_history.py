"""What the end of `fit` reports: the history, the best moment's artifacts, and the closing line."""

import cProfile
import csv
import logging
import pstats
import runpy
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support import ROOT, make_trainer, module, plugin_warnings, stored_parts, values
from torchmetrics import MeanMetric
from torchmetrics.classification import BinaryROC

from lightning_compile_metrics import CompileMetricsCallback, Image
from lightning_compile_metrics.artifacts.media import learning_curves
from lightning_compile_metrics.best import results

SCORES = {2: 5.0, 4: 1.0, 6: 3.0, 8: 4.0}


def scripted(**members):
    def train(self, batch, batch_idx):
        self.log("train_x", float(self.global_step), on_step=False, on_epoch=True)

    def validate(self, batch, batch_idx):
        self.log("val_x", SCORES[self.global_step])

    hooks = {"training_step": train, "validation_step": validate}
    return module(**hooks | members)


def fit(*callbacks, model=None, steps=2, ckpt_path=None, plugin=None, **options):
    callback = CompileMetricsCallback(compile=False, **plugin or {"log_history": True})
    trainer = make_trainer(callback, *callbacks, plugin=False, **{"max_epochs": 8 // steps, **options})
    trainer.fit(model or scripted(), values(*[0] * steps), values(0), ckpt_path=ckpt_path)
    return callback


@pytest.fixture
def drawn(monkeypatch):
    """The figures of the learning curves."""

    def draw(*args):
        figures.append(original(*args))
        return figures[-1]

    figures, original = [], learning_curves.draw_learning_curves
    monkeypatch.setattr(learning_curves, "draw_learning_curves", draw)
    return figures


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(learning_curves, "draw_learning_curves", lambda *args: torch.zeros(2, 2))


def test_an_epoch_without_validation_has_a_record_without_its_values(undrawn):
    assert fit(check_val_every_n_epoch=2, num_sanity_val_steps=0).history == [
        {"epoch": 0, "step": 2, "train_x": 0.5},
        {"epoch": 1, "step": 4, "train_x": 2.5, "val_x": 1},
        {"epoch": 2, "step": 6, "train_x": 4.5},
        {"epoch": 3, "step": 8, "train_x": 6.5, "val_x": 4},
    ]


def test_each_validation_has_a_record_with_what_its_hooks_have_added(undrawn):
    model = scripted(
        on_validation_epoch_end=lambda self: self.log("logged", float(self.global_step)),
        on_validation_end=lambda self: self.trainer.callback_metrics.update(written=torch.tensor(self.global_step)),
    )
    assert fit(model=model, steps=4, val_check_interval=2).history == [
        {"epoch": step // 5, "step": step, "val_x": x, "logged": step, "written": step, "train_x": step // 5 * 4 + 1.5}
        for step, x in SCORES.items()
    ]


@pytest.mark.parametrize("saving", [{}, {"save_on_train_epoch_end": False}])
@pytest.mark.parametrize("every", [1, 2])
def test_a_resumed_run_has_the_history_and_the_best_of_an_unbroken_one(saving, every, undrawn):
    def run(**options):
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **saving or {"save_on_train_epoch_end": True})
        callback = fit(saver, EarlyStopping("val_x"), check_val_every_n_epoch=every, **options)
        return callback.history, callback.best

    unbroken = run()
    for step in (4, 8):
        assert run(ckpt_path=f"saved/step={step}.ckpt") == unbroken


def test_a_run_that_resumes_between_two_validations_has_each_once(undrawn):
    options = {"steps": 8, "val_check_interval": 2}
    fit(ModelCheckpoint("saved", "{step}", "val_x", save_top_k=-1), **options)
    history = fit(
        ModelCheckpoint("saved", "{step}", "val_x", save_top_k=-1), ckpt_path="saved/step=4.ckpt", **options
    ).history
    assert history == [{"epoch": 0, "step": step, "val_x": x, "train_x": 3.5} for step, x in SCORES.items()]


def test_a_fit_that_continues_extends_the_history_and_a_new_one_replaces_it(undrawn):
    callback = CompileMetricsCallback(compile=False, log_history=True)
    for trainer in (make_trainer(callback, plugin=False) for _ in range(2)):
        model = scripted()
        for trainer.fit_loop.max_epochs in (1, 3):
            trainer.fit(model, values(0, 0), values(0))
        assert [record["val_x"] for record in callback.history] == [5, 1, 3]
    trainer.fit_loop.max_epochs = 4
    trainer.fit(scripted(), values(0, 0), values(0))
    assert [record["val_x"] for record in callback.history] == [4]


def test_a_trainer_whose_epoch_is_set_back_begins_a_new_history(undrawn):
    model, trainer = scripted(), make_trainer(plugin={"compile": False, "log_history": True}, max_epochs=2)
    for expected in ([5, 1], [3, 4]):
        trainer.fit_loop.epoch_progress.reset()
        trainer.fit(model, values(0, 0), values(0))
        assert [record["val_x"] for record in trainer.callbacks[0].history] == expected


def per_step(self, batch, batch_idx):
    self.called(batch)
    self.updated.update(batch)
    self.log_dict({"loss": batch.mean(), "pair": batch.mean().expand(2), "called": self.called})
    self.log_dict({"updated": self.updated})
    self.log("largest", batch.max(), reduce_fx="max")
    if batch_idx % 2 == 0:
        self.log("even", batch.mean())


@pytest.mark.parametrize("every", [1, 50])
@pytest.mark.filterwarnings("ignore:The number of training batches")
def test_a_value_that_is_logged_per_step_stands_for_the_whole_epoch(every, undrawn):
    model = scripted(training_step=per_step, called=MeanMetric(), updated=MeanMetric())
    trainer = make_trainer(EarlyStopping("val_x"), log_every_n_steps=every)
    trainer.fit(model, values(1, 2, 3, 4, 5, 6, 28, batch_size=2), values(0))
    means = dict.fromkeys(["loss", "pair/0", "pair/1", "called", "updated"], 7)
    expected = {"epoch": 0, "step": 4, "val_x": 1, "largest": 28, "even": 3.5, **means}
    assert trainer.callbacks[0].best == {"val_x": pytest.approx(expected)}


def test_it_stands_for_the_steps_since_the_last_record_also_across_epochs_and_a_resume(undrawn):
    def run(**options):
        model = module(
            training_step=lambda self, *args: self.log("loss", float(self.global_step)),
            validation_step=lambda self, *args: self.log("x", 1.0),
        )
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=7, save_top_k=-1)
        history = fit(saver, model=model, steps=5, max_epochs=2, val_check_interval=4, **options).history
        return [(record["step"], record["loss"]) for record in history]

    assert run() == run(ckpt_path="saved/step=7.ckpt") == [(4, (0 + 1 + 2 + 3) / 4), (9, (4 + 5 + 6 + 7 + 8) / 5)]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_the_results_are_sent_however_fit_ends(error, undrawn):
    def prune(self):
        if self.current_epoch == 2:
            raise error

    trainer = make_trainer(
        EarlyStopping("val_x"), plugin={"compile": False, "log_best": True, "log_history": True}, max_epochs=4
    )
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises((SystemExit, OSError)):
        trainer.fit(scripted(on_validation_end=prune), values(0, 0), values(0))
    signal.signal(signal.SIGINT, handler)
    (table,) = Path().rglob("history/*.csv")
    assert [float(row["val_x"]) for row in csv.DictReader(table.read_text().splitlines())] == [5, 1, 3]
    assert trainer.logger["best/val_x/epoch"] == [1]


@pytest.mark.parametrize(("hook", "warnings"), [("on_train_end", 0), ("on_train_epoch_end", 1)])
def test_a_logger_that_has_finished_costs_a_warning_at_most(hook, warnings):
    def finish(self):
        self.logger.log_metrics = lambda metrics, step: [1 / 0 for name in metrics if name.startswith("best/")]

    with plugin_warnings() as said:
        fit(EarlyStopping("val_x"), model=scripted(**{hook: finish}), plugin={"log_best": True})
    assert len(said) == warnings


def test_log_best_without_a_monitor_says_so():
    with plugin_warnings() as said:
        fit(plugin={"log_best": True})
    assert len(said) == 1 and "`log_best`" in said[0]


def test_the_work_of_saving_does_not_grow_with_the_history(undrawn):
    def save(self):
        if self.global_step in (5, 6, 59, 60):
            profile = cProfile.Profile()
            profile.runcall(self.trainer.save_checkpoint, "saved.ckpt")
            calls[self.global_step] = pstats.Stats(profile).total_calls

    calls = {}
    model = module(validation_step=lambda self, *args: self.log("x", 1.0), on_validation_end=save)
    assert len(fit(model=model, steps=60, max_epochs=1, val_check_interval=1).history) == 60
    assert calls[60] < calls[6] + 20


def test_stages_and_classes_share_a_panel_and_the_best_epoch_is_marked(drawn):
    def log(self, stage, x):
        logged = {f"{stage}/x": x, f"{stage}_recall": torch.tensor([0.5, 1.0]), f"cost/$_{stage}_$": 1.0}
        self.log_dict(logged, on_epoch=True)

    model = module(
        training_step=lambda self, *args: log(self, "train", 2.0),
        validation_step=lambda self, *args: log(self, "val", SCORES[self.global_step]),
    )
    fit(EarlyStopping("val/x"), model=model, logger=CSVLogger("logs"))
    (figure,) = drawn
    panels = {axes.get_title(): [text.get_text() for text in axes.get_legend().texts] for axes in figure.axes}
    assert panels["x"] == ["val/x", "train/x_epoch"] and len(panels["recall"]) == 4 and len(panels) == 3
    validation, _, mark = figure.axes[0].lines
    assert validation.get_xydata().tolist() == [[0, 5], [1, 1], [2, 3], [3, 4]] and mark.get_xdata() == [1, 1]
    (picture,), (table,) = Path("logs").rglob("history/curves/*.png"), Path("logs").rglob("history/*.csv")
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert [float(row["val/x"]) for row in csv.DictReader(table.read_text().splitlines())] == [5, 1, 3, 4]


@pytest.mark.parametrize("steps", [4, 8])
def test_validations_within_an_epoch_are_drawn_by_step(steps, drawn):
    callback = fit(EarlyStopping("val_x"), steps=steps, val_check_interval=2)
    validation, _, mark = drawn[0].axes[0].lines
    assert list(validation.get_xdata()) == [2, 4, 6, 8] and mark.get_xdata() == [4, 4]
    assert callback.best_logger_step == {"val_x": 3}


def with_artifacts():
    def validate(self, batch, batch_idx):
        step = self.global_step
        self.log("val_x", SCORES[step])
        self.roc.update(torch.tensor([0.1, 0.05 * step, 0.3]), torch.tensor([0, 1, 1]))
        self.log_dict({"matrix": torch.eye(2) * step / 10, "roc": self.roc, "note": "not sent again"})
        self.log_rows(
            "rows", {"score": torch.tensor([step / 10]), "image": Image(torch.eye(4).view(1, 1, 4, 4) / step)}
        )

    def end_epoch(self):
        self.log("of_training", torch.eye(2) * self.global_step)

    return scripted(validation_step=validate, on_train_epoch_end=end_epoch, roc=BinaryROC())


def files(folder, pattern="*"):
    paths = [path for path in Path(folder).rglob(pattern) if path.suffix in (".csv", ".png")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("options", [{}, {"steps": 8, "val_check_interval": 2}])
def test_the_best_moments_artifacts_are_sent_again_also_after_a_resume(options, caplog):
    def run(logger, **resume):
        saver = ModelCheckpoint("saved", "{step}", "val_x", save_top_k=-1)
        fit(saver, model=with_artifacts(), plugin={"log_best": True}, logger=CSVLogger(logger), **options, **resume)
        return f"{logger}/lightning_logs/version_0/artifacts"

    logging.getLogger("lightning.pytorch.compile_metrics").addHandler(caplog.handler)
    try:
        first = run("first")
    finally:
        logging.getLogger("lightning.pytorch.compile_metrics").removeHandler(caplog.handler)
    line = caplog.messages[-1]
    assert "val_x: 1 in epoch" in line and "logger step 3" in line and "step=4.ckpt" in line and first in line

    best = files(f"{first}/best/val_x")
    assert {name.partition("/")[0] for name in best} == {"matrix", "roc", "rows", *([] if options else ["of_training"])}
    for name, content in best.items():
        if name.endswith(".csv"):
            assert "step_000003" in name and content == Path(first, name).read_bytes()
    resumed = files(f"{run('second', ckpt_path='saved/step=6.ckpt')}/best/val_x")
    assert resumed == best
    torch.load("saved/step=6.ckpt", weights_only=True)


def test_an_artifact_that_is_too_large_for_a_checkpoint_is_left_out(monkeypatch):
    def run(**options):
        saver = ModelCheckpoint("saved", "{step}", "val_x", save_top_k=-1)
        model = scripted(on_validation_epoch_end=lambda self: self.log("matrix", torch.eye(40)))
        with plugin_warnings() as said:
            fit(saver, model=model, plugin={"log_best": True}, max_epochs=3, **options)
        return said

    monkeypatch.setattr(results, "MAX_SAVED_BYTES", 5000)
    assert not run() and list(Path().rglob("best/val_x/matrix/*.csv"))
    assert stored_parts("saved/step=6.ckpt")["best"]["moments"]["val_x"]["artifacts"] == {}


def test_the_example_tests_the_weights_and_the_threshold_of_its_best_checkpoint(capsys):
    runpy.run_path(ROOT / "examples/choose_a_model.py", run_name="__main__")
    (path,) = Path("outputs/choose_a_model").rglob("*.ckpt")
    checkpoint, printed = torch.load(path, weights_only=True), capsys.readouterr().out
    assert f"best in epoch {checkpoint['epoch']} of {checkpoint['epoch'] + 9}." in printed
    assert f"threshold of {checkpoint['state_dict']['threshold']:.2f}." in printed
