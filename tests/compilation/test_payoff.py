"""When "auto" compiles. The tests advance a clock of their own, so none waits for a job."""

import itertools
import math
import time

import lightning as L
import pytest
import torch
from counting import Backend, classifier, classify, told
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from support import WEIGHTS_ONLY, distributed, labelled, make_trainer, plugin_warnings
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_compile_metrics.compilation import gate
from lightning_compile_metrics.compilation.graph import memory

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


def test_only_if_faster_decides_for_named_modules_and_the_optimizer():
    def model():
        return classifier(configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), fused=False))

    plugin = {"compile": "net", "compile_optimizer": True, "only_if_faster": True}
    trainer, stop = deciding(plugin=plugin, max_epochs=1)
    trainer.fit(model(), labelled())
    assert stop.compiled_at is None
    assert all("only_if_faster=False" in report(trainer, name).fallback for name in ("net", "optimizer SGD"))
    trainer, stop = deciding(plugin=plugin, max_epochs=10**15)
    trainer.fit(model(), labelled(8))
    assert [report(trainer, name).graphs for name in ("net", "optimizer SGD")] == [1, 1]


@pytest.mark.parametrize("arguments", [{}, {"compile_stages": "test"}, {"compile_kwargs": {"disable": True}}], ids=str)
def test_the_fused_step_does_not_depend_on_compiling(arguments):
    trainer = make_trainer(plugin={"compile": "auto", "compile_optimizer": True, **arguments})
    with told() as lines:
        trainer.fit(classifier(), labelled(8))
    assert "fused" in report(trainer, "optimizer SGD").fallback
    assert "compile_kwargs" in arguments or lines[0].startswith("'net' ran eagerly")


@pytest.mark.parametrize("plan", [{}, {"max_epochs": -1, "max_steps": FOREVER}], ids=["epochs", "steps"])
def test_a_job_that_is_planned_to_be_long_is_compiled_early(plan):
    trainer, stop = deciding(**plan)
    with told() as lines:
        trainer.fit(classifier(net=Slow()), labelled(8))
    assert stop.compiled_at == 11 and report(trainer).fallback is None and report(trainer).checked == 1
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
    trainer, stop = deciding(*callbacks, stop=27, **options)
    model = classifier(net=Slow(0.4), on_train_epoch_end=lambda self: self.log("loss", 1.0))
    trainer.fit(model, DataLoader(Stream(), None) if kind == "stream" else labelled(8))
    assert stop.compiled_at == 26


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


@pytest.mark.parametrize(("seconds", "is_faster"), [(0.09, True), (0.11, False)])
def test_a_stage_that_is_slower_compiled_goes_back(seconds, is_faster):
    """The steps that verify take three times as long, and do not count."""
    trainer, _ = deciding(backend=Timed(seconds), stop=50)
    with plugin_warnings() as said:
        trainer.fit(classifier(net=Slow()), labelled(36))
    found = report(trainer)
    assert [found.eager_seconds, found.compiled_seconds] == pytest.approx([0.1, seconds], rel=0.01) and not said
    if is_faster:
        assert found.fallback is None and found.steps > 30 and found.steps_to_repay < math.inf
    else:
        assert "slower" in found.fallback and found.steps < 20 and found.steps_to_repay == math.inf


@pytest.mark.parametrize("order", ["rising", "shuffled"])
def test_batches_of_varying_length_do_not_send_a_faster_model_back(order):
    def step(self, batch, batch_idx):
        PASSED.append(len(batch) / 100)
        return self.net(batch).square().mean()

    lengths = range(2, 92) if order == "rising" else [40 + 37 * step % 41 for step in range(90)]
    trainer, stop = deciding(backend=Timed(0.05), stop=89)
    trainer.fit(classifier(net=Slow(), training_step=step), DataLoader([torch.ones(n, 5) for n in lengths], None))
    assert report(trainer).fallback is None and stop.backend.graphs == 1  # the eager steps have shown what varies


@pytest.mark.parametrize(("epochs", "graphs"), [(12, 1), (FOREVER, 2)])
def test_validation_decides_for_itself_and_a_last_batch_takes_no_graph(epochs, graphs):
    trainer, _ = deciding(max_epochs=epochs, stop=120)
    trainer.fit(classifier(net=Slow()), labelled(38), labelled(4))
    assert report(trainer).graphs == graphs


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
@pytest.mark.parametrize(("seconds", "compiles"), [(0.1, False), (2.0, True)])
def test_each_trainer_call_decides_for_itself(entry, seconds, compiles):
    trainer, _ = deciding(stop=12)
    trainer.fit(model := classifier(net=Slow(seconds), predict_step=lambda s, batch: s.net(batch[0])), labelled(8))
    getattr(trainer, entry)(model, labelled(64))
    assert bool(report(trainer).calls) == compiles


class Coder(nn.Sequential):
    def encode(self, x):
        return self[0](x).sin()


def coder():
    torch.manual_seed(0)
    return classifier(
        net=Coder(nn.Sequential(Slow())), training_step=lambda self, batch, index: self.net.encode(batch[0]).sum()
    )


def test_an_inner_module_that_the_steps_call_is_found():
    trainer, _ = deciding()
    trainer.fit(coder(), labelled(40))
    assert report(trainer, "net.0").graphs == 1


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


def test_a_module_that_counts_its_calls_goes_back_at_its_second_graph():
    trainer, stop = deciding()
    with plugin_warnings() as said:
        trainer.fit(classifier(net=Counts()), labelled(8))
    assert stop.backend.graphs == 2 and "self.calls" in report(trainer).fallback and len(said) == 1


class Rounding(Backend):
    """Its results are off in the last digits, as generated code's are."""

    def __call__(self, graph, inputs):
        output = graph.graph.output_node()
        with graph.graph.inserting_before(output):
            output.args = ([graph.graph.call_function(torch.mul, (x, 1 + 2**-18)) for x in output.args[0]],)
        graph.recompile()
        return super().__call__(graph, inputs)


class Looping(nn.ModuleList):
    def forward(self, x):
        for block in self:
            torch._dynamo.graph_break()
            x = block(x)
        return x


def looping():
    torch.manual_seed(0)
    return classifier(net=Looping(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)))


@pytest.mark.parametrize(
    ("make", "name", "choice", "steps"),
    [(coder, "net.0", "auto", (2, 6, 12)), (coder, "net.0", True, (6,)), (looping, "net.*", True, (6,))],
)
def test_a_deterministic_run_resumes_with_the_same_bits(make, name, choice, steps):
    def weights(ckpt_path=None):
        saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, enable_version_counter=False)
        trainer, _ = deciding(saver, stop=16, backend=Rounding(), plugin={"compile": choice}, deterministic=True)
        trainer.fit(model := make(), labelled(8), ckpt_path=ckpt_path, **WEIGHTS_ONLY)
        assert report(trainer, name).checked
        return model.state_dict()

    try:
        expected = weights()
        for step in steps:
            torch.testing.assert_close(weights(f"saved/step={step}.ckpt"), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_resumed_run_does_not_try_again_what_was_slower_unless_it_insists():
    trainer, _ = deciding(backend=Timed(0.2), stop=45)
    trainer.fit(classifier(net=Slow()), labelled(36))
    trainer.save_checkpoint(path := "after_fit.ckpt")
    for choice, graphs in (("auto", 0), (True, 1)):
        trainer, stop = deciding(stop=60, plugin={"compile": choice})
        trainer.fit(classifier(net=Slow()), labelled(36), ckpt_path=path)
        assert stop.backend.graphs == graphs and ("slower" in str(report(trainer).fallback)) == (not graphs)


@pytest.mark.parametrize(
    ("earlier", "peak", "accumulation", "compiles"),
    [(0, 800, 1, True), (0, 900, 1, False), (0, 800, 2, False), (990, 0, 1, True)],
    ids=["a fifth to spare", "a tenth", "no room for the 96 bytes of gradients", "the peak of an earlier job"],
)
def test_a_device_that_is_too_full_stays_eager(earlier, peak, accumulation, compiles, monkeypatch):
    """The CPU stands in for a device of 1,000 bytes, of which 100 are taken between steps."""
    monkeypatch.setattr(torch.cpu, "memory_allocated", lambda device: 100, raising=False)
    monkeypatch.setattr(torch.cpu, "max_memory_allocated", lambda _: max(earlier, peak * bool(PASSED)), raising=False)
    trainer, stop = deciding(stop=12, accumulate_grad_batches=accumulation)
    free_on = memory.free_on
    monkeypatch.setattr(memory, "free_on", lambda device: free_on(device) if stop.backend.graphs else 900)
    trainer.fit(classifier(net=Slow()), labelled(8))
    assert bool(stop.backend.graphs) == compiles and (compiles or "memory" in report(trainer).fallback)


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

    assert distributed(2, work) == [([3, 0], True)] * 2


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


class Shard(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return itertools.repeat(next(iter(labelled(4))), self.batches)


def test_ranks_whose_epochs_differ_in_length_decide_together_and_a_static_graph_stays_eager():
    def work(rank, options):
        found = []
        for strategy in (DDPStrategy(), DDPStrategy(static_graph=True)):
            trainer, stop = deciding(max_epochs=-1, max_steps=30, stop=30, **{**options, "strategy": strategy})
            trainer.fit(classifier(net=Slow(9.0)), DataLoader(Shard(3 + 4 * rank), None))
            found.append((stop.compiled_at, "static_graph" in str(report(trainer).fallback)))
        return found

    assert distributed(2, work) == [[(11, False), (None, True)]] * 2


def test_compile_true_times_its_steps_and_does_not_advise_against_itself():
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": Timed(0.05)}})
    with told() as lines:
        trainer.fit(classifier(), labelled(32))
    assert report(trainer).compiled_seconds == pytest.approx(0.05, rel=0.01) and report(trainer).eager_seconds is None
    assert "50.00" in lines[-1] and not any("compile=False" in line or "only_if_faster" in line for line in lines)
