"""The progress bar's numbers, without a wait for the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...kernels.batch import is_on_host

_HAS_EVENTS = ("cuda", "xpu")


class HostCopy:
    """Numbers on their way from an accelerator."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        device = next(iter(values.values())).device
        self._names = list(values)
        self._values = torch.stack([value.to(device) for value in values.values()]).to("cpu", non_blocking=True)
        self._arrival = torch.Event(device)
        self._arrival.record(torch.accelerator.current_stream(device))

    @staticmethod
    def is_possible(value: Tensor) -> bool:
        return value.device.type in _HAS_EVENTS

    def numbers(self) -> dict[str, float] | None:
        """None until they have arrived."""
        return dict(zip(self._names, self._values.tolist(), strict=True)) if self._arrival.query() else None


class ProgressValues:
    """Values on an accelerator are shown once they have arrived, a few steps late."""

    def __init__(self) -> None:
        self._under_way: HostCopy | None = None
        self._arrived: dict[str, float] = {}

    def numbers(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        distant = {
            name: value for name, value in values.items() if not is_on_host(value) and HostCopy.is_possible(value)
        }
        if self._under_way and (arrived := self._under_way.numbers()) is not None:
            self._arrived, self._under_way = arrived, None
        if distant and not self._under_way:
            self._under_way = HostCopy(distant)
        return self._arrived | {name: value.item() for name, value in values.items() if name not in distant}
