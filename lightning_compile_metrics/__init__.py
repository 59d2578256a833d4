"""torch.compile, exact torchmetrics and rich logging for PyTorch Lightning, from one callback."""

from ._messages import CompileMetricsWarning
from .artifacts import Audio, Histogram, Image, Mask, Video
from .callback import CompileMetricsCallback
from .mixin import CompileMetricsMixin
from .values.metrics.epoch_metric import EpochMetric
from .values.metrics.grouped import Grouped

__all__ = [
    "Audio",
    "CompileMetricsCallback",
    "CompileMetricsMixin",
    "CompileMetricsWarning",
    "EpochMetric",
    "Grouped",
    "Histogram",
    "Image",
    "Mask",
    "Video",
]

__version__ = "0.4.0"
