"""The callback's entry in a checkpoint: its form, the migration of earlier formats, and its check."""

import hashlib
import types
import typing
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from ..._compat import torchmetrics as compat
from ...artifacts.tables.rows import Rows
from ..routing.route import Route
from .monitors import Monitors, migrated

KEY = "lightning_compile_metrics"
FORMAT = 3

_PLAIN = (Tensor, str, bytes, int, float, bool, type(None))


class StoredMetric(TypedDict):
    route: dict[str, Any]
    path: str


class StoredTotal(TypedDict):
    route: dict[str, Any]
    reduction: typing.Literal["mean", "sum", "min", "max"]
    synced: bool
    value: Tensor
    weight: Tensor


class StoredRank(TypedDict):
    """One data-parallel rank's share of an unfinished epoch."""

    shard: int
    states: dict[str, list[list[dict[str, Any]]]]
    with_earlier_epochs: dict[str, list[dict[str, Any]]]
    on_host: dict[str, list[str]]
    """By path: the states that were on the CPU although the metric was on an accelerator."""
    logged: list[StoredMetric]
    totals: list[StoredTotal]
    rows: dict[str, dict[str, object]]
    lost: list[str]


class UnfinishedEpoch(TypedDict):
    epoch: int
    ranks: list[StoredRank]
    lost_ranks: int


class CheckpointEntry(TypedDict):
    unfinished_epoch: UnfinishedEpoch | None
    monitors: Monitors


class Unreadable(Exception):
    """Says what is wrong with an entry."""


def written(entry: CheckpointEntry) -> dict[str, object]:
    return {"format": FORMAT, **entry, "outline": _outline(entry)}


def read(saved: object) -> CheckpointEntry:
    """The entry in the current format, checked whole."""
    version = saved.get("format") if isinstance(saved, dict) else None
    if type(version) is int and version > FORMAT:
        raise Unreadable(
            f"has format {version}, and this version reads up to {FORMAT}: upgrade lightning-compile-metrics"
        )
    try:
        assert isinstance(saved, dict)
        entry = cast(CheckpointEntry, {name: saved[name] for name in CheckpointEntry.__annotations__})
        if version == 1:
            entry = _from_format_1(entry)
        elif version not in (2, FORMAT) or saved["outline"] != _outline(entry):
            raise ValueError
        if version != FORMAT:
            entry = _from_format_2(entry)
        _check(entry, CheckpointEntry)
        if epoch := entry["unfinished_epoch"]:
            for part in epoch["ranks"]:
                _check_part(part)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError):
        raise Unreadable("is corrupted") from None
    return entry


def is_plain(value: object) -> bool:
    """Whether `torch.load(weights_only=True)` accepts it."""
    if type(value) in (dict, OrderedDict, Counter):
        return all(map(is_plain, cast(dict[object, object], value).items()))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, cast(list[object], value)))
    return type(value) in _PLAIN


def _from_format_1(entry: CheckpointEntry) -> CheckpointEntry:
    epoch = entry["unfinished_epoch"]
    if epoch is not None:
        epoch = epoch | {"ranks": [part | {"lost": []} for part in epoch["ranks"]], "lost_ranks": 0}
        if [part["shard"] for part in epoch["ranks"]] != list(range(max(1, len(epoch["ranks"])))):
            raise ValueError
    return {"unfinished_epoch": epoch, "monitors": entry["monitors"] | {"best": {}}}


def _from_format_2(entry: CheckpointEntry) -> CheckpointEntry:
    if (epoch := entry["unfinished_epoch"]) is not None:
        epoch = epoch | {"ranks": [part | {"on_host": {}} for part in epoch["ranks"]]}
    return {"unfinished_epoch": epoch, "monitors": migrated(entry["monitors"])}


def _check(value: object, form: Any) -> None:
    origin, parts = typing.get_origin(form), typing.get_args(form)
    if typing.is_typeddict(form):
        for name, inner in typing.get_type_hints(form).items():
            _check(cast(dict[str, object], value)[name], inner)
    elif origin in (types.UnionType, typing.Union):
        if value is not None or type(None) not in parts:
            _check(value, parts[0] if typing.is_typeddict(parts[0]) else parts)
    elif origin is typing.Literal:
        parts.index(value)
    elif origin in (list, dict) and isinstance(value, origin):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            _check(key, str if origin is dict else int)
            _check(item, parts[-1])
    elif form is not Any and not isinstance(value, origin or form):
        raise TypeError


def _check_part(part: StoredRank) -> None:
    for logged in (*part["logged"], *part["totals"]):
        for name, form in typing.get_type_hints(Route).items():
            _check(getattr(Route(**logged["route"]), name), form)
    for state in chain(*part["states"].values(), part["with_earlier_epochs"].values()):
        for values in state:
            _check(values[compat.UPDATE_COUNT], int)
    for rows in part["rows"].values():
        Rows.from_plain(rows, 1)


def _outline(entry: CheckpointEntry) -> str:
    """A digest that a lost or altered part does not keep."""

    def leaves(value: object) -> Iterator[object]:
        if isinstance(value, dict | list | tuple):
            yield len(value)
            parts = value.items() if isinstance(value, dict) else value
            for part in parts:
                yield from leaves(part)
        elif isinstance(value, Tensor):
            yield tuple(value.shape), value.dtype, hashlib.sha256(_bytes_of(value)).hexdigest()
        else:
            yield sorted(map(repr, value)) if isinstance(value, set) else value

    return hashlib.sha256(repr(list(leaves(entry))).encode(errors="replace")).hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return (
        tensor.detach()
        .cpu()
        .to_dense()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .numpy()
        .data
    )
