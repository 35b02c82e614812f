"""Looks over a graph in which Dynamo has traced reads of sharded weights."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import Graph, GraphModule, Node

from comms import compat
from comms.training.shards.layout import parse_layout
from comms.training.shards.ops import GATHER, KEPT, READS
from disthooks.compat import tracing
from disthooks.parallel.naming import Reached, names_in_graph
from disthooks.parallel.sharded.directory import weight_of
from disthooks.parallel.sharded.eager import written


def finalize(root: GraphModule) -> None:
    """Names and checks the gathered weights, also in subgraphs such as those of checkpoints."""
    bodies = [each for each in root.modules() if isinstance(each, GraphModule)]
    _name(root, bodies)
    for body in bodies:
        _guard(body, body is root)
        _bypass_stale_copies(body.graph)
    _settle_shared_results(root.graph)
    for body in bodies:
        body.recompile()


def _name(root: GraphModule, bodies: list[GraphModule]) -> None:
    reached = {}
    placeholders = root.graph.find_nodes(op="placeholder")
    for node, argument in zip(placeholders, tracing.real_arguments(), strict=True):
        if isinstance(argument.value, DTensor) and (weight := weight_of(argument.value)):
            reached[id(_example(node))] = Reached(weight.catalog, weight.name, argument.source)
    names = dict(zip(reached, names_in_graph(list(reached.values())), strict=True))
    for body in bodies:
        for gather in (node for node in body.graph.nodes if node.target in READS):
            shard, text, *_ = gather.args
            name, aliases = names.get(id(_example(shard.all_input_nodes[0])), ("", ()))
            gather.update_arg(1, str(parse_layout(text)._replace(name=name, aliases=aliases)))


def _guard(body: GraphModule, is_root: bool) -> None:
    """Leaves the function uncompiled if it writes to a gathered weight, or returns one.

    Only uncompiled code notices every write.
    """
    names: dict[object, str] = {}  # by storage
    for node in body.graph.nodes:
        if node.target in READS:
            names[_example(node).untyped_storage()] = parse_layout(node.args[1]).name or "a weight"
        changed = [tensor for tensor in _tensors(node) if compat.writes_to(tensor)]
        if _sets_autograd_state(node):
            changed += (tensor for each in node.all_input_nodes for tensor in _tensors(each))
        for name in filter(None, (names.get(tensor.untyped_storage()) for tensor in changed)):
            tracing.leave_to_eager(f"it changes the sharded weight {name}")
            raise written(name)
    results = body.graph.output_node().all_input_nodes if is_root else ()
    if any(tensor.untyped_storage() in names for node in results for tensor in _tensors(node)):
        tracing.leave_to_eager("a sharded weight would leave its graph")


def _bypass_stale_copies(graph: Graph) -> None:
    """Gathers a kept weight in the graph if the graph changes it, as an average of weights may."""
    for read in graph.find_nodes(op="call_function", target=KEPT):
        parameter = _example(read.args[0].all_input_nodes[0])
        if compat.writes_to(parameter) or compat.writes_to(compat.local_part(parameter)):
            read.target, read.args = GATHER, read.args[:2]


def _sets_autograd_state(node: Node) -> bool:
    """Whether the node sets a hook or `requires_grad`. torch 2.11 traces a hook as a function."""
    name = getattr(node.target, "__name__", node.target)
    unread = not any(user.users or user.op == "output" for user in node.users)
    return name in ("register_hook", "requires_grad_") or (
        name == "autograd_function_apply" and unread
    )


def _settle_shared_results(graph: Graph) -> None:
    """Makes one of several aliased results own the memory, as PyTorch needs with DTensors."""
    results: dict[object, list[Node]] = defaultdict(list)
    for node in graph.output_node().all_input_nodes:
        for tensor in _tensors(node):
            if tensor.requires_grad and not tracing.is_piece_of_split(tensor):
                results[tensor.untyped_storage()].append(node)
    shared = {memory: nodes for memory, nodes in results.items() if len(nodes) > 1}
    for node in list(graph.nodes):
        for tensor in _tensors(node) if torch.is_tensor(_example(node)) else ():
            sharing = shared.pop(tensor.untyped_storage(), None)
            if not sharing or node.op == "placeholder":
                continue
            if node not in sharing:
                tracing.leave_to_eager("its results are views of one tensor")
                continue
            # It may itself be a view, as a linear layer's result is. Inductor drops the copy.
            with graph.inserting_after(node):
                owner = graph.call_method("clone", (node,))
            owner.meta.update(node.meta)
            node.replace_all_uses_with(owner)
            owner.args = (node,)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _tensors(node: Node) -> Iterator[torch.Tensor]:
    for leaf in map(compat.local_part, tracing.leaves(_example(node))):
        if tracing.is_fake(leaf) and leaf.layout == torch.strided:
            yield leaf
