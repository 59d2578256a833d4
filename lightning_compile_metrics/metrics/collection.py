"""Updates the members of a MetricCollection together."""

from collections.abc import Callable
from typing import Any

from torchmetrics import MetricCollection

from .._compat import torchmetrics as compat
from .._patch import Patches
from .kernels import Batch
from .moment import Moment


class SharedUpdates:
    """Replaces torchmetrics' compute groups: members share whatever work their settings make the same."""

    def __init__(self, collection: MetricCollection, moment: Moment, patches: Patches) -> None:
        self._collection, self._moment = collection, moment
        compat.suspend_compute_groups(collection, patches)
        is_stock = type(collection).update is MetricCollection.update and "update" not in vars(collection)
        patches.wrap(collection, "update", self._update if is_stock else self._with_shared_work)
        patches.wrap(collection, "forward", self._with_shared_work)

    def _update(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._with_shared_work(original if kwargs else self._update_each, *args, **kwargs)

    def _update_each(self, *args: Any) -> None:
        """What the collection's own `update` comes to without keywords, which it would filter for each member."""
        for member in compat.by_base_name(self._collection).values():
            member.update(*args)

    def _with_shared_work(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._moment.shared_work
        self._moment.shared_work = outer or Batch()
        try:
            return function(*args, **kwargs)
        finally:
            self._moment.shared_work = outer
