"""Where `self.log` and `self.log_rows` end up while a Trainer with the callback runs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchmetrics import Metric, MetricCollection

from .._compat import lightning, results
from .._compat import torchmetrics as compat
from .._compat.results import Route
from ..artifacts import recognition
from ..artifacts.foreign import plain_name
from ..artifacts.rows import checked_columns
from .context import Context
from .lifecycle import Lifecycle
from .scalars import as_logged
from .values import Deferred, Entries, is_plain_scalar

LogOptions = dict[str, Any]
"""The arguments of `self.log`, other than the name, the value and `batch_size`."""


class Router:
    def __init__(self, trainer: lightning.Trainer, context: Context, lifecycle: Lifecycle) -> None:
        self._trainer, self._context, self._lifecycle = trainer, context, lifecycle
        self._module, self.splitter = trainer.lightning_module, context.splitter
        self.metrics_behind_scalars: dict[str, Metric] = {}
        # Lightning checks each distinct call once. A repeat with the same options skips those checks.
        self._scalars: dict[tuple[Any, ...], tuple[LogOptions, Any]] = {}
        self._routes: dict[tuple[Any, ...], tuple[LogOptions, Route]] = {}
        self._collections: dict[tuple[Any, ...], tuple[LogOptions, list[Route]]] = {}

    def log(
        self, plain_log: Callable[..., None], name: str, value: Any, batch_size: int | None, options: LogOptions
    ) -> None:
        loop_results, hook = lightning.active_results(self._trainer), lightning.current_hook(self._module)
        if loop_results is None or hook is None or self._trainer.barebones:
            plain_log(name, 0.0, batch_size=batch_size, **options)  # for Lightning's own warning or error
            return
        is_whole = isinstance(value, Tensor | Metric | float) and (isinstance(value, Metric) or is_plain_scalar(value))
        is_whole = is_whole and not self._context.splitter.names_by_class(name)
        for key, part in [(name, value)] if is_whole else self._split(name, value):
            call = (hook, key, loop_results.dataloader_idx, id(loop_results))
            if not isinstance(part, Metric | Deferred):
                self._log_scalar(plain_log, loop_results, call, part, batch_size, options)
                continue
            known = self._routes.get(call)
            if known is None or known[0] != options:
                route = results.reserve(loop_results, plain_log, hook, key, {**options, "batch_size": 1})
                known = self._routes[call] = (options, route)
            stage = self._lifecycle.stage(loop_results)
            if isinstance(part, Metric):
                stage.log(known[1], part)
            else:
                stage.artifact_routes.add(known[1])
                stage.outbox.add(known[1], part, self._context.ledger.moment.is_padding)

    def repeat_collection(self, collection: MetricCollection, options: LogOptions) -> bool:
        """Log a collection as it was logged before. False if this is the first call of its kind."""
        loop_results, hook = lightning.active_results(self._trainer), lightning.current_hook(self._module)
        if loop_results is None:
            return False
        members = compat.by_base_name(collection)
        call = (hook, loop_results.dataloader_idx, id(loop_results), collection.prefix, collection.postfix, *members)
        known = self._collections.get(call)
        if known is None or known[0] != options:
            calls = [(hook, name, *call[1:3]) for name, _ in compat.members(collection)]
            if not all(own in self._routes and options.items() >= self._routes[own][0].items() for own in calls):
                return False
            known = self._collections[call] = (options, [self._routes[own][1] for own in calls])
        stage = self._lifecycle.stage(loop_results)
        for route, metric in zip(known[1], members.values(), strict=True):
            stage.log(route, metric)
        return True

    def log_rows(
        self, plain_log: Callable[..., None], name: str, columns: Any, top_k: int | None, by: str | None
    ) -> None:
        try:
            checked = checked_columns(columns, top_k, by)
        except ValueError as error:
            raise ValueError(f"`log_rows({name!r}, ...)`: {error}") from None
        loop_results, hook = lightning.active_results(self._trainer), lightning.current_hook(self._module)
        if loop_results is None or hook is None or self._trainer.barebones:
            plain_log(name, 0.0)
            return
        call = (hook, name, loop_results.dataloader_idx, id(loop_results))
        if call not in self._routes:
            options = {"on_step": False, "on_epoch": True, "add_dataloader_idx": True, "batch_size": 1}
            self._routes[call] = (options, results.reserve(loop_results, plain_log, hook, name, options))
        outbox, moment = self._lifecycle.stage(loop_results).outbox, self._context.ledger.moment
        if outbox.is_open and not moment.is_padding:
            key = self._routes[call][1].names(name, False)[0]
            outbox.add_rows(key, checked, top_k, None if by is None else plain_name(by), moment.sample_positions())

    def _split(self, name: str, value: Any) -> list[tuple[str, Any]]:
        if (
            is_plain_scalar(value)
            and not recognition.user_converter(value)
            and not self._context.splitter.names_by_class(name)
        ):
            return [(name, value)]
        parts: list[tuple[str, Any]] = []
        for key, part in self._context.splitter.split(name, value):
            if isinstance(part, Entries):
                values = self._as_floats(part.values)
                parts += [(own, values[index]) for own, index in part.names.items()]
            else:
                parts.append((key, self._as_floats(part) if isinstance(part, Tensor) else part))
        return parts

    def _as_floats(self, values: Tensor) -> Tensor:
        """Lightning would warn about each integer entry, and keep arrays on the CPU."""
        return (values if values.is_floating_point() else values.float()).to(self._module.device)

    def _log_scalar(
        self,
        plain_log: Callable[..., None],
        loop_results: Any,
        call: tuple[Any, ...],
        value: Any,
        batch_size: int | None,
        options: LogOptions,
    ) -> None:
        hook, name, *_ = call
        known = self._scalars.get(call)
        if known is not None and known[0] == options:
            logged = as_logged(value, self._module.device)
            results.log_again(self._trainer, loop_results, hook, known[1], logged, batch_size)
            return
        if call in self._routes:
            raise ValueError(
                f"`self.log({name!r}, ...)` in `{hook}` got both a scalar and something else. Use two keys."
            )
        plain_log(name, value, batch_size=batch_size, **options)
        if (origin := self._context.ledger.moment.origin_of(value)) is not None:
            self.metrics_behind_scalars[name] = origin
        if (item := results.item_for(loop_results, hook, name, options["add_dataloader_idx"])) is not None:
            self._scalars[call] = (options, item)
