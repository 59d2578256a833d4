"""`restore_best`: puts the weights of the best moment back into the module when training ends."""

import copy
from typing import Any

import fsspec
from torch import Tensor

from .._compat import lightning, lightning_checkpoints
from .._messages import Messages, quoted, summary
from ..values.monitors.agreement import Agreement
from ..values.monitors.monitor import Monitor, checkpoints
from .results import FitResults


class BestWeights:
    """Restores from a ModelCheckpoint's file, or else from one copy on the host. All ranks make the same calls."""

    def __init__(
        self,
        trainer: lightning.Trainer,
        choice: bool | str,
        judges: dict[str, Monitor],
        results: FitResults,
        agreement: Agreement,
        messages: Messages,
    ) -> None:
        """Raises a ValueError unless `choice`, the value of `restore_best`, selects one monitored name."""
        names = [name for name in judges if choice in (True, name)]
        if len(names) != 1:
            fix = (
                "Give `restore_best` one of them."
                if judges
                else "Add a ModelCheckpoint or EarlyStopping with `monitor=`."
            )
            raise ValueError(
                f"`restore_best={choice!r}` must select one monitored name, but the monitored names are "
                f"[{quoted(judges)}]. {fix}"
            )
        self._trainer, self._results, self._agreement, self._messages = trainer, results, agreement, messages
        self.judge = judges[names[0]]
        self._copy: dict[str, Any] | None = None
        if record := results.best.get(self.judge.name):
            checksum = results.moments[self.judge.name]["checksum"]
            holds_them = record["step"] == trainer.global_step or (
                checksum is not None and checksum == self._checksum()
            )
            if agreement.on_all_ranks(holds_them):
                self.keep()

    def keep(self) -> None:
        """The module's present weights are the best ones."""
        self._copy = None
        if self.judge.saves:
            return
        if getattr(self._trainer.strategy, "zero_stage_3", False):
            self._warn("DeepSpeed's stage 3 keeps them outside the module")
            return
        try:
            model, sharded = lightning_checkpoints.local_shards(self._trainer)
            with sharded:
                self._copy = _on_host(lightning_checkpoints.as_validated(model, self._trainer).state_dict())
        except Exception as error:
            self._warn(f"copying them raised {summary(error)}", any_rank=True)

    def restore(self) -> bool:
        """Whether the module now holds the best weights. Otherwise a warning has said why not."""
        try:
            if self._agreement.on_all_ranks(self._copy is not None):
                self._load_copy()
                self._results.moments[self.judge.name]["checksum"] = self._checksum()
            else:
                self._load_file()
            return True
        except _Unavailable as reason:
            self._warn(str(reason))
        except Exception as error:
            self._warn(f"loading them raised {summary(error)}", any_rank=True)
        return False

    def _warn(self, reason: str, any_rank: bool = False) -> None:
        name = self.judge.name
        self._messages.warn(
            f"`restore_best` cannot restore the weights of the best {name!r}, because {reason}. Keep the files of a "
            f"`ModelCheckpoint(monitor={name!r})` where every rank can read them.",
            topic="restore_best",
            any_rank=any_rank,
        )

    def _load_copy(self) -> None:
        state, self._copy = self._copy or {}, None
        model, sharded = lightning_checkpoints.local_shards(self._trainer)
        with sharded:
            # Loading would fail halfway, as after pruning that has been made permanent.
            self._require(state.keys() == model.state_dict().keys(), "the module has different parameters now")
            model.load_state_dict(state, strict=self._trainer.lightning_module.strict_loading)

    def _load_file(self) -> None:
        trainer, name, module = self._trainer, self.judge.name, self._trainer.lightning_module
        record = self._results.best.get(name)
        self._require(
            bool(record) or self.judge.best_score() is not None, "it never had a value that could be compared"
        )
        # A checkpoint from plain Lightning, or from an earlier release, names the file only in the callback's state.
        path = self._results.moments[name]["file"] if record else ""
        if not path and self.judge.saves:
            path = str(self.judge.owner.best_model_path)
        lightning_checkpoints.finish_saving(trainer)
        # This also waits for the rank that writes the file.
        self._require(bool(path), "they are from before this `fit`, and no ModelCheckpoint has kept them")
        if trainer.strategy.restore_checkpoint_after_setup:  # its ranks load together, so none may fail alone
            filesystem, location = fsspec.core.url_to_fs(path)
            self._require(filesystem.exists(location), f"{path} is missing")
        # A resumed checkpoint can name any path. Only the user's own checkpoint folders may hold arbitrary pickles.
        insides = [path.removeprefix(str(checkpoint.dirpath)) for checkpoint in checkpoints(trainer)]
        is_trusted = any(inside != path and ".." not in inside for inside in insides)
        try:
            checkpoint, problem = lightning_checkpoints.load_without_optimizers(trainer, path, is_trusted), ""
        except Exception as error:
            checkpoint, problem = {}, f" ({summary(error)})"
        self._require(not problem, f"{path} cannot be read{problem}")
        self._require(
            not record or checkpoint.get("global_step", record["step"]) == record["step"],
            f"{path} has been overwritten",
        )
        module.on_load_checkpoint(checkpoint)
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)

    def _require(self, holds: bool, reason: str) -> None:
        if not self._agreement.on_all_ranks(holds):
            raise _Unavailable(reason)

    def _checksum(self) -> float:
        return sum(weight.detach().abs().float().sum().item() for weight in self._trainer.lightning_module.parameters())


class _Unavailable(Exception):
    """Says why the best weights cannot be had. Every rank raises it."""


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    """A deep copy of a state dict, in which tied weights still share their memory."""
    copies: dict[object, Tensor] = {}
    memo: dict[int, Any] = {}
    for value in state.values():
        if isinstance(value, Tensor):
            is_dense = type(value) is Tensor and not value.is_sparse
            key = (value.data_ptr(), value.shape, value.stride(), value.dtype) if is_dense else id(value)
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            memo[id(value)] = copies[key]
    return copy.deepcopy(state, memo)
