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
from ..graph.graph import Recipe
from ..inputs import tensors_in, users_line
from ..patches import MethodPatch, PatchGroup
from ..session import Session
from . import shields, tree
from .finder import TargetFinder
from .selection import Selection, Target
from .shallow_copies import shallow_copy_in_call

SavedTargets = dict[str, dict[str, list[int]]]
"""The varying sizes of each target, by its name."""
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
        self._add(selection.targets)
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
            if call.end_step() and self._selection.is_automatic:
                self._split_if_untraced(call)
        if self._finder.found:
            self._add(self._selection.in_regions(self._finder.found))
            self._finder.found.clear()

    def let_go(self) -> None:
        self._installed.remove_all()
        self._installed = PatchGroup()

    def saved(self) -> SavedTargets:
        """What watching has found out, so that a resumed run compiles the same graphs from its first step on."""
        return {call.name: dict(call.compiled.sizes.varying) for call in self.calls}

    def load(self, saved: SavedTargets) -> None:
        self._add([Target(name, [module]) for name, module in tree.walk("", self._root) if name in saved])
        for call in self.calls:
            call.compiled.sizes.varying.update(saved.get(call.name, {}))

    def keep_graphs(self) -> None:
        """For the module's next Trainer call."""
        for call, target in self.calls.items():
            if not call.report.fallback:  # or torch would silently skip it next time
                _KNOWN.setdefault(target.owners[0], {})[target.method] = call.compiled

    def weights(self) -> dict[CompiledCall, set[nn.Parameter]]:
        """The parameters that have run in each target's graphs. Where that is unknown, as under FSDP, all it has."""
        found = {}
        for call, target in self.calls.items():
            weights = {weight for owner in target.owners for weight in owner.parameters()}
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
        called = {owner for call, target in self.calls.items() if call.was_called for owner in target.owners}
        covered = {part for owner in called for part in owner.modules()}
        is_expected = not called or (is_fit and not self._selection.is_automatic)
        idle = []
        for target in self.calls.values():
            parts = set(target.owners[0].modules())
            if parts.isdisjoint(covered) and (is_expected or parts & self._finder.layers):
                idle.append(target.name)
        if idle:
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
            if type(method) is types.MethodType:  # unbound: some versions guard on a bound method's identity
                result = call.run(method.__func__, method.__self__, args, kwargs)
            else:
                result = call.run(_invoke, method, args, kwargs)
        finally:
            inner_shields.remove_all()
            inner.install()
        if call.compiled.backend.has_read_trainer and self._selection.is_automatic:
            call.fall_back("it reads the Trainer's state, which changes", warns=False)
        return result

    def _split_if_untraced(self, call: CompiledCall) -> None:
        """A graph break in the loop over the blocks, as at FSDP's hooks, leaves them eager. They then take over."""
        blocks = self._selection.blocks_of(self.calls[call]) if call.compiled.sharers == 1 else []
        in_blocks = {id(weight) for block in blocks for owner in block.owners for weight in owner.parameters()}
        seen = {weight for graph in call.graphs_run for weight in graph.weights}
        is_known = bool(seen) or not call.graphs_run  # under FSDP 1, graphs get views of the parameters
        if is_known and 2 * len(in_blocks - seen) > len(in_blocks | seen):
            call.fall_back("dynamo could not trace it as a whole, so its blocks are compiled instead", warns=False)
            self._add(blocks)

    def _add(self, targets: list[Target]) -> None:
        known = {(owner, target.method) for target in self.calls.values() for owner in target.owners}
        for target in targets:
            if (target.owners[0], target.method) not in known:
                call = CompiledCall(target.name, self._compiled(target), self._session, self._options, self._messages)
                self.calls[call] = target
                for owner in target.owners:
                    self._patches.append(MethodPatch(owner, target.method, partial(self._call_target, call, owner)))
                self._swaps.clear()

    def _compiled(self, target: Target) -> Compiled:
        options = self._options
        known = _KNOWN.get(target.owners[0], {}).pop(target.method, None)
        # Lightning's own backward pass is outside autocast, and a manual one is inside the step's.
        recipe = Recipe(
            dict(options.compile_kwargs or {}),
            options.verify,
            has_backward_in_autocast=not self._root.automatic_optimization,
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
