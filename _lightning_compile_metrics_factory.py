"""The entry point through which LIGHTNING_COMPILE_METRICS adds the callback to a Trainer.

Every Trainer in the environment loads this, so it stands outside the package, which it imports only when asked to.
"""

import dataclasses
import json
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_compile_metrics import CompileMetricsCallback

VARIABLE = "LIGHTNING_COMPILE_METRICS"
_FORMS = """Set it to 1, to 0, or to the callback's arguments as a JSON object, such as '{"compile": false}'."""


def callbacks() -> "list[CompileMetricsCallback]":
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() in ("", "0", "false"):
        return []
    try:
        arguments = {} if text.lower() in ("1", "true") else json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{VARIABLE}={text[:60]!r} is not JSON: {error}. {_FORMS}") from None
    if not isinstance(arguments, dict):
        raise ValueError(f"{VARIABLE}={text[:60]!r} is not a JSON object. {_FORMS}")

    from lightning_compile_metrics import CompileMetricsCallback
    from lightning_compile_metrics._compat.entry_point import keep_out_of_the_given_list

    try:
        callback = CompileMetricsCallback(**arguments)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{VARIABLE} has a wrong argument. {error}") from None
    callback._options = dataclasses.replace(callback._options, is_from_environment=True)  # noqa: SLF001
    keep_out_of_the_given_list(callback)
    return [callback]
