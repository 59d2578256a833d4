"""torch's private record of the frame that dynamo is tracing."""

import torch


def is_dynamo_at_work() -> bool:
    """Whether the caller is dynamo's own code. `torch.compiler.is_compiling` does not tell in all versions."""
    try:
        return torch._guards.TracingContext.try_get() is not None
    except AttributeError:  # the gate for compiling is then closed
        return False
