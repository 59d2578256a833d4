"""The compiled modules and methods of one LightningModule, for one Trainer call."""

import types
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..._compat import dynamo
from ..._messages import Messages, quoted
from ...options import Options
from ..call import Arguments, CompiledCall
from ..graph.backend import Compiled
from ..graph.graph import Graph, Recipe
from ..inputs import tensors_in, users_line
from ..patches import MethodPatch, PatchGroup
from ..session import Session
from . import shields, tree
from .finder import TargetFinder
from .selection import Selection, Target
from .shallow_copies import shallow_copy_in_call

SavedTarget = tuple[str, list[str], str, str | None, dict[str, list[int]]]
"""Its name, the paths of its owners, its method, why it has fallen back, and its varying sizes."""
_LEAVE_IT_OUT = 'To compile the rest, leave that layer out by its full name, as in `compile=["net", "!net.lstm"]`.'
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
        self._patches = PatchGroup()
        self._installed = PatchGroup()
        """The patches and watchers of the running step."""
        self._swaps: dict[tuple[nn.Module, int], tuple[PatchGroup, PatchGroup]] = {}
        for target in selection.targets:
            self._add(target)
        named = {target.owners[0] for target in selection.targets if target.method == "generate"}
        for module in root.modules():
            if module not in named and callable(getattr(type(module), "generate", None)):
                self._patches.append(MethodPatch(module, "generate", self._without_compiling))
        for target in selection.left_out:
            if target.method != "forward":
                self._patches.append(MethodPatch(target.owners[0], target.method, self._without_compiling))

    def begin_step(self, is_watched: bool) -> None:
        self._installed = PatchGroup(self._patches + self._watchers) if is_watched else self._patches
        self._installed.install()

    def end_step(self) -> None:
        self.let_go()
        for call in list(self.calls):
            new = call.end_step()
            if self._selection.is_automatic and new is not None and not call.report.fallback:
                self._split_if_untraced(call, new)
        if found := self._finder.take_findings():
            for target in self._selection.in_regions(found):
                self._add(target)

    def let_go(self) -> None:
        self._installed.remove_all()
        self._installed = PatchGroup()

    def saved(self) -> list[SavedTarget]:
        """What watching and compiling have found out, so that a resumed run does not take other steps to do so."""
        paths = {module: path for path, module in tree.walk("", self._root)}
        found = []
        for call, target in self.calls.items():
            fallback = call.report.fallback if call.has_fallen_back and self._options.only_if_faster else None
            owners = [paths[owner] for owner in target.owners if owner in paths]
            found.append((target.name, owners, target.method, fallback, dict(call.compiled.sizes.varying)))
        return found

    def load(self, saved: list[SavedTarget]) -> None:
        modules = dict(tree.walk("", self._root))
        for name, paths, method, fallback, varying in saved:
            owners = [modules[path] for path in paths if hasattr(modules.get(path), method)]
            if owners and self._selection.allows(target := Target(name, owners, method)):
                call = self._add(target)
                call.compiled.sizes.varying.update(varying)
                if fallback:
                    call.fall_back(fallback, warns=False)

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

    def conclude(self, is_fit: bool) -> None:
        """Warn of targets that have yielded no graph, or that no step has called. Calls within another target count."""
        for call in self.calls:
            report = call.report
            if report.calls and not report.graphs and not call.compiled.backend.graphs and not report.fallback:
                reason = "dynamo captured no graph."
                if report.graph_breaks:
                    reason += f" First graph break: {report.graph_breaks[0]}. {_LEAVE_IT_OUT}"
                call.fall_back(reason)
        called = [target for call, target in self.calls.items() if call.was_called]
        inside = {part for target in called for owner in target.owners for part in owner.modules()}
        idle = [target.name for target in self.calls.values() if target.owners[0] not in inside]
        if idle and (not called or (is_fit and not self._selection.is_automatic)):
            self._messages.warn(
                f"No step called {quoted(idle)}, so there is no graph for it. Name the modules or methods that the "
                'steps call, as in `compile="net.encode"`.'
            )

    def _call_target(
        self, call: CompiledCall, owner: nn.Module, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Runs in place of a target's method."""
        # Unlike `is_compiling`, this is not true while another thread compiles.
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if (clone := shallow_copy_in_call(owner)) is not None:
            return clone.forward(*args, **kwargs)
        if (step := self._session.step) is None or self._session.is_suspended:
            return original(*args, **kwargs)
        with self._finder:
            if call.is_due() and not tree.drops_padding(owner, args, kwargs):
                if not dynamo.has_global_module_hooks():
                    return self._run(call, owner, original, args, kwargs)
                call.fall_back(f"a hook is registered for all modules (at {users_line()})", is_final=False)
            if step.is_compiled or call.has_fallen_back:
                return original(*args, **kwargs)
            if step.stage != "validate":  # its last batch must not cost training a graph for fixed shapes
                call.compiled.sizes.note(tensors_in((args, kwargs)))
            return self._without_compiling(original, *args, **kwargs)  # the targets within it would be in its graph

    def _run(
        self,
        call: CompiledCall,
        owner: nn.Module,
        method: Callable[..., object],
        args: Arguments,
        kwargs: dict[str, object],
    ) -> object:
        if call.compiled.recipe.kwargs.get("dynamic") is None:
            call.compiled.sizes.mark(tensors_in((args, kwargs)))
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
            for part in parts:
                self._add(part)

    def _add(self, target: Target) -> CompiledCall:
        """The target's call, which it may have already."""
        for call, known in self.calls.items():
            if known.method == target.method and target.owners[0] in known.owners:
                return call
        call = CompiledCall(target.name, self._compiled(target), self._session, self._options, self._messages)
        self.calls[call] = target
        for owner in target.owners:
            self._patches.append(MethodPatch(owner, target.method, partial(self._call_target, call, owner)))
        self._swaps.clear()
        return call

    def _compiled(self, target: Target) -> Compiled:
        options, root = self._options, self._root
        kwargs = dict(options.compile_kwargs or {})
        if kwargs.get("fullgraph") and target.owners[0] is not root and any(shields.for_metrics(target.owners)):
            kwargs["fullgraph"] = False
            self._messages.warn(
                f"{target.name!r} holds a metric, which stays outside the graph, so `fullgraph` is off for it."
            )
        known = _KNOWN.get(target.owners[0], {}).pop(target.method, None)
        # Lightning's own backward pass is outside autocast, and a manual one is inside the step's.
        recipe = Recipe(
            kwargs,
            options.verify,
            has_backward_in_autocast=not root.automatic_optimization,
            only_checked=options.only_if_faster,
            has_cache_file=bool(options.compile_cache),
        )
        return known if known and known.recipe == recipe else Compiled(recipe, len(target.owners))

    def _without_compiling(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Generation meets a new shape with every token, and runs too rarely to amortize a graph."""
        if torch.compiler.is_dynamo_compiling():
            return method(*args, **kwargs)
        with self._session.suspended():
            return method(*args, **kwargs)


def _invoke(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)
