"""An unfinished training epoch as plain data for a checkpoint, and back."""

from collections import Counter, OrderedDict
from typing import Any, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ..._devices import widest_float
from ..._messages import Messages
from ..log.scalars import Scalars, Tally
from ..metrics.checks import RejectedInput
from ..routing.route import Reduction, Route
from ..stage import Stage
from ..sync.exchange import GATHER, Exchange, Payload
from ..sync.states import payload_of, state_from
from ..sync.transport import Transport
from ..tracking.adapter import MetricAdapter, State
from ..tracking.registry import Registry

Stored = dict[str, Any]
_Data = TypeVar("_Data")
_CPU = torch.device("cpu")
_PLAIN = (Tensor, str, bytes, int, float, bool, type(None))
_SECONDS_FOR_FAILING_RANKS = 3


class EpochCheckpoints:
    """Saves the metric states, scalar totals and rows of an unfinished training epoch, and restores them.

    Each data-parallel rank's part is stored as it is. docs/architecture.md lists a part's keys.
    """

    def __init__(
        self, trainer: lightning.Trainer, registry: Registry, transport: Transport, messages: Messages
    ) -> None:
        self._trainer, self._registry, self._transport, self._messages = trainer, registry, transport, messages

    def saved(self, stage: Stage | None) -> Stored | None:
        """Every rank must call this, except after an exception."""
        if stage is None or stage.end.has_begun:
            return None
        transport, has_failed = self._transport, self._trainer.interrupted
        try:
            stage.raise_if_rejected()
        except RejectedInput:
            if not has_failed:
                raise
            self._messages.warn(
                "The checkpoint does not store this epoch's metrics, because one of them was given invalid input. "
                "After a resume, the epoch's values cover only the remaining batches.",
                any_rank=True,
            )
            return None
        parts = [self._local_part(stage)]
        # After an exception the others may be anywhere, and a collective would pair with whatever they wait in.
        if transport.size > 1 and (not has_failed or transport.all_ranks_arrived(_SECONDS_FOR_FAILING_RANKS)):
            try:
                parts = Exchange(transport).reduce({"epoch": Payload({"parts": (GATHER, parts[0])})})["epoch"]["parts"]
            except RuntimeError:
                if not has_failed:  # otherwise the exception may have been the process group's
                    raise
        parts.sort(key=lambda part: part["shard"])
        lost = transport.shards - len(parts)
        return {"epoch": self._trainer.current_epoch, "ranks": _on(parts, _CPU), "lost_ranks": lost}

    def restore(self, stage: Stage, saved: Stored) -> None:
        """Each saved part goes to exactly one rank, however many there are now."""
        if saved["epoch"] != self._trainer.current_epoch:
            return
        parts, warn = saved["ranks"], self._messages.warn
        mine = parts[self._transport.shard :: self._transport.shards]
        if saved["lost_ranks"]:
            warn(
                f"The checkpoint was saved by a rank that failed alone, and lacks the samples of {saved['lost_ranks']} "
                "others. This epoch's values cover only that rank's samples, and the remaining batches."
            )
        for path in dict.fromkeys(path for part in parts for path in part["states"]):
            self._restore_metric(path, parts, mine)
        for part in parts:
            for what in part["lost"]:
                warn(
                    f"{what} is not in the checkpoint, and covers only the remaining batches. A checkpoint stores "
                    "samples only if they are tensors or plain values, and the dataloader can resume."
                )
            for logged in part["logged"]:
                if (metric := self._registry.at(logged["path"])) is not None:
                    stage.restore_metric(Route(**logged["route"]), metric)
        for index, part in enumerate(mine):
            for route, tally in restored_tallies(part["totals"], self._trainer).items():
                if index == 0 or tally.reduction.is_synced or route.is_among(stage.monitored):
                    stage.scalars.restore(route, tally)
            stage.outbox.restore(part["rows"])

    def _local_part(self, stage: Stage) -> Stored:
        registry, trainer = self._registry, self._trainer
        # Samples are large, and are worth nothing if the dataloader starts again from its first batch.
        can_resume = any(hasattr(loader, "load_state_dict") for loader in lightning.loaders_of(trainer, "train"))
        can_resume |= bool(trainer.datamodule is not None and trainer.datamodule.state_dict())
        states, wholes, on_host, lost = {}, {}, {}, {}
        for tracker in registry.trackers:
            adapter, (own, whole) = tracker.adapter, tracker.unfinished_training()
            if not own:
                continue
            if not (adapter.can_be_copied() and (can_resume or not adapter.has_lists()) and _is_plain([own, whole])):
                lost[tracker] = f"The state of metric {tracker.label!r}"
                continue
            path = registry.path_of(adapter.root)
            states[path] = own
            if whole:
                wholes[path] = whole
            if adapter.root.device != _CPU:
                on_host[path] = [name for values in own[0] for name in values if _is_on_host(values[name])]
        tables = stage.outbox.saved()
        rows = {key: table for key, table in tables.items() if can_resume and _is_plain(table)}
        return {
            "shard": self._transport.shard,
            "states": states,
            "with_earlier_epochs": wholes,
            "on_host": on_host,
            "logged": [
                {"route": route._asdict(), "path": registry.path_of(entry.metric)}
                for route, entry in stage.entries.items()
                if route.on_epoch and lost.keys().isdisjoint(entry.trackers)
            ],
            "totals": saved_tallies(stage.scalars),
            "rows": rows,
            "lost": [*lost.values(), *(f"The table {key!r}" for key in tables if key not in rows)],
        }

    def _restore_metric(self, path: str, parts: list[Stored], mine: list[Stored]) -> None:
        metric = self._registry.at(path)
        tracker = None if metric is None else next(iter(self._registry.trackers_of(metric)), None)
        everywhere = [state for part in parts for state in part["states"].get(path, [])]
        everywhere += [part["with_earlier_epochs"][path] for part in parts if path in part["with_earlier_epochs"]]
        if tracker is None or not all(_fits(tracker.adapter, state) for state in everywhere):
            return self._messages.warn(
                f"The checkpoint's unfinished epoch has a metric {path!r} that this model lacks or builds differently. "
                "Its value for this epoch covers only the remaining batches."
            )
        adapter, sources = tracker.adapter, mine[:1] if tracker.keeps_to_its_rank else mine
        on_host = {name for part in parts for name in part["on_host"].get(path, ())}
        states = [_placed(adapter, state, on_host) for part in sources for state in part["states"].get(path, [])]
        wholes = [
            _placed(adapter, state, on_host) for part in sources if (state := part["with_earlier_epochs"].get(path))
        ]
        # States that do not add up are kept apart, and reduced whenever the metric is computed.
        joinable = len(states) if adapter.adds_up() else 1
        with tracker.passing_through():
            first = _joined(adapter, states[:joinable])
            whole = _joined(adapter, wholes[:joinable]) if wholes else None
        tracker.resume_training([first, *states[joinable:]], whole)


def saved_tallies(scalars: Scalars) -> list[Stored]:
    return [
        {
            "route": route._asdict(),
            "reduction": reduction.name,
            "synced": reduction.is_synced and reduction.group is None,
            "value": total,
            "weight": torch.as_tensor(weight),
        }
        for route, (reduction, total, weight) in scalars.tallies().items()
    ]


def restored_tallies(saved: list[Stored], trainer: lightning.Trainer) -> dict[Route, Tally]:
    tallies = {}
    for total in _on(saved, trainer.strategy.root_device):
        reduction = Reduction(total["reduction"], total["synced"])
        # The weight is a number, since the steps may log on another device than the module's.
        tallies[Route(**total["route"])] = Tally(reduction, total["value"].reshape(()), total["weight"].item())
    return tallies


def _is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` accepts it."""
    if type(value) in (dict, OrderedDict, Counter):
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN


def _joined(adapter: MetricAdapter, states: list[State]) -> State:
    joined = adapter.blank()
    if len(states) > 1:
        states = [states[0], state_from(adapter, payload_of(adapter, states).unreduced(), joins_lists=False)]
    for state in states:
        joined = [earlier | values for earlier, values in zip(joined, state, strict=True)]
    return joined


def _fits(adapter: MetricAdapter, state: State) -> bool:
    """Whether a stored state belongs to this kind of metric, with as many classes."""

    def fits(initial: object, value: Any) -> bool:
        if not isinstance(initial, Tensor):
            return isinstance(value, list)
        return isinstance(value, Tensor) and (initial.numel() < 2 or value.shape == initial.shape)

    pairs = zip(adapter.nodes, state, strict=False)
    return len(state) == len(adapter.nodes) and all(
        fits(initial, values.get(name)) for node, values in pairs for name, initial in compat.defaults(node).items()
    )


def _is_on_host(value: object) -> bool:
    sample = value[-1] if isinstance(value, list) and value else value
    return isinstance(sample, Tensor) and sample.is_cpu


def _placed(adapter: MetricAdapter, state: State, on_host: set[str]) -> State:
    """A stored state on the devices on which the next updates will put their samples."""
    placed = []
    for node, values in zip(adapter.nodes, state, strict=True):
        stays = on_host | {name for name in values if node.compute_on_cpu and isinstance(values[name], list)}
        placed.append({name: _on(value, _CPU if name in stays else node.device) for name, value in values.items()})
    return placed


def _on(data: _Data, device: torch.device) -> _Data:
    def moved(tensor: Tensor) -> Tensor:
        dtype = widest_float(device) if tensor.dtype == torch.float64 else tensor.dtype
        return tensor.detach().to(dtype).to(device, copy=True)

    return apply_to_collection(data, Tensor, moved)
