"""A compiled optimizer has one graph under any scheduler of `lr` and `betas`, and is otherwise the eager one."""

import sys
from functools import partial, wraps

import pytest
import torch
from counting import classifier, compiling, like_plain
from lightning.pytorch.callbacks import Callback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from support import labelled, make_trainer, module, peak_bytes, plugin_warnings, values
from torch import nn, optim
from torch.optim import lr_scheduler as schedule

AdamW, SGD = partial(optim.AdamW, fused=False), partial(optim.SGD, fused=False)
OPTIMIZERS = {
    "AdamW": AdamW,
    "Adam": partial(optim.Adam, amsgrad=True, weight_decay=0.01, foreach=True, maximize=True, fused=False),
    "SGD": partial(SGD, momentum=0.9, nesterov=True, weight_decay=0.01),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, weight_decay=0.01),
    "SGD plain": SGD,
    "Adagrad": partial(optim.Adagrad, fused=False),
    **{name: getattr(optim, name) for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "Rprop")},
}
SCHEDULERS = {
    "OneCycle": lambda o: schedule.OneCycleLR(o, 0.05, total_steps=40),
    "Cyclic": lambda o: schedule.CyclicLR(o, 0.001, 0.05, 3),
    "Cosine": lambda o: schedule.CosineAnnealingLR(o, 10),
    "Restarts": lambda o: schedule.CosineAnnealingWarmRestarts(o, 4),
    "Lambda": lambda o: schedule.LambdaLR(o, lambda step: step / 10),
    "Multiplicative": lambda o: schedule.MultiplicativeLR(o, lambda step: 0.9),
    "Polynomial": lambda o: schedule.PolynomialLR(o, 20),
    "Sequential": lambda o: schedule.SequentialLR(o, [schedule.LinearLR(o), schedule.ExponentialLR(o, 0.9)], [3]),
    "Chained": lambda o: schedule.ChainedScheduler(
        [schedule.ConstantLR(o), schedule.StepLR(o, 2), schedule.MultiStepLR(o, [5])]
    ),
    "Plateau": lambda o: schedule.ReduceLROnPlateau(o, "max", 0.5, patience=0),
}
PAIRS = [
    *[(optimizer, "OneCycle") for optimizer in ("Adam", "Adamax", "NAdam", "RAdam")],
    *[(optimizer, "Cosine") for optimizer in ("SGD plain", "Adadelta", "Adagrad", "ASGD", "Rprop")],
    *[(list(OPTIMIZERS)[index % 4], scheduler) for index, scheduler in enumerate(list(SCHEDULERS)[1:])],
]
OPTIMIZER_ONLY = {"compile": False, "compile_optimizer": True}


def model_with(optimizer, scheduler):
    def configure(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[2].parameters(), "lr": 0.02}]
        made = OPTIMIZERS[optimizer](groups, lr=0.01)
        return [made], [{"scheduler": SCHEDULERS[scheduler](made), "interval": "step", "monitor": "one"}]

    return classifier(configure_optimizers=configure, on_train_batch_start=lambda self, *args: self.log("one", 1.0))


def outcome(trainer, model, **options):
    trainer.fit(model, labelled(24), **options)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)["optimizer_states"][0]
    return (model.state_dict(), saved["state"]), (trainer.logger.rows, saved["param_groups"])


def watchers():
    return LearningRateMonitor(log_momentum=True), ModelCheckpoint()


def assert_like_eager(optimizer, scheduler, trainer, **options):
    eager = outcome(make_trainer(*watchers(), plugin=False, **options), model_with(optimizer, scheduler))
    with plugin_warnings() as said:
        compiled = outcome(trainer, model_with(optimizer, scheduler))
    torch.testing.assert_close(compiled[0], eager[0], atol=2e-5, rtol=1e-4)
    assert compiled[1] == eager[1] and not said


@pytest.mark.parametrize(("optimizer", "scheduler"), PAIRS)
def test_one_graph_and_eager_results(optimizer, scheduler):
    options = {"max_epochs": 4, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trainer, backend, _ = compiling(*watchers(), plugin=OPTIMIZER_ONLY, **options)
    assert_like_eager(optimizer, scheduler, trainer, **options)
    assert backend.graphs == 1 and backend.real_runs >= 11


@pytest.mark.parametrize("optimizer", ["Adamax", "NAdam", "Adadelta"])
def test_where_foreach_is_the_default_as_on_a_gpu(optimizer, monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    trainer, backend, callback = compiling(*watchers(), plugin=OPTIMIZER_ONLY)
    assert_like_eager(optimizer, "Cosine", trainer)
    assert backend.graphs == 1 and not callback.compile_report[f"optimizer {optimizer}"].graph_breaks


@pytest.mark.parametrize(("name", "start", "graphs"), [("momentum", 0, 0), ("weight_decay", 3, 1)])
def test_any_other_scheduled_value_falls_back_without_a_recompile(name, start, graphs):
    class Schedules(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step > start:
                trainer.optimizers[0].param_groups[0][name] = 0.1 * trainer.global_step

    def make():
        return classifier(configure_optimizers=lambda self: OPTIMIZERS["SGD"](self.parameters(), lr=0.1))

    outcome = like_plain(make, OPTIMIZER_ONLY, callbacks=lambda: [Schedules()], compiles=bool(graphs))
    assert outcome.backend.graphs == graphs and [f"`{name}` changes" in text for text in outcome.said] == [True]


def test_adamw_with_one_cycle_on_inductor():
    plugin = {**OPTIMIZER_ONLY, "compile_kwargs": {"backend": "inductor"}, "strict_compile": True}
    trainer = make_trainer(*watchers(), plugin=plugin, max_epochs=3)
    assert_like_eager("AdamW", "OneCycle", trainer, max_epochs=3)
    assert trainer.callbacks[0].compile_report["optimizer AdamW"].graphs == 1


def test_a_wrapper_around_the_classs_step_runs(monkeypatch):
    optim.SGD([torch.ones(1)])  # the first instance makes torch put its own wrapper on the class
    stock = optim.SGD.step

    @wraps(stock)
    def step_and_clamp(self, closure=None):
        loss = stock(self, closure)
        self.param_groups[0]["params"][0].data.clamp_(-0.1, 0.1)
        return loss

    monkeypatch.setattr(optim.SGD, "step", step_and_clamp)
    assert ["replaced its `step`" in text for text in like_plain(classifier, OPTIMIZER_ONLY, compiles=False).said] == [
        True
    ]


def test_muon():
    def make():
        torch.manual_seed(0)
        return classifier(
            net=nn.Linear(5, 4, bias=False), configure_optimizers=lambda self: optim.Muon(self.parameters())
        )

    make_trainer(plugin=False).fit(eager := make(), labelled(24))
    trainer, backend, _ = compiling(plugin=OPTIMIZER_ONLY)
    trainer.fit(compiled := make(), labelled(24))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-3, rtol=0)  # it works in bfloat16
    assert (backend.graphs, backend.real_runs) == (1, 5)


def test_grad_scaler():
    def scaled():
        return {"max_epochs": 2, "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**17))}

    trainer, backend, _ = compiling(*watchers(), plugin=OPTIMIZER_ONLY, **scaled())
    assert_like_eager("SGD", "Cosine", trainer, **scaled())
    assert backend.graphs == 1 and backend.real_runs >= 8


@pytest.mark.parametrize("compiled_first", [True, False])
def test_resume_in_both_directions(compiled_first):
    def trainer(compiled, epochs):
        options = {"max_epochs": epochs}
        return (
            compiling(*watchers(), plugin=OPTIMIZER_ONLY, **options)[0]
            if compiled
            else make_trainer(*watchers(), plugin=False, **options)
        )

    whole = outcome(trainer(False, 2), model_with("AdamW", "OneCycle"))
    outcome(first := trainer(compiled_first, 1), model_with("AdamW", "OneCycle"))
    path = first.checkpoint_callback.best_model_path
    resumed = outcome(trainer(not compiled_first, 2), model_with("AdamW", "OneCycle"), ckpt_path=path)
    torch.testing.assert_close(resumed[0], whole[0], atol=2e-5, rtol=1e-4)


def test_step_hooks_run_once_and_layers_may_be_unfrozen():
    def configure(self):
        self.net[0].requires_grad_(False)
        optimizer = AdamW(self.parameters())
        optimizer.register_step_post_hook(lambda own, *args: rates.append(own.param_groups[0]["lr"]))
        return optimizer

    weights = []
    for trainer in (make_trainer(max_epochs=2), compiling(plugin=OPTIMIZER_ONLY, max_epochs=2)[0]):
        rates, model = (
            [],
            classifier(configure_optimizers=configure, on_train_epoch_end=lambda self: self.requires_grad_()),
        )
        trainer.fit(model, labelled(12))
        weights.append(model.state_dict())
        assert rates == [0.001] * 6
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (optim.LBFGS, "can be compiled"),
        (type("Mine", (optim.SGD,), {}), "not one of torch's"),
        (SGD, "sparse"),
        (optim.Adafactor, "can be compiled"),
        (partial(optim.AdamW, fused=True), None),
    ],
)
def test_others_run_eagerly_with_one_line(make, words):
    def step(self, batch, batch_idx):
        return self.net(batch.long()).square().sum()

    model = module(
        net=nn.Embedding(3, 2, sparse=words == "sparse"),
        training_step=step,
        configure_optimizers=lambda self: make(self.parameters()),
    )
    before = model.net.weight.clone()
    trainer, backend, _ = compiling(plugin=OPTIMIZER_ONLY)
    with plugin_warnings() as said:
        trainer.fit(model, values(0, 1, 2))
    assert backend.graphs == 0 and not torch.equal(before, model.net.weight)
    assert [words in text for text in said] == ([True] if words else [])


@pytest.mark.parametrize(("layers", "most"), [(0, 1.2), (8, 1.6)], ids=["one dominant parameter", "many large ones"])
def test_verifying_it_does_not_multiply_the_memory(layers, most):
    def make():
        hidden = (nn.Linear(520, 520) for _ in range(layers))
        return module(
            net=nn.Sequential(nn.Embedding(520, 520), *hidden, nn.Linear(520, 1)),
            training_step=lambda self, batch, batch_idx: self.net(batch[1]).square().mean(),
            configure_optimizers=lambda self: optim.RMSprop(self.parameters(), lr=1e-4),
        )

    def peak(plugin):
        return peak_bytes(lambda: make_trainer(plugin=plugin).fit(make(), labelled(12)))

    like_plain(make, {**OPTIMIZER_ONLY, "max_recompiles": 0})
    assert peak({**OPTIMIZER_ONLY, "compile_kwargs": {"backend": "aot_eager"}}) < most * peak(False)
