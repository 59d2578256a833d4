"""Perplexity on any device's code path needs little memory, and exact areas need less than in torchmetrics."""

import tracemalloc
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, roc_auc_score
from torchmetrics import classification as C
from torchmetrics.text import Perplexity

from lightning_compile_metrics._patch import Patches
from lightning_compile_metrics.values.kernels import speed_up_functions
from lightning_compile_metrics.values.kernels.aggregation import perplexity
from lightning_compile_metrics.values.kernels.batch import Batch


@pytest.fixture(params=["cpu", "accelerator"])
def _either_path(request, monkeypatch):
    """The kernels tell the devices apart by `is_cpu` alone."""
    if request.param == "accelerator":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)


def with_peak_bytes(work):
    """The sum of torch's peak and NumPy's."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        tracemalloc.start()
        result, (_, by_numpy) = work(), tracemalloc.get_traced_memory()
        tracemalloc.stop()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return result, by_numpy + max(accumulate(event.nbytes() for event in events))


def mean_loss(logits, target):
    delta = perplexity(Perplexity(ignore_index=-100), Batch(), logits, target)
    return delta["total_log_probs"] / delta["count"]


@pytest.mark.usefixtures("_either_path")
@pytest.mark.parametrize(("shape", "needs_gradient"), [((2, 301), False), ((200, 4), False), ((2, 301), True)])
def test_perplexity_of_shifted_half_precision_logits(shape, needs_gradient):
    leaf = torch.randn(*shape, 8000, dtype=torch.bfloat16, requires_grad=needs_gradient)
    logits, target = leaf[:, :-1], torch.randint(8000, shape)[:, 1:]
    target[:, 0] = -100
    loss, peak = with_peak_bytes(lambda: mean_loss(logits, target))
    expected = F.cross_entropy(logits.flatten(0, 1).double(), target.flatten())
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    assert peak < 0.3 * logits.nbytes
    if needs_gradient:
        torch.testing.assert_close(
            torch.autograd.grad(loss, leaf), torch.autograd.grad(expected, leaf), atol=0, rtol=0.01
        )


def test_an_ignored_token_without_a_chance_gets_no_gradient():
    logits = torch.tensor([[[-200.0, 0.0], [0.0, 0.0]]], requires_grad=True)
    mean_loss(logits, torch.tensor([[-100, 1]])).backward()
    assert logits.grad.tolist() == [[[0, 0], [0.5, -0.5]]]


def test_perplexity_reads_nothing_from_the_device():
    logits = torch.empty(4, 512, 50_000, dtype=torch.bfloat16, device="meta")  # which has no values to read
    assert mean_loss(logits, torch.empty(4, 512, dtype=torch.int64, device="meta")).dtype == torch.float32


@pytest.mark.parametrize(("name", "oracle"), [("AUROC", roc_auc_score), ("AveragePrecision", average_precision_score)])
@pytest.mark.parametrize(
    ("task", "dtype", "batch_size"),
    [("Multiclass", torch.float32, 700), ("Multilabel", torch.float16, 10_000), ("Binary", torch.float32, 70_000)],
)
def test_exact_areas(name, oracle, task, dtype, batch_size):
    classes = 1 if task == "Binary" else 40
    labels = torch.randint(classes, (200_000 if task == "Binary" else 10_000,))
    flags = F.one_hot(labels) if task == "Multiclass" else torch.randint(2, (len(labels), classes)).squeeze()
    scores = (torch.randn(flags.shape) + flags).round(decimals=4).sigmoid().to(dtype)
    target = labels if task == "Multiclass" else flags
    metric = getattr(C, task + name)(**({} if task == "Binary" else {"average": None}), **_size(task, classes))
    metric.preds, metric.target = list(scores.split(batch_size)), list(target.split(batch_size))
    before = scores.clone()

    with Patches() as patches:
        speed_up_functions(patches)
        found, peak = with_peak_bytes(lambda: type(metric).compute(metric))
    assert peak < with_peak_bytes(lambda: type(metric).compute(metric))[1] and torch.equal(scores, before)
    flags, scores = flags.reshape(-1, classes), scores.float().reshape(-1, classes)
    for index in {0, classes // 2, classes - 1}:
        assert found.reshape(-1)[index].item() == pytest.approx(oracle(flags[:, index], scores[:, index]), rel=1e-6)


def _size(task, classes):
    return {"Binary": {}, "Multiclass": {"num_classes": classes}, "Multilabel": {"num_labels": classes}}[task]
