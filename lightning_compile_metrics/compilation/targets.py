"""Which parts of a LightningModule get compiled."""

import difflib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torchmetrics import Metric, MetricCollection, MetricTracker

from .._compat import dynamo
from .._messages import quoted
from ..monitors.source import names_in, reachable_code, strings_in

METRIC_TYPES = (Metric, MetricCollection, MetricTracker)
_HOOK = re.compile(r"(training|validation|test|predict)_step|on_\w+|log(_\w+)?")
# A `forward` that reads these would be compiled anew whenever they change.
_TRAINER_STATE = {"trainer", "global_step", "current_epoch", "logger", "log", "log_dict", "log_rows"}


class Target(NamedTuple):
    name: str
    owners: list[nn.Module]
    """One module, or repeated blocks that share their graphs."""
    method: str = "forward"


def select(root: nn.Module, choice: bool | str | Sequence[str], regional: bool) -> list[Target]:
    if isinstance(choice, bool):
        found = list(_automatic(root)) if choice else []
    else:
        found = [
            target for pattern in ([choice] if isinstance(choice, str) else choice) for target in _named(root, pattern)
        ]
    if regional:
        found = [region for target in found for region in _regions(target)]
    return list({(id(target.owners[0]), target.method): target for target in reversed(found)}.values())[::-1]


def autograd_beyond_backward(root: nn.Module) -> str | None:
    """A sign in the steps' code of second derivatives, forward-mode ones, or gradients of inner activations."""
    code = reachable_code(root, ["training_step", "validation_step", "test_step", "predict_step", "backward"])
    mentioned = names_in(code) | {"create_graph"}.intersection(strings_in(code))
    signs = ("create_graph", "retain_grad", "make_dual", "jvp", "jacfwd", "hessian", "register_full_backward_hook")
    if "grad" in mentioned and "autograd" in mentioned and "create_graph" not in mentioned:
        return "autograd.grad"
    return next((sign for sign in signs if sign in mentioned), None)


def _automatic(root: nn.Module) -> Iterator[Target]:
    if dynamo.is_compiled(root):
        return
    parts = [
        part for name, child in root.named_children() for part in _parts(name, child) if _has_weights(part.owners[0])
    ]
    holds_layers = next(root.parameters(recurse=False), None) is not None or (
        len(parts) > 1 and any(_is_layer(part.owners[0]) or "." in part.name for part in parts)
    )
    if holds_layers and _has_model_forward(root) and not _holds_compiled(root):
        yield Target("forward", [root])
    yield from parts  # within `forward` they are part of its graph, but a step may also call them directly


def _parts(name: str, module: nn.Module) -> Iterator[Target]:
    """`module` itself, or its children where it cannot be compiled as a whole."""
    if isinstance(module, METRIC_TYPES) or dynamo.is_compiled(module):
        return
    if _has_forward(module) and not _holds_compiled(module):
        yield Target(name, [module])
    else:
        for child_name, child in module.named_children():
            yield from _parts(f"{name}.{child_name}", child)


def _named(root: nn.Module, pattern: str) -> list[Target]:
    modules = dict(_model_modules(root, ""))
    if matches := [(name, module) for name, module in modules.items() if name and _matches(name, pattern)]:
        return [part for name, module in matches for part in _parts(name, module)]
    path, _, method = pattern.rpartition(".")
    if not path and _HOOK.fullmatch(method) and hasattr(root, method):
        raise ValueError(f"compile={pattern!r}: steps and hooks are never compiled. Name the model that they call.")
    owners = {name: module for name, module in modules.items() if _matches(name, path) and (name or not path)}
    methods = {name: module for name, module in owners.items() if callable(getattr(type(module), method, None))}
    if methods:
        return [
            Target(f"{n}.{method}".lstrip("."), [m], method) for n, m in methods.items() if not dynamo.is_compiled(m)
        ]
    if any(_matches(name, pattern) for name, module in root.named_modules() if isinstance(module, METRIC_TYPES)):
        raise ValueError(f"compile={pattern!r} names a metric, and metrics are never compiled. Name the model instead.")
    own_methods = [
        f"{name}.{m}".lstrip(".") for name, module in owners.items() for m in vars(type(module)) if m[0] != "_"
    ]
    near = difflib.get_close_matches(pattern, [*filter(None, modules), *own_methods], n=3)
    advice = f"Did you mean {quoted(near)}?" if near else f"It has {quoted(dict(root.named_children()))}."
    raise ValueError(f"compile={pattern!r} matches no module or method of {type(root).__name__}. {advice}")


def _model_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(module, METRIC_TYPES):
        yield name, module
        for child_name, child in [] if name and dynamo.is_compiled(module) else module.named_children():
            yield from _model_modules(child, f"{name}.{child_name}".lstrip("."))


def _matches(name: str, pattern: str) -> bool:
    """A `*` stays within one level of the name."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _regions(target: Target) -> list[Target]:
    """The outermost blocks that repeat, or the target itself if none do."""
    regions = list(_repeated_blocks("" if target.name == "forward" else target.name, target.owners[0]))
    return regions if regions and target.method == "forward" else [target]


def _repeated_blocks(name: str, module: nn.Module) -> Iterator[Target]:
    by_class: dict[type, list[nn.Module]] = {}
    children = {f"{name}.{n}".lstrip("."): c for n, c in module.named_children() if not isinstance(c, METRIC_TYPES)}
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        for child in children.values():
            if _has_weights(child) and _has_forward(child) and not _is_layer(child) and not _holds_compiled(child):
                by_class.setdefault(type(child), []).append(child)
    repeated = [blocks for blocks in by_class.values() if len(blocks) > 1]
    for blocks in repeated:
        yield Target(f"{name}.*" + (f" ({type(blocks[0]).__name__})" if len(repeated) > 1 else ""), blocks)
    for child_name, child in children.items():
        if len(by_class.get(type(child), ())) < 2 and not dynamo.is_compiled(child):
            yield from _repeated_blocks(child_name, child)


def _has_forward(module: nn.Module) -> bool:
    owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    return owner is not nn.Module and not (owner.__name__ == "LightningModule" and "lightning" in owner.__module__)


def _has_model_forward(root: nn.Module) -> bool:
    names = getattr(getattr(type(root).forward, "__code__", None), "co_names", ())
    return _has_forward(root) and not _TRAINER_STATE.intersection(names) - ({"log"} if "torch" in names else set())


def _has_weights(module: nn.Module) -> bool:
    """A loss or an activation on its own gains less than its compiled call costs."""
    return next(module.parameters(), None) is not None


def _is_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn") and not any(map(_has_weights, module.children()))


def _holds_compiled(module: nn.Module) -> bool:
    return any(map(dynamo.is_compiled, module.modules()))
