"""To be removed: import `problem` from `_compat.torchmetrics_functions`."""

from ..._compat.torchmetrics_functions import problem as problem
