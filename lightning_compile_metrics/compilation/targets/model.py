"""The compiled modules and methods of one LightningModule, for one Trainer call."""

import types
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..._compat import dynamo, inductor
from ..._messages import Messages
from ...options import Options
from ..call import Arguments, CompiledCall
from ..graph.backend import Compiled
from ..graph.graph import Graph, Recipe
from ..inputs import users_line
from ..patches import MethodPatch, PatchGroup
from ..session import Session
from . import shields, tree
from .finder import TargetFinder
from .growth import GrowthCheck
from .selection import Selection, Target
from .shallow_copies import shallow_copy_in_call

# So that `test()` after `fit()`, or a second `fit()`, finds the graphs of the first call.
_KNOWN: WeakKeyDictionary[nn.Module, dict[str, Compiled]] = WeakKeyDictionary()


class CompiledModel:
    """Replaces the targets' methods with compiled calls during each step. Between steps the module is plain.

    A target is a module or a method that gets compiled.
    """

    def __init__(
        self, root: nn.Module, selection: Selection, session: Session, options: Options, messages: Messages
    ) -> None:
        self._root, self._selection, self._session = root, selection, session
        self._options, self._messages = options, messages
        self.calls: dict[CompiledCall, Target] = {}
        self._finder = TargetFinder(session)
        self._watchers = PatchGroup(self._finder.watchers(root, selection) if selection.is_automatic else ())
        self._shields = PatchGroup(shields.for_model(root, selection.left_out))
        self._patches = PatchGroup([MethodPatch(root, "to_torchscript", self._without_patches)])
        self._installed = PatchGroup()
        """The patches and watchers of the running step."""
        self._swaps: dict[tuple[nn.Module, int], tuple[PatchGroup, PatchGroup]] = {}
        self._growth: dict[CompiledCall, GrowthCheck] = {}
        self._add(selection.targets)
        named = {target.owners[0] for target in selection.targets if target.method == "generate"}
        for module in root.modules():
            if module not in named and callable(getattr(type(module), "generate", None)):
                self._patches.append(MethodPatch(module, "generate", self._without_compiling))
        for target in selection.left_out:
            if target.method != "forward":
                self._patches.append(MethodPatch(target.owners[0], target.method, self._without_compiling))

    def begin_step(self, is_watched: bool) -> None:
        self._installed.remove_all()  # a hook may have skipped the end of the last step
        self._installed = PatchGroup(self._patches + self._watchers) if is_watched else self._patches
        self._installed.install()

    def end_step(self) -> None:
        self._installed.remove_all()
        for call in list(self.calls):
            new = call.end_step()
            if self._selection.is_automatic and new is not None and not call.report.fallback:
                self._split_if_untraced(call, new)
        if found := self._finder.take_findings():
            self._add(self._selection.in_regions(found))

    def let_go(self) -> None:
        self._watchers.remove_all()
        self._patches.remove_all()

    def keep_graphs(self) -> None:
        """For the module's next Trainer call."""
        for call, target in self.calls.items():
            if not call.report.fallback:  # or torch would silently skip it next time
                _KNOWN.setdefault(target.owners[0], {})[target.method] = call.compiled

    def weights(self) -> dict[CompiledCall, set[nn.Parameter]]:
        """The parameters that have run in each target's graphs. Where that is unknown, as under FSDP, all it has."""
        found = {}
        for call, target in self.calls.items():
            weights = tree.weights_of(target.parts or target.owners)
            seen = {weight for graph in call.graphs_run for weight in graph.weights}
            found[call] = {weight for weight in weights if id(weight) in seen} or weights
        return found

    def eager_parts(self) -> dict[str, float]:
        """The submodules that no graph covers, with their shares of the parameters."""
        covered = [weights for call, weights in self.weights().items() if call.graphs_run and not call.has_fallen_back]
        parts = tree.uncovered("", self._root, set().union(*covered)) if self.calls else ()
        return {name: tree.share(part.parameters(), self._root) for name, part in parts}

    def idle_targets(self, is_fit: bool) -> list[str]:
        """The targets that no step has called, if the user should hear of them. Calls within another target count."""
        called = [target for call, target in self.calls.items() if call.workloads]
        inside = {part for target in called for owner in target.owners for part in owner.modules()}
        idle = [target.name for target in self.calls.values() if target.owners[0] not in inside]
        return idle if not called or (is_fit and not self._selection.is_automatic) else []

    def _call_target(
        self, call: CompiledCall, owner: nn.Module, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Runs in place of a target's method."""
        # Unlike `is_compiling`, this is not true while another thread compiles.
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if (clone := shallow_copy_in_call(owner)) is not None:
            return clone.forward(*args, **kwargs)
        if not self._session.is_open:
            return original(*args, **kwargs)
        is_due = call.is_due(*args, kwargs) and not tree.drops_padding(owner, args, kwargs)
        if is_due and dynamo.has_global_module_hooks():
            call.fall_back(f"a hook is registered for all modules (at {users_line()})", is_final=False)
            is_due = False
        state = self._growth[call].before_call(owner)
        with self._finder:
            result = self._run(call, owner, original, args, kwargs) if is_due else call.eagerly(original, args, kwargs)
        if state is not None:
            self._growth[call].after_call(owner, state)
        return result

    def _run(
        self,
        call: CompiledCall,
        owner: nn.Module,
        method: Callable[..., object],
        args: Arguments,
        kwargs: dict[str, object],
    ) -> object:
        if call.compiled.recipe.kwargs.get("dynamic") is None:
            call.compiled.sizes.mark(args, kwargs)
        # A target inside another belongs to the outer graph, so dynamo is shown the plain module and its shields.
        if (key := (owner, len(self._installed))) not in self._swaps:
            self._swaps[key] = self._installed.within(owner), self._shields.within(owner)
        inner, inner_shields = self._swaps[key]
        inner.remove_all()
        inner_shields.install()
        try:
            if isinstance(method, types.MethodType):  # unbound: some versions guard on a bound method's identity
                result = call.run(method.__func__, method.__self__, args, kwargs)
            else:
                result = call.run(_invoke, method, args, kwargs)
        finally:
            inner_shields.remove_all()
            inner.install()
        if call.compiled.backend.has_read_trainer and self._selection.is_automatic:
            call.fall_back("it reads the Trainer's state, which changes", warns=False)
        return result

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
            call.fall_back("dynamo could not trace it as a whole, so its parts are compiled instead", warns=False)
            self._add(parts)

    def _add(self, targets: list[Target]) -> None:
        known = {(owner, target.method) for target in self.calls.values() for owner in target.owners}
        for target in targets:
            if (target.owners[0], target.method) not in known:
                call = CompiledCall(target.name, self._compiled(target), self._session, self._options, self._messages)
                self.calls[call], self._growth[call] = target, GrowthCheck(call)
                for owner in target.owners:
                    self._patches.append(MethodPatch(owner, target.method, partial(self._call_target, call, owner)))
                self._swaps.clear()

    def _compiled(self, target: Target) -> Compiled:
        options, root = self._options, self._root
        kwargs = dict(options.compile_kwargs or {})
        if kwargs.get("fullgraph") and target.owners[0] is not root and any(shields.for_metrics(target.owners)):
            kwargs["fullgraph"] = False
            self._messages.warn(
                f"{target.name!r} holds a metric, which stays outside the graph, so `fullgraph` is off for it."
            )
        known = _KNOWN.get(target.owners[0], {}).pop(target.method, None)
        keeps_saved_tensors = not inductor.donates_buffers() or bool(known and known.recipe.keeps_saved_tensors)
        # Lightning's own backward pass is outside autocast, and a manual one is inside the step's.
        recipe = Recipe(
            kwargs, options.verify, not root.automatic_optimization, keeps_saved_tensors, bool(options.compile_cache)
        )
        return known if known and known.recipe == recipe else Compiled(recipe, len(target.owners))

    def _without_patches(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """TorchScript reads the methods' source, so it must see the plain module."""
        self._installed.remove_all()
        try:
            return method(*args, **kwargs)
        finally:
            self._installed.install()

    def _without_compiling(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Generation meets a new shape with every token, and runs too rarely to amortize a graph."""
        if torch.compiler.is_dynamo_compiling():
            return method(*args, **kwargs)
        with self._session.suspended():
            return method(*args, **kwargs)


def _invoke(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)
