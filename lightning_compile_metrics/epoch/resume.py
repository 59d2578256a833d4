"""An unfinished training epoch, as plain data for a checkpoint, and back. docs/epoch-values.md has the format."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from .._compat import results
from .._compat.results import Route, Total
from ..artifacts.rows import Rows
from .context import Context
from .entry import keeps_to_its_rank
from .stage import Stage


def save(stage: Stage, context: Context) -> list[dict[str, Any]]:
    """One part per data-parallel rank. Every rank must call this."""
    states, live = {}, {}
    for path, tracker in context.ledger.trackers.items():
        parts, own_live = tracker.scopes.unfinished_training()
        both = [*parts, *([own_live] if own_live else [])]
        if not _is_plain(both):
            both = [tracker.unit.registered(state) for state in both]
        if not _is_plain(both):
            _warn_of_loss(context, f"The state of metric {tracker.label!r}")
        elif parts:
            states[path] = both[: len(parts)]
            live.update({path: both[-1]} if own_live else {})
    totals = [*stage.totals, *(total for _, total in results.totals(stage.results))]
    rows = {key: own.as_plain() for key, own in stage.outbox.rows.items()}
    for key in [key for key, own in rows.items() if not _is_plain(own)]:
        _warn_of_loss(context, f"The table {key!r}")
        del rows[key]
    own = {
        "shard": context.transport.shard,
        "states": states,
        "with_earlier_epochs": live,
        "logged": [{"route": r._asdict(), "path": e.path} for r, e in stage.entries.items() if r.on_epoch],
        "totals": [{**total._asdict(), "route": total.route._asdict()} for total in totals],
        "rows": rows,
    }
    by_shard = {part["shard"]: part for part in reversed(context.transport.exchange(own))}
    return _on([by_shard[shard] for shard in sorted(by_shard)], torch.device("cpu"))


def restore(saved: list[dict[str, Any]], stage: Stage, context: Context, device: torch.device, max_rows: int) -> None:
    """Each saved part goes to exactly one rank, however many there are now."""
    ledger, transport = context.ledger, context.transport
    mine = saved[transport.shard :: transport.shards]
    for path in dict.fromkeys(path for part in saved for path in part["states"]):
        tracker = ledger.trackers.get(path)
        sources = mine[:1] if tracker and keeps_to_its_rank(tracker) else mine
        states = [state for part in sources for state in part["states"].get(path, [])]
        if tracker is None or not all(map(tracker.unit.can_continue, states)):
            context.messages.warn(
                f"The checkpoint's unfinished epoch has a metric {path!r} that this model lacks or builds differently. "
                "Its value for this epoch covers only the remaining batches."
            )
        else:
            live = [part["with_earlier_epochs"][path] for part in sources if path in part["with_earlier_epochs"]]
            tracker.scopes.resume_training(*_on((states, live), tracker.unit.root.device))
            tracker.updated_in.add(stage.name)
    for logged in (logged for part in mine for logged in part["logged"]):
        if logged["path"] in ledger.metrics:
            stage.register(Route(**logged["route"]), ledger.metrics[logged["path"]])
    for index, part in enumerate(mine):
        totals = [Total(**{**total, "route": Route(**total["route"])}) for total in _on(part["totals"], device)]
        stage.totals += [total for total in totals if total.synced or index == 0]
        for key, own in part["rows"].items():
            rows = stage.outbox.rows.setdefault(key, Rows(own["names"], own["top_k"], own["by"], max_rows))
            rows.extend(Rows.from_plain(own, max_rows).chunks, own["seen"])


def _on(data: Any, device: torch.device) -> Any:
    return apply_to_collection(data, Tensor, lambda tensor: tensor.detach().to(device, copy=True))


def _is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` accepts it."""
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (Tensor, str, bytes, int, float, bool, type(None))


def _warn_of_loss(context: Context, what: str) -> None:
    context.messages.warn(
        f"{what} holds objects that a checkpoint cannot store. "
        "After a mid-epoch resume it covers only the remaining batches.",
        any_rank=True,
    )
