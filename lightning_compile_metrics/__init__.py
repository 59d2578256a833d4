"""torch.compile, exact torchmetrics and rich logging for PyTorch Lightning, from one callback."""

from ._messages import CompileMetricsWarning
from .artifacts import Histogram, Image
from .callback import CompileMetricsCallback
from .metrics.epoch_metric import EpochMetric
from .mixin import CompileMetricsMixin

__all__ = [
    "CompileMetricsCallback",
    "CompileMetricsMixin",
    "CompileMetricsWarning",
    "EpochMetric",
    "Histogram",
    "Image",
]

__version__ = "0.2.0"
