"""Kernels give torchmetrics' answers, refuse what it refuses, and never wait for the device."""

import copy
import math
import pickle
import random
import warnings

import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import average_precision_score, roc_auc_score
from support import make_trainer, module, values
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import classification as C
from torchmetrics.text import Perplexity

from lightning_compile_metrics.values.kernels import update_kernel
from lightning_compile_metrics.values.kernels.raw_scores import is_ranked

pytestmark = pytest.mark.usefixtures("alternating_base")
COUNTS = ["Accuracy", "F1Score", "Precision", "Recall", "Specificity", "StatScores", "HammingDistance"]
MATRICES = ["ConfusionMatrix", "JaccardIndex", "MatthewsCorrCoef"]
CURVES = ["AUROC", "AveragePrecision", "ROC", "PrecisionRecallCurve"]


def classification_case(draw):
    task, name = draw.choice(["Binary", "Multiclass", "Multilabel"]), draw.choice(COUNTS + MATRICES + CURVES * 2)
    classes, extra = draw.choice([2, 3, 7]), draw.choice([(), (), (3,), (2, 2)])
    ignore_index = draw.choice([None, None, -1, 0, 255])
    options = {"ignore_index": ignore_index}
    if task != "Binary":
        options["num_classes" if task == "Multiclass" else "num_labels"] = classes
        if name in COUNTS or name in CURVES[:2]:
            averages = ["macro", "weighted", None, "micro"]
            options["average"] = draw.choice(averages[:3] if task == "Multiclass" and name in CURVES else averages)
    if name in CURVES:
        options["thresholds"] = draw.choice([None, None, 5, [0.2, 0.5, 0.9], [0.9, 0.1]])
    elif task != "Multiclass":
        options["threshold"] = draw.choice([0.5, 0.25])
    elif name in COUNTS:
        options["top_k"] = draw.choice([1, 2])
    dtype = draw.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
    style = draw.choice(["logits", "probabilities", "ties", "nan", "labels"])
    if style == "labels" and (name in CURVES or options.get("top_k", 1) > 1):
        style = "ties"
    if style == "nan" and name in CURVES and options["thresholds"] is None:
        style = "logits"  # the order of NaN scores in torchmetrics' sort is arbitrary
    used_classes = draw.choice([classes, classes - 1]) if task == "Multiclass" else draw.choice([2, 2, 2, 1])
    labels_dtype = draw.choice([torch.int64, torch.int64, torch.int64, torch.float32])

    def batch(size):
        target = torch.randint(used_classes, (size, *[classes] * (task == "Multilabel"), *extra))
        if style == "labels":
            preds = torch.randint_like(target, classes if task == "Multiclass" else 2)
        else:
            preds = torch.rand(size, *[classes] * (task != "Binary"), *extra)
            preds = {"logits": preds * 8 - 4, "ties": (preds * 4).round() / 4}.get(style, preds).to(dtype)
            if style == "nan":
                preds.view(-1)[::5] = math.nan
        if ignore_index is not None:
            target.view(-1)[1::4] = ignore_index
        return preds, target.to(labels_dtype)

    return lambda: getattr(C, task + name)(**options), [batch(size) for size in (draw.choice([1, 9]), 300, 4)]


def other_case(draw):
    kind = draw.choice(["aggregate", "weighted", "error", "perplexity"])
    shapes = [(size, *draw.choice([(), (3,)])) for size in (1, 6, 5)]
    if kind == "perplexity":
        ignore_index = draw.choice([None, 1])
        return lambda: Perplexity(ignore_index), [(torch.randn(n, 4, 9), torch.randint(9, (n, 4))) for n in (2, 5)]
    if kind == "error":
        cls, outputs = draw.choice([tm.MeanSquaredError, tm.MeanAbsoluteError]), draw.choice([1, 3])
        return lambda: cls(num_outputs=outputs), [(torch.randn(n, 3), torch.randn(n, 3)) for n in (1, 6)]
    strategy = draw.choice(["warn", "ignore", "disable", 0.5])
    batches = [torch.randn(shape) for shape in shapes]
    batches[1].view(-1)[0] = draw.choice([math.nan, math.inf, 0.0])
    if kind == "weighted":
        return lambda: tm.MeanMetric(strategy), [(b, draw.choice([2.0, torch.rand_like(b)])) for b in batches]
    cls = draw.choice([tm.MeanMetric, tm.SumMetric, tm.MaxMetric, tm.MinMetric])
    return lambda: cls(strategy), [(batch,) for batch in (*batches, 2.5)]


def feed(metric, batches, by_forward):
    steps = [(metric if by_forward else metric.update)(*[copied(part) for part in batch]) for batch in batches]
    state = {name: torch.cat(v) if isinstance(v, list) else v.clone() for name, v in metric.metric_state.items()}
    return steps, state, metric.compute()


def copied(value):
    return value.clone() if isinstance(value, torch.Tensor) else value


def widened(scores):
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def within_a_run(metrics, work):
    model = module(metrics=metrics, validation_step=lambda self, batch, index: work())
    make_trainer(inference_mode=False).validate(model, values(0), verbose=False)


@pytest.mark.parametrize("seed", range(12))
def test_same_answers_as_torchmetrics(seed):
    torch.manual_seed(seed)
    draw, cases = random.Random(seed), []
    warnings.simplefilter("ignore")
    while len(cases) < 100:
        make, batches = (other_case if len(cases) % 5 == 0 else classification_case)(draw)
        by_forward = draw.random() < 0.5
        try:
            # A sigmoid in half precision would tie scores that exact AUROC and average precision keep apart.
            given = [(widened(batch[0]), batch[1]) for batch in batches] if is_ranked(make()) else batches
            cases.append((make(), batches, by_forward, feed(make(), given, by_forward)))
        except (RuntimeError, IndexError, ValueError):
            continue  # torchmetrics itself cannot do this combination

    def compare():
        for metric, batches, by_forward, expected in cases:
            is_half = getattr(batches[0][0], "dtype", None) in (torch.float16, torch.bfloat16)
            settings = {name: v for name, v in vars(metric).items() if name[0] != "_" and not callable(v)}
            torch.testing.assert_close(
                feed(metric, batches, by_forward),
                expected,
                equal_nan=True,
                check_dtype=False,
                rtol=1e-2 if is_half else 1e-5,
                atol=1e-5,
                msg=lambda text, metric=metric, settings=settings: f"{metric} {str(settings)[:500]}: {text}",
            )

    assert sum(update_kernel(case[0]) is not None for case in cases) > 70
    within_a_run([case[0] for case in cases], compare)


@pytest.mark.parametrize("flaw", ["none", "true class tied", "best class tied", "nan", "nan and a tie", "infinite"])
@pytest.mark.parametrize("labels_dtype", [torch.int64, torch.uint8])
def test_same_best_classes_in_large_batches(flaw, labels_dtype):
    def make():
        members = {f"top{k}": C.MulticlassStatScores(300, k, None, ignore_index=7) for k in (1, 2, 150)}
        return tm.MetricCollection({**members, "matrix": C.MulticlassConfusionMatrix(300)}, compute_groups=False)

    torch.manual_seed(0)
    batches, metrics = [], make()
    for row in range(20):
        scores, labels = torch.randn(300, 20, dtype=torch.float64).T, torch.randint(10, (20,))
        scores[range(0, 20, 2), labels[::2]] += 2.5
        others = torch.randperm(290)[:3] + 10
        if flaw == "true class tied":
            scores[row, others] = scores[row, labels[row]] = 8.0
            scores[row, 9 - labels[row]] = 9.0
        if flaw in ("best class tied", "nan and a tie", "infinite"):
            scores[row, others] = math.inf if flaw == "infinite" else 9.0
        if flaw.startswith("nan"):
            scores[row - 1, others] = math.nan
        batches.append((scores, labels))
    expected = make()
    for batch in batches:
        expected.update(*batch)

    def compare():
        for scores, labels in batches:
            metrics.update(scores, labels.to(labels_dtype))
        torch.testing.assert_close(metrics.compute(), expected.compute())

    within_a_run(metrics, compare)


@pytest.mark.parametrize("first_size", [3, 50, 200])
def test_waiting_batches_of_any_size_count_once_and_keep_their_own_labels(first_size):
    def make():
        members = {"top1": C.MulticlassStatScores(100, 1, None), "top3": C.MulticlassStatScores(100, 3, None)}
        return tm.MetricCollection({**members, "micro": C.MulticlassStatScores(100, 1, "micro")}, compute_groups=False)

    torch.manual_seed(0)
    sizes = [first_size, *random.Random(0).choices([1, 3, 50, 200, 400], k=140)]
    batches, metrics, expected = [(torch.randn(n, 100), torch.randint(100, (n,))) for n in sizes], make(), make()
    for batch in batches:
        expected.update(*batch)

    def compare():
        for scores, labels in batches:
            metrics.update(scores, labels)
            scores.zero_(), labels.zero_()
        torch.testing.assert_close(metrics.compute(), expected.compute())

    within_a_run(metrics, compare)


def test_exact_areas_agree_with_scikit_learn():
    scores, labels, found = (torch.randn(2000, 5) * 2).round().softmax(1), torch.randint(5, (2000,)), []
    for metric, oracle in (
        (C.MulticlassAUROC(5), roc_auc_score),
        (C.MulticlassAveragePrecision(5), average_precision_score),
    ):
        within_a_run(metric, lambda metric=metric: found.append(metric(scores, labels).item()))
        assert found[-1] == pytest.approx(oracle(torch.nn.functional.one_hot(labels), scores))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.names.append(operation.__name__.partition(".")[0])
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_updates_neither_sync_nor_have_shapes_that_depend_on_the_data():
    scores, labels, flags = torch.randn(16, 5), torch.randint(5, (16,)), torch.randint(2, (16, 5))
    cases = [
        *[(m, (scores, labels)) for m in (C.MulticlassF1Score(5, ignore_index=-1), C.MulticlassConfusionMatrix(5))],
        *[(m, (scores, labels)) for m in (C.MulticlassAUROC(5), C.MulticlassROC(5, 9), C.MulticlassAccuracy(5, 2))],
        *[
            (m, (scores, flags))
            for m in (C.BinaryF1Score(), C.MultilabelRecall(5), C.BinaryAUROC(), tm.MeanSquaredError())
        ],
        *[(m, (scores,)) for m in (tm.MeanMetric(), tm.MaxMetric())],
        (Perplexity(), (scores[None], labels[None])),
    ]
    operations = Operations()

    def update():
        with operations:
            for metric, batch in cases:
                metric.update(*batch)

    within_a_run([metric for metric, _ in cases], update)
    waits = {"_local_scalar_dense", "nonzero", "_unique2", "bincount", "masked_select", "index", "equal"}
    assert operations.names and not waits.intersection(operations.names)


def test_a_collection_shares_its_work_and_needs_no_square_of_the_classes():
    classes, operations = 50_000, Operations()
    metrics = tm.MetricCollection(
        [C.MulticlassF1Score(classes), C.MulticlassRecall(classes), C.MulticlassPrecision(classes)]
    )
    scores = torch.randn(4, classes).half()  # the search for the best classes splits it once

    def update():
        with operations:
            metrics.update(scores, scores.max(1).indices)
            assert metrics.compute()["MulticlassF1Score"] == 1

    within_a_run(metrics, update)
    assert operations.names.count("split") == 1 and operations.largest <= scores.numel()


@pytest.mark.parametrize(
    ("make", "preds", "target"),
    [
        (lambda: C.MulticlassF1Score(3), torch.eye(3), [0, 1, 3]),
        (lambda: C.MulticlassAccuracy(3, top_k=2), torch.eye(3), [0, 1, -1]),
        (lambda: C.MulticlassAccuracy(99, top_k=2), torch.randn(99, 99), [*range(1, 100)]),
        (lambda: C.MulticlassAccuracy(2, average="micro"), [0, 1, 1], [0, 1, 2]),
        (lambda: C.MulticlassConfusionMatrix(3), [0, 1, 5], [0, 1, 2]),
        (lambda: C.MulticlassAUROC(2), torch.rand(3, 2), [0, 1, 2]),
        (lambda: C.MulticlassF1Score(4), torch.eye(3), [0, 1, 2]),
        (C.BinaryAccuracy, [0.1, 0.9], [0, 2]),
        (C.BinaryAccuracy, [0.1, 0.9], [0, 0.5]),
        (C.BinaryJaccardIndex, [0.1, 0.9], [0, math.nan]),
        (C.BinaryROC, [0.1, 0.9], [0.0, 1.0]),
        (lambda: tm.MeanMetric("error"), [math.nan], [1.0]),
        (Perplexity, torch.rand(1, 2, 3), [[0, 3]]),
    ],
)
def test_what_torchmetrics_refuses_is_refused_with_the_key(make, preds, target):
    def step(self, batch, batch_idx):
        self.the_key.update(*inputs)
        self.log("the_key", self.the_key)

    inputs, trainer = (torch.as_tensor(preds), torch.as_tensor(target)), make_trainer()
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        make().update(*inputs)
    with pytest.raises((RuntimeError, ValueError, IndexError), match="the_key"):
        trainer.validate(module(validation_step=step, the_key=make()), values(0))
    assert not trainer.logger.rows


@pytest.mark.parametrize("batches", [3, 70])
def test_the_state_is_current_however_it_is_read(batches):
    readers = [
        lambda metric: metric.tp,
        lambda metric: metric.metric_state["tp"],
        lambda metric: copy.deepcopy(metric).tp,
        lambda metric: copy.copy(metric).tp,
        lambda metric: pickle.loads(pickle.dumps(metric)).tp,
        lambda metric: metric.state_dict()["tp"],
        lambda metric: metric.to("cpu").tp,
        lambda metric: metric.compute()[:, 0],
    ]
    metric, found = C.MulticlassStatScores(3, average=None), []
    metric.persistent(True)

    def work():
        for read in readers:
            for _ in range(batches):
                metric.update(torch.eye(3), labels := torch.arange(3))
                labels.zero_()
            found.append(read(metric).tolist())

    within_a_run(metric, work)
    assert found == [[batches * (index + 1)] * 3 for index in range(len(readers))]
    assert "tp" not in vars(C.MulticlassStatScores)


def test_a_collection_returns_what_it_would_without_the_plugin():
    def make():
        members = [C.MulticlassF1Score(5), C.MulticlassPrecision(5), C.MulticlassAccuracy(5, 2, "micro")]
        return tm.MetricCollection(members, prefix="a/", postfix="_z")

    batches, metrics, found = [(torch.randn(4, 5), torch.randint(5, (4,))) for _ in range(5)], make(), []
    within_a_run(metrics, lambda: found.extend(metrics(*batch) for batch in batches))
    torch.testing.assert_close(found, [make()(*batch) for batch in batches])


def test_a_subclass_takes_torchmetrics_path():
    class Own(C.BinaryAUROC):
        pass

    assert update_kernel(C.BinaryAUROC()) and not update_kernel(Own())
