"""Makes every rank read the same value for a monitor."""

import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._compat import lightning
from ..._devices import widest_float
from ..._messages import Messages
from ..stage import ReadValue
from ..sync.transport import Transport

# A rank has no value, or one from a checkpoint or another rank, or its own with the way to reduce it.
# "first" is meant to be rank 0's, and "whole" may already cover the samples of all ranks.
_KINDS = ("absent", "given", "first", "whole", "mean", "sum", "max", "min")
_REDUCE: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "max": torch.max,
    "min": torch.min,
}


class Agreement:
    """Reduces a monitored value across ranks at the moment a monitor reads it."""

    def __init__(self, trainer: lightning.Trainer, transport: Transport) -> None:
        self._trainer, self._transport, self._messages = trainer, transport, Messages(trainer.is_global_zero)
        self._known: dict[str, tuple[Tensor, str, int]] = {}
        """The latest value under each monitored name that did not come from a hook, its kind, and its epoch."""
        self._latest: dict[str, Tensor] = {}
        self.agreed: dict[str, Tensor] = {}
        """While a monitor reads."""

    def note(self, name: str, shown: ReadValue) -> None:
        self._known[name] = (shown.value, shown.rank_reduction or "first", self._trainer.current_epoch)

    def give(self, values: Mapping[str, Tensor]) -> None:
        lightning.stored(self._trainer, "callback").update(values)
        self._known |= {name: (value, "given", 0) for name, value in values.items()}

    @contextmanager
    def reading(self, names: Collection[str], fetches: bool = True) -> Iterator[None]:
        """Every rank must come here. A read that `fetches` takes one small collective for each name."""
        outer = self.agreed
        agreed = {} if fetches else {name: self._latest[name] for name in names if name in self._latest}
        values = self._trainer.callback_metrics
        for name in names:
            if isinstance(number := values.get(name), numbers.Real):  # Lightning's callbacks need a tensor
                values[name] = torch.tensor(float(number), dtype=torch.float64, device="cpu")
            if fetches and self._can_ask() and not self._trainer.interrupted:
                agreed |= self._reduced(name, values.get(name))
        self.give(agreed)
        self.agreed, self._latest = agreed, {n: v for n, v in self._latest.items() if n not in names} | agreed
        try:
            yield
        finally:
            self.agreed = outer

    def on_all_ranks(self, holds: bool) -> bool:
        """Ranks that log different things can come to different conclusions."""
        return bool(self._transport.numbers(torch.tensor([int(holds)])).all()) if self._can_ask() else holds

    def _can_ask(self) -> bool:
        return self._transport.size > 1 and not self._transport.lockstep.are_apart

    def _reduced(self, name: str, value: object) -> dict[str, Tensor]:
        local = value if isinstance(value, Tensor) and value.numel() == 1 else None
        known, kind, epoch = self._known.get(name, (None, "", 0))
        if local is None or local is not known:
            kind, epoch = "absent" if local is None else "whole", self._trainer.current_epoch
        is_double = local is not None and local.dtype == torch.float64
        row = torch.tensor(
            [_KINDS.index(kind), epoch, 0 if local is None else local.item(), is_double], dtype=torch.float64
        )
        # The row travels as integers, since the device may have no float64.
        rows = self._transport.numbers(row.view(torch.int64)).cpu().view(torch.float64)
        kinds, epochs, values, are_double = rows.unbind(1)
        if not (counting := kinds > 1).any() and not (counting := kinds == 1).any():
            return {}
        counting &= epochs == epochs[counting].max()
        kind, values = _KINDS[int(kinds[counting][0])], values[counting]
        if kind == "whole" and not values.allclose(values[0], equal_nan=True):
            self._messages.warn(
                f"The monitored {name!r} differs between ranks, and all of them use rank 0's value. If each rank "
                "computes it from its own samples, log a metric object or pass `sync_dist=True`. If rank 0's value is "
                "the whole one, pass `rank_zero_only=True`."
            )
        reduce = _REDUCE.get(kind)
        is_settled = reduce is None or (reduce is torch.mean and bool((values == values[0]).all()))
        reduced = values[0] if is_settled or reduce is None else reduce(values)
        if local is not None and local.item() == reduced:
            return {name: local}
        device = self._trainer.strategy.root_device
        dtype = widest_float(device) if are_double.any() else torch.float32
        return {name: reduced.to(dtype).to(device)}
