"""Each new graph is compared with eager execution, without a trace and without false alarms."""

import pytest
import torch
import torch.distributed._functional_collectives as collectives
from counting import Backend, classifier, like_plain
from lightning.pytorch.strategies import DDPStrategy
from support import columns, distributed, labelled, make_trainer, module, plugin_warnings
from torch import nn


def normed(*more):
    """The gradient of a bias before batch norm is all noise."""
    return classifier(net=nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), *more, nn.Linear(8, 4)))


def faulty(spoil):
    def backend(graph, inputs):
        compiled = Backend()(graph, inputs)
        return lambda *args: spoil(compiled(*args), args)

    return {"compile_kwargs": {"backend": backend}}


def wrong_output(outputs, args):
    return [outputs[0] * 1.01]


def wrong_gradient(outputs, args):
    return [outputs[0] * 1.5 - outputs[0].detach() * 0.5]


def wrong_buffer(outputs, args):
    next(value for value in args if value.dtype == torch.int64).add_(1)
    return outputs


def failing(outputs, args):
    raise AssertionError("wrong strides")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (wrong_output, "output 0 is off by 1.0%"),
        (wrong_gradient, "the gradient of `0.weight` is off by 50.0%"),
        (wrong_buffer, "the new value of `1.num_batches_tracked`"),
        (failing, "wrong strides"),
    ],
)
def test_a_graph_that_differs_is_not_used(spoil, words):
    outcome = like_plain(normed, faulty(spoil), tolerance=1e-6, compiles=False)
    assert len(outcome.said) == 1 and words in outcome.said[0] and "'net'" in outcome.said[0]
    assert words in outcome.report["net"].fallback and not outcome.report["net"].checked


def test_strict_compile_raises_and_verify_off_trusts():
    with pytest.raises(RuntimeError, match="differs from eager"):
        make_trainer(plugin={**faulty(wrong_output), "strict_compile": True}).fit(normed(), labelled(4))
    (trainer := make_trainer(plugin={**faulty(wrong_output), "verify": False})).fit(normed(), labelled(4))
    report = trainer.callbacks[0].compile_report["net"]
    assert (report.fallback, report.checked, report.unchecked) == (None, 0, ["`verify` is off"])


def test_a_wrong_graph_for_validation_leaves_training_compiled():
    def spoil(outputs, args):
        return outputs if torch.is_grad_enabled() else wrong_output(outputs, args)

    outcome = like_plain(normed, faulty(spoil), validates=True)
    assert len(outcome.said) == 1 and outcome.report["net"].checked == 1


def test_a_wrong_optimizer_graph_is_not_used():
    def spoil(outputs, args):
        next(value for value in args if isinstance(value, nn.Parameter)).mul_(0.9)
        return outputs

    def make():
        return classifier(configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), lr=0.1, fused=False))

    outcome = like_plain(make, {**faulty(spoil), "compile": False, "compile_optimizer": True}, compiles=False)
    assert len(outcome.said) == 1 and "optimizer SGD" in outcome.said[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.1), ("64-true", 1e-9)])
def test_inductors_rounding_is_no_alarm(precision, tolerance):
    outcome = like_plain(normed, inductor=True, precision=precision, tolerance=tolerance, max_epochs=1)
    assert not outcome.said and outcome.report["net"].checked == 1


@pytest.mark.parametrize("spoil", [wrong_output, wrong_gradient])
def test_a_wrong_graph_with_dropout_is_not_used(spoil):
    assert len(like_plain(lambda: normed(nn.Dropout()), faulty(spoil), compiles=False).said) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fallback_random", [True, False])
def test_dropout_is_verified_unless_inductor_draws_its_own_numbers(fallback_random):
    """The convolution's bias has a gradient of pure noise, and inductor would choose its own memory layout."""
    net = nn.Sequential(nn.Conv2d(3, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Dropout())
    model = module(net=net, training_step=lambda self, batch, index: self.net(batch[0]).mean((2, 3)).square().sum())
    trainer = make_trainer(plugin={"compile_kwargs": {"options": {"fallback_random": fallback_random}}})
    trainer.fit(model, columns(torch.rand(32, 3, 24, 24) * torch.rand(32, 3, 1, 1), batch_size=16))
    report = trainer.callbacks[0].compile_report["net"]
    assert (report.fallback, report.checked, len(report.unchecked)) == (None, fallback_random, not fallback_random)


@pytest.mark.parametrize("is_right", [True, False])
def test_one_wrong_row_of_a_large_output_is_seen(is_right):
    class Scatter(nn.Linear):
        def forward(self, x):
            return nn.functional.pad(super().forward(x), (0, 0, 50_001, 50_000))

    def spoil(outputs, args):
        return outputs if is_right else [outputs[0].index_fill(0, torch.tensor(50_002), 0)]

    def make():
        return module(net=Scatter(5, 4), training_step=lambda self, batch, index: self.net(batch[0]).square().sum())

    like_plain(make, faulty(spoil), compiles=is_right, max_epochs=1)


def test_an_autograd_node_that_is_not_recognized_leads_to_eager():
    def step(self, batch, batch_idx):
        return self.net(batch[0])[0].square().mean()

    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x) for head in self]

    def backend(graph, inputs):
        def run(*args):
            outputs = compiled(*args)
            if hasattr(function := outputs[0].grad_fn._forward_cls, "_aot_id"):
                del function._aot_id
            return outputs

        compiled = Backend()(graph, inputs)
        return run

    def make():
        return module(net=Heads([normed(nn.Dropout()).net, nn.Linear(5, 2)]), training_step=step)

    (text,) = like_plain(make, {"compile_kwargs": {"backend": backend}}, compiles=False).said
    assert "unknown autograd node" in text


def test_the_check_steps_aside_when_memory_runs_out():
    def spoil(outputs, args):
        if not runs:
            runs.append(1)
            raise torch.OutOfMemoryError
        return outputs

    runs = []
    outcome = like_plain(normed, faulty(spoil))
    assert not outcome.said and outcome.report["net"].unchecked == ["memory was short"]


def test_a_graph_with_a_collective_is_not_run_twice():
    class Shared(nn.Linear):
        def forward(self, x):
            return super().forward(collectives.all_reduce(x, "sum", torch.distributed.group.WORLD) + 0)

    def work(rank, options):
        outcome = like_plain(lambda: classifier(net=Shared(5, 4)), {"verify": rank == 0}, **options)
        return set(outcome.report["net"].unchecked), outcome.backend.runs

    assert distributed(2, work) == [({"it communicates with other ranks"}, 4)] * 2


class Residual(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x.relu_())
        hidden += x
        return hidden


def test_a_model_with_in_place_operations_that_ddp_splits_into_buckets():
    def work(rank, options):
        def make():
            torch.manual_seed(0)
            return classifier(
                net=nn.Sequential(nn.Linear(5, 600), Residual(600, 600), Residual(600, 600), nn.ReLU(True))
            )

        trainer = make_trainer(
            plugin={"compile_kwargs": {"backend": "aot_eager"}}, **{**options, "strategy": DDPStrategy(bucket_cap_mb=1)}
        )
        with plugin_warnings() as said:
            trainer.fit(ours := make(), labelled(16))
        make_trainer(plugin=False, **options).fit(plain := make(), labelled(16))
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())
        report = trainer.callbacks[0].compile_report["net"]
        return said, report.checked == report.graphs > 1, report.graph_breaks

    assert distributed(2, work) == [([], True, [])] * 2
