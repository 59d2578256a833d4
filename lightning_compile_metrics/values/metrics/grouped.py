"""Any metric per group of samples: a site, a language, a condition."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import dim_zero_cat
from torchmetrics.wrappers.abstract import WrapperMetric

from ..._compat import torchmetrics as compat
from ..._messages import quoted, summary, warn
from ...labels import LabelError, read_labels
from ..kernels import UpdateKernel, update_kernel
from ..kernels.batch import Batch, Check, Groups, UnsupportedInput
from ..kernels.curves import ROW_GROUPS
from ..kernels.increments import REDUCE, StateDict
from ..kernels.raw_scores import has_extreme_scores, is_ranked, update_of_class
from ..kernels.waiting import GROUP_SIZES, Increment
from ..tracking.results import result_of
from .checks import BadBatch, as_guessed

ALL, WORST = "all", "worst"


class Grouped(WrapperMetric):
    """Computes a metric for each group of samples, such as a site or a language, and for all samples.

    `update` takes the metric's own arguments, and in `groups=` each sample's index into `names`.

    Args:
        metric: Any metric or `MetricCollection`. It is copied, and stays as it is.
        names: The groups' names, in the order of their indices, or a dict between indices and names.

    Returns:
        From `compute()`: a dict with an entry for each group that has samples, `all`, and `worst` where the metric
        gives one number and knows its `higher_is_better`. Logged as `f1`, those are `f1/day`, `f1/all` and `f1/worst`.
        The dict is empty if there are no samples.

    Raises:
        TypeError: If `metric` is not a metric, or `names` is not a collection of names.
        ValueError: If `names` is empty, repeats a name or holds `all` or `worst`. From `update`, if `groups` does not
            hold one index into `names` per sample.

    Examples:
        >>> from torchmetrics import MeanAbsoluteError
        >>> error = Grouped(MeanAbsoluteError(), ["day", "night", "fog"])
        >>> error.update(torch.tensor([1.0, 2.0, 9.0]), torch.tensor([1.0, 3.0, 4.0]), groups=torch.tensor([0, 0, 1]))
        >>> error.compute()
        {'day': tensor(0.5000), 'night': tensor(5.), 'all': tensor(2.), 'worst': tensor(5.)}
    """

    def __init__(self, metric: Metric | MetricCollection, names: Iterable[object]) -> None:
        if not isinstance(metric, Metric | MetricCollection):
            raise TypeError(
                f"Grouped(metric, names) needs a metric or a MetricCollection, not {type(metric).__name__}."
            )
        super().__init__()
        self.names = _checked_names(names)
        members = dict(compat.members(metric)) if isinstance(metric, MetricCollection) else {"": metric}
        self.members = list(members) if isinstance(metric, MetricCollection) else None
        self.parts = nn.ModuleList(_part(member.clone(), self.names) for member in members.values())

    @property
    def higher_is_better(self) -> bool | None:  # type: ignore[override]
        return None if self.members else next(self._parts()).template.higher_is_better

    def update(self, *args: object, groups: Tensor | Sequence[int], **kwargs: object) -> None:
        """Takes the metric's own arguments, and in `groups` each sample's index into `names`."""
        batch = self._batch(args, groups, kwargs)
        for part in self._parts():
            part.update(batch, *args, **self._keywords(part, kwargs))

    def forward(self, *args: object, groups: Tensor | Sequence[int], **kwargs: object) -> dict[str, object]:
        """Like `update`, and returns the batch's own result."""
        batch = self._batch(args, groups, kwargs)
        result = self._joined([part(batch, *args, **self._keywords(part, kwargs)) or {} for part in self._parts()])
        vars(self)[compat.FORWARD_CACHE] = result
        return result

    def compute(self) -> dict[str, object]:
        return self._joined([part.compute() for part in self._parts()])

    def reset(self) -> None:
        super().reset()
        for part in self._parts():
            part.reset()

    def _parts(self) -> Iterator["GroupedPart"]:
        return iter(vars(self)[compat.CHILDREN]["parts"])

    def _keywords(self, part: "GroupedPart", kwargs: dict[str, object]) -> dict[str, object]:
        return compat.accepted_keywords(part.template, kwargs) if self.members else kwargs

    def _batch(self, args: tuple[object, ...], groups: Tensor | Sequence[int], kwargs: dict[str, object]) -> Batch:
        given = torch.as_tensor(groups)
        device = next((value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), given.device)
        return Batch(Groups(given.to(device, non_blocking=given.is_cpu), len(self.names)))

    def _joined(self, results: list[dict[str, object]]) -> dict[str, object]:
        if self.members is None:
            return results[0]
        by_member = dict(zip(self.members, results, strict=True))
        names = [name for name in (*self.names, ALL, WORST) if any(name in result for result in results)]
        return {name: {key: result[name] for key, result in by_member.items() if name in result} for name in names}


class GroupedPart(Metric):
    """One metric of a `Grouped`. Its `update` takes a `Batch` with the groups before the metric's own arguments."""

    template: Metric

    def __init__(self, template: Metric, names: list[str]) -> None:
        settings = ("sync_on_compute", "process_group", "dist_sync_fn")
        super().__init__(**{name: getattr(template, name) for name in settings})
        template.reset()
        self.template, self.names = template, names
        self.add_state(GROUP_SIZES, torch.zeros(len(names), dtype=torch.int64, device=template.device), "sum")

    def tracked_children(self) -> Iterable[tuple[str, nn.Module]]:
        return ()

    def _split(
        self, batch: Batch, args: Sequence[object], kwargs: dict[str, object]
    ) -> Iterator[tuple[int, list[object], dict[str, object]]]:
        """Each group in the batch, with its share of the arguments."""
        assert batch.groups is not None
        indices = batch.groups.indices
        if problem := _shape_problem(indices, (*args, *kwargs.values())):
            raise BadBatch(problem)
        present = indices.unique().tolist()
        if present and not 0 <= present[0] <= present[-1] < len(self.names):
            raise BadBatch(_out_of_range(self.names))
        nodes = [node for node in self.template.modules() if isinstance(node, Metric)]
        ranked = list(filter(is_ranked, nodes))
        guessed_args, guessed_kwargs = args, kwargs
        for node in nodes:
            guessed_args, guessed_kwargs = as_guessed(node, guessed_args, guessed_kwargs)
        for group in map(int, present):
            mask = indices == group
            # Scores that normalising would tie stay raw. They cannot be taken for probabilities.
            if ranked and has_extreme_scores(ranked[0], *_share(args, mask), **_rows(kwargs, mask)):
                yield group, _share(args, mask), _rows(kwargs, mask)
            else:
                yield group, _share(guessed_args, mask), _rows(guessed_kwargs, mask)
        sizes = indices.long().bincount(minlength=len(self.names))
        setattr(self, GROUP_SIZES, getattr(self, GROUP_SIZES) + sizes.to(getattr(self, GROUP_SIZES).device))

    def _named(self, groups: Iterable[int], compute: Callable[[int], object], whole: object) -> dict[str, object]:
        results = {}
        for group in groups:
            try:
                results[group] = compute(group)
            except ValueError as error:  # as R2 does for one sample
                kind = type(self.template).__name__
                warn(
                    f"Grouped({kind}): no value is logged for group {self.names[group]!r} because the metric raised "
                    f"{summary(error)} Give the group more samples, or merge it with another."
                )
        named = {self.names[group]: result for group, result in results.items()} | {ALL: whole}
        scores = [result for result in results.values() if isinstance(result, Tensor) and result.numel() == 1]
        if scores and len(scores) == len(results) and self.template.higher_is_better is not None:
            stacked = torch.stack([score.reshape(()) for score in scores])
            known = stacked[~stacked.isnan()] if not stacked.isnan().all() else stacked
            named[WORST] = known.min() if self.template.higher_is_better else known.max()
        return named

    def _present(self) -> list[int]:
        return getattr(self, GROUP_SIZES).nonzero().flatten().tolist()


class CopiedGroups(GroupedPart):
    """Any metric: a copy for each group, while the template takes all samples."""

    full_state_update = True

    def __init__(self, template: Metric, names: list[str]) -> None:
        super().__init__(template, names)
        self.copies = nn.ModuleList(template.clone() for _ in names)

    def tracked_children(self) -> Iterable[tuple[str, nn.Module]]:
        return self.named_children()

    def update(self, batch: Batch, /, *args: object, **kwargs: object) -> None:
        ignored = []
        for group, group_args, group_kwargs in self._split(batch, args, kwargs):
            (metric := self._copies()[group]).update(*group_args, **group_kwargs)
            ignored += [group] * _has_ignored_all(metric, metric.metric_state)
        getattr(self, GROUP_SIZES)[ignored] = 0
        self.template.update(*args, **kwargs)

    def compute(self) -> dict[str, object]:
        present = self._present()
        return self._named(present, lambda g: self._copies()[g].compute(), self.template.compute()) if present else {}

    def reset(self) -> None:
        super().reset()
        for metric in (self.template, *self._copies()):
            metric.reset()

    def _copies(self) -> list[Metric]:
        return [metric for metric in self.copies if isinstance(metric, Metric)]


class StackedGroups(GroupedPart):
    """A metric with a kernel: its states with one more dimension, which the kernel fills for all groups at once."""

    full_state_update = False

    def __init__(self, template: Metric, names: list[str]) -> None:
        super().__init__(template, names)
        for name, initial in compat.defaults(template).items():
            stacked = initial.expand(len(names), *initial.shape).clone() if isinstance(initial, Tensor) else None
            self.add_state(name, [] if stacked is None else stacked, compat.reductions(template)[name])
        if "preds" in compat.defaults(template):
            self.add_state(ROW_GROUPS, [], "cat")

    def kernel(self) -> "GroupKernel | None":
        inner = update_kernel(self.template)
        return None if inner is None else GroupKernel(inner, self.names)

    def update(self, batch: Batch, /, *args: object, **kwargs: object) -> None:
        template = self.template
        for group, group_args, group_kwargs in self._split(batch, args, kwargs):
            self._show({n: [] if isinstance(v, list) else v[group].clone() for n, v in self._states().items()})
            update_of_class(template)(*group_args, **group_kwargs)
            for name, stacked in self._states().items():
                if isinstance(stacked, list):
                    stacked.extend(getattr(template, name))
                else:
                    stacked[group] = getattr(template, name)
            for stored in getattr(template, "target", []):
                getattr(self, ROW_GROUPS).append(stored.new_full((len(stored),), group, dtype=torch.int64))
        template.reset()

    def compute(self) -> dict[str, object]:
        if not (present := self._present()):
            return {}
        states = {n: dim_zero_cat(v) if isinstance(v, list) else v for n, v in self._states().items()}
        if ROW_GROUPS in compat.defaults(self):
            rows = dim_zero_cat(getattr(self, ROW_GROUPS))
            whole: StateDict = {name: [value] for name, value in states.items()}
            parts: dict[int, StateDict] = {g: {name: [v[rows == g]] for name, v in states.items()} for g in present}
        else:
            whole = {name: REDUCE[compat.reductions(self)[name]](v, 0) for name, v in states.items()}
            parts = {group: {name: value[group] for name, value in states.items()} for group in present}
        counting = [group for group in present if not _has_ignored_all(self.template, parts[group])]
        return self._named(counting, lambda group: self._result(parts[group]), self._result(whole))

    def _states(self) -> StateDict:
        return {name: getattr(self, name) for name in compat.defaults(self.template)}

    def _show(self, state: StateDict) -> None:
        vars(self.template).update(state)

    def _result(self, state: StateDict) -> object:
        self._show(state)
        try:
            return result_of(self.template)
        finally:
            self.template.reset()


class GroupKernel:
    """A metric's kernel, for the `Batch` that comes first among the arguments."""

    def __init__(self, inner: UpdateKernel, names: list[str]) -> None:
        self._inner, self._names = inner, names
        self.keeps_gradients, self.widens_input = inner.keeps_gradients, inner.widens_input

    def __call__(
        self, _: Batch, args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> tuple[Increment | None, list[Check]]:
        batch, *inputs = args
        assert isinstance(batch, Batch) and batch.groups is not None
        indices, batch.checks = batch.groups.indices, []
        if not indices.ndim or not len(indices) or _shape_problem(indices, (*inputs, *kwargs.values())):
            return None, []
        try:
            safe = batch.labels(indices, len(self._names), None, "groups")[0]
        except UnsupportedInput:
            return None, []
        if Groups not in batch.results:  # the increments keep the indices, which the user may yet change
            batch.results[Groups] = (Batch(Groups(safe.clone() if safe is indices else safe, len(self._names))), None)
        increment, checks = self._inner(batch.results[Groups][0], tuple(inputs), kwargs)
        return increment, [*checks, *(check._replace(text=_out_of_range(self._names)) for check in batch.checks)]


def _part(template: Metric, names: list[str]) -> GroupedPart:
    return StackedGroups(template, names) if update_kernel(template) else CopiedGroups(template, names)


def _has_ignored_all(metric: Metric, state: StateDict) -> bool:
    return getattr(metric, "ignore_index", None) is not None and not any(
        any(map(len, value)) if isinstance(value, list) else value.any() for value in state.values()
    )


def _checked_names(names: Iterable[object]) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f'Grouped(metric, names) needs a list of names, such as ["day", "night"], not {names!r}.')
    try:
        listed = list(read_labels(names))
    except LabelError as error:
        raise ValueError(f"Grouped's `names` {error}.") from None
    if not listed or {ALL, WORST}.intersection(listed):
        raise ValueError(f"Grouped needs names other than {ALL!r} and {WORST!r}, but got [{quoted(listed)}].")
    return listed


def _shape_problem(indices: Tensor, arguments: Iterable[object]) -> str | None:
    if indices.ndim != 1 or (indices.is_floating_point() and len(indices)):
        kind = str(indices.dtype).removeprefix("torch.")
        return f"`groups` must hold one whole number per sample, but is {kind} of shape {tuple(indices.shape)}."
    first = next(iter(arguments), None)
    if (isinstance(first, list | tuple) or getattr(first, "ndim", 0)) and len(first) != len(indices):  # type: ignore[arg-type]
        return f"`groups` has {len(indices)} entries for {len(first)} samples. Give one per sample."  # type: ignore[arg-type]
    return None


def _out_of_range(names: list[str]) -> str:
    return f"`groups` has an index outside 0 to {len(names) - 1}. Give each sample's place in {quoted(names, 3)}."


def _share(args: Sequence[object], mask: Tensor) -> list[Any]:
    return [_rows(value, mask) for value in args]


def _rows(value: object, mask: Tensor) -> Any:
    """The rows of one group, of anything that has one row per sample."""
    if isinstance(value, Mapping):
        return {name: _rows(part, mask) for name, part in value.items()}
    if isinstance(value, list | tuple) and len(value) == len(mask):
        return [part for part, is_in in zip(value, mask.tolist(), strict=True) if is_in]
    if getattr(value, "shape", ())[:1] == mask.shape:
        return value[mask.to(value.device) if isinstance(value, Tensor) else mask.cpu().numpy()]  # type: ignore[index]
    return value
