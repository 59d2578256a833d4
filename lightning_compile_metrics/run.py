"""Everything that exists only while a Trainer call runs. Neither the callback nor the module refers to it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ._compat import lightning
from ._compat.result_table import print_names_verbatim
from ._messages import Messages
from ._patch import Patches
from .compilation.compiler import Compiler
from .compilation.state_dict import load_either_form
from .metrics.ledger import Ledger
from .metrics.transport import Transport
from .monitors.watch import Watch
from .options import Options
from .routing import resume
from .routing.class_names import ClassNames
from .routing.context import Context
from .routing.lifecycle import Lifecycle
from .routing.router import Router
from .routing.stage import Stage
from .routing.values import Splitter

CHECKPOINT_KEY = "lightning_compile_metrics"
FORMAT_VERSION = 1

RUNS: dict[int, "Run"] = {}
"""By the id of the Trainer."""


def run_of(module: lightning.LightningModule) -> "Run | None":
    run = RUNS.get(id(lightning.trainer_of(module)))
    return run if run is not None and run.module is module else None


class Run:
    def __init__(
        self, trainer: lightning.Trainer, options: Options, routes_logs: bool, on_close: Callable[["Run"], None]
    ) -> None:
        lightning.check_private_names(trainer)
        module = self.module = trainer.lightning_module
        self._trainer, self._options = trainer, options
        self._messages = Messages(trainer.is_global_zero)
        self._patches = patches = Patches()
        self._saved: dict[str, Any] | None = None
        self.compiler = Compiler(trainer, options, self._messages)
        self.watch = Watch(trainer, self._messages, patches)
        self.class_names = ClassNames(options.class_names, trainer, self._messages)
        self.router: Router | None = None
        self._lifecycle: Lifecycle | None = None

        for outer in RUNS.values():
            if outer.module is module:  # a hook of one Trainer has started another
                outer.stand_aside(patches)
        RUNS[id(trainer)] = self
        patches.callback(RUNS.pop, id(trainer), None)
        patches.callback(on_close, self)
        # This comes after every callback's `on_exception`, one of which may save a checkpoint.
        patches.wrap(trainer.strategy, "on_exception", self._close_after_exception)
        if not routes_logs:
            patches.wrap(module, "load_state_dict", partial(load_either_form, module))
        elif trainer.state.fn != "predict":
            ledger = Ledger(self._metric_holders, options.fast_metrics)
            patches.callback(ledger.close)
            print_names_verbatim(trainer, patches)
            splitter = Splitter(options, self.class_names, ledger.moment.origin_of, self.watch.names)
            self._context = Context(ledger, Transport(trainer.strategy), splitter, self._messages)
            self._lifecycle = Lifecycle(trainer, options, self._context, patches)
            self._lifecycle.on_stage_finished = self._tell_watch
            self.watch.refresh_catalog = self._list_routed_names
            self.router = Router(trainer, self._context, self._lifecycle)

    def close(self) -> None:
        try:
            self.compiler.close()
        finally:
            self._patches.close()

    def stand_aside(self, patches: Patches) -> None:
        self.compiler.stand_aside(patches)
        if self._lifecycle:
            self._context.ledger.stand_aside(patches)

    def begin_stage(self) -> None:
        if self._lifecycle:
            self._lifecycle.stage()

    def sync_stage(self) -> None:
        self.compiler.end_pass()
        if self._lifecycle:
            self._lifecycle.sync()

    def begin_training(self) -> None:
        saved, self._saved = self._saved, None
        self.begin_stage()
        unfinished = saved and saved["unfinished_epoch"]
        if self._lifecycle and unfinished and unfinished["epoch"] == self._trainer.current_epoch:
            device = self._trainer.strategy.root_device
            resume.restore(unfinished["ranks"], self._lifecycle.stage(), self._context, device, self._options.max_rows)
        self.watch.start(saved["monitors"] if saved else None)

    def save_to(self, checkpoint: dict[str, Any]) -> None:
        stage, unfinished = self._lifecycle and self._lifecycle.training_stage, None
        if stage and not stage.epoch.is_synced:
            unfinished = {"epoch": self._trainer.current_epoch, "ranks": resume.save(stage, self._context)}
        checkpoint[CHECKPOINT_KEY] = {
            "format": FORMAT_VERSION,
            "unfinished_epoch": unfinished,
            "monitors": self.watch.state(),
        }

    def load_from(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(CHECKPOINT_KEY) if self._trainer.state.fn == "fit" else None
        if saved is not None and saved.get("format") != FORMAT_VERSION:
            self._messages.warn(
                f"The checkpoint's metric state has format {saved.get('format')!r}, and this version reads "
                f"{FORMAT_VERSION}. Upgrade lightning-compile-metrics, "
                "or the resumed epoch's values cover only its rest."
            )
            saved = None
        self._saved = saved

    def _close_after_exception(self, on_exception: Callable[[BaseException], None], exception: BaseException) -> None:
        try:
            self.close()
        finally:
            on_exception(exception)

    def _metric_holders(self) -> dict[str, object]:
        trainer = self._trainer
        holders = {f"<{type(c).__name__} {index}>": c for index, c in enumerate(trainer.callbacks)}
        return {
            "": trainer.lightning_module,
            **holders,
            **({"<datamodule>": trainer.datamodule} if trainer.datamodule else {}),
        }

    def _tell_watch(self, stage: Stage) -> None:
        if self._trainer.state.fn == "fit":
            self._add_to_catalog(stage)
            self.watch.end_stage(stage.published_names())

    def _list_routed_names(self) -> None:
        if self._lifecycle and (stage := self._lifecycle.training_stage):
            self._add_to_catalog(stage)

    def _add_to_catalog(self, stage: Stage) -> None:
        catalog = self.watch.catalog
        self.watch.metrics_by_key.update(self.router.metrics_behind_scalars if self.router else {})
        self.watch.metrics_by_key.update({route.name: entry.metric for route, entry in stage.entries.items()})
        for route, keys in stage.scalar_keys(self.watch.names()).items():
            catalog.add(route, stage.name == "train", [route.name] if keys is None else keys)
            (catalog.unresolved.add if keys is None else catalog.unresolved.discard)(route.name)
