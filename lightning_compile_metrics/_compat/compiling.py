"""The private names that the compiler's bookkeeping reads: failed guards, step marks, and steps that are logged."""

from contextlib import ExitStack, suppress

import torch

from . import lightning

NEEDED = ("_dynamo.utils.guard_failures",)


class FailedGuards:
    """torch's own words for why its graphs did not fit a call."""

    def __init__(self) -> None:
        self._read: dict[object, int] = {}
        self.take()

    def take(self) -> list[str]:
        """The first line of each that is new."""
        found = []
        for code, failures in list(torch._dynamo.utils.guard_failures.items()):
            found += [str(failure).strip().partition("\n")[0] for failure in failures[self._read.get(code, 0) :]]
            self._read[code] = len(failures)
        return found


def may_be_logged(trainer: lightning.Trainer) -> bool:
    """Whether loggers record this training step. True on a version of Lightning that does not tell."""
    with suppress(AttributeError):
        return lightning.records_this_training_step(trainer)
    return True


def restore_step_marks_later(stack: ExitStack) -> None:
    """After a single mark, torch no longer finds the steps of the user's own CUDA graphs by itself."""
    with suppress(ImportError, AttributeError):
        from torch._inductor.cudagraph_trees import MarkStepBox

        if not MarkStepBox.mark_step_counter:
            stack.callback(setattr, MarkStepBox, "mark_step_counter", 0)
