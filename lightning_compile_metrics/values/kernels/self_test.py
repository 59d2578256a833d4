"""On an untested torchmetrics version, compares each kernel's first result with torchmetrics' own.

A kind of metric is tested once per process. One difference switches all kernels off.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torchmetrics
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.aggregation import BaseAggregator

from ..._compat import torchmetrics as compat
from ..._messages import summary
from .batch import Batch, UnsupportedInput
from .increments import add_all, initial_states
from .raw_scores import update_of_class
from .scores import score_kernel
from .waiting import Increment, Uncounted, counted

_PASSED: set[Hashable] = set()
_PROBLEMS: dict[str, str] = {}
"""By torchmetrics' version."""

_assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, equal_nan=True, check_dtype=False)


def problem() -> str | None:
    """Why the kernels are switched off, if they are."""
    return _PROBLEMS.get(torchmetrics.__version__)


class SelfTest:
    """Decides whether a kernel may stand in for one method of one kind of metric: a class with its settings."""

    def __init__(self, metric: Metric, method: str) -> None:
        settings = [item for item in vars(metric).items() if isinstance(item[1], int | float | str | None)]
        public = [item for item in settings if not item[0].startswith(("_", "training"))]
        self._metric, self._name = metric, f"{type(metric).__name__}.{method}"
        self._key = (torchmetrics.__version__, self._name, *public)

    def allows_update(
        self, kernel: Callable[..., Increment], args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> bool:
        """Whether the kernel's states, and its value for a batch, are torchmetrics' own."""
        if self._key not in _PASSED and not problem():
            with self._comparing():
                self._compare_updates(kernel, args, kwargs)
        return self._key in _PASSED and not problem()

    def result(self, kernel: Callable[[Metric], object], metric: Metric) -> object:
        """The compute kernel's result, or None if torchmetrics must compute it."""
        if self._key not in _PASSED and not problem():
            with self._comparing():
                if (value := kernel(metric)) is None:
                    raise UnsupportedInput
                _assert_close(value, type(metric).compute(metric))
        return kernel(metric) if self._key in _PASSED and not problem() else None

    def _compare_updates(
        self, kernel: Callable[..., Increment], args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> None:
        metric, batch = self._metric, Batch(is_scored=True)
        args, kwargs = apply_to_collection((args, kwargs), Tensor, _comparable)
        increment = kernel(metric, batch, *args, **kwargs)
        ours = initial_states(metric)
        add_all(ours, compat.reductions(metric), counted([increment])[0])

        reference = object.__new__(type(metric))  # a copy would run the tracker's patches
        vars(reference).update(vars(metric) | initial_states(metric))
        update_of_class(reference)(*args, **kwargs)

        theirs = {name: getattr(reference, name) for name in ours}
        _assert_close(
            ours, theirs, atol=_rounding_of_sum(*args, **kwargs) if isinstance(metric, BaseAggregator) else 1e-5
        )
        if isinstance(increment, Uncounted) and (score := score_kernel(metric)):
            _assert_close(score(batch, increment), type(metric).compute(reference))

    @contextmanager
    def _comparing(self) -> Iterator[None]:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                yield
            _PASSED.add(self._key)
        except (UnsupportedInput, TypeError):
            pass  # torchmetrics takes this input, and the next one is compared
        except Exception as error:
            _PROBLEMS[torchmetrics.__version__] = f"its `{self._name}` gives a different result ({summary(error, 80)})"


def _comparable(tensor: Tensor) -> Tensor:
    """Half precision would round differently in each implementation."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _rounding_of_sum(value: Any, weight: Any = None) -> float:
    """Values can cancel, as normalised ones do, which leaves only the rounding error of their sum."""
    return 1e-5 + 1e-6 * float((torch.as_tensor(value) * (1 if weight is None else weight)).abs().nansum())
