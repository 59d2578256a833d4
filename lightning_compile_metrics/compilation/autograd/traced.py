"""What a traced graph shows before it runs, and a form of it that changes none of the inputs that it reads.

A compiled backward recomputes from its inputs what the eager one has stored. So where a forward reads a buffer and then
overwrites it, the backward would see the new value. Such a graph gets a copy, and returns the new value instead.
"""

import copy
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from ..._compat import autograd, dynamo, inductor
from ..tensors import is_large, is_parameter, needs_gradient, stays_until_backward

_IN_PLACE = re.compile(r".*[^_]_|_*(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor))_*")
_COLLECTIVE = re.compile(r"c10d|_dtensor|torch\.distributed|symm_mem|fsdp")
_PURE = re.compile(r"(torch|_?operator|math|builtins|einops)\b(?!\._(ops|library))|torch\._ops\.(aten|prims|higher)")
RANDOM = re.compile(r"dropout|bernoulli|rand|normal|uniform")
_ATTENTION = re.compile(r"attention|attn")
_CHECKED_LINALG = re.compile(r"(linalg_)?((tensor)?(inv|solve)|inverse|cholesky|lu_factor|ldl_factor)")
_CHECKPOINT, _HAS_COLLECTIVES = "tag_activation_checkpoint", "it communicates with other ranks"
_NORMS_WITH_STATISTICS = ("batch_norm", "instance_norm")


class Traced:
    """A graph as dynamo has traced it: which inputs it changes, and whether it can be compiled or run twice.

    `original` and `pure` run eagerly. `module` is changed in place into the form of `pure`, for the backend.
    """

    def __init__(self, module: fx.GraphModule, frame: dynamo.TracedFrame, has_cuda_graphs: bool) -> None:
        self.original, self.frame = _copy(module), frame
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        returned: list[fx.Node] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.examples = [example_of(node) for node in self._inputs]
        outputs = [example_of(node) for node in returned]
        memories = [_memory(example) for example in self.examples]
        frame_memories, returned_memories = set(map(_memory, frame.inputs)), set(map(_memory, outputs))
        self.internal = {index for index, memory in enumerate(memories) if memory not in frame_memories}
        """Where DDP has cut a graph into pieces, the inputs that earlier pieces have computed."""
        changed = _changed_memories(module, self._inputs, frame_memories)
        operations, values = set(map(operation, _nodes(module))), list(map(example_of, _nodes(module)))
        self.has_attention = any(map(_ATTENTION.search, operations))
        self.has_random_operations = any(map(RANDOM.search, operations))
        self.reads_floats = any(isinstance(value, torch.SymFloat) for value in values)
        """Whether it takes a Python float that has been seen to change."""
        self.dtypes = {value.dtype for value in values if isinstance(value, Tensor)}

        self.written = [index for index, memory in enumerate(memories) if memory in changed]
        """The inputs that the graph changes in place."""
        self.aliased = {index for index, memory in enumerate(memories) if memory in returned_memories}
        """The inputs that share memory with an output."""
        self.is_differentiable = any(map(needs_gradient, outputs)) or any(
            needs_gradient(value := self.examples[index]) and not value.is_leaf  # type: ignore[attr-defined]
            for index in self.written
        )
        self.copied = [i for i in self.written if self.is_differentiable and not _is_counter(self._inputs[i])]
        """The written inputs that `pure` leaves alone. Their new values are its last outputs."""
        self.statistics = [
            i for i, node in enumerate(self._inputs) if i not in self.written and _is_statistic(node, all)
        ]
        """Eager batch norm changes them without autograd's notice, so an earlier call's backward pass goes on."""
        shares_written_memory = any(memories.count(memories[index]) > 1 for index in self.written)
        self.why_not_repeatable = _why_not_repeatable(module, self.examples, changed, shares_written_memory)
        self.has_collectives = self.why_not_repeatable == _HAS_COLLECTIVES
        self.obstacle = self._obstacle(module, outputs, shares_written_memory) if self.is_differentiable else None
        """Why it cannot be compiled correctly."""
        if inductor.drops_linalg_errors() and any(map(_CHECKED_LINALG.fullmatch, operations)):
            self.obstacle = "this version of torch would drop the error that `torch.linalg` raises for a bad matrix"
        # Writing back the old values takes back neither a new shape nor a step in autograd's history.
        changes_history = any(needs_gradient(self.examples[index]) for index in {*self.written} - self.internal)
        self.can_be_undone = not (self.obstacle or self.why_not_repeatable or changes_history or self._reshapes())

        self._returned_inputs = {
            place: index for place, out in enumerate(outputs) for index in self.copied if out is self.examples[index]
        }
        kept = [node for place, node in enumerate(returned) if place not in self._returned_inputs]
        self.names = [f"output {place}" for place in range(len(outputs)) if place not in self._returned_inputs]
        self.names += [f"the new value of {self.name_of(index)}" for index in self.copied]
        self.outputs = [*map(example_of, kept), *(self.examples[index] for index in self.copied)]
        self.views_of_inputs = {place for place, node in enumerate(kept) if _memory(example_of(node)) in memories}
        if self.copied and not self.obstacle:
            _return_new_values(module, kept, [self._inputs[index] for index in self.copied])
        if has_cuda_graphs and self.is_differentiable:
            for index, node in enumerate(self._inputs):
                is_fixed = index in (*self.written, *self.statistics) or stays_until_backward(example_of(node))
                if index in self.copied or not is_fixed:
                    inductor.forget_address(node)
        self.pure = _copy(module) if self.copied else self.original
        _multiply_out_alpha(module)

    def may_change(self, inputs: Sequence[object]) -> Iterator[int]:
        """The inputs that a run may change. Some operations do so undeclared, so small tensors are not trusted."""
        for index, value in enumerate(inputs):
            is_trusted = is_large(value) or (is_parameter(value) and needs_gradient(value))
            if isinstance(value, Tensor) and (index in self.written or index in self.statistics or not is_trusted):
                yield index

    def sources_of(self, places: Iterable[int]) -> set[int]:
        """The inputs whose values these outputs of `pure` may depend on."""
        graph = self.pure.graph
        outputs: Sequence[fx.Node] = graph.output_node().args[0]  # type: ignore[assignment]
        needed = {outputs[place] for place in places}
        for node in reversed(graph.nodes):
            if node in needed or is_in_place(node):
                needed.update(node.all_input_nodes)
        return {index for index, node in enumerate(graph.find_nodes(op="placeholder")) if node in needed}

    def name_of(self, index: int) -> str:
        """From the likes of "L_self_modules_head_parameters_weight_"."""
        name = re.sub(r"^[lg]_+(self_+)?", "", str(self._inputs[index].target), flags=re.IGNORECASE)
        return "`" + re.sub(r"(^|_+)(modules|parameters|buffers)_", ".", name).strip("._") + "`"

    def finish(self, inputs: Sequence[object], outputs: Sequence[object]) -> Sequence[object]:
        """Turn a run of `pure` into one of `original`."""
        if not self.copied:
            return outputs
        for index, value in zip(self.copied, outputs[-len(self.copied) :], strict=True):
            inputs[index].copy_(value)  # type: ignore[attr-defined]
        return self.arrange(inputs, outputs)

    def arrange(self, inputs: Sequence[object], outputs: Sequence[object]) -> Sequence[object]:
        """The outputs of `original`, from those of `pure`."""
        results = list(outputs[: len(outputs) - len(self.copied)])
        for place, index in self._returned_inputs.items():
            results.insert(place, inputs[index])
        return results

    def _reshapes(self) -> bool:
        readers = (user for node in self._inputs for user in node.users if user.args and user.args[0] is node)
        return any(operation(node) in ("set_", "resize_", "squeeze_", "unsqueeze_", "t_") for node in readers)

    def _obstacle(self, module: fx.GraphModule, outputs: list[object], shares_written_memory: bool) -> str | None:
        if any(weight.requires_grad for weight in module.parameters()):
            return "torch has built parameters into its graph"
        if any(operation(user) == _CHECKPOINT for index in self.written for user in self._inputs[index].users):
            return "it changes a buffer inside an activation checkpoint, which eager code does twice"
        if self._reshapes():
            return "it changes the shape or the memory of a tensor that it is given"
        for index in self.copied:
            value, name = self.examples[index], self.name_of(index)
            assert isinstance(value, Tensor)
            if value.requires_grad and value.is_leaf:
                return f"it changes the parameter {name} in place"
            if shares_written_memory or any(out is not value and _memory(out) == _memory(value) for out in outputs):
                return f"it changes {name} in place, which shares its memory with another tensor"
        return None


def _copy(module: fx.GraphModule) -> fx.GraphModule:
    """Backends change the module that they are given."""
    eager = fx.GraphModule(module, copy.deepcopy(module.graph))
    for name, inner in eager.named_children():
        if isinstance(inner, fx.GraphModule):
            setattr(eager, name, _copy(inner))
    for node in eager.graph.nodes:
        if operation(node) == _CHECKPOINT:
            node.target = _checkpoint
    eager.recompile()
    return eager


def _checkpoint(block: fx.GraphModule, *args: object, **options: object) -> object:
    """Run eagerly, dynamo's own form would draw other random numbers when it recomputes the block."""
    # Buffers are no arguments, or autograd would reject the block's own changes to them.
    return checkpoint(lambda *_: block(*args), *filter(needs_gradient, args), use_reentrant=False)


def example_of(node: object) -> object:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _memory(value: object) -> int:
    return autograd.memory_id(value) if isinstance(value, Tensor) else -id(value)


def operation(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "").partition(".")[0]


def is_custom(node: fx.Node) -> bool:
    return node.op == "call_function" and not _PURE.match(_origin(node))


def _origin(node: fx.Node) -> str:
    return f"{getattr(node.target, '__module__', None) or 'torch'}.{operation(node)}"


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those of checkpointed blocks and autograd functions."""
    return (node for inner in module.modules() if isinstance(inner, fx.GraphModule) for node in inner.graph.nodes)


def _changed_memories(module: fx.GraphModule, inputs: list[fx.Node], frame_memories: set[int]) -> set[int]:
    """Version counters miss a change in inference mode or by batch norm, and names miss one inside a function."""
    examples = [value for value in map(example_of, inputs) if isinstance(value, Tensor)]
    counts = Counter(map(_memory, examples))
    # To place a fake tensor within a larger memory, torch changes it once.
    placed = {_memory(value) for value in examples if counts[_memory(value)] > 1 or not autograd.fills_memory(value)}
    # Fake tensors have been through the whole trace, so the counters of DDP's pieces count other pieces' changes.
    internal = counts.keys() - frame_memories
    values = [example_of(node) for node in inputs if _is_statistic(node, any) and not _is_statistic(node, all)]
    for node in _nodes(module):
        memory = _memory(value := example_of(node))
        if isinstance(value, Tensor) and memory not in internal and autograd.version(value) > (memory in placed):
            values.append(value)
        if is_in_place(node):
            first = node.args[0]
            values += map(example_of, first if isinstance(first, list | tuple) else [first])
        values.append(example_of(node.kwargs.get("out")))
    return {_memory(value) for value in values if isinstance(value, Tensor)}


def is_in_place(node: fx.Node) -> bool:
    if not (node.op.startswith("call") and node.args):
        return False
    has_flag = node.kwargs.get("inplace", node.args[-1]) is True and example_of(node) is example_of(node.args[0])
    return has_flag or (bool(_IN_PLACE.fullmatch(operation(node))) and operation(node) != "requires_grad_")


def _is_statistic(node: fx.Node, how_many: Callable[[Iterable[bool]], bool]) -> bool:
    """Whether `any` or `all` of its uses are as a norm's running mean or variance."""
    return how_many(operation(user) in _NORMS_WITH_STATISTICS and node in user.args[1:3] for user in node.users) and (
        isinstance(value := example_of(node), Tensor) and not value.requires_grad
    )


def _is_counter(node: fx.Node) -> bool:
    """Such as `num_batches_tracked`: nothing reads it."""
    is_only_written = all(
        not u.users and u.args and u.args[0] is node and _IN_PLACE.fullmatch(operation(u)) for u in node.users
    )
    return is_only_written and not needs_gradient(example_of(node))


def _why_not_repeatable(
    module: fx.GraphModule, examples: Sequence[object], changed: set[int], shares_written_memory: bool
) -> str | None:
    """Why a run on copies of the inputs might leave a trace, or wait for another rank."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    for node in _nodes(module):
        if node.op == "call_function" and _COLLECTIVE.search(_origin(node)):
            return _HAS_COLLECTIVES
        if has_ranks and is_custom(node):
            return f"`{operation(node)}` may communicate with other ranks"
        if node.op == "get_attr" and _memory(example_of(node)) in changed:
            return "it changes a tensor that torch has built into it"
    if any(hasattr(value, "device_mesh") for value in examples):
        return _HAS_COLLECTIVES
    return "it changes tensors that share their memory" if shares_written_memory else None


def _multiply_out_alpha(module: fx.GraphModule) -> None:
    """Inductor loses the `alpha` when it fuses `a.add(b @ c, alpha=...)`, and not every graph can be checked."""
    for node in list(module.graph.nodes):
        if operation(node) in ("add", "add_") and "alpha" in node.kwargs and len(node.args) == 2:
            with module.graph.inserting_before(node):
                scaled = module.graph.call_function(operator.mul, (node.args[-1], node.kwargs["alpha"]))
            node.args, node.kwargs = (*node.args[:-1], scaled), {k: v for k, v in node.kwargs.items() if k != "alpha"}
            scaled.meta["example_value"] = example_of(scaled.args[0])
            module.recompile()


def _return_new_values(module: fx.GraphModule, kept: list[fx.Node], inputs: list[fx.Node]) -> None:
    graph, copies = module.graph, []
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in inputs:
        with graph.inserting_before(first):
            copies.append(clone := graph.call_method("clone", (node,)))
        clone.meta["example_value"] = example_of(node)
        node.replace_all_uses_with(clone, lambda user: user not in copies)
    graph.output_node().args = ((*kept, *copies),)
    module.recompile()
