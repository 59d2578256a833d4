"""The targets of one LightningModule, for one Trainer call."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..._compat import dynamo, inductor
from ..call import CompiledCall, Way
from ..graph.backend import Compiled
from ..graph.graph import Graph, Recipe
from ..session import Session
from . import tree
from .finder import Scout
from .selection import Selection, Target
from .stand_ins import StandIn, StandIns

# So that `test()` after `fit()`, or a second `fit()`, finds the graphs of the first call.
_KNOWN: WeakKeyDictionary[nn.Module, dict[str, Compiled]] = WeakKeyDictionary()


@torch.compiler.disable
def _outside_the_graph(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


def _metric_shields(module: nn.Module) -> Iterator[StandIn]:
    for metric in module.modules():
        if isinstance(metric, tree.METRIC_TYPES):
            yield from (StandIn(metric, name, _outside_the_graph) for name in ("forward", "update", "compute", "reset"))


def _unless_it_drops_padding(
    encoder: nn.Module, original: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    is_eager = tree.drops_padding(encoder, args, kwargs)
    return _outside_the_graph(original, *args, **kwargs) if is_eager else original(*args, **kwargs)


class CompiledModel:
    def __init__(self, root: nn.Module, choice: bool | str | Sequence[str], session: Session) -> None:
        self._root, self._session = root, session
        self._selection = selection = Selection(root, choice, session.options.regional)
        self._scout = Scout(session)
        self.calls: dict[CompiledCall, Target] = {}
        users_own = [module for module in root.modules() if dynamo.is_compiled(module)]
        self._users_shields = StandIns(shield for module in users_own for shield in _metric_shields(module))
        if not choice:
            return
        session.shields.add(_metric_shields(root))
        encoders = [own for own in root.modules() if isinstance(own, nn.TransformerEncoder) and own.use_nested_tensor]
        session.shields.add(StandIn(own, "forward", partial(_unless_it_drops_padding, own)) for own in encoders)
        session.shields.add(StandIn(t.owners[0], t.method, _outside_the_graph) for t in selection.left_out)
        if selection.is_automatic:
            session.watchers.add(self._scout.watchers(root, selection))
        if choice is True and not users_own and not tree.has_weights(root):
            session.messages.warn(f"{type(root).__name__} has no module with weights to compile. Pass `compile=False`.")
        self._add(selection.targets)
        named = {target.owners[0] for target in selection.targets if target.method == "generate"}
        eager = [(module, "generate") for module in root.modules() if module not in named]
        eager += [(t.owners[0], t.method) for t in selection.left_out if t.method != "forward"]
        session.targets.add(
            StandIn(module, method, self._without_compiling)
            for module, method in eager
            if callable(getattr(type(module), method, None))
        )

    def begin_step(self, is_watched: bool) -> None:
        self._users_shields.put()
        if self._session.step is not None:
            self._session.targets.put()
            if is_watched:
                self._session.watchers.put()

    def end_step(self) -> None:
        self._users_shields.take()
        self._session.watchers.take()
        if self._session.step is not None:
            for call in list(self.calls):
                if (new := call.end_step()) is not None and self._selection.is_automatic and not call.report.fallback:
                    self._split_if_untraced(call, new)
        if found := self._scout.take_findings():
            self._add(self._selection.in_regions(found))

    def let_go(self) -> None:
        """Between passes the module is plain, so that epoch-end hooks can export it."""
        for stand_ins in (self._session.watchers, self._session.targets, self._users_shields):
            stand_ins.take()

    def close(self) -> None:
        self.let_go()
        for call, target in self.calls.items():
            if not call.report.fallback:  # or torch would silently skip it next time
                _KNOWN.setdefault(target.owners[0], {})[target.method] = call.compiled

    def weights(self) -> dict[CompiledCall, set[nn.Parameter]]:
        """Those that have run in each target's graphs. Where that is unknown, as under FSDP, all that it has."""
        found = {}
        for call, target in self.calls.items():
            own, seen = tree.weights_of(target.parts or target.owners), call.weights_seen
            found[call] = {weight for weight in own if id(weight) in seen} or own
        return found

    def eager_parts(self) -> dict[str, float]:
        """The parts that no graph covers, with their shares of the weights."""
        running = [own for call, own in self.weights().items() if call.way is Way.COMPILED and call.timing.graphs_run]
        parts = tree.uncovered("", self._root, set().union(*running)) if self.calls else ()
        return {name: tree.share(part.parameters(), self._root) for name, part in parts}

    def idle_targets(self, is_fit: bool) -> list[str]:
        """Those that the user should hear of. A target that only runs inside another is part of that one's graph."""
        called = [target for call, target in self.calls.items() if call.was_called]
        inside = {part for target in called for owner in target.owners for part in owner.modules()}
        idle = [target.name for target in self.calls.values() if target.owners[0] not in inside]
        return idle if not called or (is_fit and not self._selection.is_automatic) else []

    def _split_if_untraced(self, call: CompiledCall, new: list[Graph]) -> None:
        """A graph break in a loop or a checkpoint can leave all blocks eager. They then become targets themselves."""
        target, seen = self.calls[call], {weight for graph in new for weight in graph.weights}
        has_graphs = bool(call.compiled.backend.graphs)
        if has_graphs and not (seen and call.report.graph_breaks):
            return
        parts = self._selection.parts_of(target)
        missed = [part for part in parts if not any(id(weight) in seen for weight in tree.weights_of(part.owners))]
        weights = tree.weights_of(owner for part in missed for owner in part.owners)
        whole = tree.weights_of(target.parts or target.owners)
        is_root = target.owners[0] is self._root
        if (is_root and not has_graphs) or 2 * len(weights) > len(whole):
            call.settle(Way.EAGER, "dynamo could not trace it as a whole, so its parts are compiled instead")
            self._add(parts)

    def _add(self, targets: list[Target]) -> None:
        known = {(owner, target.method) for target in self.calls.values() for owner in target.owners}
        for target in targets:
            if (target.owners[0], target.method) not in known:
                is_named = not self._selection.is_automatic
                call = CompiledCall(target.name, self._compiled(target), self._session, is_named)
                self.calls[call] = target
                self._session.targets.add(StandIn(o, target.method, partial(call.method, o)) for o in target.owners)

    def _compiled(self, target: Target) -> Compiled:
        options, root = self._session.options, self._root
        kwargs = dict(options.compile_kwargs or {})
        holds_metrics = any(isinstance(part, tree.METRIC_TYPES) for owner in target.owners for part in owner.modules())
        if holds_metrics and kwargs.get("fullgraph") and target.owners[0] is not root:
            kwargs["fullgraph"] = False
            self._session.messages.warn(
                f"{target.name!r} holds a metric, which stays outside the graph, so `fullgraph` is off for it."
            )
        known = _KNOWN.get(target.owners[0], {}).pop(target.method, None)
        keeps_saved_tensors = not inductor.donates_buffers() or bool(known and known.recipe.keeps_saved_tensors)
        # Lightning's own backward pass is outside autocast, and a manual one is inside the step's.
        recipe = Recipe(
            kwargs, options.verify, not root.automatic_optimization, keeps_saved_tensors, bool(options.compile_cache)
        )
        return known if known and known.recipe == recipe else Compiled(recipe, len(target.owners))

    def _without_compiling(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Generation meets a new shape with every token, and runs too rarely to repay a graph."""
        if torch.compiler.is_compiling():
            return method(*args, **kwargs)
        with self._session.suspended():
            return method(*args, **kwargs)
