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
from ..inputs import users_line
from ..patches import MethodPatch, PatchGroup
from ..session import Session
from . import shields, tree
from .finder import TargetFinder
from .selection import Selection, Target
from .shallow_copies import shallow_copy_in_call

SavedTargets = dict[str, tuple[dict[str, list[int]], str | None]]
"""By each target's name: its varying sizes, and why it has fallen back."""
_SPLIT = "dynamo could not trace it as a whole, so its parts are compiled instead"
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
        return {call.name: (dict(call.compiled.sizes.varying), call.why_eager) for call in self.calls}

    def load(self, saved: SavedTargets) -> None:
        self._add([Target(name, [module]) for name, module in tree.walk("", self._root) if name in saved])
        for name, (varying, why_eager) in saved.items():
            for call in [call for call in self.calls if call.name == name]:
                call.compiled.sizes.varying.update(varying)
                # Unless the bits must be the same, it gets another try, since the user may have removed the cause.
                if why_eager and torch.are_deterministic_algorithms_enabled():
                    call.fall_back(why_eager, warns=False)
                    if why_eager == _SPLIT:
                        self._add(self._selection.parts_of(self.calls[call]))

    def keep_graphs(self) -> None:
        """For the module's next Trainer call."""
        for call, target in self.calls.items():
            if not call.report.fallback:  # or torch would silently skip it next time
                _KNOWN.setdefault(target.owners[0], {})[target.method] = call.compiled

    def weights(self) -> dict[CompiledCall, set[nn.Parameter]]:
        """The parameters that have run in each target's graphs. Where that is unknown, as under FSDP, all it has."""
        found = {}
        for call, target in self.calls.items():
            weights, seen = target.weights(), call.weights_run
            found[call] = {weight for weight in weights if id(weight) in seen} or weights
        return found

    def conclude(self, is_fit: bool) -> None:
        """Warn of targets that have yielded no graph, or that no step has called. Calls within another target count."""
        for call in self.calls:
            report = call.report
            if report.calls and not call.compiled.backend.graphs and not report.fallback:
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
            if call.accept() and not tree.drops_padding(owner, args, kwargs):
                if not dynamo.has_global_module_hooks():
                    return self._run(call, owner, original, args, kwargs)
                call.note_eager_calls(f"a hook is registered for all modules (at {users_line()})")
            if step.is_compiled or call.why_eager:
                return original(*args, **kwargs)
            if step.stage != "validate":  # its last batch must not cost training a graph for fixed shapes
                call.compiled.sizes.note((args, kwargs))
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
            call.compiled.sizes.mark((args, kwargs))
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
        """A graph break in a loop or a wrapper, as at FSDP's hooks, leaves the parts eager. They then take over."""
        target, seen = self.calls[call], call.weights_run
        if call.graphs_run and not seen:  # under FSDP 1, graphs get views of the parameters
            return
        parts = self._selection.parts_of(target)
        missed = {id(weight) for part in parts for weight in part.weights()} - seen
        is_untraced_root = target.owners[0] is self._root and not call.graphs_run
        if parts and (is_untraced_root or 2 * len(missed) > len(target.weights())):
            call.fall_back(_SPLIT, warns=False)
            self._add(parts)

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
        known = _KNOWN.get(target.owners[0], {}).pop(target.method, None)
        # Lightning's own backward pass is outside autocast, and a manual one is inside the step's.
        recipe = Recipe.of(self._options, has_backward_in_autocast=not self._root.automatic_optimization)
        return known if known and known.recipe == recipe else Compiled(recipe, len(target.owners))

    def _without_compiling(self, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        """Generation meets a new shape with every token, and runs too rarely to amortize a graph."""
        if torch.compiler.is_dynamo_compiling():
            return method(*args, **kwargs)
        with self._session.suspended():
            return method(*args, **kwargs)


def _invoke(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)
