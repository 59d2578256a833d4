"""`lightning.pytorch` and `pytorch_lightning`: two copies of one library, of which the user's program picks one.

This package imports neither. Whichever is imported last takes over the logger and the warning category of both, so an
import of ours would take Lightning's messages out of reach of the user's settings.
"""

import sys
from typing import TYPE_CHECKING

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def loaded_packages() -> list[str]:
    return [package for package in PACKAGES if package in sys.modules]


class _Root:
    """Python rejects new bases for a class whose only base is `object`."""


if TYPE_CHECKING:
    from lightning.pytorch import Callback as CallbackOfBothPackages
else:

    class CallbackOfBothPackages(_Root):
        """A subclass of each package's `Callback`, from the moment that the program imports that package."""


def _adopt_loaded_callback_classes() -> None:
    modules = [sys.modules.get(f"{package}.callbacks.callback") for package in PACKAGES]
    bases = (*(module.Callback for module in modules if module and hasattr(module, "Callback")), _Root)
    if CallbackOfBothPackages.__bases__ != bases:
        CallbackOfBothPackages.__bases__ = bases


class _ImportListener:
    """Finds no module. It only notices a package being imported, since `issubclass`, which LightningCLI asks before
    any code of ours runs, has no hook on the subclass's side."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(PACKAGES):
            _adopt_loaded_callback_classes()


_adopt_loaded_callback_classes()
if len(CallbackOfBothPackages.__bases__) <= len(PACKAGES):
    sys.meta_path.insert(0, _ImportListener)

__all__ = ["PACKAGES", "CallbackOfBothPackages", "loaded_packages"]
