"""An unfinished training epoch, as plain data for a checkpoint, and back. docs/resuming.md has the format."""

from collections.abc import Hashable
from typing import Any, TypeVar, cast

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ..._compat import torchmetrics as compat
from ...artifacts.tables.rows import Rows
from ...metrics.tracking.attributes import Absent
from ...metrics.tracking.known import KnownUnit
from ...metrics.tracking.tracked import TrackedMetric
from ...metrics.tracking.unit import State, Unit
from ...routing.route import Reduction, Route
from ..context import Context
from ..log.scalars import Tally
from ..stage import Stage
from ..sync import pooling
from ..sync.exchange import GATHER, Exchange, Field, Mismatch, Offer, alone
from .stored import Part, UnfinishedEpoch, is_plain

_Data = TypeVar("_Data")
_SECONDS_FOR_FAILING_RANKS = 3


def save(stage: Stage, context: Context) -> UnfinishedEpoch:
    """Every rank must call this, except after an exception. Sums are added up, and stand in the first rank's part."""
    transport, own, sums = context.transport, _own_part(stage, context), dict[tuple[str, str], State]()
    # After an exception the others may be anywhere, and a collective would pair with whatever they wait in.
    is_alone = context.trainer.interrupted and not transport.are_all_here(_SECONDS_FOR_FAILING_RANKS)
    parts = [own]
    if transport.size > 1 and not is_alone:
        try:
            parts, sums = _parts_of_all_ranks(own, context)
        except RuntimeError:
            if not context.trainer.interrupted:  # the exception may have been the process group's
                raise
    for (kind, path), state in sums.items():
        parts[0][kind][path] = [state] if kind == "states" else state  # type: ignore[literal-required]
    lost = transport.shards - len(parts)
    return {"epoch": context.trainer.current_epoch, "ranks": _on(parts, torch.device("cpu")), "lost_ranks": lost}


def restore(saved: UnfinishedEpoch, stage: Stage, context: Context, max_rows: int) -> None:
    """Each saved part goes to exactly one rank, however many there are now."""
    registry, transport, parts = context.registry, context.transport, saved["ranks"]
    mine = parts[transport.shard :: transport.shards]
    if saved["lost_ranks"]:
        context.messages.warn(
            f"The checkpoint was saved by a rank that failed alone, and lacks the samples of {saved['lost_ranks']} "
            "others. This epoch's values cover only its own, and the remaining batches."
        )
    for what in dict.fromkeys(what for part in parts for what in part["lost"]):
        context.messages.warn(f"{what} could not be stored in the checkpoint, and covers only the remaining batches.")
    for path in dict.fromkeys(path for part in parts for path in part["states"]):
        _restore_metric(path, parts, mine, context)
    for logged in (logged for part in parts for logged in part["logged"]):
        if (metric := registry.at(logged["path"])) is not None:
            stage.carry_in(Route(**logged["route"]), metric)
    for index, part in enumerate(mine):
        for total in _on(part["totals"], context.trainer.strategy.root_device):
            route, reduction = Route(**total["route"]), Reduction(total["reduction"], total["synced"])
            if index == 0 or reduction.is_synced or route.is_among(context.monitored()):
                stage.scalars.carry_in(route, Tally(reduction, total["value"], total["weight"]))
        for key, plain in part["rows"].items():
            rows = Rows.from_plain(plain, max_rows)
            if stage.outbox.rows.setdefault(key, rows) is not rows:
                stage.outbox.rows[key].extend(rows.chunks, rows.seen)


def _own_part(stage: Stage, context: Context) -> Part:
    registry = context.registry
    part = Part(
        shard=context.transport.shard, states={}, with_earlier_epochs={}, logged=[], totals=[], rows={}, lost=[]
    )
    for tracker in registry.trackers:
        states, whole = tracker.unfinished_training()
        plain = [
            [{n: v for n, v in own.items() if v is not Absent} for own in state]
            for state in (*states, *filter(None, [whole]))
        ]
        if states and not (tracker.unit.can_be_copied() and is_plain(plain)):
            part["lost"].append(f"The state of metric {tracker.label!r}")
        elif states:
            path = registry.path_of(tracker.unit.root)
            part["states"][path] = plain[: len(states)]
            part["with_earlier_epochs"].update({path: plain[-1]} if whole else {})
    for route, entry in stage.entries.items():
        if route.on_epoch:
            part["logged"].append({"route": route._asdict(), "path": registry.path_of(entry.metric)})
    for route, (reduction, total, weight) in stage.scalars.tallies().items():
        is_synced = reduction.is_synced and reduction.group is None
        tally = {"reduction": reduction.name, "synced": is_synced, "value": total, "weight": torch.as_tensor(weight)}
        part["totals"].append({"route": route._asdict(), **tally})  # type: ignore[typeddict-item]
    for key, rows in stage.outbox.rows.items():
        if is_plain(plain_rows := rows.as_plain()):
            part["rows"][key] = plain_rows
        else:
            part["lost"].append(f"The table {key!r}")
    for what in part["lost"]:
        context.messages.warn(
            f"{what} holds objects that a checkpoint cannot store. "
            "After a mid-epoch resume it covers only the remaining batches.",
            any_rank=True,
        )
    return part


def _parts_of_all_ranks(own: Part, context: Context) -> tuple[list[Part], dict[tuple[str, str], State]]:
    """Each shard's part without its sums, and those sums over all shards."""
    units = {context.registry.path_of(t.unit.root): t.unit for t in context.registry.trackers if _can_be_summed(t)}
    summable = set.intersection(*map(set, context.transport.compare(sorted(units))))
    rest = own | {"states": dict(own["states"]), "with_earlier_epochs": dict(own["with_earlier_epochs"])}
    offers: dict[Hashable, Offer] = {"rest": Offer({"rest": Field(GATHER, rest)})}
    for path in summable & own["states"].keys():
        states, whole = rest["states"].pop(path), rest["with_earlier_epochs"].pop(path, None)
        offers["states", path] = pooling.offer_of(units[path], states)
        offers["with_earlier_epochs", path] = (
            pooling.offer_of(units[path], [whole]) if whole else offers["states", path]
        )
    pooled = Exchange(context.transport).pool(offers)
    parts = [part for _, part in cast(list[tuple[int, Part]], pooled.pop("rest")["rest"])]
    sums = {}
    for key, fields in pooled.items():
        kind, path = cast(tuple[str, str], key)
        if any(isinstance(field, Mismatch) for field in fields.values()):
            parts[0]["lost"].append(f"The state of metric {path!r}")
        elif kind == "states" or fields is not pooled["states", path]:
            sums[kind, path] = pooling.state_from(units[path], fields, None, joins_lists=False)
    return sorted(parts, key=lambda part: part["shard"]), sums


def _can_be_summed(tracker: TrackedMetric) -> bool:
    unit = tracker.unit
    return unit.adds_up() and not (unit.has_lists() or tracker.keeps_to_its_rank or pooling.process_group(unit))


def _restore_metric(path: str, parts: list[Part], mine: list[Part], context: Context) -> None:
    metric = context.registry.at(path)
    tracker = None if metric is None else next(iter(context.registry.trackers_of(metric)), None)
    everywhere = [
        s for part in parts for s in (*part["states"].get(path, []), part["with_earlier_epochs"].get(path)) if s
    ]
    if tracker is None or not all(_fits(tracker.unit, state) for state in everywhere):
        return context.messages.warn(
            f"The checkpoint's unfinished epoch has a metric {path!r} that this model lacks or builds differently. "
            "Its value for this epoch covers only the remaining batches."
        )
    unit, sources = tracker.unit, mine[:1] if tracker.keeps_to_its_rank else mine
    states = _on([state for part in sources for state in part["states"].get(path, [])], unit.root.device)
    wholes = [part["with_earlier_epochs"][path] for part in sources if path in part["with_earlier_epochs"]]
    with tracker.passing_through():
        first, others = (_joined(unit, states), []) if unit.adds_up() else (_joined(unit, states[:1]), states[1:])
        whole = _joined(unit, _on(wholes if unit.adds_up() else wholes[:1], unit.root.device)) if wholes else None
    tracker.resume_training([first, *others], whole)


def _joined(unit: Unit, states: list[State]) -> State:
    first = [blank | saved for blank, saved in zip(unit.blank(), states[0], strict=True)] if states else unit.blank()
    if len(states) < 2:
        return first
    whole = pooling.state_from(unit, alone(pooling.offer_of(unit, states)), None, joins_lists=False)
    return [own | added for own, added in zip(first, whole, strict=True)]


def _fits(unit: Unit, state: State) -> bool:
    """Whether a stored state belongs to this kind of metric, with as many classes."""

    def fits(initial: object, value: Any) -> bool:
        if not isinstance(initial, Tensor):
            return isinstance(value, list) and (not isinstance(unit, KnownUnit) or all(map(torch.is_tensor, value)))
        return isinstance(value, Tensor) and (initial.numel() < 2 or value.shape == initial.shape)

    pairs = zip(unit.nodes, state, strict=False)
    return len(state) == len(unit.nodes) and all(
        fits(initial, values.get(name)) for node, values in pairs for name, initial in compat.defaults(node).items()
    )


def _on(data: _Data, device: torch.device) -> _Data:
    return apply_to_collection(data, Tensor, lambda tensor: tensor.detach().to(device, copy=True))
