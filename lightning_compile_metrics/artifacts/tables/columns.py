"""Checks the arguments of `log_rows`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..._messages import quoted
from ..foreign import is_instance, plain_name
from ..recognition import cell
from ..types import Marked


def checked_columns(columns: object, top_k: object, by: object) -> dict[str, object]:
    """`log_rows`' columns by name. Raises a ValueError that says what is wrong with them."""
    if is_instance(columns, "pandas", "DataFrame") or is_instance(columns, "polars", "DataFrame"):
        columns = {name: columns[name] for name in columns.columns}
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError("`columns` must be a dict from each column's name to one value per sample.")
    lengths = {plain_name(name): _length(name, column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in list(lengths.items())[:12])
        raise ValueError(f"the columns differ in length: {listed}. Give each one value per sample.")
    if top_k is not None and (isinstance(top_k, bool) or not isinstance(top_k, int) or top_k < 1):
        raise ValueError(f"`top_k` must be a whole number of at least 1, not {top_k!r}.")
    if top_k is not None and by is None:
        raise ValueError(f"`top_k` needs `by`, the column to rank by: one of {quoted(columns)}.")
    if by is not None and by not in columns:
        raise ValueError(f"by={by!r} is not a column. Choose one of {quoted(columns)}.")
    if by is not None and not _is_one_number_per_sample(columns[by]):
        raise ValueError(f"by={by!r} must be a column with one number per sample.")
    return {plain_name(name): column for name, column in columns.items()}


def _length(name: object, column: Any) -> int:
    values = column.payload if isinstance(column, Marked) else column
    is_sequence = isinstance(values, Sequence) and not isinstance(values, str | bytes)
    if not is_sequence and not getattr(values, "shape", ()):
        raise ValueError(f"column {name!r} must have one value per sample, but is a single {type(values).__name__}.")
    if isinstance(column, Marked) and len(values):
        column.holding(values[0]).check()
    return len(values)


def _is_one_number_per_sample(column: Any) -> bool:
    if isinstance(column, Tensor):
        return column.numel() == len(column) and not column.is_complex()
    return not isinstance(column, Marked) and all(isinstance(cell(value), int | float | None) for value in column)
