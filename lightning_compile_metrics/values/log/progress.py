"""The progress bar's numbers, without a host-device sync."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..._devices import abilities


class ProgressValues:
    """Shows values on an accelerator once their copy has arrived on the host, a few steps late."""

    def __init__(self) -> None:
        self._under_way: tuple[list[str], Tensor, torch.Event] | None = None
        self._arrived: dict[str, float] = {}

    def numbers(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        distant = {name: value for name, value in values.items() if abilities(value.device).has_events}
        if self._under_way:
            names, copy, arrival = self._under_way
            if arrival.query():
                self._arrived, self._under_way = dict(zip(names, copy.tolist(), strict=True)), None
        if distant and not self._under_way:
            device = next(iter(distant.values())).device
            copy = torch.stack([value.to(device) for value in distant.values()]).to("cpu", non_blocking=True)
            arrival = torch.Event(device)
            arrival.record(torch.accelerator.current_stream(device))
            self._under_way = (list(distant), copy, arrival)
        return self._arrived | {name: value.item() for name, value in values.items() if name not in distant}
