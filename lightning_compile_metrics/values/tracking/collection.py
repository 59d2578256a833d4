"""Updates the members of a MetricCollection together."""

from collections.abc import Callable
from functools import partial

from torchmetrics import MetricCollection
from torchmetrics import classification as stock

from ..._compat import torchmetrics as compat
from ..._patch import Patches
from ..kernels.batch import Batch

_NEVER_DICTS = {
    getattr(stock, task + name)
    for task in ("Binary", "Multiclass", "Multilabel")
    for name in ("Accuracy", "Precision", "Recall", "F1Score", "Specificity", "AUROC", "ConfusionMatrix")
}


class SharedWork:
    """Replaces torchmetrics' compute groups: members share whatever work their settings make the same."""

    def __init__(self) -> None:
        self.current: Batch | None = None
        """Set while a collection updates its members with one batch."""

    def take_over(self, collection: MetricCollection, patches: Patches) -> None:
        """Until `patches` closes, give the collection's members one `Batch` for each of its calls."""
        compat.suspend_compute_groups(collection, patches)
        for name, shortcut in (("update", _update_each), ("forward", _call_each)):
            is_known = type(collection) is MetricCollection and name not in vars(collection)
            route = partial(shortcut, collection) if is_known and compat.is_tested_version() else None
            patches.wrap(collection, name, partial(self._share, route, name == "forward"))

    def _share(
        self,
        shortcut: Callable[..., object] | None,
        is_scored: bool,
        original: Callable[..., object],
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        outer = self.current
        self.current = outer or Batch(is_scored=is_scored)
        try:
            return shortcut(original, args) if shortcut and not kwargs else original(*args, **kwargs)
        finally:
            self.current = outer


def _update_each(collection: MetricCollection, original: object, args: tuple[object, ...]) -> None:
    """What the collection's own `update` comes to without keywords, which it would filter for each member."""
    for member in compat.by_base_name(collection).values():
        member.update(*args)


def _call_each(collection: MetricCollection, original: Callable[..., object], args: tuple[object, ...]) -> object:
    """What the collection's own `forward` comes to where no result is a dict, which it would flatten."""
    members, prefix, postfix = compat.by_base_name(collection), collection.prefix or "", collection.postfix or ""
    if not _NEVER_DICTS.issuperset(map(type, members.values())):
        return original(*args)
    return {prefix + name + postfix: compat.without_hooks(member)(*args) for name, member in members.items()}
