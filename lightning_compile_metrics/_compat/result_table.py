"""The table that `validate()` and `test()` print."""

import sys
from collections.abc import Callable

from torch import Tensor

from .._patch import Patches
from . import lightning
from .packages import loaded_packages


def print_names_verbatim(trainer: lightning.Trainer, patches: Patches) -> None:
    """Lightning hands the names to Rich as markup, which drops a class named `[b]` and raises for `[/b]`."""
    if sys.modules[f"{loaded_packages()[0]}.loops.evaluation_loop"]._RICH_AVAILABLE:
        for loop in (trainer.validate_loop, trainer.test_loop):
            patches.wrap(loop, "_print_results", _print_escaped)


def _print_escaped(print_results: Callable[..., None], results: list[dict[str, Tensor]], stage: str) -> None:
    from rich.markup import escape

    print_results([{escape(name): value for name, value in result.items()} for result in results], stage)
