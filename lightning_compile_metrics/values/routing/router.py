"""Where `self.log` and `self.log_rows` end up while a Trainer with the callback runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torchmetrics import Metric, MetricCollection

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ...artifacts.foreign import plain_name
from ...artifacts.tables.columns import checked_columns
from ..extras import ExtraArtifacts
from ..loop.events import LoopEvents
from .route import Reduction, Route
from .values import Deferred, Part, Splitter

if TYPE_CHECKING:
    from ..log.stage_log import StageLog

Method = Callable[..., None]

_PACKAGE = __name__.partition(".")[0] + "."

_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group"),
    *("add_dataloader_idx", "rank_zero_only"),
)


@dataclass
class KnownCalls:
    """What the router has made of each distinct `log` and `log_dict` call of one stage."""

    single: dict[tuple[object, ...], tuple[Route, Reduction]] = field(default_factory=dict)
    collections: dict[tuple[object, ...], list[Route]] = field(default_factory=dict)
    by_key: dict[tuple[object, ...], tuple[Route, Reduction]] = field(default_factory=dict)
    """By hook, name and dataloader. All calls for one of these must agree."""


class Router:
    """Splits each logged value into its parts, and passes those on to the running stage under their routes."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        loop: LoopEvents,
        splitter: Splitter,
        stages: Mapping[str, "StageLog"],
        extras: ExtraArtifacts,
        tracks_metrics: bool,
    ) -> None:
        self.trainer, self.module, self.loop = trainer, trainer.lightning_module, loop
        self._splitter, self._stages, self._extras, self._tracks_metrics = splitter, stages, extras, tracks_metrics
        self._takes_scalars: dict[str, bool] = {}
        self._checked: dict[tuple[object, ...], lightning.Checked] = {}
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
        log = self._stages[stage]
        for key, part in parts:
            if not self._tracks_metrics and isinstance(part, Metric):
                plain(self.module, key, part, **_by_name(options), metric_attribute=metric_attribute)
                continue
            if (known := log.calls.single.get(call := (hook, dataloader, key, options))) is None:
                size = 1 if isinstance(part, Metric | Deferred) else batch_size
                known = log.calls.single[call] = self._resolve(plain, hook, key, options, size)
            if isinstance(part, Metric):
                log.add_metric(known[0], part)
            elif isinstance(part, Deferred):
                log.add_artifact(known[0], part)
            else:
                log.add_scalars(*known, part, batch_size)

    def log_dict(self, plain: Method, /, dictionary: Mapping[str, object], *args: object, **kwargs: object) -> None:
        """Stands in for `LightningModule.log_dict`, which is `plain` and calls `log` for each entry."""
        if not isinstance(dictionary, MetricCollection):
            with self._splitter.entries_of(dictionary):
                return plain(self.module, dictionary, *args, **kwargs)
        has_own_log = self._has_own_log or "log" in vars(self.module)
        if has_own_log or not (self._tracks_metrics and self._allows_scalars(hook := self._hook())):
            return plain(self.module, dictionary, *args, **kwargs)
        # A repeated call skips the way through `log`, which takes longer than the metrics' update.
        stage, dataloader = self.loop.scope()
        log, members = self._stages[stage], compat.by_base_name(dictionary)
        options = [option for option in kwargs.items() if option[0] != "batch_size"]
        call = (hook, dataloader, dictionary.prefix, dictionary.postfix, *members, args[:9], *options)
        if call in log.calls.collections:
            for route, metric in zip(log.calls.collections[call], members.values(), strict=True):
                log.add_metric(route, metric)
        else:
            plain(self.module, dictionary, *args, **kwargs)
            routes = {route.name: route for other, (route, _) in log.calls.single.items() if other[:2] == call[:2]}
            log.calls.collections[call] = [routes[plain_name(name)] for name, _ in compat.members(dictionary)]

    def log_rows(self, name: str, columns: object, top_k: int | None, by: str | None) -> None:
        name = plain_name(name)
        try:
            self._log_rows(name, checked_columns(columns, top_k, by), top_k, None if by is None else plain_name(by))
        except ValueError as error:
            raise ValueError(f"`log_rows({name!r}, ...)`: {error}") from None

    def _log_rows(self, name: str, columns: Mapping[str, object], top_k: int | None, by: str | None) -> None:
        hook, loop = self._hook(), self.loop
        if self._allows_scalars(hook):
            log = self._stages[loop.scope()[0]]
            outbox, repeated_row = log.outbox, log.padding_of_table(name)
        else:
            outbox, repeated_row = self._extras.outbox_for(hook), None
        if outbox.is_open and not loop.position.is_padding and not self.trainer.barebones:
            route, places = self._artifact_route(hook, name, {}), loop.sample_places()
            for each in filter(None, (route, route.over_all_sets())):
                outbox.add_rows(each.names(name, False)[0], columns, top_k, by, places, repeated_row=repeated_row)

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

    def _resolve(
        self, plain: Method, hook: str, name: str, options: tuple[object, ...], batch_size: int | None
    ) -> tuple[Route, Reduction]:
        """Lightning checks each kind of call once, and fills in its defaults. That costs more than an update."""
        (stage, dataloader), given = self.loop.scope(), _by_name(options)
        if (kind := (stage, hook, options, batch_size is None, "/dataloader_idx_" in name)) not in self._checked:
            lightning.forget_log_calls(lightning.results_of(self.trainer, stage))
            self._checked[kind] = lightning.check_log_call(self.module, plain, name, given | {"batch_size": batch_size})
        on_step, on_epoch, logger, reduction, is_synced = self._checked[kind]
        route = self._artifact_route(hook, name, given)._replace(
            on_step=on_step, on_epoch=on_epoch, prog_bar=bool(given["prog_bar"]), logger=logger
        )
        resolved = (route, Reduction(reduction, is_synced, given["sync_dist_group"], bool(given["enable_graph"])))
        key = (hook, name, dataloader if route.add_dataloader_idx else None)
        if self._stages[stage].calls.by_key.setdefault(key, resolved) != resolved:
            raise lightning.submodule(self.trainer, "utilities.exceptions").MisconfigurationException(
                f"You called `self.log({name}, ...)` twice in `{hook}` with different arguments. This is not allowed"
            )
        return resolved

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
