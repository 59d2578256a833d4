"""What the result of one of torchmetrics' classes stands for: a curve, a confusion matrix, a value per class."""

from collections.abc import Callable, Sequence

from torch import Tensor
from torchmetrics import Metric
from torchmetrics import classification as stock
from torchmetrics.metric import CompositionalMetric
from torchmetrics.retrieval import RetrievalPrecisionRecallCurve, RetrievalRecallAtFixedPrecision
from torchmetrics.wrappers import BootStrapper, MultitaskWrapper, Running
from torchmetrics.wrappers.transformations import MetricInputTransformer

from ...artifacts.tables.chunks import distinct
from ...artifacts.types import Array, Curve, Matrix

Names = Callable[[int], Sequence[str] | None]
"""The user's class names, if they have given that many."""

_ROC = (stock.BinaryROC, stock.MulticlassROC, stock.MultilabelROC)
_CURVES = (
    stock.BinaryPrecisionRecallCurve,
    stock.MulticlassPrecisionRecallCurve,
    stock.MultilabelPrecisionRecallCurve,
    RetrievalPrecisionRecallCurve,
)
_STAT_SCORES = (stock.BinaryStatScores, stock.MulticlassStatScores, stock.MultilabelStatScores)
_BINARY = (stock.BinaryConfusionMatrix, stock.BinaryPrecisionRecallCurve)


def unwrapped(metric: Metric | None) -> Metric | None:
    """The metric whose result a wrapper passes on, or an operator such as `1 - metric` works on."""
    if isinstance(metric, Running | MetricInputTransformer | CompositionalMetric):
        return unwrapped(next((child for child in metric.children() if isinstance(child, Metric)), None))
    return metric


def behind_entry(metric: Metric | None, name: object) -> Metric | None:
    """The metric behind one entry of a wrapper's dict."""
    if isinstance(metric, BootStrapper) and name in ("mean", "std"):
        return metric.metrics[0]  # type: ignore[return-value]
    return getattr(metric.task_metrics, str(name), None) if isinstance(metric, MultitaskWrapper) else None


def skips_background(metric: Metric | None, length: int) -> bool:
    """Whether a vector starts at class 1, as that of a segmentation metric without its background does."""
    return not getattr(metric, "include_background", True) and class_count(metric) in (None, length + 1)


def class_count(metric: Metric | None) -> int | None:
    if isinstance(metric, _BINARY):
        return 2
    return getattr(metric, "num_classes", None) or getattr(metric, "num_labels", None)


def is_per_class(metric: Metric | None) -> bool:
    """False for the vectors that only happen to be as long as the list of classes."""
    return type(metric) not in _STAT_SCORES and getattr(metric, "multidim_average", "global") == "global"


def is_curve(metric: Metric, value: object) -> bool:
    is_triple = isinstance(value, tuple) and len(value) == 3
    return is_triple and isinstance(metric, _CURVES) and not isinstance(metric, RetrievalRecallAtFixedPrecision)


def curve(metric: Metric, value: tuple[Tensor, Tensor, Tensor], names: Names) -> Curve:
    """The result of a ROC or precision-recall metric. Each part of `value` may be a list with one tensor per class."""
    is_roc, average = isinstance(metric, _ROC), getattr(metric, "average", None)
    x, y, thresholds = value if is_roc else (value[1], value[0], value[2])
    titles = ("False positive rate", "True positive rate") if is_roc else ("Recall", "Precision")
    if isinstance(x, Tensor) and x.ndim < 2:
        labels: Sequence[str] = [average or (names(2) or ("", "positive"))[1]]
        x, y = x.reshape(1, -1), y.reshape(1, -1)
    else:
        labels = names(len(x)) or [str(index) for index in range(len(x))]
    labels = distinct(labels)
    made = Curve(dict(zip(labels, zip(x, y, strict=True), strict=True)), *titles)
    # The points of a macro average have no single threshold, and those of a retrieval curve have a rank instead.
    if average != "macro" and not isinstance(metric, RetrievalPrecisionRecallCurve):
        for index, label in enumerate(labels):
            made.thresholds[label] = thresholds if isinstance(thresholds, Tensor) else thresholds[index]
    return made


def matrix(metric: Metric | None, value: Array, names: Names) -> Matrix | None:
    if isinstance(metric, stock.MultilabelConfusionMatrix) and value.shape[1:] == (2, 2):
        outcomes = ["true negative", "false positive", "false negative", "true positive"]
        return Matrix(value.reshape(-1, 4), names(len(value)), outcomes, "label", "outcome")
    if value.ndim != 2:
        return None
    rows, columns = value.shape
    if isinstance(metric, stock.BinaryConfusionMatrix | stock.MulticlassConfusionMatrix) and rows == columns:
        return Matrix(value, names(rows), names(rows), "true", "predicted", is_confusion=True)
    if type(metric) in _STAT_SCORES and columns == 5 and getattr(metric, "multidim_average", None) == "global":
        return Matrix(value, names(rows), ["tp", "fp", "tn", "fn", "support"], "class", "count")
    return Matrix(value, names(rows), names(columns))
