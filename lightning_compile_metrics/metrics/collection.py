"""Updates the members of a MetricCollection together."""

from collections.abc import Callable
from typing import Any

from torchmetrics import MetricCollection
from torchmetrics import classification as stock

from .._compat import torchmetrics as compat
from .._patch import Patches
from .kernels import Batch
from .moment import Moment

_NEVER_DICTS = {
    getattr(stock, task + name)
    for task in ("Binary", "Multiclass", "Multilabel")
    for name in ("Accuracy", "Precision", "Recall", "F1Score", "Specificity", "AUROC", "ConfusionMatrix")
}


class SharedUpdates:
    """Replaces torchmetrics' compute groups: members share whatever work their settings make the same."""

    def __init__(self, collection: MetricCollection, moment: Moment, patches: Patches) -> None:
        self._collection, self._moment = collection, moment
        compat.suspend_compute_groups(collection, patches)
        for name, shortcut in (("update", self._update), ("forward", self._forward)):
            is_stock = type(collection) is MetricCollection and name not in vars(collection)
            patches.wrap(collection, name, shortcut if is_stock else self._with_shared_work)

    def _forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        members = compat.by_base_name(self._collection).values()
        is_simple = not kwargs and all(type(member) in _NEVER_DICTS for member in members)
        return self._with_shared_work(self._call_each if is_simple else original, *args, **kwargs)

    def _call_each(self, *args: Any) -> dict[str, Any]:
        """What the collection's own `forward` comes to where no result is a dict, which it would flatten."""
        prefix, postfix = self._collection.prefix or "", self._collection.postfix or ""
        return {
            prefix + name + postfix: member(*args) for name, member in compat.by_base_name(self._collection).items()
        }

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
