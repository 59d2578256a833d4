"""Where `self.log` and `self.log_rows` end up while a Trainer with the callback runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torchmetrics import Metric, MetricCollection

from .._compat import lightning
from .._compat import torchmetrics as compat
from ..artifacts.foreign import plain_name
from ..artifacts.tables.columns import checked_columns
from ..loop.events import LoopEvents
from .outbox import Outbox
from .route import Reduction, Route
from .values import Deferred, Part, Splitter

Method = Callable[..., None]

_PACKAGE = __name__.partition(".")[0] + "."

_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group"),
    *("add_dataloader_idx", "rank_zero_only"),
)


class StageDestination(Protocol):
    """Takes what is logged in a training epoch, or in a pass of validation or test."""

    outbox: Outbox

    def add_metric(self, route: Route, metric: Metric) -> None: ...
    def add_artifact(self, route: Route, artifact: Deferred) -> None: ...
    def add_scalars(self, route: Route, reduction: Reduction, value: Any, batch_size: int | None) -> None: ...


class ArtifactDestination(Protocol):
    """Takes artifacts where Lightning takes no scalars."""

    def add_artifact(self, route: Route, artifact: Deferred) -> None: ...
    def outbox_for(self, hook: str) -> Outbox: ...


@dataclass
class _CheckedCalls:
    """What has been made of each distinct `log` and `log_dict` call of a stage. Later epochs reuse it."""

    single: dict[tuple[object, ...], tuple[Route, Reduction]] = field(default_factory=dict)
    collections: dict[tuple[object, ...], list[Route]] = field(default_factory=dict)
    first_pass: int = 0
    """The number of the stage's pass that made them."""


class Router:
    """Splits each logged value into its parts, and passes those on to the running stage under their routes."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        loop: LoopEvents,
        splitter: Splitter,
        stages: Mapping[str, StageDestination],
        extras: ArtifactDestination,
        tracks_metrics: bool,
    ) -> None:
        self.trainer, self.module, self.loop = trainer, trainer.lightning_module, loop
        self._splitter, self._stages, self._extras, self._tracks_metrics = splitter, stages, extras, tracks_metrics
        self._takes_scalars: dict[str, bool] = {}
        self._checked: dict[str, _CheckedCalls] = {"train": _CheckedCalls(), "eval": _CheckedCalls()}
        definers = [cls for cls in type(self.module).__mro__ if "log" in vars(cls)]
        self._has_own_log = sum(not cls.__module__.startswith(_PACKAGE) for cls in definers) > 1

    def log(
        self,
        plain: Method,
        /,
        name: str,
        value: object,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: object = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: object = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Stands in for `LightningModule.log`, which is `plain`."""
        first = (prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group)
        options, hook = (*first, add_dataloader_idx, rank_zero_only), self._hook()
        parts = self._splitter.split(name, value)
        if not self._allows_scalars(hook):
            return self._log_artifacts(plain, hook, parts, _by_name(options))
        stage, dataloader = self.loop.scope()
        for key, part in parts:
            if not self._tracks_metrics and isinstance(part, Metric):
                plain(self.module, key, part, **_by_name(options), metric_attribute=metric_attribute)
                continue
            # Lightning checks each distinct call once, on a placeholder.
            if (call := (hook, dataloader, self.loop.set_name, key, options)) not in self._checked[stage].single:
                size, checked = 1 if isinstance(part, Metric | Deferred) else batch_size, self._for_new_call(stage)
                checked.single[call] = self._check(plain, hook, key, _by_name(options), size)
            route, reduction = self._checked[stage].single[call]
            if isinstance(part, Metric):
                self._stages[stage].add_metric(route, part)
            elif isinstance(part, Deferred):
                self._stages[stage].add_artifact(route, part)
            else:
                self._stages[stage].add_scalars(route, reduction, part, batch_size)

    def log_dict(self, plain: Method, /, dictionary: Mapping[str, object], *args: object, **kwargs: object) -> None:
        """Stands in for `LightningModule.log_dict`, which is `plain` and calls `log` for each entry."""
        if not isinstance(dictionary, MetricCollection):
            with self._splitter.entries_of(dictionary):
                return plain(self.module, dictionary, *args, **kwargs)
        has_own_log = self._has_own_log or "log" in vars(self.module)
        if has_own_log or not (self._tracks_metrics and self._allows_scalars(hook := self._hook())):
            return plain(self.module, dictionary, *args, **kwargs)
        # A repeated call skips the way through `log`, which takes longer than the metrics' update.
        (stage, dataloader), members = self.loop.scope(), compat.by_base_name(dictionary)
        place = (hook, dataloader, self.loop.set_name)
        options = [option for option in kwargs.items() if option[0] != "batch_size"]
        call = (place, dictionary.prefix, dictionary.postfix, *members, args[:9], *options)
        if (known := self._checked[stage].collections.get(call)) is not None:
            for route, metric in zip(known, members.values(), strict=True):
                self._stages[stage].add_metric(route, metric)
        else:
            checked = self._for_new_call(stage)
            plain(self.module, dictionary, *args, **kwargs)
            routes = {route.name: route for other, (route, _) in checked.single.items() if other[:3] == place}
            checked.collections[call] = [routes[plain_name(name)] for name, _ in compat.members(dictionary)]

    def log_rows(self, name: str, columns: object, top_k: int | None, by: str | None) -> None:
        name, hook, loop = plain_name(name), self._hook(), self.loop
        try:
            checked = checked_columns(columns, top_k, by)
        except ValueError as error:
            raise ValueError(f"`log_rows({name!r}, ...)`: {error}") from None
        outbox = self._stages[loop.scope()[0]].outbox if self._allows_scalars(hook) else self._extras.outbox_for(hook)
        if outbox.is_open and not loop.position.is_padding and not self.trainer.barebones:
            route, places = self._artifact_route(hook, name, {}), loop.sample_places()
            for each in filter(None, (route, route.over_all_sets())):
                outbox.add_rows(
                    each.names(name, False)[0], checked, top_k, None if by is None else plain_name(by), places
                )

    def _hook(self) -> str:
        if (hook := lightning.current_hook(self.module)) is None and (hook := self.loop.lost_hook()) is not None:
            lightning.set_current_hook(self.module, hook)
        return hook or ""

    def _allows_scalars(self, hook: str) -> bool:
        if (allows := self._takes_scalars.get(hook)) is None:
            allows = self._takes_scalars[hook] = (
                lightning.may_log_scalars(self.trainer, hook) and not self.trainer.barebones
            )
        return allows

    def _for_new_call(self, stage: str) -> _CheckedCalls:
        """A new call may contradict an earlier epoch's, as when the number of dataloaders changes, so those go."""
        if self._checked[stage].first_pass != self.loop.passes[stage]:
            lightning.forget_log_calls(lightning.results_of(self.trainer, stage))
            self._checked[stage] = _CheckedCalls(first_pass=self.loop.passes[stage])
        return self._checked[stage]

    def _check(
        self, plain: Method, hook: str, name: str, options: dict[str, object], batch_size: int | None
    ) -> tuple[Route, Reduction]:
        checked = lightning.check_log_call(self.module, plain, name, {**options, "batch_size": batch_size})
        route = self._artifact_route(hook, name, options)._replace(
            on_step=checked.on_step,
            on_epoch=checked.on_epoch,
            prog_bar=bool(options["prog_bar"]),
            logger=checked.logger,
        )
        return route, Reduction(checked.reduction, checked.is_synced, options["sync_dist_group"])

    def _artifact_route(self, hook: str, name: str, options: Mapping[str, object]) -> Route:
        """With the defaults of a test step."""
        is_numbered, is_in_batch = bool(options.get("add_dataloader_idx", True)), self.loop.position.batch is not None
        on_step = is_in_batch and bool(options.get("on_step"))
        return Route(
            hook=hook,
            name=name,
            dataloader=self.loop.position.scopes[-1][1] if is_in_batch else None,
            add_dataloader_idx=is_numbered,
            on_step=on_step,
            on_epoch=options.get("on_epoch") is not False or not on_step,
            prog_bar=False,
            logger=options.get("logger") is not False,
            rank_zero_only=bool(options.get("rank_zero_only")),
            set_name=self.loop.set_name if is_numbered and is_in_batch else None,
        )

    def _log_artifacts(self, plain: Method, hook: str, parts: Iterable[Part], options: dict[str, object]) -> None:
        for key, part in parts:
            if isinstance(part, Deferred) and not self.trainer.barebones:
                self._extras.add_artifact(self._artifact_route(hook, key, options), part)
            else:
                plain(self.module, key, 0.0, **options)  # for Lightning's own error or warning


def _by_name(options: tuple[object, ...]) -> dict[str, object]:
    return dict(zip(_OPTIONS, options, strict=True))
