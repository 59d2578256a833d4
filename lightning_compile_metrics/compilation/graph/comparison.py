"""Whether two runs differ by more than rounding explains."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors import noise_like

GRADIENT = "the gradient of "

# Of a tensor's norm, by the coarsest type in the graph. Compiled code keeps more digits between operations.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-6}
_NOISE_MARGIN = 4
# A very small gradient is judged on this share of the others' size.
_FLOOR = 1e-2
_SUMS, _ROWS_PER_BLOCK = 1 << 16, 1 << 13


class Digest(NamedTuple):
    """What is compared of one result. A large tensor's digest is small, so two runs' results never coexist."""

    form: str
    values: Tensor | None = None


Digests = Mapping[str, Digest]
_NOTHING = Digest("None")


class Difference(NamedTuple):
    """How one compiled result differs from the eager one. The numbers are root mean squares."""

    text: str
    error: float = math.inf
    size: float = 0.0
    negligible: float = 0.0
    """An error that does not matter if the result is zero in theory."""

    def is_rounding(self, movement: float) -> bool:
        """Whether it is to be expected of an eager result that rounding noise in the inputs moves by this much."""
        limit = _NOISE_MARGIN * movement
        # A result that is all noise, such as the gradient of a bias before batch norm, depends on the order of sums.
        return self.error <= limit < math.inf or (self.size <= limit and self.error <= self.negligible)


def digest(value: object) -> Digest:
    if not isinstance(value, Tensor):
        return Digest(repr(value))
    tensor = value.detach().to_dense()
    is_small = tensor.numel() <= _SUMS or _is_exact(tensor)
    # A copy, since the tensor may change in place before the comparison.
    values = _widened(tensor).clone() if is_small else _condensed(tensor.flatten())
    return Digest(f"{value.dtype} of shape {tuple(value.shape)}", values)


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """The type whose rounding dominates a computation with all of these."""
    present = {dtype.to_real() for dtype in dtypes if dtype is not None}
    coarse = next((dtype for dtype in _TOLERANCES if dtype in present), torch.float32)
    is_shortened = coarse == torch.float32 and _has_short_float32_products()
    return torch.float16 if is_shortened else coarse


def differences(eager: Digests, compiled: Digests, dtype: torch.dtype) -> dict[str, Difference]:
    """The results that differ by more than the tolerance for `dtype`."""
    sizes, tolerance = {name: size_of(value) for name, value in eager.items()}, _TOLERANCES[dtype]
    gradients = sorted(size for name, size in sizes.items() if name.startswith(GRADIENT))
    found = {}
    for name, expected in eager.items():
        value, is_gradient = compiled[name], name.startswith(GRADIENT)
        typical = gradients[len(gradients) * 3 // 4] if is_gradient else 0.0
        scale = sizes[name] + _FLOOR * typical
        if value.form != expected.form and not (is_gradient and _NOTHING.form in (value.form, expected.form)):
            found[name] = Difference(f"is {value.form} instead of {expected.form}")
        elif not (error := distance(value, expected)) <= tolerance * scale:
            text = f"is off by {error / scale:.1%}" if scale and error < math.inf else "has different values"
            found[name] = Difference(text, error, sizes[name], tolerance**0.5 * typical)
    return found


def described(found: Mapping[str, Difference]) -> str:
    """The first difference, for a message."""
    name, difference = next(iter(found.items()))
    more = f", and {len(found) - 1} more results differ" if len(found) > 1 else ""
    return f"{name.partition(' (input')[0]} {difference.text}{more}"


def size_of(result: Digest) -> float:
    if result.values is None:
        return 0.0
    return 1.0 if _is_exact(result.values) else _root_mean_square(result.values.nan_to_num(0, 0, 0))


def distance(result: Digest, eager: Digest) -> float:
    """For integers, the share that differs. Where the eager value has overflowed, any other will do."""
    value, expected = result.values, eager.values
    if value is None or expected is None:
        return size_of(result) + size_of(eager)
    if result.form != eager.form:
        return math.inf
    if _is_exact(expected):
        return float((value != expected).sum()) / max(1, expected.numel())
    return _root_mean_square(torch.where(expected.isfinite(), value - expected, 0))


def _condensed(flat: Tensor) -> Tensor:
    """A sample of the values, and a randomly weighted sum of each short row of them, taken block by block.

    Every value counts in one sum, and the sums of a difference have about that difference's root mean square.
    """
    width = math.ceil(len(flat) / _SUMS)
    weights = noise_like(_widened(flat[:width]), 0)
    weights += weights.sgn()  # none may be close to zero
    weights /= weights.norm()
    parts = [_widened(flat[::width])]
    for block in flat.split(width * _ROWS_PER_BLOCK):
        rows = torch.nn.functional.pad(_widened(block), (0, -len(block) % width)).view(-1, width)
        parts.append((rows * weights).sum(1))
    return torch.cat(parts)


def _has_short_float32_products() -> bool:
    backends = torch.backends
    settings = [backends.mkldnn.matmul]  # type: ignore[attr-defined]
    if torch.cuda.is_initialized():
        settings += [backends.cuda.matmul, backends.cudnn.conv]  # type: ignore[attr-defined]
    return any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _root_mean_square(tensor: Tensor) -> float:
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0  # a mask's -3e38 would overflow the squares
    if not 0 < largest < math.inf:
        return largest
    return largest * float(torch.linalg.vector_norm(tensor / largest)) / tensor.numel() ** 0.5
