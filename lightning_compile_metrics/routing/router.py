"""Where `self.log` and `self.log_rows` end up while a Trainer with the callback runs."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from .._compat import lightning
from .._compat import torchmetrics as compat
from ..artifacts import recognition
from ..artifacts.foreign import plain_name
from ..artifacts.tables.columns import checked_columns
from ..loop.events import LoopEvents
from .outbox import Outbox
from .route import Reduction, Route
from .values import Deferred, Entries, Part, Splitter, is_plain_scalar

Method = Callable[..., None]

_PACKAGE = __name__.partition(".")[0] + "."

_OPTIONS = (
    *("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist", "sync_dist_group"),
    *("add_dataloader_idx", "rank_zero_only"),
)


class Log(Protocol):
    """What a stage has logged."""

    outbox: Outbox
    checked: dict[tuple[object, ...], tuple[Route, Reduction]]
    collections: dict[tuple[object, ...], list[Route]]
    first_calls: dict[Route, int]

    def add_metric(self, route: Route, metric: Metric) -> object: ...
    def add_artifact(self, route: Route, artifact: Deferred) -> None: ...
    def add_scalars(
        self, route: Route, reduction: Reduction, value: Tensor | numbers.Number | Entries, batch_size: int | None
    ) -> None: ...


class Extras(Protocol):
    """Takes artifacts where Lightning takes no scalars."""

    def add_artifact(self, route: Route, artifact: Deferred) -> None: ...
    def outbox_for(self, hook: str) -> Outbox: ...


class Router:
    def __init__(
        self,
        trainer: lightning.Trainer,
        loop: LoopEvents,
        splitter: Splitter,
        log_of: Callable[[str], Log],
        extras: Extras,
        tracks_metrics: bool,
    ) -> None:
        self._tracks_metrics = tracks_metrics
        self._trainer, self._module, self._loop = trainer, trainer.lightning_module, loop
        self._splitter, self._log_of, self._extras = splitter, log_of, extras
        self._takes_scalars: dict[str, bool] = {}
        definers = [cls for cls in type(self._module).__mro__ if "log" in vars(cls)]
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
        shared = (prog_bar, logger, on_step, on_epoch, reduce_fx, enable_graph, sync_dist, sync_dist_group)
        options = (*shared, add_dataloader_idx, rank_zero_only)
        hook, parts = self._hook(), self._parts(name if type(name) is str else plain_name(name), value)
        if not self._allows_scalars(hook):
            return self._log_artifacts(plain, hook, parts, dict(zip(_OPTIONS, options, strict=True)))
        log, dataloader = self._log_of(self._loop.enter_stage()), self._loop.dataloader()
        for key, part in parts:
            if not self._tracks_metrics and isinstance(part, Metric):
                given = dict(zip(_OPTIONS, options, strict=True))
                plain(self._module, key, part, **given, batch_size=batch_size, metric_attribute=metric_attribute)
                continue
            # Lightning checks each distinct call once in a stage, on a placeholder.
            if (known := log.checked.get(call := (hook, key, dataloader, options))) is None:
                size = 1 if isinstance(part, Metric | Deferred) else batch_size
                known = log.checked[call] = self._checked(
                    plain, hook, key, dict(zip(_OPTIONS, options, strict=True)), size
                )
                log.first_calls.setdefault(known[0], len(log.first_calls))
            if isinstance(part, Metric):
                log.add_metric(known[0], part)
            elif isinstance(part, Deferred):
                log.add_artifact(known[0], part)
            else:
                log.add_scalars(*known, part, batch_size)

    def log_dict(self, plain: Method, /, dictionary: Mapping[str, object], *args: object, **kwargs: object) -> None:
        if not isinstance(dictionary, MetricCollection):
            with self._splitter.entries_of(dictionary):
                return plain(self._module, dictionary, *args, **kwargs)
        if not self._tracks_metrics:
            return plain(self._module, dictionary, *args, **kwargs)
        if self._has_own_log or "log" in vars(self._module) or not self._allows_scalars(hook := self._hook()):
            return plain(self._module, dictionary, *args, **kwargs)
        # A repeated call skips the way through `log`, which takes longer than the metrics' update.
        log, members = self._log_of(self._loop.enter_stage()), compat.by_base_name(dictionary)
        options = [option for option in kwargs.items() if option[0] != "batch_size"]
        call = (hook, self._loop.dataloader(), dictionary.prefix, dictionary.postfix, *members, args[:9], *options)
        if (routes := log.collections.get(call)) is None:
            plain(self._module, dictionary, *args, **kwargs)
            found = {
                route.name: route for route, _ in log.checked.values() if (route.hook, route.dataloader) == call[:2]
            }
            log.collections[call] = [found[plain_name(name)] for name, _ in compat.members(dictionary)]
        for route, metric in zip(routes or (), members.values(), strict=False):
            log.add_metric(route, metric)

    def log_rows(self, name: str, columns: object, top_k: int | None, by: str | None) -> None:
        name, hook, loop = plain_name(name), self._hook(), self._loop
        try:
            checked = checked_columns(columns, top_k, by)
        except ValueError as error:
            raise ValueError(f"`log_rows({name!r}, ...)`: {error}") from None
        outbox = (
            self._log_of(loop.enter_stage()).outbox if self._allows_scalars(hook) else self._extras.outbox_for(hook)
        )
        if outbox.is_open and not loop.position.is_padding and not self._trainer.barebones:
            route, places = self._artifact_route(hook, name, {}), loop.sample_places()
            for own in filter(None, (route, route.over_all_sets())):
                outbox.add_rows(
                    own.names(name, False)[0], checked, top_k, None if by is None else plain_name(by), places
                )

    def _hook(self) -> str:
        if (hook := lightning.current_hook(self._module)) is None and (hook := self._loop.lost_hook()) is not None:
            lightning.set_current_hook(self._module, hook)
        return hook or ""

    def _allows_scalars(self, hook: str) -> bool:
        if (allows := self._takes_scalars.get(hook)) is None:
            allows = self._takes_scalars[hook] = (
                lightning.may_log_scalars(self._trainer, hook) and not self._trainer.barebones
            )
        return allows

    def _parts(self, name: str, value: object) -> Iterable[Part]:
        if isinstance(value, Metric):
            return ((name, value),)
        is_whole = is_plain_scalar(value) and (type(value) is Tensor or not recognition.user_converter(value))
        if is_whole and not self._splitter.names_by_class(name):
            return ((name, value),)  # type: ignore[return-value]
        return self._splitter.split(name, value)

    def _checked(
        self, plain: Method, hook: str, name: str, options: dict[str, object], batch_size: int | None
    ) -> tuple[Route, Reduction]:
        checked = lightning.check_log_call(self._module, plain, name, {**options, "batch_size": batch_size})
        route = self._artifact_route(hook, name, options)._replace(
            on_step=checked.on_step,
            on_epoch=checked.on_epoch,
            prog_bar=bool(options["prog_bar"]),
            logger=checked.logger,
        )
        return route, Reduction(checked.reduction, checked.is_synced, options["sync_dist_group"])

    def _artifact_route(self, hook: str, name: str, options: Mapping[str, object]) -> Route:
        """With the defaults of a test step."""
        is_numbered, is_in_batch = bool(options.get("add_dataloader_idx", True)), self._loop.position.batch is not None
        on_step = is_in_batch and bool(options.get("on_step"))
        return Route(
            hook=hook,
            name=name,
            dataloader=self._loop.dataloader() if is_in_batch else None,
            add_dataloader_idx=is_numbered,
            on_step=on_step,
            on_epoch=options.get("on_epoch") is not False or not on_step,
            prog_bar=False,
            logger=options.get("logger") is not False,
            rank_zero_only=bool(options.get("rank_zero_only")),
            set_name=self._loop.set_name() if is_numbered else None,
        )

    def _log_artifacts(self, plain: Method, hook: str, parts: Iterable[Part], options: dict[str, object]) -> None:
        for key, part in parts:
            if isinstance(part, Deferred) and not self._trainer.barebones:
                self._extras.add_artifact(self._artifact_route(hook, key, options), part)
            else:
                plain(self._module, key, 0.0, **options)  # for Lightning's own error or warning
