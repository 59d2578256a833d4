"""Whether two runs of a graph differ by more than rounding explains."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

Results = Mapping[str, object]
OUTPUT, GRADIENT = "output ", "the gradient of "

# Of a tensor's norm, by the coarsest type in the graph. Compiled code keeps more digits between operations.
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-6}
_NOISE_MARGIN = 4
# A gradient that is zero in theory, as of a bias before batch norm, is judged on this share of the others' size.
_FLOOR = 1e-2


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    present = {dtype.to_real() for dtype in dtypes if dtype is not None}
    coarse = next((dtype for dtype in _TOLERANCES if dtype in present), torch.float32)
    is_shortened = coarse == torch.float32 and _has_short_float32_products()
    return torch.float16 if is_shortened else coarse


def differences(
    eager: Results, compiled: Results, dtype: torch.dtype, disturbed: Callable[[float], Results]
) -> dict[str, str]:
    """How each result differs, if it does. `disturbed(size)` is the eager run on inputs with that much noise."""
    sizes = {name: _size(value) for name, value in eager.items()}
    gradients = sorted(size for name, size in sizes.items() if name.startswith(GRADIENT))
    floor = _FLOOR * gradients[len(gradients) * 3 // 4] if gradients else 0.0
    found, errors = {}, {}
    for name, expected in eager.items():
        value, scale = compiled.get(name), sizes[name] + floor * name.startswith(GRADIENT)
        if _form(value) != _form(expected) and not (name.startswith(GRADIENT) and None in (value, expected)):
            found[name] = f"is {_form(value)} instead of {_form(expected)}"
        elif not (error := _distance(value, expected)) <= _TOLERANCES[dtype] * scale:
            errors[name] = error, scale
    # Some results are that sensitive: a tie in a top-k, or a long chain of normalisations.
    noise = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 16)
    for _ in range(3):
        if errors:
            other = disturbed(noise)
            errors = {n: e for n, e in errors.items() if not e[0] <= _NOISE_MARGIN * _distance(other[n], eager[n])}
    for name, (error, scale) in errors.items():
        found[name] = f"is off by {error / scale:.1%}" if scale and error < float("inf") else "has other values"
    return found


def _has_short_float32_products() -> bool:
    backends = torch.backends
    settings = [backends.mkldnn.matmul]  # type: ignore[attr-defined]
    if torch.cuda.is_initialized():
        settings += [backends.cuda.matmul, backends.cudnn.conv]  # type: ignore[attr-defined]
    return any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)


def _form(value: object) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _widened(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _root_mean_square(tensor: Tensor) -> float:
    largest = float(tensor.abs().max()) if tensor.numel() else 0.0  # a mask's -3e38 would overflow the squares
    if not 0 < largest < float("inf"):
        return largest
    return largest * float(torch.linalg.vector_norm(tensor / largest)) / tensor.numel() ** 0.5


def _size(value: object) -> float:
    if not isinstance(value, Tensor):
        return 0.0
    return 1.0 if _is_exact(value) else _root_mean_square(_widened(value).nan_to_num(0, 0, 0))


def _distance(value: object, expected: object) -> float:
    """For whole numbers, the share that differs. Where the eager value has overflowed, any other will do."""
    if not (isinstance(value, Tensor) and isinstance(expected, Tensor)):
        return _size(value) + _size(expected)
    if value.shape != expected.shape:
        return float("inf")
    if _is_exact(expected):
        return float((value != expected).sum()) / max(1, expected.numel())
    value, expected = _widened(value), _widened(expected)
    return _root_mean_square(torch.where(expected.isfinite(), value - expected, 0))
