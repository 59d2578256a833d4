"""R2 and its kin in float64.

They get a variance by subtracting two sums that grow with the square of the targets' mean. In float32, targets that
lie far from zero leave nothing but rounding error. This holds with `fast_metrics=False` too.
"""

from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torchmetrics import ExplainedVariance, Metric, NormalizedRootMeanSquaredError, R2Score, RelativeSquaredError

from ..._devices import abilities
from ..._patch import Patches
from ..kernels.batch import require
from ..kernels.functions.swap import swap_in

CANCELLING = (R2Score, ExplainedVariance, RelativeSquaredError, NormalizedRootMeanSquaredError)
_GIVEN_FLOAT64: WeakValueDictionary[int, Metric] = WeakValueDictionary()


def keep_variances_exact(patches: Patches) -> None:
    """Until `patches` closes. It changes the classes' methods, so it reaches subclasses and wrapped metrics too."""
    swap_in([update_in_float64, compute_from_float64], patches, is_checked=False)


def update_in_float64(original: Callable[..., None], metric: Metric, preds: Tensor, target: Tensor) -> None:
    require(abilities(target.device).has_float64 and abilities(metric.device).has_float64)
    if torch.float64 in (preds.dtype, target.dtype, metric.dtype):
        _GIVEN_FLOAT64[id(metric)] = metric
    if not isinstance(metric, R2Score | ExplainedVariance):  # the others add in place, which would round again
        for name, state in metric.metric_state.items():
            if isinstance(state, Tensor) and state.is_floating_point():
                vars(metric)[name] = state.double()
    original(metric, preds.double(), target.double())


def compute_from_float64(original: Callable[..., Tensor], metric: Metric) -> Tensor:
    result = original(metric)
    return result if id(metric) in _GIVEN_FLOAT64 else result.float()
