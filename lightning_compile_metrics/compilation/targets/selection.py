"""Which parts of a LightningModule get compiled, as far as its structure and the `compile` argument tell."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from ..._compat import dynamo
from ..._messages import quoted
from .tree import children, has_forward, has_weights, is_layer, walk

_HOOK = re.compile(r"(training|validation|test|predict)_step|on_\w+|log(_\w+)?")


class Target(NamedTuple):
    """A module or a method to compile."""

    name: str
    owners: list[nn.Module]
    """One module, or repeated blocks that share their graphs."""
    method: str = "forward"

    def weights(self) -> set[nn.Parameter]:
        return {weight for owner in self.owners for weight in owner.parameters()}


class Selection:
    """The targets that the `compile` argument names, or that the module's structure suggests."""

    def __init__(self, root: nn.Module, choice: bool | str | Sequence[str], regional: bool) -> None:
        self._root, self._regional = root, regional
        patterns = [] if isinstance(choice, bool) else [choice] if isinstance(choice, str) else list(choice)
        wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
        self.is_automatic = bool(choice) and not wanted
        self.left_out = [found for pattern in patterns if pattern.startswith("!") for found in _named(root, pattern)]
        modules = [t.owners[0] for t in self.left_out if t.method == "forward" and t.owners[0] is not root]
        self.compiled_by_user = set(filter(dynamo.is_compiled, root.modules()))
        self._closed = self.compiled_by_user | {part for module in modules for part in module.modules()}
        found = list(self._automatic()) if self.is_automatic else []
        for target in (target for pattern in wanted for target in _named(root, pattern)):
            found += self._parts(target) if _module_name(target) == target.name else [target]
        self.targets = self.in_regions(filter(self.allows, found))

    def allows(self, target: Target) -> bool:
        owner = target.owners[0]
        is_left_out = any(other.owners[0] is owner and other.method == target.method for other in self.left_out)
        return not is_left_out and owner not in self._closed

    def is_whole(self, module: nn.Module) -> bool:
        """False if it holds a part that the user has compiled, or has left out."""
        return not self._closed or self._closed.isdisjoint(module.modules())

    def in_regions(self, targets: Iterable[Target]) -> list[Target]:
        """With `regional`, a target's outermost blocks that repeat, if any do. Each target comes once."""
        unique: dict[tuple[nn.Module, str], Target] = {}
        for target in targets:
            blocks = self._blocks_of(target) if self._regional else []
            for region in blocks or [target]:
                unique.setdefault((region.owners[0], region.method), region)
        return list(unique.values())

    def parts_of(self, target: Target) -> list[Target]:
        """What takes over if dynamo cannot trace a target: its repeated blocks, or else its children but for layers."""
        if len(target.owners) == 1 and (blocks := self._blocks_of(target)):
            return blocks
        by_name: dict[str, list[nn.Module]] = {}
        for owner in target.owners:
            for name, child in children(_module_name(target), owner):
                for part in self._parts(Target(name, [child])):
                    if any(map(has_weights, part.owners[0].children())):
                        by_name.setdefault(part.name, []).extend(part.owners)
        return [Target(name, owners) for name, owners in by_name.items()]

    def _blocks_of(self, target: Target) -> list[Target]:
        return list(self._repeated_blocks(_module_name(target), target.owners[0]))

    def _automatic(self) -> Iterator[Target]:
        root = self._root
        if dynamo.is_compiled(root):
            return
        tops = [Target(name, [child]) for name, child in children("", root)]
        parts = [part for top in tops for part in self._parts(top) if has_weights(part.owners[0])]
        holds_layers = next(root.parameters(recurse=False), None) is not None or (
            len(parts) > 1 and any(is_layer(part.owners[0]) or "." in part.name for part in parts)
        )
        if holds_layers and has_forward(root) and self.is_whole(root):
            yield Target("forward", [root])
        yield from parts  # within `forward` they are part of its graph, but a step may also call them directly

    def _parts(self, target: Target) -> Iterator[Target]:
        """The module itself, or its children where it cannot be compiled as a whole."""
        module = target.owners[0]
        if has_forward(module) and self.is_whole(module):
            yield target
        elif not dynamo.is_compiled(module):
            for name, child in children(target.name, module):
                yield from self._parts(Target(name, [child]))

    def _repeated_blocks(self, name: str, module: nn.Module) -> Iterator[Target]:
        by_class: dict[type, list[nn.Module]] = {}
        if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            for _, child in children(name, module):
                if has_weights(child) and has_forward(child) and not is_layer(child) and self.is_whole(child):
                    by_class.setdefault(type(child), []).append(child)
        repeated = [blocks for blocks in by_class.values() if len(blocks) > 1]
        for blocks in repeated:
            yield Target(f"{name}.*" + (f" ({type(blocks[0]).__name__})" if len(repeated) > 1 else ""), blocks)
        for child_name, child in children(name, module):
            if len(by_class.get(type(child), ())) < 2 and not dynamo.is_compiled(child):
                yield from self._repeated_blocks(child_name, child)


def _module_name(target: Target) -> str:
    return f".{target.name}".removesuffix(f".{target.method}").lstrip(".")


def _named(root: nn.Module, given: str) -> list[Target]:
    modules, pattern = dict(walk("", root)), given.removeprefix("!")
    if matches := [Target(name, [module]) for name, module in modules.items() if name and _matches(name, pattern)]:
        return matches
    path, _, method = pattern.rpartition(".")
    if not path and _HOOK.fullmatch(method) and hasattr(root, method):
        raise ValueError(f"compile={given!r}: steps and hooks are never compiled. Name the model that they call.")
    owners = {name: module for name, module in modules.items() if _matches(name, path) and (name or not path)}
    if methods := {name: module for name, module in owners.items() if callable(getattr(type(module), method, None))}:
        return [Target(f"{name}.{method}".lstrip("."), [module], method) for name, module in methods.items()]
    near = [name for name in modules if name.endswith(f".{pattern}")] or difflib.get_close_matches(pattern, modules)
    advice = f"Did you mean {quoted(near)}?" if near else f"Metrics aside, it has {quoted(dict(children('', root)))}."
    raise ValueError(f"compile={given!r} matches no module or method of {type(root).__name__}. {advice}")


def _matches(name: str, pattern: str) -> bool:
    """A `*` stays within one level of the name."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)
