"""Old names."""

from .builtin import BuiltinMetricAdapter as KnownUnit  # noqa: F401
