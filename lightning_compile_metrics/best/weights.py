"""`restore_best`: loads the checkpoint of the best moment when training ends, as `ckpt_path="best"` would."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import fsspec

from .._compat import lightning, lightning_checkpoints
from .._compat.packages import CallbackOfBothPackages
from .._messages import Messages, quoted, summary
from ..monitor import Monitor, checkpoints
from .results import Moment


def chosen_name(choice: bool | str, judges: Mapping[str, Monitor]) -> str:
    """Raises a ValueError unless `choice`, the value of `restore_best`, selects one monitored name."""
    names = [name for name in judges if choice in (True, name)]
    names = [name for name in names if not judges[name].is_plateau] or names
    if len(names) != 1:
        fix = (
            "Give `restore_best` one of them." if judges else "Add a ModelCheckpoint or EarlyStopping with `monitor=`."
        )
        raise ValueError(
            f"`restore_best={choice!r}` must select one monitored name, but the monitored names are "
            f"[{quoted(judges)}]. {fix}"
        )
    return names[0]


class _Unavailable(Exception):
    """Says why the best weights cannot be had. Every rank raises it."""


class BestWeights:
    """Saves a checkpoint where no ModelCheckpoint does, and loads the best one. All ranks make the same calls."""

    def __init__(self, trainer: lightning.Trainer, name: str, messages: Messages) -> None:
        self._trainer, self.name, self._messages = trainer, name, messages
        self._folder = os.path.join(trainer.default_root_dir, "restore_best")
        # Without ".ckpt", so that a program that searches for its own checkpoints does not find it.
        self._own_file: str = trainer.strategy.broadcast(os.path.join(self._folder, f"{uuid.uuid4().hex[:12]}.pt"))
        self.are_restored = False

    def needs_more_than(self, checkpoint: Any) -> bool:
        """With `save_weights_only`, a ModelCheckpoint's file lacks the callbacks' states, such as averaged weights."""
        return checkpoint.save_weights_only and any(callback.state_dict() for callback in self._callbacks())

    def save(self, moment: Moment) -> None:
        """Write the present weights to a file of our own, once for each moment."""
        trainer = self._trainer
        if moment.file == self._own_file:
            return
        moment.file = self._own_file
        try:
            trainer.save_checkpoint(self._own_file, weights_only=False)
        except Exception as error:
            trainer.strategy.barrier()  # the one in `save_checkpoint`, at which the other ranks may wait
            self._warn(f"saving {self._own_file} raised {summary(error)}", "Check the Trainer's `default_root_dir`")

    def restore(self, path: str, step: float | None) -> None:
        """Load the weights of `step` from a file, or leave the module as it is and warn."""
        try:
            self._load(path, step)
            self.are_restored = True
        except _Unavailable as reason:
            self._warn(str(reason), "Keep the checkpoint files where all ranks can read them")

    def _load(self, path: str, step: float | None) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if not path:
            raise _Unavailable("no checkpoint of this module's best value is known")
        with self._on_all_ranks(path):  # which also waits for the rank that writes the file
            lightning_checkpoints.finish_saving(trainer)
            tensors = [*module.parameters(), *module.buffers()]
            present = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        if trainer.strategy.restore_checkpoint_after_setup:  # its ranks read together, so none may fail alone
            with self._on_all_ranks(path):
                filesystem, location = fsspec.core.url_to_fs(path)
                filesystem.info(location)
        with ExitStack() as unless_loaded:
            for tensor, copy in zip(tensors, present, strict=True):
                unless_loaded.callback(tensor.data.copy_, copy)
            with self._on_all_ranks(path):
                checkpoint = lightning_checkpoints.load_without_optimizers(trainer, path, self._is_trusted(path))
                if step is not None and checkpoint.get("global_step", step) != step:
                    raise ValueError(f"it holds the weights of step {checkpoint['global_step']}, and not of {step}")
            with self._on_all_ranks(path):
                self._apply(checkpoint)
            unless_loaded.pop_all()

    def _apply(self, checkpoint: dict[str, Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        module.on_load_checkpoint(checkpoint)
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
        if "callbacks" not in checkpoint:
            return
        for callback in self._callbacks():
            callback.on_load_checkpoint(trainer, module, checkpoint)
            if state := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        # WeightAveraging has just put the weights that training would go on from in place of the validated ones.
        trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)

    def _callbacks(self) -> list[Any]:
        """Those whose state may belong to the model. The others describe the run, and stay as it has left them."""
        names = ("Checkpoint", "EarlyStopping", "Timer")
        of_the_run = tuple(kind for name in names for kind in lightning.classes(f"callbacks.{name}"))
        of_the_run += (CallbackOfBothPackages,)
        return [callback for callback in self._trainer.callbacks if not isinstance(callback, of_the_run)]

    def _is_trusted(self, path: str) -> bool:
        """A resumed checkpoint can name any path. Only the user's own checkpoint folders may hold arbitrary pickles."""
        folders = [self._folder, *(checkpoint.dirpath for checkpoint in checkpoints(self._trainer))]
        insides = [path.removeprefix(os.path.join(str(folder), "")) for folder in folders]
        return any(inside != path and ".." not in inside for inside in insides)

    @contextmanager
    def _on_all_ranks(self, path: str) -> Iterator[None]:
        problem = None
        try:
            yield
        except Exception as error:
            problem = summary(error)
        if not self._trainer.strategy.reduce_boolean_decision(problem is None):
            raise _Unavailable(f"{path} cannot be loaded ({problem or 'on another rank'})")

    def _warn(self, reason: str, fix: str) -> None:
        text = f"`restore_best` cannot restore the weights of the best {self.name!r}, because {reason}. {fix}."
        self._messages.warn(text, topic="restore_best")
