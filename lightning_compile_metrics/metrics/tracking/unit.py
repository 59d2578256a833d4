"""Old names."""

from .adapter import MetricAdapter as Unit  # noqa: F401
from .adapter import State, Unrepeatable, Update, copy_of_state, holds_samples, update_count  # noqa: F401
