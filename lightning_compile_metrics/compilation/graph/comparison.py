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
# Multiples of eager mode's own rounding error. Of a few values, that error can be small by chance.
_MARGIN, _MARGIN_OF_FEW, _FEW = 3, 32, 32
_SMALL = 0.05
_CLOSE = 0.25
_LOWEST_SCORE = -5e3
_SUMS, _ROWS_PER_BLOCK = 1 << 12, 1 << 8


class Digest(NamedTuple):
    """What is compared of one result. It is small and on the host, so two runs' results never coexist on a device."""

    form: str
    values: Tensor | None = None
    size: float = 0.0
    """The root mean square of the finite values, or 1 for integers."""


Digests = Mapping[str, Digest]


class Difference(NamedTuple):
    """How one result differs from the eager one."""

    text: str
    may_be_chance: bool = False
    """Whether a right graph can differ so on one batch, as when rounding flips a ReLU."""


def digest(value: object) -> Digest:
    if not isinstance(value, Tensor):
        return Digest(repr(value))
    form, flat = f"{value.dtype} of shape {tuple(value.shape)}", value.detach().to_dense().flatten()
    if _is_exact(flat):
        return Digest(form, flat.to("cpu", copy=True), 1.0)
    values = (_widened(flat) if len(flat) <= _SUMS else _condensed(flat)).to("cpu", copy=True)
    return Digest(form, values, _root_mean_square(values.nan_to_num(0, 0, 0)))


def digest_output(value: object) -> Digest:
    """The -1e9 of masked scores would drown the other values, so it counts as zero."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided and value.numel():
        scores = value.detach()
        if (lowest := float(scores.min())) < _LOWEST_SCORE:
            rest = scores.masked_fill(scores <= lowest / 2, 0)
            if 0 < rest.abs().max() < -lowest / 100:
                return digest(rest)
    return digest(value)


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    """The type whose rounding dominates a computation with all of these."""
    present = {dtype.to_real() for dtype in dtypes if dtype is not None}
    return next((dtype for dtype in _TOLERANCES if dtype in present), torch.float32)


def has_overflowed(results: Iterable[tuple[str, Digest]]) -> bool:
    gradients = [value.values for name, value in results if name.startswith(GRADIENT)]
    return not all(values is None or values.isfinite().all() for values in gradients)


def rounding_errors(eager: Digests, reference: Digests) -> dict[str, float]:
    """How far each eager result is from that of a run in higher precision."""
    return {name: _distance(reference.get(name, value), value) for name, value in eager.items()}


def assumed_rounding_errors(eager: Digests, dtype: torch.dtype) -> dict[str, float]:
    """Where there is no higher precision. It covers the gradients that are zero in theory."""
    error = _TOLERANCES[dtype] / 100 * _typical_gradient(eager)
    return {name: error for name in eager if name.startswith(GRADIENT)}


def mostly_rounding(found: Digests, eager: Digests, rounding: Mapping[str, float]) -> list[str]:
    """The small gradients that are mostly rounding error, such as that of a bias before batch norm."""
    small = _SMALL * _typical_gradient(eager)
    gradients = [name for name in eager if name.startswith(GRADIENT)]
    return [name for name in gradients if rounding[name] > 0.85 * eager[name].size and found[name].size <= small]


def differences(
    found: Digests, eager: Digests, dtype: torch.dtype, rounding: Mapping[str, float]
) -> dict[str, Difference]:
    """The results that differ by more than the tolerance for `dtype`, and than eager mode's `rounding` explains."""
    tolerance = _TOLERANCES[torch.float16 if dtype == torch.float32 and _has_short_float32_products() else dtype]
    differing = {}
    for name, expected in eager.items():
        # Python may return objects with attributes that dynamo does not rebuild.
        value, noise, is_gradient = found.get(name, expected), rounding.get(name, 0.0), name.startswith(GRADIENT)
        if value.form != expected.form and not (is_gradient and "None" in (value.form, expected.form)):
            differing[name] = Difference(f"is {value.form} instead of {expected.form}")
        elif not (error := _distance(value, expected)) <= max(tolerance * expected.size, _MARGIN * noise):
            share = error / expected.size if expected.size else math.inf
            differing[name] = Difference(
                f"is off by {share:.1%}" if share < math.inf else "has different values",
                (is_gradient and share <= _SMALL) or (_has_few_values(value) and error <= _MARGIN_OF_FEW * noise),
            )
    return differing


def drowned(found: Digests, eager: Digests, reference: Digests) -> dict[str, Difference]:
    """The results in which rounding is large enough to hide a wrong sign, a missing term or a factor."""
    unclear = {}
    for name, expected in eager.items():
        value, exact = found[name], reference[name]
        error = _distance(value, exact)
        if _distance(value, expected) <= _CLOSE * expected.size or error <= _CLOSE * exact.size:
            continue
        # Flipped ReLUs turn a deep network's gradient by up to 60 degrees here, but hardly change its norm.
        is_aligned = error <= min(value.size, exact.size) and abs(value.size - exact.size) <= _CLOSE * exact.size
        if not (is_aligned and name.startswith(GRADIENT)) or _has_few_values(value):
            unclear[name] = Difference("is mostly rounding error, in eager mode too")
    return unclear


def described(found: Mapping[str, Difference]) -> str:
    """The first difference, for a message."""
    name, difference = next(iter(found.items()))
    more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    return f"{name.partition(' (input')[0]} {difference.text}{more}"


def _typical_gradient(results: Digests) -> float:
    sizes = sorted(value.size for name, value in results.items() if name.startswith(GRADIENT))
    return sizes[len(sizes) * 3 // 4] if sizes else 0.0


def _has_few_values(result: Digest) -> bool:
    return result.values is None or len(result.values) < _FEW


def _distance(result: Digest, eager: Digest) -> float:
    """For integers, the share that differs. Where the eager value has overflowed, any other will do."""
    value, expected = result.values, eager.values
    if value is None or expected is None:
        return result.size + eager.size
    if value.shape != expected.shape:
        return math.inf
    if _is_exact(expected):
        return float((value != expected).sum()) / max(1, len(expected))
    return _root_mean_square(torch.where(expected.isfinite(), value - expected, 0))


def _condensed(flat: Tensor) -> Tensor:
    """A sample of the values, and a randomly weighted sum of each row of them, taken block by block.

    Every value counts in one sum, and the sums of a difference have about that difference's root mean square.
    """
    width = math.ceil(len(flat) / _SUMS) | 1  # an even step would sample the same few columns of a matrix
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
