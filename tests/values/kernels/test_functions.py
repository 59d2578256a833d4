"""The fast functions give torchmetrics' values, dtypes, gradients, errors and warnings, and leave no trace."""

import os
import random
import sys
import threading
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torchmetrics as tm
from function_cases import FAMILIES
from lightning_utilities.core.apply_func import apply_to_collection
from support import make_trainer, module, values
from torchmetrics.functional import image, text

from lightning_compile_metrics._compat import torchmetrics_functions as compat
from lightning_compile_metrics.values.kernels.functions import FAST_FUNCTIONS

SEEDS = range(int(os.environ.get("FUNCTION_SEEDS", "1")))
FAST_CODE = {function.__code__: function.__name__ for function in FAST_FUNCTIONS}
SERVED = {
    "counts": {"with_fast_operations", "probabilities", "binary_counts", "multiclass_counts"},
    "curves": {
        "auroc",
        "auroc_of_one_class",
        "average_precision",
        "curve_counts",
    },
    "masks": {"dice_counts", "iou_counts"},
    "distances": {"surface_distance"},
    "images": {"ssim", "with_fast_operations"},
    "texts": {
        "edit_distance",
        "edit_distances",
        "common_subsequence",
        "rouge_overlap",
        "rouge_tokens",
        "bleu_counts",
        "chrf_counts",
    },
    "correlations": {"concordant_pairs", "discordant_pairs"},
    "wrappers": {"split_outputs", "resample"},
    "queries": {"score_queries"},
}


def during_a_call(work, plugin=True, **members):
    found = []
    model = module(validation_step=lambda self, batch, index: found.append(work()), **members)
    make_trainer(plugin=plugin, inference_mode=False).validate(model, values(0), verbose=False)
    return found[0]


def with_fast_results(work):
    """Also how often each fast function has returned a result, and not left its input to torchmetrics."""
    returned = Counter()

    def note(frame, event, result):
        if event == "return" and result is not None and frame.f_code in FAST_CODE:
            returned[FAST_CODE[frame.f_code]] += 1

    sys.setprofile(note)
    try:
        return work(), returned
    finally:
        sys.setprofile(None)


def outcome(function, *args):
    """The result with its gradient, the error and the warnings."""
    result = gradient = error = None
    with warnings.catch_warnings(record=True) as caught, torch.enable_grad():
        warnings.simplefilter("always")
        try:
            result = function(*args)
            if getattr(args[0], "requires_grad", False):
                parts = result if isinstance(result, tuple) else [result]
                (gradient,) = torch.autograd.grad(sum(part.mean() for part in parts) * 100, args[0])
        except Exception as raised:
            error = repr(raised)
    return (result, gradient), error, {str(warning.message) for warning in caught}


def assert_same(cases):
    expected = [outcome(*case) for case in cases]
    found = during_a_call(lambda: [outcome(*case) for case in cases])
    differences = []
    for case, (numbers, *words), (expected_numbers, *expected_words) in zip(cases, found, expected):
        try:
            assert words == expected_words
            torch.testing.assert_close(numbers, expected_numbers, equal_nan=True, rtol=1e-4, atol=2e-5)
        except AssertionError as error:
            inputs = apply_to_collection(case, torch.Tensor, lambda tensor: (tensor.dtype, tuple(tensor.shape)))
            differences.append(f"{str(inputs)[:400]}: {error}")
    assert not differences, "\n\n".join(differences[:8])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_same_outcome_as_torchmetrics(family, seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    cases = [family(draw) for _ in range(FAMILIES[family])]
    assert_same(cases)

    missing = set(SERVED[family.__name__])

    def find_served():
        for case in cases:
            if missing:
                missing.difference_update(with_fast_results(lambda case=case: outcome(*case))[1])

    during_a_call(find_served)
    assert not missing or not compat.is_tested_version()


@pytest.mark.parametrize(("scale", "offset", "data_range"), [(255, 0, 1.0), (5, 280, None), (5, 280, (275.0, 290.0))])
def test_same_ssim_of_flat_images_far_from_zero(scale, offset, data_range):
    target = torch.rand(2, 1, 4, 4).repeat_interleave(24, 2).repeat_interleave(24, 3) * scale + offset
    assert_same(
        [(partial(image.structural_similarity_index_measure, data_range=data_range), target.roll(3, 3), target)]
    )


def detections(draw):
    def objects(count):
        corners, sizes = torch.randint(4, (count, 2)) * 20.0, torch.randint(1, 9, (count, 2)) * 16.0
        masks = torch.rand(count, 6, 6) < 0.8
        return {
            "boxes": torch.cat([corners, corners + sizes], 1),
            "labels": torch.randint(3, (count,)) * 7,
            "masks": masks,
        }

    target = [objects(draw.choice([0, 1, 6])) for _ in range(draw.choice([0, 1, 5, 5]))]
    preds = [objects(draw.choice([0, 2, 20, 120])) for _ in target]
    for found, true in zip(preds, target):
        found["scores"] = torch.rand(len(found["labels"])).round(decimals=draw.choice([1, 4]))
        if draw.random() < 0.1:
            found[draw.choice(["scores", "boxes"])][::3] = draw.choice([torch.nan, torch.inf, 0.0])
        true["iscrowd"] = (torch.rand(len(true["labels"])) < 0.1).long()
    options = {
        "iou_type": draw.choice(["bbox", "bbox", "segm", ("bbox", "segm")]),
        "iou_thresholds": draw.choice([None, None, [0.3, 0.75], [0.75, 0.5]]),
        "rec_thresholds": draw.choice([None, None, [0.0, 0.5, 1.0], [0.9, 0.1]]),
        "max_detection_thresholds": draw.choice([None, None, [2, 5, 100], [1, 5, 20], [1, 100, 300], [1, 100, 100]]),
        "class_metrics": draw.random() < 0.3,
        "average": draw.choice(["macro", "micro"]),
    }
    return partial(batch_value, tm.detection.MeanAveragePrecision, **options), preds, target


def batch_value(kind, *batch, **options):
    return kind(**options)(*batch)


@pytest.mark.parametrize("seed", SEEDS)
def test_same_mean_average_precision(seed):
    for package in ("torchvision", "pycocotools", "faster_coco_eval"):
        pytest.importorskip(package)
    torch.manual_seed(seed)
    draw = random.Random(seed)
    cases = [detections(draw) for _ in range(40)]
    assert_same(cases)
    assert during_a_call(lambda: with_fast_results(lambda: [outcome(*case) for case in cases[:9]]))[1]


class OwnErrorRate(tm.text.WordErrorRate):
    def update(self, preds, target):
        super().update(preds.lower(), target.lower())


def error_rate():
    return with_fast_results(lambda: text.word_error_rate("a b c d", "a b c e").item())


def test_subclasses_wrappers_and_metrics_made_before_the_call_gain():
    own, wrapped, mrr = OwnErrorRate(), tm.MinMaxMetric(tm.text.CharErrorRate()), tm.retrieval.RetrievalMRR()

    def work():
        own.update("A b", "a c")
        wrapped.update("abcd", "abce")
        mrr.update(torch.tensor([0.9, 0.1]), torch.tensor([0, 1]), torch.tensor([7, 7]))
        return own.compute(), wrapped.compute()["raw"], mrr.compute()

    results, returned = during_a_call(lambda: with_fast_results(work), metrics=[own, wrapped, mrr])
    assert results == (0.5, 0.25, 0.5) and returned == {"edit_distance": 2, "score_queries": 1}


def test_fast_metrics_off_leaves_torchmetrics_alone():
    assert during_a_call(error_rate, plugin={"compile": False, "fast_metrics": False}) == (0.25, {})


def test_predict_gains_too():
    model = module(predict_step=lambda self, batch: error_rate())
    assert make_trainer().predict(model, values(0)) == [(0.25, {"edit_distance": 1})]


def test_the_functions_are_restored_when_the_last_of_two_threads_fails():
    def snapshot():
        functions = [compat.find(place) for places in compat.REPLACED.values() for place in places.split()]
        return [(f.__code__, f.__defaults__, f.__kwdefaults__, dict(vars(f))) for f in functions if f]

    before, started, may_end = snapshot(), threading.Event(), threading.Event()
    other = threading.Thread(target=during_a_call, args=[lambda: (started.set(), may_end.wait(60))])

    def outlast():
        may_end.set()
        other.join()
        raise KeyError(error_rate())

    other.start()
    started.wait(60)
    with pytest.raises(KeyError, match="edit_distance"):
        during_a_call(outlast)
    assert snapshot() == before and error_rate() == (0.25, {})


@pytest.mark.parametrize("data_range", [1.0, None])
def test_a_compiled_loss_gets_the_graphs_and_gradients_of_torchmetrics(data_range):
    def loss(preds, target):
        return image.structural_similarity_index_measure(preds, target, data_range=data_range)

    def compiled():
        graphs = []
        torch.compiler.reset()
        function = torch.compile(loss, backend=lambda graph, inputs: graphs.append(graph) or graph)
        numbers, error, _ = [outcome(function, preds, target) for _ in range(2)][-1]
        return numbers, error, sum("conv2d" in str(graph.graph) for graph in graphs)

    preds, target = torch.rand(2, 3, 40, 40, requires_grad=True), torch.rand(2, 3, 40, 40)
    expected, found = compiled(), during_a_call(compiled)
    assert found[1:] == expected[1:] == (None, 1)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
