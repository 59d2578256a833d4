"""A graph is "checked" only if the check could have found it wrong, and rounding gets no right graph rejected."""

import pytest
import torch
import torch.nn.functional as F
from counting import Backend, StopAt, like_plain
from lightning.pytorch.plugins import MixedPrecision
from nets import Net, program
from support import columns, labelled, make_trainer, peak_bytes, plugin_warnings
from torch import nn


def report_of(model, backend, data=None, *callbacks, plugin=None, **options):
    plugin = {"compile_kwargs": {"backend": backend}, **(plugin or {})}
    with plugin_warnings():
        (trainer := make_trainer(*callbacks, plugin=plugin, **options)).fit(model, data or labelled(4))
    return trainer.callbacks[0].compile_report["net"]


def scaling_a_gradient(shape, factor, inner=lambda graph, examples: graph):
    def backend(graph, examples):
        def spoiled(value):
            return value.detach() + factor * (value - value.detach()) if value.shape == shape else value

        run = inner(graph, examples)
        return lambda *inputs: run(*map(spoiled, inputs))

    return backend


def deep(depth, width=64):
    """Each bias before batch norm has a gradient of pure rounding error."""
    torch.manual_seed(0)
    sizes = zip([5] + [width] * depth, [width] * depth, strict=False)
    return nn.Sequential(*(part for a, b in sizes for part in (nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU())))


def nudging(graph, examples):
    """Batch norm undoes this factor, except for the rounding. So other ReLUs flip than in eager mode."""
    return lambda *inputs: graph(*(value * 1.003 if value.shape == (64, 5) else value for value in inputs))


@pytest.mark.parametrize("factor", [1, -1, 0, 2])
def test_rounding_in_bfloat16_excuses_no_wrong_gradient(factor):
    model, backend = program(deep(6)), scaling_a_gradient((64, 5), factor, nudging)
    report = report_of(model, backend, labelled(256, 256), precision="bf16-mixed")
    assert (report.checked, bool(report.fallback)) == (factor == 1, factor != 1)


def test_where_rounding_drowns_the_gradients_the_check_is_inconclusive():
    report = report_of(program(deep(30)), nudging, labelled(256, 256), precision="bf16-mixed")
    assert not report.checked and not report.fallback and "mostly rounding error" in report.unchecked[0]


def test_a_small_gradient_that_rounding_drowns_is_not_taken_for_zero():
    net = Net(lambda self, x: self.layer(x) + 1e-7 * self.branch(x)[:, :5], branch=deep(30))
    net.layer = nn.Sequential(*(nn.Linear(5, 5) for _ in range(2)))
    net.branch[1:].requires_grad_(False)
    report = report_of(program(net), scaling_a_gradient((64, 5), -1), labelled(256, 256), precision="bf16-mixed")
    assert not report.checked


@pytest.mark.parametrize("factor", [-1, 0])
def test_a_very_small_gradient_is_judged_by_its_own_size(factor):
    net = Net(lambda self, x: self.layer(x) + 1e-6 * self.branch(x).sum(1, True), branch=nn.Linear(5, 7))
    report = report_of(program(net), scaling_a_gradient((7, 5), factor), precision="bf16-mixed")
    assert "the gradient of `branch.weight`" in report.fallback


@pytest.mark.parametrize("factor", [1, -1])
@pytest.mark.parametrize("scale", [2.0**16, 2.0**40], ids=["usual scale", "overflow"])
def test_float16_gradients_are_compared_under_the_loss_scale(scale, factor):
    net = Net(lambda self, x: (self.layer(x) * 1e-4).float().mean() * 1e-4)
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
    report = report_of(program(net), scaling_a_gradient((5, 5), factor), plugins=[precision])
    assert (report.checked, bool(report.fallback)) == (factor == 1, factor != 1)


def test_masked_scores_do_not_hide_a_wrong_output():
    def backend(graph, examples):
        return lambda *inputs: [out + (out > -1) * out.detach() / 2 for out in graph(*inputs)]

    net = Net(lambda self, x: self.layer(x).masked_fill(x < 0, -1e9))
    assert "output 0 is off" in report_of(program(net, lambda self, x, i: self.net(x).max()), backend).fallback


def adapter():
    """As LoRA: until the first update, the first layer's gradient is zero."""
    net = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 5, bias=False))
    nn.init.zeros_(net[1].weight)
    return program(net, lambda self, x, index: F.mse_loss(self.net(x), x))


@pytest.mark.parametrize("factor", [1, -1])
def test_a_zero_gradient_is_inconclusive_until_a_later_step_decides(factor):
    first, later = (report_of(adapter(), scaling_a_gradient((7, 5), factor), labelled(n)) for n in (4, 12))
    assert not first.checked and "inconclusive" in first.unchecked[0] and "is zero" in first.unchecked[0]
    assert (later.checked, bool(later.fallback)) == (factor == 1, factor != 1)


def test_a_later_step_decides_outside_training_too():
    model = program(nn.Linear(5, 5, bias=False), predict_step=lambda self, batch: self.net(batch[0]))
    trainer = make_trainer(plugin={"compile_kwargs": {"backend": "aot_eager"}})
    trainer.predict(model, columns(torch.cat([torch.zeros(4, 5), torch.ones(8, 5)]), batch_size=4))
    assert trainer.callbacks[0].compile_report["net"].checked == 1


def test_a_relu_that_rounding_flips_in_one_batch_is_no_alarm():
    def rounding(graph, examples):
        return lambda *inputs: graph(*(value * (1 - 1e-5) if value.ndim == 2 else value for value in inputs))

    rows = torch.full((600, 5), 2.0)
    rows[0] = 1 + 60 * torch.finfo().eps
    net = Net(lambda self, x: (x - self.kink).relu() + 1, kink=nn.Parameter(torch.ones(5)))
    model = program(net, lambda self, x, index: 1e-3 * self.net(x).mean())
    first, later = (report_of(model, rounding, columns(rows[:n], batch_size=200)) for n in (200, 600))
    assert "inconclusive" in first.unchecked[0] and (later.checked, later.fallback) == (1, None)


def test_a_slight_difference_that_comes_back_is_never_used():
    plugin = {"compile_kwargs": {"backend": scaling_a_gradient((5, 5), 1.02)}}
    outcome = like_plain(lambda: program(Net(lambda self, x: self.layer(x))), plugin, tolerance=1e-6, compiles=False)
    assert "off by 2.0%" in outcome.said[0]


def test_auto_does_not_use_a_graph_that_it_could_not_verify():
    net, backend = Net(lambda self, x: self.layer(x) + 0 * self.idle, idle=nn.Parameter(torch.ones(5))), Backend()
    report = report_of(program(net), backend, labelled(400), StopAt(50), plugin={"compile": "auto"}, max_epochs=10**7)
    assert backend.runs == 3 and "could not be verified" in report.fallback and "`idle` is zero" in report.fallback


def test_a_graph_sees_only_real_batches():
    def backend(graph, examples):
        return lambda *inputs: [out * 1.003 for out in graph(*inputs)]

    @torch.library.custom_op("outcomes::seen", mutates_args=())
    def seen(x: torch.Tensor) -> torch.Tensor:
        batches.append(x.clone())
        return x.clone()

    seen.register_fake(torch.empty_like)
    batches, data = [], labelled(4)
    assert report_of(program(Net(lambda self, x: self.layer(seen(x)))), backend, data).fallback
    assert len(batches) > 3 and all(torch.equal(batch, data.dataset.tensors[0]) for batch in batches)


@pytest.mark.parametrize("precision", [pytest.param("32-true", marks=pytest.mark.slow), "bf16-mixed"])
def test_verification_fits_where_the_eager_step_fits_with_a_fifth_to_spare(precision):
    """The wrong gradient makes it need the run in higher precision."""

    def peak(plugin):
        trainer = make_trainer(plugin=plugin, precision=precision)
        return peak_bytes(lambda: trainer.fit(program(deep(12, 32)), labelled(2048, 2048)))

    with plugin_warnings() as said:
        ours = peak({"compile_kwargs": {"backend": scaling_a_gradient((32, 5), -1)}})
    assert "differs from eager" in said[0] and ours < 1.2 * peak(False)
