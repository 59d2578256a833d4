"""An unfinished training epoch as plain data for a checkpoint, and back. `stored.py` has the format."""

from typing import Any, TypeVar

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ..._compat import lightning
from ..._compat import torchmetrics as compat
from ..._devices import widest_float
from ..._messages import Messages
from ..log.scalars import Tally
from ..metrics.checks import RejectedInput
from ..routing.route import Reduction, Route
from ..stage import Stage
from ..sync.exchange import GATHER, Exchange, Payload, ShapeMismatch
from ..sync.states import payload_of, process_group, state_from
from ..sync.transport import Transport
from ..tracking.adapter import MetricAdapter, State
from ..tracking.builtin import BuiltinMetricAdapter
from ..tracking.registry import Registry
from ..tracking.tracked import TrackedMetric
from .stored import StoredRank, UnfinishedEpoch, is_plain

_Data = TypeVar("_Data")
_CPU = torch.device("cpu")
_SECONDS_FOR_FAILING_RANKS = 3


class EpochCheckpoints:
    """Saves the metric states, scalar totals and rows of an unfinished training epoch, and restores them."""

    def __init__(
        self, trainer: lightning.Trainer, registry: Registry, transport: Transport, messages: Messages
    ) -> None:
        self._trainer, self._registry, self._transport, self._messages = trainer, registry, transport, messages
        self._saved: UnfinishedEpoch | None = None

    def load(self, saved: UnfinishedEpoch | None) -> None:
        self._saved = saved

    def save(self, stage: Stage | None) -> UnfinishedEpoch | None:
        """Every rank must call this, except after an exception."""
        if stage is None or stage.end.has_begun:
            return None
        try:
            stage.raise_if_rejected()
        except RejectedInput:
            if not self._trainer.interrupted:
                raise
            self._messages.warn(
                "The checkpoint does not store this epoch's metrics, because one of them was given invalid input. "
                "After a resume, the epoch's values cover only the remaining batches.",
                any_rank=True,
            )
            return None
        transport, has_failed, parts = self._transport, self._trainer.interrupted, [self._local_part(stage)]
        # After an exception the others may be anywhere, and a collective would pair with whatever they wait in.
        if transport.size > 1 and (not has_failed or transport.all_ranks_arrived(_SECONDS_FOR_FAILING_RANKS)):
            try:
                parts = self._parts_of_all_ranks(parts[0])
            except RuntimeError:
                if not has_failed:  # otherwise the exception may have been the process group's
                    raise
        lost = transport.shards - len(parts)
        return {"epoch": self._trainer.current_epoch, "ranks": _on(parts, _CPU), "lost_ranks": lost}

    def restore(self, stage: Stage) -> None:
        """Each saved part goes to exactly one rank, however many there are now."""
        saved, self._saved = self._saved, None
        if not saved or saved["epoch"] != self._trainer.current_epoch:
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
                warn(f"{what} could not be stored in the checkpoint, and covers only the remaining batches.")
            for logged in part["logged"]:
                if (metric := self._registry.at(logged["path"])) is not None:
                    stage.restore_metric(Route(**logged["route"]), metric)
        for index, part in enumerate(mine):
            for total in _on(part["totals"], self._trainer.strategy.root_device):
                route, reduction = Route(**total["route"]), Reduction(total["reduction"], total["synced"])
                if index == 0 or reduction.is_synced or route.is_among(stage.monitored):
                    stage.scalars.restore(route, Tally(reduction, total["value"], total["weight"]))
            stage.outbox.restore(part["rows"])

    def _local_part(self, stage: Stage) -> StoredRank:
        part = StoredRank(
            shard=self._transport.shard,
            states={},
            with_earlier_epochs={},
            on_host={},
            logged=[],
            totals=[],
            rows={},
            lost=[],
        )
        for tracker in self._registry.trackers:
            adapter, (states, whole) = tracker.adapter, tracker.unfinished_training()
            if not states:
                continue
            if not (adapter.can_be_copied() and is_plain([states, whole])):
                part["lost"].append(f"The state of metric {tracker.label!r}")
                continue
            path = self._registry.path_of(adapter.root)
            part["states"][path] = states
            if whole:
                part["with_earlier_epochs"][path] = whole
            if adapter.root.device != _CPU:
                part["on_host"][path] = [name for values in states[0] for name in values if _is_on_host(values[name])]
        for route, entry in stage.entries.items():
            if route.on_epoch:
                part["logged"].append({"route": route._asdict(), "path": self._registry.path_of(entry.metric)})
        for route, (reduction, total, weight) in stage.scalars.tallies().items():
            tally: Any = {"route": route._asdict(), "reduction": reduction.name, "value": total}
            tally |= {"weight": torch.as_tensor(weight), "synced": reduction.is_synced and reduction.group is None}
            part["totals"].append(tally)
        for key, rows in stage.outbox.saved().items():
            if is_plain(rows):
                part["rows"][key] = rows
            else:
                part["lost"].append(f"The table {key!r}")
        for what in part["lost"]:
            self._messages.warn(
                f"{what} holds objects that a checkpoint cannot store. "
                "After a mid-epoch resume it covers only the remaining batches.",
                any_rank=True,
            )
        return part

    def _parts_of_all_ranks(self, local: StoredRank) -> list[StoredRank]:
        """One part for each shard of the data. States that add up are summed, and stand in the first part only."""
        trackers = filter(_can_be_summed, self._registry.trackers)
        adapters = {self._registry.path_of(tracker.adapter.root): tracker.adapter for tracker in trackers}
        summable = set.intersection(*map(set, self._transport.compare(sorted(adapters))))
        rest = local | {"states": dict(local["states"]), "with_earlier_epochs": dict(local["with_earlier_epochs"])}
        payloads: dict[Any, Payload] = {"rest": Payload({"parts": (GATHER, rest)})}
        for path in summable & local["states"].keys():
            payloads[path, False] = payloads[path, True] = payload_of(adapters[path], rest["states"].pop(path))
            if whole := rest["with_earlier_epochs"].pop(path, None):
                payloads[path, True] = payload_of(adapters[path], [whole])
        results = Exchange(self._transport).reduce(payloads)
        first, *others = sorted(results.pop("rest")["parts"], key=lambda part: part["shard"])
        for (path, has_earlier_epochs), fields in results.items():
            if any(isinstance(field, ShapeMismatch) for field in fields.values()):
                first["lost"].append(f"The state of metric {path!r}")
            elif not has_earlier_epochs:
                first["states"][path] = [state_from(adapters[path], fields, joins_lists=False)]
            elif fields is not results[path, False]:
                first["with_earlier_epochs"][path] = state_from(adapters[path], fields, joins_lists=False)
        return [first, *others]

    def _restore_metric(self, path: str, parts: list[StoredRank], mine: list[StoredRank]) -> None:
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


def _can_be_summed(tracker: TrackedMetric) -> bool:
    adapter = tracker.adapter
    return adapter.adds_up() and not (adapter.has_lists() or tracker.keeps_to_its_rank or process_group(adapter))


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
            return isinstance(value, list) and (
                not isinstance(adapter, BuiltinMetricAdapter) or all(map(torch.is_tensor, value))
            )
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
