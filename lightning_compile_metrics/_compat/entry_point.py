"""Lightning adds an entry point's callbacks to the very list that the user gave it. This takes one out again."""

import inspect
import traceback
from collections.abc import Callable

from .._patch import Patches


def keep_out_of_the_given_list(callback: object) -> None:
    """Call from the entry point. The Trainer gets the callback, and a list that the user keeps or saves does not."""
    patches = Patches()

    def reorder(original: Callable[[list[object]], list[object]], given: list[object]) -> list[object]:
        patches.close()
        reordered = original(list(given))
        given[:] = [other for other in given if other is not callback]
        return reordered

    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "on_trainer_init" and hasattr(frame.f_locals.get("self"), "_reorder_callbacks"):
            return patches.wrap(frame.f_locals["self"], "_reorder_callbacks", reorder)
