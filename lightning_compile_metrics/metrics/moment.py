"""Where the Trainer stands, as far as metrics care."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from .kernels import Batch
from .scopes import Scope


@dataclass
class Moment:
    """All trackers of a Trainer call share one."""

    scopes: tuple[Scope, ...] = ()
    in_batch: bool = False
    is_padding: bool = False
    sample_positions: Callable[[], Tensor | None] = lambda: None
    shared_work: Batch | None = None
    """Set while a collection updates its members with one batch."""
    fed_in_batch: list[Any] = field(default_factory=list)
    """The trackers that hold a record of this batch."""
    pooled_compute: Callable[[Metric, Any], tuple[Any] | None] | None = None
    """Set between the epoch's sync and its end. Gives a tracked metric's result over all ranks, or None."""
    origins: dict[int, tuple[Any, Metric]] = field(default_factory=dict)
    """Recent results, by id, with the metric that knows what they mean."""

    def origin_of(self, value: object) -> Metric | None:
        return self.origins.get(id(value), (None, None))[1]
