"""Metrics' results: making one without torchmetrics' wrapper, and remembering whose it is."""

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric


def result_of(metric: Metric) -> object:
    """The class's `compute` on the attributes as they are: no cache and no sync, and in torchmetrics' shapes."""
    return _squeezed(type(metric).compute(metric))


def _squeezed(value: object) -> object:
    if isinstance(value, Tensor):
        return value.squeeze() if value.ndim and value.numel() == 1 else value
    return apply_to_collection(value, Tensor, _squeezed)


class Origins:
    """The metric behind each recent result. It tells a curve from any other tuple."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, Metric]] = {}  # with the result, so that its id stays taken

    def note(self, result: object, metric: Metric) -> None:
        self._known[id(result)] = (result, metric)

    def of(self, result: object) -> Metric | None:
        known = self._known.get(id(result))
        return known[1] if known else None

    def scalars(self) -> list[tuple[Tensor, Metric]]:
        """The numbers and vectors among the results, including the values of a dict."""
        found = []
        for result, metric in self._known.values():
            parts = result.values() if isinstance(result, dict) else [result]
            found += [(part.detach(), metric) for part in parts if isinstance(part, Tensor) and part.ndim <= 1]
        return found

    def forget(self) -> None:
        self._known.clear()
