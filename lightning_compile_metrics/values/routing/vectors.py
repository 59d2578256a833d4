"""Names the entries of a vector."""

import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...artifacts.foreign import plain_name
from ...artifacts.types import Array

Vector = Array | Sequence[float]


class Entries(NamedTuple):
    """The scalars of a vector, as one tensor."""

    values: Tensor
    names: dict[str, int]
    """Each scalar's full name, and its index in `values`. Two names may share an index."""


def entries(
    key: str,
    vector: Vector,
    labels: Sequence[str] | None,
    ids: Sequence[str] | None,
    monitors: Sequence[str],
    are_all_wanted: bool,
) -> Entries | None:
    """A monitor may name an entry by its label or by its index, for which the class `ids` stand where there are any."""
    wanted = (
        dict(zip(labels or map(str, range(len(vector))), range(len(vector)), strict=True)) if are_all_wanted else {}
    )
    for monitor in monitors:
        if monitor.startswith(f"{key}/"):
            name = monitor.removeprefix(f"{key}/").partition("/dataloader_idx_")[0]
            for label in (name, name.removesuffix("_epoch"), name.removesuffix("_step")):
                if known := next((names for names in (labels, ids) if names and label in names), None):
                    wanted[label] = known.index(label)
                elif ids is None and label.isdecimal() and int(label) < len(vector):
                    wanted[label] = int(label)
    if not wanted:
        return None
    if are_all_wanted:
        return Entries(as_tensor(vector), {f"{key}/{label}": index for label, index in wanted.items()})
    # Slices, because a list of indices would be copied to the device first.
    picked = torch.cat([as_tensor(vector[index : index + 1]) for index in wanted.values()])
    return Entries(picked, {f"{key}/{label}": index for index, label in enumerate(wanted)})


def as_tensor(values: Vector) -> Tensor:
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    is_double = array.dtype.kind == "f" and array.itemsize > 4
    return torch.from_numpy(
        array.astype(np.float64 if is_double else np.int64 if array.dtype.kind in "iu" else np.float32)
    )


def classes_in(result: Mapping[object, object]) -> list[str] | None:
    """The ids in a result's entry `classes`, as MeanAveragePrecision gives it: only those that occurred."""
    classes = result["classes"] if "classes" in result else None  # noqa: SIM401 (a ModuleDict has no `get`)
    if isinstance(classes, Array) and classes.ndim <= 1:
        classes = classes.reshape(-1).tolist()
    if not isinstance(classes, list | tuple) or not all(isinstance(item, numbers.Integral | str) for item in classes):
        return None
    return list(map(plain_name, classes)) if len(set(classes)) == len(classes) else None


def is_per_class(name: str, value: object, count: int) -> bool:
    """Whether an entry beside `classes` has one value for each of them."""
    if name == "classes":
        return False
    if isinstance(value, list | tuple):
        return len(value) == count and all(isinstance(item, numbers.Real) for item in value)
    if not isinstance(value, Array) or (isinstance(value, np.ndarray) and value.dtype.kind not in "biuf"):
        return False
    # torchmetrics squeezes the vector of a single class, and then only its name tells it from a mean.
    return tuple(value.shape) == (count,) or (count == 1 and value.ndim == 0 and "per_class" in name)
