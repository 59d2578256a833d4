"""DeepSpeed's ZeRO stages 1 to 3, on two CPU ranks with gloo. Run by `scripts/test-deepspeed`."""

import importlib.util
import os
import sys
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from sklearn.metrics import f1_score, roc_auc_score
from support import Mixed, distributed, floats, labelled, make_trainer, plugin_warnings
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

from lightning_compile_metrics import EpochMetric

if importlib.util.find_spec("deepspeed") is None:
    pytest.skip("needs DeepSpeed: run scripts/test-deepspeed", allow_module_level=True)

os.environ.update(DS_ACCELERATOR="cpu")
with warnings.catch_warnings(action="ignore"):
    import deepspeed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.parametrize("stage", [1, 2, 3])]
NUMBERS = torch.randn(24, generator=torch.Generator().manual_seed(0))


class DeepSpeedOnTheCpu(DeepSpeedStrategy):
    """Lightning's strategy without its demand for CUDA. It changes DeepSpeed, so use it in a rank's own process."""

    def setup_environment(self):
        initialize = deepspeed.initialize
        deepspeed.initialize = lambda args=None, **others: initialize(**others)  # `args` holds a device index
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # gloo needs no C++ extension
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


def zero_trainer(stage, *callbacks, **options):
    buckets = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}
    strategy = DeepSpeedOnTheCpu(stage=stage, logging_batch_size_per_gpu=4, **buckets)
    return make_trainer(*callbacks, strategy=strategy, devices=2, **options)


class Classifier(Mixed):
    def __init__(self):
        super().__init__(losses=[], seen=[], auroc=MulticlassAUROC(4), f1=MulticlassF1Score(4), count=tm.SumMetric())

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def on_validation_epoch_start(self):
        features, _ = labelled(25).dataset.tensors
        self.seen.append(self(features.to(self.net[0].weight.dtype)).float().softmax(1))

    def forward(self, features):
        return self.net(features)

    def validation_step(self, batch, batch_idx):
        scores = self(batch[0]).float().softmax(1)
        self.auroc.update(scores, batch[1])
        self.f1.update(scores, batch[1])
        self.count.update(len(scores))
        self.log_dict({"auroc": self.auroc, "f1": self.f1, "count": self.count})

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_epoch_values_are_exact_without_the_samplers_padding(stage, precision):
    def work(rank, options):
        saver = ModelCheckpoint(monitor="auroc", mode="max")
        trainer = zero_trainer(stage, saver, max_epochs=2, num_sanity_val_steps=1, precision=precision)
        with plugin_warnings() as said:
            trainer.fit(model := Classifier(), labelled(16), labelled(25))
        return floats(trainer.callback_metrics), model.seen[1:], saver.best_model_score.item(), said

    labels = labelled(25).dataset.tensors[1]
    for found, scores, best, said in distributed(2, work):
        aurocs = [roc_auc_score(labels, epoch, multi_class="ovr") for epoch in scores]
        f1 = f1_score(labels, scores[-1].argmax(1), average="macro")
        assert found == pytest.approx({"auroc": aurocs[-1], "f1": f1, "count": 25})
        assert best == pytest.approx(max(aurocs)) and not said


class Pairs:
    """A rank's share of NUMBERS, two at a time, from where a checkpoint has left off."""

    def __init__(self, rank):
        self.batches, self.position = NUMBERS.view(-1, 2, 2)[:, rank], 0

    def __iter__(self):
        while self.position < len(self.batches):
            self.position += 1
            yield self.batches[self.position - 1]

    def __len__(self):
        return len(self.batches)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Averages(Mixed):
    def __init__(self):
        super().__init__(mean=tm.MeanMetric(), median=EpochMetric(torch.median), steps=0)

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.mean.update(batch)
        self.median.update(batch)
        logged = {"mean": self.mean, "median": self.median, "scalar": batch.mean()}
        self.log_dict(logged, on_step=False, on_epoch=True, sync_dist=True)
        return self.net(torch.ones(2, 5)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_a_resume_in_the_middle_of_an_epoch_reports_the_whole_epoch(stage):
    def work(path, rank, options):
        savers = [] if path else [ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)]
        (trainer := zero_trainer(stage, *savers)).fit(model := Averages(), Pairs(rank), ckpt_path=path)
        return floats(trainer.callback_metrics), model.steps

    mean = NUMBERS.mean().item()
    expected = pytest.approx({"mean": mean, "scalar": mean, "median": NUMBERS.median().item()}, abs=1e-6)
    assert distributed(2, partial(work, None)) == [(expected, 6)] * 2
    assert distributed(2, partial(work, "saved/step=2.ckpt")) == [(expected, 4)] * 2


def test_the_model_is_compiled_or_declined_in_one_line(stage):
    def work(plugin, rank, options):
        trainer = zero_trainer(stage, plugin=plugin, max_epochs=2, accumulate_grad_batches=2)
        with plugin_warnings() as said:
            trainer.fit(model := Classifier(), labelled(32))
        return model.losses, said, plugin and list(trainer.callbacks[0].compile_report.values())

    losses, said, reports = distributed(2, partial(work, {"compile_kwargs": {"backend": "aot_eager"}}))[0]
    assert losses == pytest.approx(distributed(2, partial(work, False))[0][0], rel=1e-4)
    if stage == 3:
        assert not any(report.graphs for report in reports) and ["ZeRO" in text for text in said] == [True]
    else:
        assert [(report.graphs, report.checked, report.fallback) for report in reports] == [(1, 1, None)] and not said


def test_the_optimizer_stays_deepspeeds_own(stage):
    def work(plugin, rank, options):
        with plugin_warnings() as said:
            zero_trainer(stage, plugin=plugin).fit(model := Classifier(), labelled(32))
        return model.losses, said

    losses, said = distributed(2, partial(work, {"compile": False, "compile_optimizer": True}))[0]
    assert losses == distributed(2, partial(work, False))[0][0] and len(said) == 1


@pytest.mark.parametrize("monitor", [ModelCheckpoint, EarlyStopping])
def test_restore_best_gives_the_best_parameters(stage, monitor):
    class Overfits(Classifier):
        def on_validation_epoch_end(self):
            self.log("distance", abs(self.current_epoch - 1.0))

    def work(rank, options):
        trainer = zero_trainer(stage, monitor(monitor="distance"), plugin={"compile": False, "restore_best": True})
        trainer.fit_loop.max_epochs = 3
        with plugin_warnings() as said:
            trainer.fit(model := Overfits(), labelled(16), labelled(25))
        trainer.validate(model, labelled(25), verbose=False)
        return [scores.detach() for scores in model.seen], said

    for (_, best, last, restored), said in distributed(2, work):
        assert not torch.equal(best, last) and torch.equal(restored, best) and not said
