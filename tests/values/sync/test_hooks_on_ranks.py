"""What one rank alone does in a hook neither hangs the others nor changes a value unseen."""

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import ModelCheckpoint
from support import distributed, floats, make_trainer, module, plugin_warnings, values

pytestmark = pytest.mark.usefixtures("alternating_base")


def update(self, batch, batch_idx):
    self.total.update(batch)


def update_and_log(self, batch, batch_idx):
    self.total.update(batch)
    self.log("total", self.total)


def compute_alone(self):
    return self.global_rank or float(self.total.compute())


def log_and_read_alone(self):
    self.total.compute()
    self.log("late", self.total)
    return self.global_rank or float(self.trainer.callback_metrics["late"])


@pytest.mark.parametrize(("step", "read"), [(update_and_log, compute_alone), (update, log_and_read_alone)])
@pytest.mark.parametrize("plugin", [False, True])
def test_one_rank_reads_a_cached_result_before_a_collective_of_the_users(step, read, plugin):
    def hook(self):
        self.seen = self.all_gather(torch.tensor(float(read(self)))).tolist()

    def work(rank, ddp):
        model = module(validation_step=step, on_validation_epoch_end=hook, total=tm.SumMetric())
        make_trainer(plugin=plugin, **ddp).validate(model, values(1, 2, 4, 8), verbose=False)
        return model.seen

    assert distributed(2, work, timeout=30) == [[15, 1]] * 2


def test_a_cached_result_that_another_rank_has_outdated_gets_a_warning():
    def hook(self):
        if self.global_rank:
            self.total.update(16)
        self.seen = float(self.total.compute())

    def work(rank, ddp):
        model = module(validation_step=update_and_log, on_validation_epoch_end=hook, total=tm.SumMetric())
        with plugin_warnings() as said:
            make_trainer(**ddp).validate(model, values(1, 2, 4, 8), verbose=False)
        return model.seen, ["'total'" in text for text in said]

    assert distributed(2, work) == [(15, [True]), (31, [])]


@pytest.mark.parametrize("plugin", [False, True])
def test_a_synced_scalar_of_a_start_hook_can_be_read_at_once(plugin):
    def hook(self):
        self.log("x", 1.0 + self.global_rank, sync_dist=True)
        self.seen = float(self.trainer.callback_metrics["x"])

    def work(rank, ddp):
        (trainer := make_trainer(plugin=plugin, **ddp)).fit(model := module(on_train_epoch_start=hook), values(0, 0))
        return model.seen, floats(trainer.callback_metrics)

    assert distributed(2, work) == [(1.5, {"x": 1.5})] * 2


def test_ranks_may_show_a_synced_scalar_in_different_places():
    def step(self, batch, batch_idx):
        is_first = self.trainer.is_global_zero
        self.log("x", batch.mean(), sync_dist=True, prog_bar=is_first, logger=is_first)
        self.log("unlogged", batch.mean(), sync_dist=True, logger=not is_first)

    def work(rank, ddp):
        (trainer := make_trainer(**ddp)).validate(module(validation_step=step), values(1, 2, 4, 9), verbose=False)
        return floats(trainer.callback_metrics), set(trainer.logged_metrics)

    assert distributed(2, work) == [({"x": 4, "unlogged": 4}, {"x"}), ({"x": 4, "unlogged": 4}, {"unlogged"})]


def test_a_monitor_passes_over_a_rank_whose_value_is_from_an_earlier_epoch():
    def step(self, batch, batch_idx):
        if not (self.global_rank and self.current_epoch):
            self.log("x", 100.0 if self.global_rank else 1.0)

    def work(rank, ddp):
        saver = ModelCheckpoint("saved", monitor="x", every_n_epochs=2)
        make_trainer(saver, max_epochs=2, **ddp).fit(module(training_step=step), values(0, 0))
        return float(saver.best_model_score)

    assert distributed(2, work) == [1, 1]


def test_the_last_hook_may_destroy_the_process_group():
    def work(rank, ddp):
        teardown = lambda self, stage: torch.distributed.destroy_process_group()  # noqa: E731
        model = module(validation_step=update_and_log, teardown=teardown, total=tm.SumMetric())
        return make_trainer(**ddp).validate(model, values(1, 2), verbose=False)

    assert distributed(2, work) == [[{"total": 3}]] * 2


@pytest.mark.parametrize("stage", ["training", "validation"])
@pytest.mark.parametrize("logs_the_object", [False, True])
def test_compute_works_on_the_states_as_they_are(stage, logs_the_object):
    def step(self, batch, batch_idx):
        self.first.update(batch)
        self.total.update(batch)
        if stage == "training":
            self.log("in_steps", self.total, on_step=False, on_epoch=True)

    def at_end(self):
        self.first.compute()
        self.total.sum_value *= 10
        self.log("edited", self.total if logs_the_object else self.total.compute())

    def work(rank, ddp):
        hooks = {f"{stage}_step": step, f"on_{stage.removesuffix('ing')}_epoch_end": at_end}
        trainer = make_trainer(**ddp)
        trainer.fit(module(**hooks, first=tm.SumMetric(), total=tm.SumMetric()), values(1, 2), values(1, 2))
        return float(trainer.callback_metrics["edited"])

    assert distributed(2, work) == [30, 30]


@pytest.mark.parametrize(
    ("hook", "reduce_fx", "is_sharded", "expected", "warns"),
    [
        ("on_validation_epoch_end", "mean", True, 1, True),
        ("validation_step", "mean", True, 2, False),
        ("validation_step", "sum", True, 4, False),
        ("validation_step", "sum", False, 2, True),
    ],
)
def test_a_monitored_scalar_is_pooled_only_if_no_sample_can_count_twice(hook, reduce_fx, is_sharded, expected, warns):
    def log(self, *args):
        self.log("x", 1.0 + 2 * self.global_rank, reduce_fx=reduce_fx)

    def work(rank, ddp):
        saver = ModelCheckpoint("saved", monitor="x")
        trainer = make_trainer(saver, use_distributed_sampler=is_sharded, **ddp)
        with plugin_warnings() as said:
            trainer.fit(module(**{"validation_step": lambda *args: None, hook: log}), values(0, 0), values(0, 0))
        return float(saver.best_model_score), trainer.logger["x"], ["'x'" in text for text in said]

    first, second = distributed(2, work)
    assert first == (expected, [expected], [True] if warns else []) and second[0] == expected
