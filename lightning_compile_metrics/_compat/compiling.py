"""torch's private counter of the steps that are marked for CUDA graphs."""

from contextlib import ExitStack, suppress


def restore_step_marks_later(stack: ExitStack) -> None:
    """After a single mark, torch no longer finds the steps of the user's own CUDA graphs by itself."""
    with suppress(ImportError, AttributeError):
        from torch._inductor.cudagraph_trees import MarkStepBox

        if not MarkStepBox.mark_step_counter:
            stack.callback(setattr, MarkStepBox, "mark_step_counter", 0)
