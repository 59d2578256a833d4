"""When "auto" compiles. The tests advance a clock of their own, so none waits for a job."""

import itertools
import math
import time

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from counting import Backend, classifier, classify, told
from lightning.pytorch.callbacks import EarlyStopping
from support import distributed, labelled, make_trainer, plugin_warnings
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_compile_metrics.compilation import gate

FOREVER = 10**7
PASSED = []
"""The seconds that have passed."""


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    PASSED.clear()
    ticks = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: sum(PASSED) + 1e-9 * next(ticks))


class Slow(nn.Linear):
    """Takes this long in eager mode. With two parameter tensors, 5.4 s of work are worth compiling with aot_eager."""

    def __init__(self, forward=0.1, backward=0.0, inputs=5):
        super().__init__(inputs, 4)
        self.seconds = forward, backward

    def forward(self, x):
        y = super().forward(x)
        if not torch.compiler.is_dynamo_compiling():
            PASSED.append(self.seconds[0])
            if y.requires_grad:
                y.grad_fn.register_hook(lambda *_: PASSED.append(self.seconds[1]))
        return y


class Timed(Backend):
    """Its graphs take this long if their code holds the given word."""

    def __init__(self, seconds=0.0, word=""):
        super().__init__()
        self.seconds, self.word = seconds, word

    def __call__(self, graph, inputs):
        compiled, seconds = super().__call__(graph, inputs), self.seconds * (self.word in graph.code)
        return lambda *args: PASSED.append(seconds) or compiled(*args)


class Stop(L.Callback):
    """Ends a job that was planned to be long, and notes after how many steps the first graph appeared."""

    def __init__(self, step, backend):
        self.step, self.backend, self.compiled_at = step, backend, None

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.step
        if self.backend.graphs and self.compiled_at is None:
            self.compiled_at = trainer.global_step


def deciding(*callbacks, stop=20, backend=None, plugin=None, **options):
    backend = backend or Timed()
    plugin = {"compile": "auto", "compile_kwargs": {"backend": backend}, **(plugin or {})}
    trainer = make_trainer(stop := Stop(stop, backend), *callbacks, plugin=plugin, **{"max_epochs": FOREVER, **options})
    return trainer, stop


def reports(trainer):
    return trainer.callbacks[0].compile_report


def report(trainer, name="net"):
    return reports(trainer)[name]


def test_a_short_job_is_plain_lightning_and_leaves_the_compiler_alone(monkeypatch):
    def job(plugin):
        def step(self, batch, batch_idx):
            assert "forward" not in vars(self.net)
            return classify(self, batch, batch_idx)

        net = nn.Sequential(nn.Dropout(), nn.Linear(5, 4))
        model = classifier(net=net, training_step=step, predict_step=lambda self, batch: self.net(batch[0]))
        trainer = make_trainer(plugin=plugin, max_epochs=3)
        trainer.fit(model, labelled(), labelled())
        return trainer, (model.state_dict(), trainer.predict(model, labelled(4)), torch.get_rng_state())

    monkeypatch.setattr(gate, "problem", pytest.fail)
    torch.manual_seed(0)
    with told() as lines, plugin_warnings() as said:
        trainer, ours = job({"compile": "auto"})
    torch.manual_seed(0)
    torch.testing.assert_close(ours, job(False)[1], rtol=0, atol=0)
    [line] = lines
    assert "`compile=True`" in line and report(trainer).fallback in line and not said


@pytest.mark.parametrize(
    "arguments",
    [
        {"verify": False},
        {"compile_stages": "train"},
        {"compile_kwargs": {}},
        {"regional": True, "strict_compile": True, "max_recompiles": 3, "compile_cache": "code.bin"},
        {"compile_optimizer": True},
        {"compile": "!net.0"},
        {"compile": ["!net.0", "!forward"]},
    ],
    ids=str,
)
def test_only_compile_says_when(arguments, monkeypatch):
    monkeypatch.setattr(gate, "problem", pytest.fail)
    trainer = make_trainer(plugin={"compile": "auto", **arguments})
    trainer.fit(classifier(), labelled())
    assert all("`compile=True`" in entry.fallback for name, entry in reports(trainer).items() if "net" in name)


def test_advice_names_the_variable(monkeypatch):
    monkeypatch.setenv("LIGHTNING_COMPILE_METRICS", "1")
    with told() as lines:
        make_trainer(plugin=False).fit(classifier(), labelled(4))
    assert """LIGHTNING_COMPILE_METRICS='{"compile": true}'""" in lines[0]


def test_only_if_faster_decides_for_named_modules_and_the_optimizer():
    trainer, stop = deciding(plugin={"compile": "net", "compile_optimizer": True, "only_if_faster": True}, max_epochs=1)
    trainer.fit(classifier(), labelled())
    assert stop.compiled_at is None
    assert all("only_if_faster=False" in report(trainer, name).fallback for name in ("net", "optimizer SGD"))
    trainer, stop = deciding(
        plugin={"compile": "net", "compile_optimizer": True, "only_if_faster": True}, max_epochs=10**12
    )
    trainer.fit(classifier(), labelled(8))
    assert [report(trainer, name).graphs for name in ("net", "optimizer SGD")] == [1, 1]


@pytest.mark.parametrize("plan", [{}, {"max_epochs": -1, "max_steps": FOREVER}], ids=["epochs", "steps"])
def test_a_job_that_is_planned_to_be_long_is_compiled_early(plan):
    trainer, stop = deciding(**plan)
    with told() as lines:
        trainer.fit(classifier(net=Slow()), labelled(8))
    assert stop.compiled_at == 11 and report(trainer).fallback is None and report(trainer).checked == 1
    assert report(trainer).eager_seconds == pytest.approx(0.1, rel=0.01)
    assert sum("long enough" in line for line in lines) == 1


@pytest.mark.parametrize(("steps", "graphs"), [(60, 0), (70, 1)])
def test_a_wrong_guess_costs_a_tenth_at_most(steps, graphs):
    trainer, _ = deciding(max_steps=steps)
    trainer.fit(classifier(net=Slow(forward=0.03, backward=0.07)), labelled(8))
    assert report(trainer).graphs == graphs


class Stream(IterableDataset):
    def __iter__(self):
        return itertools.repeat(next(iter(labelled(4))))


@pytest.mark.parametrize("kind", ["early stopping", "max_time", "stream", "no end"])
def test_without_a_certain_plan_the_time_spent_decides(kind):
    callbacks = [EarlyStopping("loss", patience=FOREVER)] * (kind == "early stopping")
    options = {"max_time": {"max_time": {"days": 9}}, "no end": {"max_epochs": -1}}.get(kind, {})
    trainer, stop = deciding(*callbacks, stop=26, **options)
    model = classifier(net=Slow(0.4), on_train_epoch_end=lambda self: self.log("loss", 1.0))
    trainer.fit(model, DataLoader(Stream(), None) if kind == "stream" else labelled(8))
    assert stop.compiled_at == 23


def test_waiting_for_data_does_not_count():
    def wait(self, batch, index):
        PASSED.append(10)
        return batch

    trainer, stop = deciding(max_steps=1000)
    trainer.fit(classifier(net=Slow(0.001), on_before_batch_transfer=wait), labelled(8))
    assert stop.compiled_at is None and "too little time" in report(trainer).fallback


def test_a_slow_start_does_not_count(monkeypatch):
    monkeypatch.setattr(gate, "problem", pytest.fail)
    warm_up = lambda self, batch, index: PASSED.append(9 * (self.global_step < 2))  # noqa: E731
    deciding(max_steps=1000)[0].fit(classifier(on_train_batch_start=warm_up), labelled(8))


def test_only_the_module_that_is_slower_compiled_goes_back():
    def step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.net(batch[0])), batch[1])

    trainer, _ = deciding(backend=Timed(0.2, "tanh"))
    head = nn.Sequential(Slow(inputs=4), nn.Tanh())
    with plugin_warnings() as said:
        trainer.fit(classifier(net=Slow(0.01, backward=0.3), head=head, training_step=step), labelled(8))
    net, head = report(trainer), report(trainer, "head")
    assert (net.calls, net.fallback, head.calls, head.steps_to_repay) == (10, None, 6, math.inf)
    assert "slower" in head.fallback and not said
    assert [net.eager_seconds, head.eager_seconds] == pytest.approx([0.31, 0.1], rel=0.01)


@pytest.mark.parametrize(("epochs", "graphs"), [(30, 1), (FOREVER, 3)])
def test_validation_and_a_smaller_last_batch_decide_for_themselves(epochs, graphs):
    trainer, _ = deciding(max_epochs=epochs, stop=45)
    trainer.fit(classifier(net=Slow()), labelled(18), labelled(4))
    assert report(trainer).graphs == graphs


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
@pytest.mark.parametrize(("seconds", "calls"), [(0.1, 0), (2.0, 6)])
def test_each_trainer_call_decides_for_itself(entry, seconds, calls):
    trainer, _ = deciding(stop=12)
    trainer.fit(model := classifier(net=Slow(seconds), predict_step=lambda s, batch: s.net(batch[0])), labelled(8))
    getattr(trainer, entry)(model, labelled(64))
    assert report(trainer).calls == calls


def test_a_method_that_the_steps_call_is_found():
    class Coder(nn.Sequential):
        def encode(self, x):
            return self[0](x).sin()

    trainer, _ = deciding()
    trainer.fit(classifier(net=Coder(Slow()), training_step=lambda s, b, i: s.net.encode(b[0]).sum()), labelled(40))
    assert report(trainer, "net.encode").graphs == 1


@pytest.mark.parametrize(("steps", "seconds", "calls"), [(1000, 100.0, 0), (FOREVER, 0.0, 10)])
def test_under_deterministic_no_clock_decides(steps, seconds, calls):
    trainer, _ = deciding(backend=Timed(1.0), max_steps=steps, deterministic=True)
    try:
        trainer.fit(classifier(net=Slow(seconds)), labelled(8))
    finally:
        torch.use_deterministic_algorithms(False)
    assert report(trainer).calls == calls


class Counts(Slow):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def penalized(self, batch, batch_idx):
    x = batch[0].requires_grad_()
    return torch.autograd.grad(self.net(x).square().sum(), x, create_graph=True)[0].square().mean()


@pytest.mark.parametrize(
    ("net", "step", "words"), [(Counts, classify, "`self.calls` grows"), (Slow, penalized, "second derivatives")]
)
def test_what_the_eager_steps_rule_out_is_never_compiled(net, step, words):
    trainer, stop = deciding()
    with plugin_warnings() as said:
        trainer.fit(classifier(net=net(), training_step=step), labelled(8))
    assert stop.compiled_at is None and words in report(trainer).fallback and not said


def test_the_default_compiles_a_long_job(monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda self, *args, **_: Backend()(*args))
    trainer = make_trainer(Stop(12, Backend()), plugin={"compile": "auto"}, max_epochs=FOREVER)
    trainer.fit(classifier(net=Slow()), labelled(8))
    assert report(trainer).calls == 2


def test_ranks_decide_alike_and_uneven_batches_do_not_hang():
    def work(rank, options):
        calls, options = [], {**options, "use_distributed_sampler": False}
        for slow_rank in (0, 1):
            trainer, _ = deciding(stop=12, max_steps=1000, accumulate_grad_batches=2, **options)
            # Both ranks make 13 optimizer steps.
            trainer.fit(model := classifier(net=Slow(1.0 * (rank == slow_rank))), labelled(4 * (25 + rank)))
            calls.append(report(trainer).calls)
        trainer.test(model, labelled(4 * (2 + 20 * rank)), verbose=False)
        return calls, "uneven" in report(trainer).fallback

    assert distributed(2, work) == [([4, 0], True)] * 2


def test_a_rank_that_skips_optimizer_steps_decides_with_the_others():
    def manual_step(self, batch, batch_idx):
        self.manual_backward(classify(self, batch, batch_idx))
        if batch_idx != self.global_rank + 3:
            self.optimizers().step()
        self.optimizers().zero_grad()

    def work(rank, options):
        trainer, _ = deciding(stop=12, max_steps=1000, **options)
        model = classifier(net=Slow(1.0), training_step=manual_step)
        model.automatic_optimization = False
        trainer.fit(model, labelled(200))
        return report(trainer).calls

    assert distributed(2, work) == [3, 3]  # 12 optimizer steps take 13 batches, and the first 10 are eager


def test_the_report_does_not_advise_against_an_explicit_compile():
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": Timed(0.05)}})
    with told() as lines:
        trainer.fit(classifier(), labelled(24))
    assert 0 < report(trainer).eager_seconds < 0.05 <= report(trainer).compiled_seconds
    assert "never" in lines[-1] and not any("compile=False" in line or "only_if_faster" in line for line in lines)
